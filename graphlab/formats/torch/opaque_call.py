"""The function of an opaque op: one call of a submodule's `forward`, on other tensors."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from graphlab.errors import FailureCause, RunError
from graphlab.formats.torch import aliasing, private_api
from graphlab.formats.torch.module_state import has_equal_elements, is_dense_tensor
from graphlab.formats.torch.object_graphs import explore_objects
from graphlab.formats.torch.tracing import TRACING_LOCK
from graphlab.formats.torch.uninitialized_memory import PoisonMode, poison_storage
from graphlab.model.timers import OpTimer

_REMEDY = "Load the module again with these inputs."
_HOST_VALUE_TYPES = (int, float, complex, str, np.generic, np.ndarray)


class Invocation(NamedTuple):
    """A module, and the arguments of its `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: torch.nn.Module
    """It is last, so that the op's inputs start with the arguments."""

    def call_forward(self) -> Any:
        """The module's hooks do not run, since they are traced like any other code."""
        return self.module.forward(*self.args, **self.kwargs)

    def list_outputs(self, result: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors in `result`, and then those that the call has added to an argument."""
        outputs = explore_objects(result).tensors
        known_ids = set(map(id, (*inputs, *outputs)))
        argument_tensors = explore_objects((self.args, self.kwargs)).tensors
        return outputs + [tensor for tensor in argument_tensors if id(tensor) not in known_ids]


class InputSlot(NamedTuple):
    placeholder: torch.Tensor
    """A meta tensor with the dtype, the shape and the strides that the user's code was given."""
    device: torch.device
    is_parameter: bool
    is_argument: bool
    """Whether the caller passes it. Otherwise the module holds it."""


@dataclass(eq=False)
class OpaqueCall:
    """Each call runs on a new copy of the module and its arguments, so it leaves no state.

    A kernel that takes pointers trusts its sizes and strides, so it gets only the recorded ones.
    """

    template: Invocation
    """It has placeholders in place of the op's inputs."""
    shared_objects: list[Any]
    slots: list[InputSlot]
    result_summary: list[Any] = field(default_factory=list)
    """From `summarize_result`. The Python code after the call may depend on it."""
    mutated_indices: list[int] = field(default_factory=list)
    """The inputs that the call writes to."""
    scratch_indices: list[int] = field(default_factory=list)
    """Those of `mutated_indices` whose previous values do not affect the outputs."""
    machine_epsilon: float = 0.0
    """The relative spacing of the numbers inside, if that is coarser than float32's."""

    @classmethod
    def from_invocation(cls, invocation: Invocation) -> tuple[OpaqueCall, list[torch.Tensor]]:
        """Capture `invocation` before it runs. Also returns the tensors that become inputs."""
        objects = explore_objects(invocation)
        argument_ids = set(map(id, explore_objects((invocation.args, invocation.kwargs)).tensors))
        inputs = list(filter(is_plain_tensor, objects.tensors))
        shared_objects = objects.shared_objects
        shared_objects += [tensor for tensor in objects.tensors if not is_plain_tensor(tensor)]
        memo = {id(item): item for item in shared_objects}
        slots = []
        for tensor in inputs:
            placeholder = _allocate_like(tensor, torch.device("meta"))
            vars(placeholder).update(vars(tensor))
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            slots.append(
                InputSlot(placeholder, tensor.device, is_parameter, id(tensor) in argument_ids)
            )
            memo[id(tensor)] = placeholder
        return cls(copy.deepcopy(invocation, memo), shared_objects, slots), inputs

    def create_schema(self, includes_scratch: bool) -> torch.FunctionSchema:
        """A schema that declares the mutated inputs, as that of an in-place op does."""
        excluded_indices = [] if includes_scratch else self.scratch_indices
        return _parse_schema(len(self.slots), frozenset(self.mutated_indices) - {*excluded_indices})

    def run_op(
        self, output_device: torch.device, timer: OpTimer | None, *inputs: torch.Tensor
    ) -> list[torch.Tensor]:
        """Run the user's code on its own device, and mutate the inputs in `mutated_indices`.

        Raises:
            RunError: The inputs or the results are not of the recorded types.
        """
        with torch.inference_mode():
            tensors = self.copy_inputs(inputs)
            outputs, summary = self.run_forward(tensors, timer)
            if summary != self.result_summary:
                raise RunError(
                    f"It gives {summary}, but gave {self.result_summary} when it was recorded, "
                    f"so the code after it may take another path. {_REMEDY}",
                    FailureCause.RECORDED_PATH,
                )
            self._write_mutations(inputs, tensors)
            return [output.to(output_device) for output in outputs]

    def copy_inputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`inputs` in the recorded layouts. Only a parameter that is not written stays shared."""
        tensors = []
        copied_indices = []
        for index, (tensor, slot) in enumerate(zip(inputs, self.slots, strict=True)):
            _check_type(index, tensor, slot.placeholder)
            if tensor.stride() != slot.placeholder.stride() or tensor.device != slot.device:
                tensor = _convert_layout(tensor, slot)
            elif not slot.is_parameter or index in self.mutated_indices:
                copied_indices.append(index)
            tensors.append(tensor.detach())
        return aliasing.copy_mutated_storages(tensors, copied_indices)

    def run_forward(
        self, tensors: Sequence[torch.Tensor], timer: OpTimer | None = None
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs for `tensors` from `copy_inputs`, and the summary of the result."""
        memo = {id(item): item for item in self.shared_objects}
        for tensor, slot in zip(tensors, self.slots, strict=True):
            vars(tensor).update(vars(slot.placeholder))
            memo[id(slot.placeholder)] = tensor
        with TRACING_LOCK:
            invocation = copy.deepcopy(self.template, memo)
            # Poisoning launches kernels, which a profile must not count.
            with timer or PoisonMode():
                result = invocation.call_forward()
            outputs = invocation.list_outputs(result, tensors)
            # An output may be a buffer of the kernel's own, which its next call overwrites.
            return [output.clone() for output in outputs], summarize_result(result, outputs)

    def _write_mutations(
        self, inputs: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]
    ) -> None:
        for index, (original, tensor) in enumerate(zip(inputs, tensors, strict=True)):
            slot = self.slots[index]
            if index in self.mutated_indices:
                original.copy_(tensor)
            elif slot.is_argument and not has_equal_elements(original, tensor.to(original.device)):
                raise RunError(
                    f"It overwrites its input {index}, which it did not when it was recorded. "
                    f"{_REMEDY}",
                    FailureCause.RECORDED_PATH,
                )


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is described by its storage, its dtype, its shape and its strides."""
    return is_dense_tensor(tensor) and not (tensor.is_quantized or tensor.is_nested)


def summarize_result(result: Any, outputs: Sequence[torch.Tensor]) -> list[Any]:
    """The type of each of `outputs`, and the text of each number and array in `result`."""
    leaves = private_api.get_tree_leaves(result)
    host_leaves = [leaf for leaf in leaves if isinstance(leaf, _HOST_VALUE_TYPES)]
    return [*map(_format_type, outputs), *(repr(np.asarray(leaf).tolist()) for leaf in host_leaves)]


@functools.cache
def _parse_schema(input_count: int, mutated_indices: frozenset[int]) -> torch.FunctionSchema:
    parameters = []
    for index in range(input_count):
        annotation = f"(storage_{index}!)" if index in mutated_indices else ""
        parameters.append(f"Tensor{annotation} input_{index}")
    return private_api.parse_op_schema(f"opaque::call({', '.join(parameters)}) -> Tensor[]")


def _format_type(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _check_type(index: int, tensor: torch.Tensor, placeholder: torch.Tensor) -> None:
    if tensor.dtype != placeholder.dtype or tensor.shape != placeholder.shape:
        raise RunError(
            f"Its input {index} is {_format_type(tensor)}, but its code was recorded with "
            f"{_format_type(placeholder)}. {_REMEDY}",
            FailureCause.RECORDED_PATH,
        )


def _allocate_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _convert_layout(tensor: torch.Tensor, slot: InputSlot) -> torch.Tensor:
    """A copy of `tensor` with the strides and on the device of `slot`."""
    converted = poison_storage(_allocate_like(slot.placeholder, slot.device))
    # An expanded axis has one element in memory, and PyTorch refuses to write it many times.
    region = tuple(slice(None if stride else 1) for stride in converted.stride())
    converted[region].copy_(tensor[region])
    return converted
