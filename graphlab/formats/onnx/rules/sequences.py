"""Replace the ops that read a sequence of known length by ops on its elements."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import AXES_INPUT_OPSET, OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import MAX_SHAPE_TENSOR_SIZE
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import MatchFailure, RuleResult, require, rule

_SOURCE_OPS = ("SequenceEmpty", "SequenceConstruct", "SplitToSequence")
_UPDATE_OPS = ("SequenceInsert", "SequenceErase", "Identity")


@rule("SequenceAt", "SequenceLength", "ConcatFromSequence")
def merge_sequences(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Exporters write a Python list as a sequence. If its elements are known, it is not needed.

    SequenceAt(SplitToSequence(x), i) = Split(x)[i]
    SequenceAt(SequenceConstruct(a, b), 1) = b
    ConcatFromSequence(SequenceInsert(SequenceConstruct(a), b)) = Concat(a, b)
    """
    sequence = node.inputs[0]
    if node.op_type == "SequenceAt":
        return _get_element(sequence, context.scalar(node.inputs[1]), context)
    elements = find_sequence_elements(sequence, context)
    if node.op_type == "SequenceLength":
        return np.int64(len(elements))
    require(elements, "the sequence is empty")
    axis = node.attributes.get_int("axis", 0)
    if node.attributes.get_int("new_axis"):
        elements = [context.create_unsqueeze(element, [axis]) for element in elements]
    return context.op("Concat", *elements, axis=axis)


def find_sequence_elements(sequence: ir.Value | None, context: OnnxContext) -> list[ir.Value]:
    """The tensors in `sequence`. Declines if their number or order is known only at run time."""
    updates = []
    while context.is_produced_by(sequence, *_UPDATE_OPS):
        updates.append(context.producer(sequence, *_UPDATE_OPS, shared=True))
        sequence = updates[-1].inputs[0]
    source = context.producer(sequence, *_SOURCE_OPS, shared=True)
    if source.op_type == "SplitToSequence":
        elements = _split_tensor(source, context)
    else:
        elements = [value for value in source.inputs if value is not None]
    for update in reversed(updates):
        _apply_update(update, elements, context)
    return elements


def _get_element(sequence: ir.Value | None, index: int, context: OnnxContext) -> ir.Value:
    if context.is_produced_by(sequence, "SplitToSequence"):
        split = context.producer(sequence, "SplitToSequence", shared=True)
        if _is_unbinding(split):  # this holds for a dynamic length too
            axis = split.attributes.get_int("axis", 0)
            return context.op("Gather", split.inputs[0], np.int64(index), axis=axis)
    elements = find_sequence_elements(sequence, context)
    require(-len(elements) <= index < len(elements), "the sequence is too short")
    return elements[index]


def _apply_update(update: ir.Node, elements: list[ir.Value], context: OnnxContext) -> None:
    length = len(elements)
    if update.op_type == "SequenceInsert":
        (index,) = context.setting(update, "position", 2) or [length]
        require(-length <= index <= length, "the sequence is too short")
        elements[index:index] = filter(None, update.inputs[1:2])
    elif update.op_type == "SequenceErase":
        (index,) = context.setting(update, "position", 1) or [-1]
        require(-length <= index < length, "the sequence is too short")
        del elements[index]


def _is_unbinding(split: ir.Node) -> bool:
    """Whether a SplitToSequence removes its axis."""
    return get_optional_input(split, 1) is None and not split.attributes.get_int("keepdims", 1)


def _split_tensor(split: ir.Node, context: OnnxContext) -> list[ir.Value]:
    """The parts of a SplitToSequence, as the outputs of new ops."""
    x = split.inputs[0]
    axis = split.attributes.get_int("axis", 0)
    sizes = _compute_split_sizes(x, get_optional_input(split, 1), axis, context)
    if _is_unbinding(split):
        return [context.op("Gather", x, np.int64(index), axis=axis) for index in range(len(sizes))]
    if context.opset < AXES_INPUT_OPSET:
        return context.ops("Split", len(sizes), x, axis=axis, split=sizes.tolist())
    return context.ops("Split", len(sizes), x, sizes.astype(np.int64), axis=axis)


def _compute_split_sizes(
    x: ir.Value | None, split: ir.Value | None, axis: int, context: OnnxContext
) -> np.ndarray:
    """The size of each part of a SplitToSequence, whose `split` is a list or one chunk size."""
    sizes = np.array(1) if split is None else context.array(split)
    if sizes.ndim > 0:
        return sizes
    chunk_size = int(sizes)
    axis_size = context.shape(x)[axis]
    if not isinstance(axis_size, int) or not 0 < axis_size <= MAX_SHAPE_TENSOR_SIZE * chunk_size:
        raise MatchFailure("the parts are many, or their number is open")
    return np.diff([*range(0, axis_size, chunk_size), axis_size])
