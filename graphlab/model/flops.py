"""FLOP formulas that several dialects share.

A multiply-add counts as two operations. As in `torch.utils.flop_counter`, a layer's own bias
counts as none.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

StaticShape = tuple[int, ...]

FLOPS_PER_MULTIPLY_ADD = 2


class OpShapes(NamedTuple):
    """What a formula is computed from. An omitted optional input has the shape ()."""

    node: ir.Node
    inputs: Sequence[StaticShape]
    outputs: Sequence[StaticShape]
    weights: Sequence[StaticShape]
    """The shapes at `OpTraits.weight_inputs`."""
    attributes: Mapping[str, Any]

    @property
    def input_size(self) -> int:
        """The element count of the first input."""
        return math.prod(self.inputs[0])

    @property
    def output_size(self) -> int:
        """The element count of the first output."""
        return math.prod(self.outputs[0])


FlopFormula = Callable[[OpShapes], int]


def count_no_flops(op: OpShapes) -> int:
    """The op moves or generates data, with no arithmetic."""
    return 0


def count_elementwise_flops(op: OpShapes) -> int:
    """One operation per element of the output, or of the first input if the op reduces it."""
    shapes = [*op.inputs[:1], *op.outputs]
    return max(map(math.prod, shapes), default=0)


def make_elementwise_formula(flops_per_element: int) -> FlopFormula:
    """Return the formula of an op that takes `flops_per_element` operations per element."""
    return lambda op: flops_per_element * count_elementwise_flops(op)


def count_conv_flops(op: OpShapes) -> int:
    """Each output element is a dot product with one filter. The weight is [filters, ...]."""
    filter_size = math.prod(op.weights[0][1:])
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * filter_size


def count_conv_transpose_flops(op: OpShapes) -> int:
    """Each input element is multiplied by one filter. The weight is [input channels, ...]."""
    filter_size = math.prod(op.weights[0][1:])
    return FLOPS_PER_MULTIPLY_ADD * op.input_size * filter_size


def count_matmul_flops(op: OpShapes) -> int:
    """Each output element is a dot product along the last axis of the first input."""
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * op.inputs[0][-1]


def count_gemm_flops(op: OpShapes) -> int:
    """Each element of the first input, transposed or not, is multiplied once per output column."""
    return FLOPS_PER_MULTIPLY_ADD * op.input_size * op.outputs[0][-1]


def count_einsum_flops(op: OpShapes) -> int:
    """One multiply-add for each combination of the indices in the `equation` attribute."""
    input_terms, _, _ = op.attributes["equation"].replace(" ", "").partition("->")
    extents: dict[str | int, int] = {}
    for term, shape in zip(input_terms.split(","), op.inputs, strict=True):
        before, _, after = term.partition("...")
        # The axes of an ellipsis broadcast from the right, so negative indices identify them.
        ellipsis_axes = range(len(before) + len(after) - len(shape), 0)
        labels: list[str | int] = [*before, *ellipsis_axes, *after]
        extents.update(zip(labels, shape, strict=True))
    return FLOPS_PER_MULTIPLY_ADD * math.prod(extents.values())


def count_attention_flops(op: OpShapes) -> int:
    """Each query is multiplied by every key, and each row of scores by every value."""
    key_count = op.inputs[1][-2]
    return FLOPS_PER_MULTIPLY_ADD * (op.input_size + op.output_size) * key_count


def count_projected_attention_flops(
    op: OpShapes, operands: Sequence[StaticShape], sequence_axis: int
) -> int:
    """Four linear layers of width `embed_dim`, and the two products of attention between them.

    `operands` are the shapes of the query, the key and the value. The last one stands for any
    that are omitted, as in self-attention.
    """
    query, key, value = [*operands, operands[-1], operands[-1]][:3]
    width = op.attributes["embed_dim"]
    projected_size = math.prod(query) + math.prod(key) + math.prod(value) + op.output_size
    score_count = math.prod(query[:-1]) * key[sequence_axis]
    return FLOPS_PER_MULTIPLY_ADD * width * (projected_size + 2 * score_count)


def count_recurrent_flops(op: OpShapes) -> int:
    """Every weight matrix is applied once for each step of each sequence."""
    step_count = math.prod(op.inputs[0][:-1])
    matrix_size = sum(math.prod(shape) for shape in op.weights if len(shape) > 1)
    return FLOPS_PER_MULTIPLY_ADD * step_count * matrix_size


def make_pooling_formula(kernel_attribute: str) -> FlopFormula:
    """Return the formula of a pooling that lists its window's sizes in `kernel_attribute`."""
    return lambda op: op.output_size * math.prod(op.attributes[kernel_attribute])
