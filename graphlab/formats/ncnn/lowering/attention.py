"""Rules for attention."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.views import MATRIX_VIEW, Shape
from graphlab.formats.onnx.kernels import RESHAPE_OPS
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.rules.cleanup import get_permutation, parse_slice_ranges
from graphlab.formats.onnx.rules.linear import split_constant_operand
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.rewriting.pass_types import MatchFailure, require, rule

_DATA_MOVEMENT_OPS = (*RESHAPE_OPS, "Transpose", "Slice", "Gather", "Split")
_SCALING_OPS = ("Mul", "Div")
_PROBE_TOKEN_COUNT = 101
"""Stands for a dynamic token count. It is prime, so a Reshape cannot split it by coincidence."""
_SPLIT_HEADS_RANK = 4
"""[batch, heads, tokens, features]"""
_UNLIMITED_WINDOW = -1


class _Chain(NamedTuple):
    """A sequence of ops that only move data or multiply it by constants."""

    source: ir.Value
    moved_values: list[ir.Value]
    """The outputs of the ops that move data, in execution order."""
    factor: float


class _Projection(NamedTuple):
    """The linear layer that computes Q, K or V."""

    linear: op_params.LinearMatch
    factor: float
    columns_by_head: np.ndarray
    """For each head, the columns of the layer's weight that it uses."""

    @property
    def input_width(self) -> int:
        return len(self.linear.weight)


@rule("Gemm", "MatMul", "Add")
def lower_attention(node: ir.Node, net: NetBuilder) -> Blob:
    """Linear(Softmax(scale Q Kᵀ) V), with linear layers for Q, K and V, is one MultiHeadAttention.

    Each exporter splits the heads with different reshapes. So those are not matched but executed,
    on a tensor that holds its own indices. That shows which weight columns each head uses.
    """
    output_linear = op_params.match_linear(node.outputs[0], net)
    merge_chain = _trace_chain(output_linear.x, net)
    probabilities, values = net.producer(merge_chain.source, "MatMul").inputs
    softmax = net.producer(_skip_nan_guard(probabilities, net), "Softmax", shared=True)
    score_chain = _trace_chain(softmax.inputs[0], net)
    is_canonical = (
        merge_chain.factor == 1
        and not score_chain.moved_values
        and op_params.parse_softmax_axis(softmax, net) == -1
    )
    require(is_canonical, "it is not standard attention")

    queries, keys = net.producer(score_chain.source, "MatMul").inputs
    query = _match_projection(queries, net)
    key = _match_projection(keys, net, is_transposed=True)
    value = _match_projection(values, net)
    head_count, head_width = query.columns_by_head.shape
    embed_dim = head_count * head_width
    has_equal_heads = (
        key.columns_by_head.shape == value.columns_by_head.shape == (head_count, head_width)
    )
    require(has_equal_heads and value.factor == 1, "its heads differ in number or size")
    _require_concatenated_heads(merge_chain, head_count, head_width, net)
    require(
        output_linear.weight.shape == (embed_dim, query.input_width),
        "its result is not as wide as its input",
    )

    weights: list[np.ndarray] = []
    for projection in (query, key, value):
        weights += _select_columns(projection.linear, projection.columns_by_head.ravel())
    weights += _select_columns(output_linear, np.arange(query.input_width))
    inputs = [projection.linear.x for projection in (query, key, value)]
    if len(set(inputs)) == 1:  # self-attention takes a single blob
        inputs = inputs[:1]
    output = net.emit_layer(
        "MultiHeadAttention",
        *(net.materialize_view(x, MATRIX_VIEW) for x in inputs),
        weights=weights,
        embed_dim=embed_dim,
        num_heads=head_count,
        scale=float(score_chain.factor * query.factor * key.factor),
        weight_data_size=weights[0].size,
        kdim=key.input_width,
        vdim=value.input_width,
    )
    return net.wrap_output(node, output, MATRIX_VIEW)


def _trace_chain(value: ir.Value | None, net: NetBuilder) -> _Chain:
    """The longest chain that ends in `value`."""
    moved_values: list[ir.Value] = []
    factor = 1.0
    while True:
        assert value is not None  # the first input of these ops is required
        node = value.producer()
        if node is None or node.domain or node.op_type not in _DATA_MOVEMENT_OPS + _SCALING_OPS:
            return _Chain(value, moved_values, factor)
        net.require_known_version(node)
        if node.op_type in _SCALING_OPS:
            value, constant = split_constant_operand(node, net)
            scalar = net.scalar(constant, beside=value)
            require(scalar != 0, "a factor is zero")
            factor *= scalar if node.op_type == "Mul" else 1 / scalar
        else:
            moved_values.insert(0, value)
            value = node.inputs[0]


def _skip_nan_guard(value: ir.Value | None, net: NetBuilder) -> ir.Value | None:
    """The input of Where(IsNaN(x), _, x), or else `value`.

    PyTorch adds this after the Softmax for fully masked rows. Without a mask it has no effect.
    """
    with contextlib.suppress(MatchFailure):
        condition, _, guarded_value = net.producer(value, "Where").inputs
        if net.producer(condition, "IsNaN").inputs[0] is guarded_value:
            return guarded_value
    return value


def _match_projection(
    value: ir.Value | None, net: NetBuilder, is_transposed: bool = False
) -> _Projection:
    chain = _trace_chain(value, net)
    linear = op_params.match_linear(chain.source, net)
    source_indices = _create_index_tensor(chain.source, net)
    indices = _replay_chain(chain, source_indices, net)
    if is_transposed:
        indices = indices.swapaxes(-1, -2)
    require(
        indices.ndim >= 2 and math.prod(indices.shape[:-3]) == 1,
        "it attends within several windows",
    )

    # Each head must take the same columns from every row of the linear layer's output.
    indices_by_head = indices.reshape(-1, *indices.shape[-2:])  # [heads, tokens, features]
    columns_by_head = indices_by_head[:, 0]
    column_count = linear.weight.shape[1]
    row_offsets = np.arange(0, source_indices.size, column_count)[:, None]
    is_aligned = (
        indices_by_head.shape[1] == len(row_offsets)
        and columns_by_head.max() < column_count
        and np.array_equal(indices_by_head, columns_by_head[:, None] + row_offsets)
    )
    require(is_aligned, "its heads do not see every token")
    return _Projection(linear, chain.factor, columns_by_head)


def _require_concatenated_heads(
    chain: _Chain, head_count: int, head_width: int, net: NetBuilder
) -> None:
    """`chain` must reorder [heads, tokens, features] to [tokens, heads * features]."""
    indices = _create_index_tensor(chain.source, net)
    expected = indices.reshape(head_count, -1, head_width).swapaxes(0, 1)
    actual = _replay_chain(chain, indices, net)
    require(np.array_equal(actual.ravel(), expected.ravel()), "its heads are not joined")


def _select_columns(
    linear: op_params.LinearMatch, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weight, transposed to ncnn's layout, and the bias of the outputs in `columns`."""
    is_identity = np.array_equal(columns, np.arange(linear.weight.shape[1]))
    selection = slice(None) if is_identity else columns  # a slice avoids a copy
    bias = np.zeros(columns.size) if linear.bias is None else linear.bias[selection]
    return linear.weight.T[selection], bias


def _create_index_tensor(value: ir.Value, net: NetBuilder) -> np.ndarray:
    """An array of the shape of `value`, in which each element is its own flat index."""
    shape = net.shape(value)
    dynamic_dims = [dim for dim in shape if isinstance(dim, str)]
    require(len(dynamic_dims) <= 1, "several of its sizes are dynamic")
    sizes = [_PROBE_TOKEN_COUNT if isinstance(dim, str) else dim for dim in shape]
    return np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)


def _replay_chain(chain: _Chain, array: np.ndarray, net: NetBuilder) -> np.ndarray:
    """Apply the data movement of `chain` to `array`."""
    for value in chain.moved_values:
        array = _replay_op(value, array, net)
    return array


def _replay_op(output: ir.Value, array: np.ndarray, net: NetBuilder) -> np.ndarray:
    """The data of `output`, if its producer's first input is `array`."""
    node = output.producer()
    assert node is not None
    output_shape = net.shape(output)
    if node.op_type == "Transpose":
        return array.transpose(get_permutation(node, net))
    if node.op_type == "Slice":
        ranges = parse_slice_ranges(node, net)
        _require_static_axes(node, list(ranges), net)
        slices = [slice(*ranges.get(axis, [None])) for axis in range(array.ndim)]
        return array[tuple(slices)]
    if node.op_type in RESHAPE_OPS:
        return _replay_reshape(array, output_shape)

    axis = node.attributes.get_int("axis", 0)
    _require_static_axes(node, [axis], net)
    if node.op_type == "Gather":
        return array.take(net.array(node.inputs[1]), axis)
    boundaries = np.cumsum(op_params.parse_split_sizes(node, net))
    return np.split(array, boundaries, axis)[output.index() or 0]


def _replay_reshape(array: np.ndarray, shape: Shape) -> np.ndarray:
    static_sizes = [dim for dim in shape if isinstance(dim, int)]
    dynamic_count = len(shape) - len(static_sizes)
    require(
        dynamic_count <= 1 and array.size % math.prod(static_sizes) == 0,
        "it splits the token axis",
    )
    return array.reshape([dim if isinstance(dim, int) else -1 for dim in shape])


def _require_static_axes(node: ir.Node, axes: list[int], net: NetBuilder) -> None:
    """The selection from a dynamic axis at one size would not hold at another."""
    sizes = [net.shape(node.inputs[0])[axis] for axis in axes]
    require(is_static(sizes), "it slices a dynamic axis")


@rule("Attention")
def lower_fused_attention(node: ir.Node, net: NetBuilder) -> Blob:
    """Softmax(scale Q Kᵀ) V on blobs of [heads, tokens, features] is the SDPA layer."""
    query, key, value, *optional_inputs = node.inputs
    attributes = node.attributes
    has_options = attributes.get_int("is_causal") or attributes.get_float("softcap")
    require(
        not any(optional_inputs) and not has_options and net.rank(query) == _SPLIT_HEADS_RANK,
        "it takes split heads, with no mask or cache",
    )
    for name in ("left_window_size", "right_window_size"):
        window_size = attributes.get_int(name, _UNLIMITED_WINDOW)
        require(window_size == _UNLIMITED_WINDOW, "it has no sliding window")

    axes = net.choose_channels_first_axes(query)
    blobs = [net.materialize_view(operand, axes) for operand in (query, key, value)]
    scale = attributes.get_float("scale", 0.0)  # ncnn reads 0 as 1 / sqrt(features)
    return net.wrap_output(node, net.emit_layer("SDPA", *blobs, scale=scale), axes)
