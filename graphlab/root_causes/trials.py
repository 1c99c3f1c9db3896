"""Run a slice with edits. Only the edited ops and those after them run again."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.execution.program import Instruction
from graphlab.model.graph import create_weight, get_output_values, get_stored_tensor
from graphlab.model.traits import Category
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.rewriting.pass_types import MatchFailure, require
from graphlab.root_causes.budget import KERNEL_CREATION_COST, TRIAL_COST, Budget, estimate_op_cost
from graphlab.root_causes.edits import OpEdit, merge_edits
from graphlab.root_causes.expressions import Expression, NamedTensor, OpInput
from graphlab.root_causes.primitives import evaluate_expression
from graphlab.root_causes.statements import MAX_QUOTED_ELEMENTS

_MAX_SIZE_GROWTH = 8
"""The factor by which an edit may change a size or a step. More could exhaust the memory."""
_ALLOCATING_CATEGORIES = (Category.CONSTANT, Category.RESAMPLING, Category.COPY)
_UNTYPED_VALUE = ir.Value()

type ValueLoader = Callable[[ir.Value], Any]
"""Returns the data of a tensor, in the runtime's own type."""


class LazyValues(dict[ir.Value, Any]):
    def __init__(self, load_value: ValueLoader) -> None:
        super().__init__()
        self._load_value = load_value

    def __missing__(self, value: ir.Value) -> Any:
        self[value] = self._load_value(value)
        return self[value]


class SliceRunner:
    """A slice on one set of inputs, which `load_value` provides."""

    def __init__(
        self, backward_slice: BackwardSlice, catalog: OpCatalog, load_value: ValueLoader
    ) -> None:
        """Raises GraphlabError if the slice fails without any edit."""
        self.slice = backward_slice
        self.program = backward_slice.cache.program
        self._catalog = catalog
        baseline = self._baseline = LazyValues(load_value)
        to_numpy = self.program.runtime.to_numpy
        self._arrays = LazyValues(lambda value: to_numpy(baseline[value]))
        self._costs: dict[Instruction, float] = {}
        instructions = backward_slice.instructions
        for item in self.program.execute_instructions(self._baseline, instructions, free=False):
            inputs = [self._baseline[value] for value in item.inputs]
            outputs = [self._baseline[value] for value in item.outputs]
            traits = backward_slice.get_traits(item.node)
            self._costs[item] = estimate_op_cost(traits, inputs, outputs)
        self.cost = sum(self._costs.values())

    def get_array(self, value: ir.Value) -> Any:
        """Return the data of `value` without any edit. It is an array if `value` is a tensor."""
        return self._arrays[value]

    def run_edits(self, edits: Iterable[OpEdit], budget: Budget) -> np.ndarray | None:
        """Return the slice's result after `edits`, dequantized, or None if an op fails."""
        try:
            return self._read_result(self._compute_values(edits, budget))
        except Exception:  # most edits are invalid, and each runtime has its own error classes
            return None

    def collect_arrays(
        self, edits: Iterable[OpEdit], values: Iterable[ir.Value], budget: Budget
    ) -> dict[ir.Value, np.ndarray]:
        """Return the data of `values` after `edits`, which are known to run."""
        data = self._compute_values(edits, budget)
        return {value: self.program.runtime.to_numpy(data[value]) for value in values}

    def _compute_values(self, edits: Iterable[OpEdit], budget: Budget) -> LazyValues:
        budget.add_cost(TRIAL_COST)
        edits_by_name = {edit.op_name: edit for edit in merge_edits(edits)}
        values = LazyValues(self._baseline.__getitem__)
        changed_values: set[ir.Value] = set()
        for instruction in self.slice.instructions:
            edit = edits_by_name.get(str(instruction.node.name))
            if edit is None and changed_values.isdisjoint(instruction.inputs):
                continue
            budget.add_cost(self._costs[instruction])
            outputs = self._run_op(instruction, edit, values, budget)
            values.update(zip(instruction.outputs, outputs, strict=False))
            changed_values.update(instruction.outputs)
        return values

    def _read_result(self, values: LazyValues) -> np.ndarray | None:
        result = self.slice.result
        array = metrics.to_array(self.program.runtime.to_numpy(values[result]))
        qparams = self.slice.cache.get_qparams(result)
        return qparams.dequantize_array(array) if qparams and array is not None else array

    def _run_op(
        self, instruction: Instruction, edit: OpEdit | None, values: LazyValues, budget: Budget
    ) -> Sequence[Any]:
        arguments = [values[value] for value in instruction.inputs]
        if edit is None:
            return self._call_kernel(instruction, arguments, budget)
        node = instruction.node
        runtime = self.program.runtime
        # The arguments omit the inputs that are None, and may have implicit ones at the end.
        indices = [index for index, value in enumerate(node.inputs) if value is not None]
        own_outputs: list[Any] = []

        def read_leaf(leaf: Expression) -> np.ndarray:
            if isinstance(leaf, OpInput):
                return runtime.to_numpy(arguments[indices.index(leaf.index)])
            if isinstance(leaf, NamedTensor):
                return runtime.to_numpy(values[self.program.values_by_name[leaf.name]])
            return runtime.to_numpy(own_outputs[edit.output_index])

        def evaluate(expression: Expression) -> Any:
            array = evaluate_expression(expression, read_leaf)
            return runtime.from_numpy(np.asarray(array, order="C"), _UNTYPED_VALUE)

        if edit.needs_op(node):
            new_arguments = list(arguments)
            for index, expression in sorted(edit.inputs.items(), reverse=True):
                replacement = [] if expression is None else [evaluate(expression)]
                position = indices.index(index)
                new_arguments[position : position + 1] = replacement
            own_outputs += self._call_edited_kernel(instruction, edit, new_arguments, budget)
        if edit.result is None:
            return own_outputs
        outputs = own_outputs or [None] * len(instruction.outputs)
        outputs[edit.output_index] = evaluate(edit.result)
        if self.slice.get_traits(node).is_in_place:  # the later outputs are its aliases
            return [outputs[0]] * len(outputs)
        return outputs

    def _call_edited_kernel(
        self, instruction: Instruction, edit: OpEdit, arguments: list[Any], budget: Budget
    ) -> Sequence[Any]:
        if not (edit.attributes or edit.op_type or None in edit.inputs.values()):
            return self._call_kernel(instruction, arguments, budget)
        require(not _has_unchecked_shapes(instruction.node), "the kernel may crash")
        budget.add_cost(KERNEL_CREATION_COST)
        kernel = self.program.runtime.create_kernel(self._create_edited_op(instruction.node, edit))
        return kernel(*arguments)

    def _call_kernel(
        self, instruction: Instruction, arguments: list[Any], budget: Budget
    ) -> Sequence[Any]:
        old_arguments = [self._baseline[value] for value in instruction.inputs]
        if self.slice.get_traits(instruction.node).category in _ALLOCATING_CATEGORIES:
            to_numpy = self.program.runtime.to_numpy
            for old_data, data in zip(old_arguments, arguments, strict=True):
                if data is not old_data:
                    _require_similar_sizes(to_numpy(old_data), to_numpy(data))
        if _has_unchecked_shapes(instruction.node):
            require(_list_shapes(arguments) == _list_shapes(old_arguments), "the kernel may crash")
        if _list_dtypes(arguments) != _list_dtypes(old_arguments):
            # A kernel may be specialized to the dtypes of its first call.
            budget.add_cost(KERNEL_CREATION_COST)
            kernel = self.program.runtime.create_kernel(instruction.node)
            instruction = dataclasses.replace(instruction, kernel=kernel)
        return instruction.kernel(*arguments)

    def _create_edited_op(self, node: ir.Node, edit: OpEdit) -> ir.Node:
        """Return a copy that is connected to no value of the model, which must not change."""
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(node.inputs):
            is_omitted = value is None or (index in edit.inputs and edit.inputs[index] is None)
            inputs.append(None if is_omitted or value is None else create_placeholder(value))
        try:
            edited_node = edit.create_op(self._catalog, node, inputs)
        finally:
            self._catalog.context.pending_nodes.clear()
        for output, old_output in zip(edited_node.outputs, node.outputs, strict=False):
            output.name = old_output.name
        if len(get_output_values(edited_node)) != len(get_output_values(node)):
            raise MatchFailure("the edited op has other outputs")
        return edited_node


def create_placeholder(value: ir.Value) -> ir.Value:
    """Return a value with the name, type and stored data of `value`, outside any graph."""
    tensor = get_stored_tensor(value)
    if tensor is None:
        placeholder = ir.Value(name=value.name, type=value.type, shape=value.shape)
    else:
        placeholder = create_weight(value.name, tensor)
    placeholder.meta.update(value.meta)
    return placeholder


def _has_unchecked_shapes(node: ir.Node) -> bool:
    """PyTorch's fused recurrent kernels write out of bounds if weights and options disagree."""
    return "has_biases" in node.attributes


def _list_shapes(arguments: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(data, "shape", ())) for data in arguments]


def _list_dtypes(arguments: Sequence[Any]) -> list[Any]:
    return [getattr(data, "dtype", None) for data in arguments]


def _require_similar_sizes(old_data: Any, data: Any) -> None:
    """Decline a small tensor, which may hold sizes, scales or a step, that has changed by much."""
    if not isinstance(data, np.ndarray) or not 0 < data.size <= MAX_QUOTED_ELEMENTS:
        return
    old_magnitudes = np.abs(np.asarray(old_data, float))
    magnitudes = np.abs(data.astype(float))
    max_volume = _MAX_SIZE_GROWTH * np.prod(old_magnitudes + 1)
    require(np.prod(magnitudes + 1) <= max_volume, "the output may be too large")
    if data.size == 1 and magnitudes.any():
        require(_MAX_SIZE_GROWTH * magnitudes.max() >= min(old_magnitudes.max(), 1), "a small step")
