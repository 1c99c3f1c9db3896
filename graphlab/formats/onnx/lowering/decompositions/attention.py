"""The decomposition of Attention."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import is_unused
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_MASK_INDEX = 3
_PAST_KEY_INDEX = 4
_PAST_VALUE_INDEX = 5
_VALID_LENGTHS_INDEX = 6
_SCORES_OUTPUT_INDEX = 3
_MERGED_HEADS_RANK = 3
"""[batch, tokens, heads * features]"""
_TOKEN_AXIS = 2
_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_ZERO = np.float32(0)
_MINUS_INFINITY = np.float32(-np.inf)


@rule("Attention")
def decompose_attention(node: ir.Node, context: OnnxContext) -> list[ir.Value | None]:
    """Softmax(scale Q Kᵀ + mask) V. The keys and values follow those of the cache."""
    builder = OpBuilder(context)
    _require_supported_options(node)
    builder.require_float32(node.inputs[0])
    query, query_heads, head_width = _split_heads(node, 0, "q_num_heads", builder)
    key, key_heads, _ = _split_heads(node, 1, "kv_num_heads", builder)
    value, _, _ = _split_heads(node, 2, "kv_num_heads", builder)
    if past_key := get_optional_input(node, _PAST_KEY_INDEX):
        key = context.op("Concat", past_key, key, axis=_TOKEN_AXIS)
        value = context.op("Concat", node.inputs[_PAST_VALUE_INDEX], value, axis=_TOKEN_AXIS)
    present = [key, value]
    if key_heads != query_heads:
        head_indices = np.arange(query_heads) // (query_heads // key_heads)
        key, value = (builder.gather_axis(operand, 1, head_indices) for operand in present)

    scale = node.attributes.get_float("scale") or 1 / math.sqrt(head_width)
    scaled_query = context.op("Mul", query, np.float32(scale))
    scores = context.op("MatMul", scaled_query, builder.transpose_tensor(key, (0, 1, 3, 2)))
    if softcap := np.float32(node.attributes.get_float("softcap", 0.0)):
        scores = context.op("Mul", context.op("Tanh", context.op("Div", scores, softcap)), softcap)
    output = context.op("MatMul", _compute_probabilities(node, scores, builder), value)
    if context.rank(node.inputs[0]) == _MERGED_HEADS_RANK:
        token_major = builder.transpose_tensor(output, _SWAP_HEADS_AND_TOKENS)
        output = builder.reshape_tensor(token_major, [0, 0, -1])

    results: list[ir.Value | None] = [output]
    for graph_value, result in zip(node.outputs[1:], [*present, None], strict=False):
        results.append(None if is_unused(graph_value) else result)
    return results


def _require_supported_options(node: ir.Node) -> None:
    require(not get_optional_input(node, _VALID_LENGTHS_INDEX), "it has nonpad_kv_seqlen")
    require(all(map(is_unused, node.outputs[_SCORES_OUTPUT_INDEX:])), "its scores are used")
    for name in ("left_window_size", "right_window_size"):
        require(node.attributes.get_int(name, -1) == -1, "it has a sliding window")


def _split_heads(
    node: ir.Node, index: int, attribute_name: str, builder: OpBuilder
) -> tuple[ir.Value, int, int]:
    """An input as [batch, heads, tokens, features], with its numbers of heads and features."""
    x = node.inputs[index]
    shape = builder.context.shape(x)
    (width,) = builder.context.get_static_shape(x, len(shape) - 1)
    if len(shape) != _MERGED_HEADS_RANK:
        require(isinstance(shape[1], int), "its number of heads is dynamic")
        return builder.create_op("Identity", x), int(shape[1]), width
    head_count = node.attributes[attribute_name].value
    heads = builder.reshape_tensor(x, [0, 0, head_count, width // head_count])
    return builder.transpose_tensor(heads, _SWAP_HEADS_AND_TOKENS), head_count, width // head_count


def _compute_probabilities(node: ir.Node, scores: ir.Value, builder: OpBuilder) -> ir.Value:
    context = builder.context
    if node.attributes.get_int("is_causal"):
        scores = _add_boolean_mask(scores, _create_causal_mask(node, builder), context)
    mask = get_optional_input(node, _MASK_INDEX)
    if mask is None:
        return context.op("Softmax", scores, axis=-1)
    if context.dtype(mask) == np.bool_:
        scores = _add_boolean_mask(scores, mask, context)
    else:
        scores = context.op("Add", scores, mask)
    # A row in which every key is masked gives zeros.
    probabilities = context.op("Softmax", scores, axis=-1)
    return context.op("Where", context.op("IsNaN", probabilities), _ZERO, probabilities)


def _add_boolean_mask(scores: ir.Value, mask: ir.Value, context: OnnxContext) -> ir.Value:
    return context.op("Add", scores, context.op("Where", mask, _ZERO, _MINUS_INFINITY))


def _create_causal_mask(node: ir.Node, builder: OpBuilder) -> ir.Value:
    """A query sees the cache, and the new keys up to its own index."""
    query, key = node.inputs[:2]
    query_positions = builder.create_range(builder.read_size(query, -2))
    key_count = builder.read_size(key, -2)
    if past_key := get_optional_input(node, _PAST_KEY_INDEX):
        past_count = builder.join_sizes([builder.read_size(past_key, -2)])
        query_positions = builder.create_op("Add", query_positions, past_count)
        key_count = builder.create_op("Add", builder.join_sizes([key_count]), past_count)
    query_column = builder.insert_axes(query_positions, [1])
    return builder.create_op("LessOrEqual", builder.create_range(key_count), query_column)
