"""Shape rules for matrix products, recurrent layers, attention and embeddings."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.layers import RECURRENT_LAYERS, LayerParams, count_directions
from graphlab.formats.ncnn.shapes.blob_shape import (
    UNKNOWN_SIZE,
    BlobShape,
    ShapeMismatchError,
    ShapeRule,
    broadcast_shapes,
    check_size,
    format_shape,
    replace_size,
)

_CACHE_BLOB_COUNT = 2
"""An attention's cache is one blob of keys and one of values."""


def count_input_channels(node: ir.Node) -> int:
    """The input channels of a convolution, or the input features of an InnerProduct."""
    weight = get_layer_buffers(node)[0]
    return weight.shape[1] * (LayerParams(node).group or 1)


def count_input_features(node: ir.Node) -> int:
    """The width of the matrix that a Gemm, a recurrent layer or an attention takes."""
    params = LayerParams(node)
    if params.constantK:
        return params.constantK
    if params.embed_dim:
        return params.weight_data_size // params.embed_dim
    return get_layer_buffers(node)[0].shape[-1]


def infer_inner_product_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    """The layer maps each row of a matrix whose width fits, and flattens any other input."""
    feature_count = count_input_channels(params.node)
    if len(shape) == 2 and shape[1] == feature_count:
        return shape[0], params.num_output
    check_size(math.prod(shape), feature_count, "inputs")
    return (params.num_output,)


def _infer_gemm_shape(params: LayerParams, *shapes: BlobShape) -> BlobShape:
    """[m, k] @ [k, n] is [m, n]. An operand that is not a weight is the next input blob."""
    remaining_shapes = iter(shapes)
    if params.constantA:
        m, actual_k = params.constantM, params.constantK
    else:
        m, actual_k = _take_matrix_shape(remaining_shapes, params.transA)
    if params.constantB:
        expected_k, n = params.constantK, params.constantN
    else:
        expected_k, n = _take_matrix_shape(remaining_shapes, params.transB)
    check_size(actual_k, expected_k, "features")

    row_count, column_count = (n, m) if params.output_transpose else (m, n)
    if params.output_N1M:
        return row_count, 1, column_count
    return row_count, column_count


def _take_matrix_shape(shapes: Iterator[BlobShape], is_transposed: bool) -> BlobShape:
    """The next of `shapes` as [rows, columns]. It may be [rows, 1, columns], or one row."""
    shape = next(shapes, ())
    if len(shape) == 1:
        shape = (1, *shape)
    if len(shape) != 2 and shape[1:-1] != (1,):
        raise ShapeMismatchError(f"it takes a matrix, but gets {format_shape(shape)}")
    if is_transposed:
        return shape[-1], shape[0]
    return shape[0], shape[-1]


def _infer_mat_mul_shape(params: LayerParams, left: BlobShape, right: BlobShape) -> BlobShape:
    """As in NumPy, the outer axes broadcast, and a vector adds no axis to the output."""
    is_right_matrix = len(right) > 1
    if params.transB and is_right_matrix:
        right = (*right[:-2], right[-1], right[-2])
    check_size(left[-1], right[-2] if is_right_matrix else right[0], "columns")

    outer_shapes = (left[:-2], right[:-2])
    outer_rank = max(map(len, outer_shapes))
    padded_shapes = [(1,) * (outer_rank - len(shape)) + shape for shape in outer_shapes]
    sizes = list(broadcast_shapes(*padded_shapes))
    if len(left) > 1:
        sizes.append(left[-2])
    if is_right_matrix:
        sizes.append(right[-1])
    return tuple(sizes) or (1,)


def _infer_recurrent_shapes(
    params: LayerParams, shape: BlobShape, *initial_states: BlobShape
) -> list[BlobShape]:
    """The outputs are the sequence, the hidden state and, for an LSTM, the cell state."""
    if len(shape) != 2:
        raise ShapeMismatchError(
            f"it takes a blob of [time, features], but gets {format_shape(shape)}"
        )
    step_count, feature_count = shape
    check_size(feature_count, count_input_features(params.node), "features")

    direction_count = count_directions(params)
    state_shapes = [(direction_count, params.num_output), (direction_count, params.hidden_size)]
    for actual, expected in zip(initial_states, state_shapes, strict=False):
        check_size(math.prod(actual), math.prod(expected), "elements as its state")
    sequence_shape = (step_count, direction_count * params.num_output)
    output_shapes: list[BlobShape] = [sequence_shape, *state_shapes]
    return output_shapes[: len(params.node.outputs)]


def _infer_multi_head_attention_shapes(
    params: LayerParams, query: BlobShape, *other_shapes: BlobShape
) -> list[BlobShape]:
    """After the query come an optional key, value, mask and cache, in that order."""
    cache_count = _CACHE_BLOB_COUNT * params.kv_cache
    operands = other_shapes[: len(other_shapes) - params.attn_mask - cache_count] or (query,)
    key = operands[0]
    value = operands[-1]

    feature_counts = (count_input_features(params.node), params.kdim, params.vdim)
    for shape, feature_count in zip((query, key, value), feature_counts, strict=True):
        if len(shape) != 2:
            raise ShapeMismatchError(
                f"it takes blobs of [tokens, features], but gets {format_shape(shape)}"
            )
        check_size(shape[1], feature_count, "features")
    cache_shapes = [(UNKNOWN_SIZE, UNKNOWN_SIZE)] * cache_count
    return [query, *cache_shapes]


def _infer_sdpa_shapes(
    params: LayerParams, query: BlobShape, key: BlobShape, value: BlobShape, *_: BlobShape
) -> list[BlobShape]:
    """Each operand is [heads, tokens, features]."""
    head_count, query_count, query_width = query
    _value_heads, value_count, value_width = value
    check_size(key[2], query_width, "features in its keys")
    check_size(key[1], value_count, "keys, one for each value")
    output_shapes: list[BlobShape] = [(head_count, query_count, value_width)]
    if params.kv_cache > 0:
        output_shapes += [replace_size(shape, 1, UNKNOWN_SIZE) for shape in (key, value)]
    return output_shapes


def _infer_embed_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    if len(shape) != 1:
        raise ShapeMismatchError(f"it takes a vector of indices, but gets {format_shape(shape)}")
    return shape[0], params.num_output


SHAPE_RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(RECURRENT_LAYERS, _infer_recurrent_shapes),
    "Embed": _infer_embed_shape,
    "Gemm": _infer_gemm_shape,
    "InnerProduct": infer_inner_product_shape,
    "MatMul": _infer_mat_mul_shape,
    "MultiHeadAttention": _infer_multi_head_attention_shapes,
    "SDPA": _infer_sdpa_shapes,
}
