"""A layer is one call of a kernel in kernels/. Its attributes are the fields of a struct."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.model.graph import get_attributes

DOMAIN = "c"
FLOAT_BYTES = 4
PANEL_WIDTH = 16
"""The output channels whose packed weights are adjacent: one AVX-512 vector."""
CONVOLUTIONS = ("conv_plain", "conv", "deconv", "pointwise", "depthwise", "winograd")
CONVOLUTION_INPUTS = ("x", "weight", "bias", "residual")
RECURRENT_PANEL_WIDTH = 64
RECURRENT_OPS = ("lstm", "gru", "rnn")
BINARY_OPS = """add sub mul div maximum minimum prelu pow mod fmod equal not_equal less less_equal
    greater greater_equal keep_if keep_unless merge_bits""".split()
UNARY_OPS = """abs affine ceil clip cos elu erf exp floor gelu gelu_tanh hard_sigmoid hard_swish
    leaky_relu log mish nan_to reciprocal round sigmoid sin softplus sqrt square swish
    tanh acos acosh asin asinh atan atanh cosh sinh tan trunc is_either shrink sign softsign
    threshold""".split()
INTEGER_CONVERSIONS = ("from_integers", "to_integers")
"""They read a graph input or write a graph output, whose type is their `dtype` attribute."""
_NON_FIELD_ATTRIBUTES = ("shape", "dtype")


class KernelSource(NamedTuple):
    struct_name: str
    file_stems: tuple[str, ...]
    """The files in kernels/ that it needs, its own last."""


_AXIS_OPS = "reduce_sum reduce_max reduce_min reduce_product softmax log_softmax normalize".split()
KERNELS = {
    "conv": KernelSource("window", ("window", "block", "conv")),
    "deconv": KernelSource("window", ("window", "block", "deconv")),
    "pointwise": KernelSource("window", ("window", "block", "pointwise")),
    "winograd": KernelSource("window", ("window", "winograd")),
    "conv_plain": KernelSource("window", ("window", "conv_plain")),
    "depthwise": KernelSource("window", ("window", "depthwise")),
    "max_pool": KernelSource("window", ("window", "pool")),
    "average_pool": KernelSource("window", ("window", "pool")),
    **dict.fromkeys(UNARY_OPS, KernelSource("unary", ("unary",))),
    **dict.fromkeys(BINARY_OPS, KernelSource("binary", ("binary",))),
    **dict.fromkeys(_AXIS_OPS, KernelSource("along", ("reduce",))),
    "copy": KernelSource("copy", ("move",)),
    "concat": KernelSource("concat", ("move",)),
    "resample": KernelSource("resample", ("move",)),
    "grid_sample": KernelSource("grid_sample", ("grid_sample",)),
    "matmul": KernelSource("matmul", ("matmul",)),
    **dict.fromkeys(["cumsum", "argmax", "argmin", "top_indices"], KernelSource("scan", ("scan",))),
    **dict.fromkeys(["gather", "gather_elements"], KernelSource("gather", ("status", "gather"))),
    **dict.fromkeys(
        ["check_range", *INTEGER_CONVERSIONS], KernelSource("integers", ("status", "integers"))
    ),
    **dict.fromkeys(RECURRENT_OPS, KernelSource("recurrent", ("status", "unary", "recurrent"))),
}


class KernelFunction(NamedTuple):
    name: str
    macro_call: str | None = None
    """The line that defines the function, if a macro generates it."""


class CallText(NamedTuple):
    start: str
    """The function's name and its pointer arguments."""
    struct_argument: str


def get_shape(value: ir.Value) -> tuple[int, ...]:
    """The dimensions of `value`, in the order in which they lie in memory."""
    producer = value.producer()
    if producer is not None:
        return tuple(producer.attributes["shape"].value)
    assert value.shape is not None
    return value.shape.numpy()


def get_dtype_name(value: ir.Value) -> str:
    """Only a graph's inputs and outputs can have another type than float32."""
    producer = value.producer()
    if producer is None:
        return "float32" if value.dtype is None else value.dtype.numpy().name
    is_integer_output = producer.op_type == "to_integers"
    return producer.attributes["dtype"].value if is_integer_output else "float32"


def get_c_type(dtype_name: str) -> str:
    return {"float32": "float", "bool": "uint8_t"}.get(dtype_name, f"{dtype_name}_t")


def uses_status(nodes: Iterable[ir.Node]) -> bool:
    """Whether a kernel of `nodes` checks its indices or integers, and so may fail."""
    return any("status" in KERNELS[node.op_type].file_stems for node in nodes)


def count_elements(value: ir.Value) -> int:
    return math.prod(get_shape(value))


def get_kernel_function(node: ir.Node) -> KernelFunction:
    op_type = node.op_type
    if op_type == "depthwise":
        parameter_names = ("kernel", "stride", "dilation")
        widths = [str(node.attributes.get_ints(name, [0, 0])[1]) for name in parameter_names]
        return KernelFunction(f"depthwise_{'_'.join(widths)}", f"DEPTHWISE({', '.join(widths)})")
    if op_type in INTEGER_CONVERSIONS:
        c_type = get_c_type(node.attributes["dtype"].value)
        return KernelFunction(op_type.replace("integers", c_type), f"{op_type.upper()}({c_type})")
    if op_type in RECURRENT_OPS:
        return KernelFunction(op_type, f"RECURRENT({op_type}, {op_type.upper()})")
    struct_name = KERNELS[op_type].struct_name
    if struct_name in ("unary", "binary"):
        return KernelFunction(f"{struct_name}_{op_type}", f"{struct_name.upper()}({op_type})")
    return KernelFunction(op_type)


def format_call(node: ir.Node, output_pointer: str, input_pointers: Sequence[str]) -> CallText:
    pointers = [output_pointer, *input_pointers]
    if node.op_type == "concat":
        pointers = [output_pointer, f"(const float *const[]){{{', '.join(input_pointers)}}}"]
    elif node.op_type in CONVOLUTIONS and len(input_pointers) < len(CONVOLUTION_INPUTS):
        pointers.append("NULL")  # no residual
    start = f"{get_kernel_function(node).name}({', '.join(pointers)},"
    struct_name = KERNELS[node.op_type].struct_name
    return CallText(start, f"&(const struct {struct_name}){{{_format_fields(node)}}});")


def format_band_call(node: ir.Node, position: int, weight_pointers: Sequence[str]) -> CallText:
    """The call for the layer at `position` of a chain. It reads `bands[position]`."""
    call = format_call(node, f"&bands[{position + 1}]", [f"&bands[{position}]", *weight_pointers])
    function_name, _, pointers = call.start.partition("(")
    return call._replace(start=f"extend_band({function_name}, {pointers}")


def _format_fields(node: ir.Node) -> str:
    """C initializes an omitted field to zero."""
    fields = []
    for name, value in get_attributes(node).items():
        is_zero = not isinstance(value, str) and not np.any(value)
        if name in _NON_FIELD_ATTRIBUTES or is_zero:
            continue
        cast = "(const int[])" if name == "widths" else ""  # that field is a pointer
        fields.append(f".{name} = {cast}{_format_literal(value)}")
    return ", ".join(fields)


def _format_literal(value: Any) -> str:
    if isinstance(value, list):
        return f"{{{', '.join(map(_format_literal, value))}}}"
    if not isinstance(value, float):
        return str(value)
    number = np.float32(value)
    if np.isnan(number):
        return "NAN"
    if np.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return f"{number!s}f"
