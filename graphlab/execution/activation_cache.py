"""An LRU cache of one run's tensors, which recomputes those that it has evicted."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.execution.program import Instruction, Program, ValueStore, create_main_frame
from graphlab.model import Kernel
from graphlab.model.arrays import to_host
from graphlab.model.quantization_params import QuantizationParams

DEFAULT_BUDGET_BYTES = 2**30
"""Holds all activations of most vision models, and fits in a laptop's memory."""


class ActivationCache:
    """`budget` limits the history. Weights and the tensors live at `position` always stay."""

    def __init__(
        self, program: Program, feeds: Mapping[str, Any], budget: int = DEFAULT_BUDGET_BYTES
    ) -> None:
        self.program = program
        self.budget_bytes = budget
        self.used_bytes = 0
        self.position = 0
        """The index of the next instruction."""
        self.observed_types: dict[ir.Value, tuple[Any, Any]] = {}
        """The runtime's own dtype and shape of every tensor, which outlive its data."""
        self._arguments = create_main_frame(program, feeds).arguments
        self._values = ValueStore(program, {})
        self._values.update(self._arguments)
        self._computed_values: set[ir.Value] = set()  # also the evicted ones
        self._kernels: dict[int, Kernel] = {}
        self._sizes: OrderedDict[ir.Value, int] = OrderedDict()  # least recently used first
        self._static_qparams: dict[ir.Value, QuantizationParams] = {}
        self._override_loaders: dict[ir.Value, Callable[[], Any]] = {}

    def __getitem__(self, value: ir.Value) -> Any:
        """A tensor as a NumPy array. The caller must not mutate it."""
        return self.program.runtime.to_numpy(self.get_native_tensor(value))

    def get_array(self, value: ir.Value) -> Any:
        """Like `cache[value]`, but a large tensor stays on its device, as a `DeviceArray`."""
        return self.program.runtime.to_array(self.get_native_tensor(value))

    def add_arguments(self, arguments: Mapping[ir.Value, Any]) -> None:
        """Provide the inputs of a frame in the runtime's own type, before any op runs."""
        self._arguments.update(arguments)
        self._values.update(arguments)

    def replace_kernel(self, instruction: Instruction, kernel: Kernel) -> None:
        """Run `instruction` with `kernel` in this run, before any op runs."""
        self._kernels[instruction.index] = kernel

    def get_native_tensors(self, values: list[ir.Value]) -> list[Any]:
        """Several tensors in the runtime's own type. Their common ancestors run once."""
        self._rematerialize_values(values)
        return [self._values[value] for value in values]

    def get_native_tensor(self, value: ir.Value) -> Any:
        """A tensor in the runtime's own type."""
        self._rematerialize_values([value])
        return self._values[value]

    def get_qparams(self, value: ir.Value) -> QuantizationParams | None:
        """The scale and zero point of `value` in this run, or None if it is not quantized."""
        if value in self._static_qparams:
            return self._static_qparams[value]
        qparams = self.program.quantization_table.qparams_by_value.get(value)
        if qparams is None:
            return None
        resolved_qparams = qparams.resolve_params(self.__getitem__)
        if qparams.is_stored:
            self._static_qparams[value] = resolved_qparams
        return resolved_qparams

    def get_dequantized(self, value: ir.Value) -> Any:
        """Like `get_array`, and dequantized if the tensor is quantized."""
        data = self.get_array(value)
        qparams = self.get_qparams(value)
        if qparams is None:
            return data
        try:
            return qparams.dequantize_array(to_host(data))
        except ValueError, IndexError, ZeroDivisionError:
            raise GraphlabError(
                f"{self.program.name}: tensor {value.name!r} of shape {list(data.shape)} has a "
                f"wrong axis or a wrong number of scales ({qparams}). Quantise the model again."
            ) from None

    def seek_to_producer(self, value: ir.Value) -> None:
        """If `value` is not cached, set `position` to its producer's index.

        Eviction then keeps the tensors that are live there. This is for callers that do not step.
        """
        if value in self.program.producer and value not in self._values:
            self.position = self.program.producer[value].index

    def execute_next_instruction(self, reuse: bool = True) -> Instruction:
        """Run the instruction at `position`. With `reuse`, skip it if its outputs are cached."""
        instruction = self.program.instructions[self.position]
        if not (reuse and self._has_outputs(instruction)):
            self._rematerialize_values(instruction.inputs)
            self._execute_instructions([instruction], set(instruction.outputs))
        self.position += 1
        return instruction

    def override_value(self, value: ir.Value, load_replacement: Callable[[], Any]) -> None:
        """Replace the data of `value`. `load_replacement` is called again after an eviction."""
        self._override_loaders[value] = load_replacement
        self._invalidate_qparams(value)
        self._store_override(value)

    def remove_override(self, value: ir.Value) -> None:
        """Undo `override_value`."""
        if self._override_loaders.pop(value, None) is None:
            return
        self._evict_value(value)
        self._invalidate_qparams(value)
        if value in self._arguments:
            self._values[value] = self._arguments[value]

    def invalidate_dependents(self, value: ir.Value) -> set[ir.Value]:
        """Evict every value that was computed from `value`, and return them."""
        dependents: set[ir.Value] = set()
        pending_values = [value]
        while pending_values:
            for consumer in self.program.consumers.get(pending_values.pop(), ()):
                computed_outputs = self._computed_values.intersection(consumer.outputs)
                self._computed_values -= computed_outputs
                pending_values += computed_outputs
                dependents |= computed_outputs
        for dependent in dependents:
            self._evict_value(dependent)
        return dependents

    def _has_outputs(self, instruction: Instruction) -> bool:
        outputs = instruction.outputs
        return bool(outputs) and all(value in self._values for value in outputs)

    def _invalidate_qparams(self, changed_value: ir.Value) -> None:
        """A stored tensor may be the scale or the zero point of any quantized tensor."""
        if changed_value not in self.program.producer:
            self._static_qparams.clear()

    def _rematerialize_values(self, requested_values: list[ir.Value]) -> None:
        """Compute the evicted ones among `requested_values` from their nearest cached ancestors."""
        instructions: set[Instruction] = set()
        pending_values = list(requested_values)
        while pending_values:
            value = pending_values.pop()
            if value in self._sizes:
                self._sizes.move_to_end(value)
            elif value in self._override_loaders and value not in self._values:
                self._store_override(value)
            elif (producer := self.program.producer.get(value)) and producer not in instructions:
                instructions.add(producer)
                pending_values += producer.inputs
        if instructions:
            ordered_instructions = sorted(instructions, key=lambda instruction: instruction.index)
            self._execute_instructions(ordered_instructions, set(requested_values))

    def _execute_instructions(
        self, instructions: list[Instruction], requested_values: set[ir.Value]
    ) -> None:
        if self._kernels:
            instructions = [self._apply_kernel_replacement(item) for item in instructions]
        last_reads = {}
        for instruction in instructions:
            last_reads.update(dict.fromkeys(instruction.inputs, instruction.index))
        for instruction in self.program.execute_instructions(
            self._values, instructions, free=False
        ):
            for value in (*instruction.inputs, *instruction.outputs):
                data = self._values[value]
                self.observed_types[value] = (
                    getattr(data, "dtype", None),
                    getattr(data, "shape", ()),
                )
            self._computed_values.update(instruction.outputs)
            for value in instruction.outputs:
                if value in self._override_loaders:
                    self._store_override(value)
                else:
                    self._store_value(value, self._values[value])
            if self.used_bytes > self.budget_bytes:
                self._evict_to_budget(requested_values, last_reads, instruction.index)

    def _apply_kernel_replacement(self, instruction: Instruction) -> Instruction:
        kernel = self._kernels.get(instruction.index)
        return instruction if kernel is None else dataclasses.replace(instruction, kernel=kernel)

    def _evict_to_budget(
        self,
        requested_values: Container[ir.Value],
        last_reads: Mapping[ir.Value, int],
        current_index: int,
    ) -> None:
        """`last_reads` has the last instruction of the current batch that reads each value."""
        excess_bytes = self.used_bytes - self.budget_bytes
        evictable_values = []
        for value, size in self._sizes.items():
            if excess_bytes <= 0:
                break
            is_needed = value in requested_values or last_reads.get(value, -1) > current_index
            if is_needed or self._is_live(value) or value in self.program.aliased_values:
                continue
            evictable_values.append(value)
            excess_bytes -= size
        for value in evictable_values:
            self._evict_value(value)

    def _is_live(self, value: ir.Value) -> bool:
        program = self.program
        return program.producer[value].index <= self.position <= program.last_use_index[value]

    def _store_override(self, value: ir.Value) -> None:
        replacement = self._override_loaders[value]()
        self._store_value(value, self.program.runtime.from_array(replacement, value))

    def _store_value(self, value: ir.Value, data: Any) -> None:
        self._evict_value(value)
        self._values[value] = data
        if value in self.program.producer:
            size = count_bytes(data)
            self._sizes[value] = size
            self.used_bytes += size

    def _evict_value(self, value: ir.Value) -> None:
        self._values.pop(value, None)
        self.used_bytes -= self._sizes.pop(value, 0)


def count_bytes(data: Any) -> int:
    """The size of a tensor or of a list of tensors, in any runtime's type."""
    if isinstance(data, list):
        return sum(map(count_bytes, data))
    if getattr(data, "is_sparse", False):  # reading `nbytes` of a sparse tensor raises
        return 0
    return getattr(data, "nbytes", 0)
