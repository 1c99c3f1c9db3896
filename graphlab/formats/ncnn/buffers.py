"""Which weight buffers each layer has. A .bin file holds them in layer order, without names."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.ncnn.layers import (
    CONVOLUTION_LAYERS,
    DECONVOLUTION_LAYERS,
    RECURRENT_LAYERS,
    UNSET,
    GemmBiasType,
    LayerParams,
    count_directions,
    get_spatial_axes,
)

_LINEAR_LAYERS = {*CONVOLUTION_LAYERS, *DECONVOLUTION_LAYERS, "DeformableConv2D", "InnerProduct"}
_GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}
_BIAS_COUNTS = {"LSTM": 4, "GRU": 4, "RNN": 1}
"""A GRU's last gate has two biases."""
_TAGGED_LOAD_TYPE = 0
"""The `load_type` of a MemoryData layer whose buffer has a tag."""

_REQUANTIZE_OFFSET = 100
"""ncnn adds this to `int8_scale_term` if the layer's output is int8."""
_PER_GROUP_SCALE_TERM = 1
"""The `int8_scale_term` of a grouped convolution that has one weight scale per group."""
_MIN_BLOCK_QUANTIZE_TERM = 400
"""A `quantize_term` from this value on selects block quantization."""
_MIN_BLOCK_SIZE = 32
_BITS_PER_BYTE = 8


class Buffer(NamedTuple):
    role: str
    shape: tuple[int, ...]
    is_tagged: bool = False
    """Whether a tag before the data gives its encoding. An untagged buffer is float32."""


class _BlockQuantization(NamedTuple):
    bit_width: int
    has_input_scales: bool
    block_size: int


def get_layer_buffers(node: ir.Node) -> list[Buffer]:
    """The buffers of a layer, in file order. Raises ValueError if a shape is invalid."""
    if node.op_type in _LINEAR_LAYERS:
        buffer_rule: _BufferRule = _iterate_linear_buffers
    else:
        buffer_rule = _BUFFER_RULES.get(node.op_type, _iterate_per_channel_buffers)
    buffers = list(buffer_rule(LayerParams(node)))
    for buffer in buffers:
        if not all(isinstance(size, int) and size > 0 for size in buffer.shape):
            raise ValueError(f"its {buffer.role} would have the shape {list(buffer.shape)}")
    return buffers


def get_input_blobs(node: ir.Node) -> list[ir.Value]:
    """The inputs of a layer that are not weights. They come first."""
    blob_count = len(node.inputs) - len(get_layer_buffers(node))
    return [value for value in node.inputs[:blob_count] if value is not None]


def _iterate_vectors(**length_by_role: int) -> Iterator[Buffer]:
    """One untagged vector for each length that is not 0."""
    for role, length in length_by_role.items():
        if length:
            yield Buffer(role, (length,))


def _infer_weight_shape(element_count: int, row_count: int, *kernel_shape: int) -> tuple[int, ...]:
    """The shape [rows, columns, *kernel] that has `element_count` elements."""
    column_count, remainder = divmod(element_count, row_count * math.prod(kernel_shape))
    if remainder:
        raise ValueError(f"its weight_data_size of {element_count} does not fit its other sizes")
    return row_count, column_count, *kernel_shape


def _iterate_linear_buffers(params: LayerParams) -> Iterator[Buffer]:
    if params.dynamic_weight:  # the weight and the bias are input blobs
        return
    kernel_shape = []
    if params.layer_type != "InnerProduct":
        kernel_shape = [params[f"kernel_{axis}"] for axis in get_spatial_axes(params.layer_type)]
    weight_shape = _infer_weight_shape(params.weight_data_size, params.num_output, *kernel_shape)
    yield Buffer("weight", weight_shape, is_tagged=True)
    if params.bias_term:
        yield Buffer("bias", (params.num_output,))
    if params.int8_scale_term:
        yield from _iterate_vectors(weight_scales=_count_weight_scales(params), input_scale=1)
        if params.int8_scale_term > _REQUANTIZE_OFFSET and params.layer_type != "InnerProduct":
            yield Buffer("output_scale", (1,))


def _count_weight_scales(params: LayerParams) -> int:
    if not params.group:
        return params.num_output
    if params.int8_scale_term % _REQUANTIZE_OFFSET == _PER_GROUP_SCALE_TERM:
        return params.group
    return 1


def _iterate_recurrent_buffers(params: LayerParams) -> Iterator[Buffer]:
    direction_count = count_directions(params)
    hidden_size = params.hidden_size or params.num_output
    row_count = _GATE_COUNTS[params.layer_type] * hidden_size
    bias_count = _BIAS_COUNTS[params.layer_type]
    matrix_shape = _infer_weight_shape(params.weight_data_size // direction_count, row_count)

    yield Buffer("input_weight", (direction_count, *matrix_shape), is_tagged=True)
    yield Buffer("bias", (direction_count, bias_count, hidden_size), is_tagged=True)
    yield Buffer("hidden_weight", (direction_count, row_count, params.num_output), is_tagged=True)
    if hidden_size != params.num_output:
        projection_shape = (direction_count, params.num_output, hidden_size)
        yield Buffer("projection", projection_shape, is_tagged=True)
    if params.int8_scale_term:
        scale_count = direction_count * row_count
        yield from _iterate_vectors(input_scales=scale_count, hidden_scales=scale_count)


def _iterate_gemm_buffers(params: LayerParams) -> Iterator[Buffer]:
    """A is [m, k] and B is [k, n], unless they are stored transposed."""
    m, n, k = params.constantM, params.constantN, params.constantK
    quantization = _parse_block_quantization(params.quantize_term)
    if params.constantA:
        yield Buffer("A", (k, m) if params.transA else (m, k), is_tagged=True)
    if params.constantB:
        shape = (n, _count_stored_columns(k, quantization)) if params.transB else (k, n)
        yield Buffer("B", shape, is_tagged=True)
    if params.constantC and params.constant_broadcast_type_C != GemmBiasType.NONE:
        shape_by_bias_type = [(1,), (m,), (m, 1), (m, n), (n,)]
        yield Buffer("C", shape_by_bias_type[params.constant_broadcast_type_C], is_tagged=True)

    if quantization:
        yield from _iterate_block_scales(quantization, {"B": (n, k)})
    elif params.quantize_term:
        if params.constantA:
            yield from _iterate_vectors(A_scales=m)
        yield from _iterate_vectors(B_scale=params.constantB)


def _iterate_attention_buffers(params: LayerParams) -> Iterator[Buffer]:
    embed_dim, query_dim = _infer_weight_shape(params.weight_data_size, params.embed_dim)
    quantization = _parse_block_quantization(params.quantize_term)
    shape_by_role = {
        "q": (embed_dim, query_dim),
        "k": (embed_dim, params.kdim),
        "v": (embed_dim, params.vdim),
        "out": (query_dim, embed_dim),
    }
    for role, (row_count, column_count) in shape_by_role.items():
        stored_shape = (row_count, _count_stored_columns(column_count, quantization))
        yield Buffer(f"{role}_weight", stored_shape, is_tagged=True)
        yield Buffer(f"{role}_bias", (row_count,))

    if quantization:
        yield from _iterate_block_scales(quantization, shape_by_role)
    elif params.quantize_term:
        yield from _iterate_vectors(
            q_scales=embed_dim, k_scales=embed_dim, v_scales=embed_dim, out_scale=1
        )


def _parse_block_quantization(quantize_term: int) -> _BlockQuantization | None:
    """The decimal digits are the bit width, a flag for input scales, and log2(block size / 32)."""
    if quantize_term < _MIN_BLOCK_QUANTIZE_TERM:
        return None
    bit_width, last_digits = divmod(quantize_term, 100)
    input_scale_digit, block_size_digit = divmod(last_digits, 10)
    block_size = _MIN_BLOCK_SIZE << block_size_digit
    return _BlockQuantization(bit_width, bool(input_scale_digit), block_size)


def _count_stored_columns(column_count: int, quantization: _BlockQuantization | None) -> int:
    """Block quantization packs each row into bytes."""
    if quantization is None:
        return column_count
    return _divide_rounding_up(column_count * quantization.bit_width, _BITS_PER_BYTE)


def _iterate_block_scales(
    quantization: _BlockQuantization, shape_by_role: Mapping[str, tuple[int, int]]
) -> Iterator[Buffer]:
    for role, (row_count, column_count) in shape_by_role.items():
        block_count = _divide_rounding_up(column_count, quantization.block_size)
        yield Buffer(f"{role}_scales", (row_count, block_count))
    if quantization.has_input_scales:
        for role, (_, column_count) in shape_by_role.items():
            yield Buffer(f"{role}_input_scales", (column_count,))


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _iterate_embed_buffers(params: LayerParams) -> Iterator[Buffer]:
    table_shape = _infer_weight_shape(params.weight_data_size, params.input_dim)
    yield Buffer("weight", table_shape, is_tagged=True)
    if params.bias_term:
        yield from _iterate_vectors(bias=params.num_output)
    if params.int8_scale_term:
        yield Buffer("weight_scale", (1,))


def _iterate_memory_data_buffers(params: LayerParams) -> Iterator[Buffer]:
    if not params.w:
        return
    if params.d:
        axes = "cdhw"
    elif params.c:
        axes = "chw"
    elif params.h:
        axes = "hw"
    else:
        axes = "w"
    shape = tuple(params[axis] for axis in axes)
    yield Buffer("data", shape, is_tagged=params.load_type == _TAGGED_LOAD_TYPE)


def _iterate_batch_norm_buffers(params: LayerParams) -> Iterator[Buffer]:
    length = params.channels
    yield from _iterate_vectors(gamma=length, mean=length, variance=length, beta=length)


def _iterate_affine_buffers(params: LayerParams) -> Iterator[Buffer]:
    if not params.affine:
        return
    length = params.affine_size or params.channels
    yield from _iterate_vectors(gamma=length)
    if params.layer_type != "RMSNorm":
        yield from _iterate_vectors(beta=length)


def _iterate_per_channel_buffers(params: LayerParams) -> Iterator[Buffer]:
    """In all other layers, one parameter gives the length of each vector."""
    # A Scale layer whose size is unset takes its scales as a second blob.
    scale_count = 0 if params.scale_data_size == UNSET else params.scale_data_size
    yield from _iterate_vectors(
        scale=scale_count,
        scale_in=params.scale_in_data_size,
        scale_out=params.scale_out_data_size,
        bias=scale_count if params.bias_term else params.bias_data_size,
        slope=params.num_slope,
        values=params.per_channel_pad_data_size,
    )


_BufferRule = Callable[[LayerParams], Iterator[Buffer]]

_BUFFER_RULES: dict[str, _BufferRule] = {
    **dict.fromkeys(RECURRENT_LAYERS, _iterate_recurrent_buffers),
    **dict.fromkeys(["LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"], _iterate_affine_buffers),
    "BatchNorm": _iterate_batch_norm_buffers,
    "Embed": _iterate_embed_buffers,
    "Gemm": _iterate_gemm_buffers,
    "MemoryData": _iterate_memory_data_buffers,
    "MultiHeadAttention": _iterate_attention_buffers,
}
