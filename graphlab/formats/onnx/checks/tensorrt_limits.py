"""TensorRT's restrictions on the attributes, shapes and subgraphs of the ops that it has."""

import onnx_ir as ir

from graphlab.compatibility.targets import ANY_OP, OpConstraint
from graphlab.formats.onnx.checks.limits import (
    combine_constraints,
    get_attribute,
    get_input_shape,
    is_known_at_build_time,
    read_input,
    require_single_output,
    restrict_attributes,
    restrict_rank,
    restrict_to_constants,
)
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.control_flow import get_carried_values
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.model.graph import get_output_values, get_subgraphs
from graphlab.model.types import ELEMENT_NAMES, Shape
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require

_MAX_RANK = 8
_TOP_K_LIMIT = 3840
_UNBOUNDED_TRIP_COUNT = 2**31 - 1
"""The parser reads this trip count, or a larger one, as none."""
_MAX_RESIZED_AXES = {"linear": 3, "cubic": 2}
_CAST_TARGETS = frozenset(
    "float32 float16 bfloat16 float64 int32 int64 int8 uint8 bool".split()
    + "int4 float8_e4m3fn float4_e2m1fn".split()
)
_OPS_WITH_AXES_AS_SECOND_INPUT = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Squeeze Unsqueeze CumSum
""".split()
_RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_COORDINATE_MODES = (
    "half_pixel",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
)


def _require_supported_tensors(node: ir.Node, context: OnnxContext) -> None:
    for value in (*filter(None, node.inputs), *get_output_values(node)):
        rank = len(context.get_shape(value) or ())
        require(rank <= _MAX_RANK, f"its tensors must have at most {_MAX_RANK} axes")
    for value in get_output_values(node):
        is_uint8 = context.get_element_type(value) == ir.DataType.UINT8
        is_network_output = value.is_graph_output() and value.graph is context.model.graph
        require(not is_uint8 or is_network_output, "only an input or an output may be uint8")


def _require_supported_cast(node: ir.Node, context: OnnxContext) -> None:
    dtype_name = ELEMENT_NAMES.get(get_attribute(node, "to"))
    require(dtype_name is None or dtype_name in _CAST_TARGETS, f"it has no type {dtype_name}")


# Control flow


def _require_equal_branches(node: ir.Node, context: OnnxContext) -> None:
    condition = node.inputs[0]
    if condition is None or is_known_at_build_time(condition, context):
        return  # only one branch is built
    branch_outputs = [branch.outputs for branch in get_subgraphs(node).values()]
    for results in zip(*branch_outputs, strict=False):
        first_shape, last_shape = context.get_shape(results[0]), context.get_shape(results[-1])
        require(
            _may_be_equal(first_shape, last_shape),
            "both branches must give each output the same shape, unless the condition is constant",
        )


def _require_static_loop(node: ir.Node, context: OnnxContext) -> None:
    carried_values = get_carried_values(node)
    next_infos = context.shape_analysis.infer_first_iteration(node)
    for item, next_info in zip(carried_values, next_infos, strict=True):
        require(
            _may_be_equal(context.get_shape(item.initial_value), next_info.shape),
            "a carried value must have the same shape in each iteration",
        )
    trip_count = read_input(node, 0, context)
    is_unbounded = node.inputs[0] is None or (trip_count and trip_count[0] >= _UNBOUNDED_TRIP_COUNT)
    has_scan_outputs = len(node.outputs) > len(carried_values)
    require(not (is_unbounded and has_scan_outputs), "its scan outputs need a trip count")


def _may_be_equal(first_shape: Shape | None, second_shape: Shape | None) -> bool:
    if first_shape is None or second_shape is None:
        return True
    if len(first_shape) != len(second_shape):
        return False
    dim_pairs = zip(first_shape, second_shape, strict=True)
    return all(not is_static(dims) or dims[0] == dims[1] for dims in dim_pairs)


# Layers


def _require_no_dilation(node: ir.Node, context: OnnxContext) -> None:
    require(set(get_attribute(node, "dilations", ())) <= {1}, "its dilations must be 1")


def _require_one_padding(node: ir.Node, context: OnnxContext) -> None:
    is_automatic = get_attribute(node, "auto_pad", "").startswith("SAME")
    require(not is_automatic or "pads" not in node.attributes, "auto_pad excludes pads")


def _require_symmetric_pads(node: ir.Node, context: OnnxContext) -> None:
    pads = list(get_attribute(node, "pads", ()))
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    require(begins == ends, "each axis must have equal pads at both ends")


def _require_equal_directions(node: ir.Node, context: OnnxContext) -> None:
    if get_attribute(node, "direction") != "bidirectional":
        return
    activations = list(get_attribute(node, "activations", ()))
    count = len(activations) // 2
    require(activations[:count] == activations[count:], "both directions need equal activations")


def _require_basic_attention(node: ir.Node, context: OnnxContext) -> None:
    """The first four inputs are Q, K, V and the mask, and the rest belong to the KV cache."""
    has_cache = any(value is not None for value in node.inputs[4:])
    require(
        not has_cache and len(get_output_values(node)) == 1,
        "it must have no cache and only its first output",
    )


def _require_inference_mode(node: ir.Node, context: OnnxContext) -> None:
    require(not any(read_input(node, 2, context) or ()), "its training_mode must be false")


def _require_supported_resize(node: ir.Node, context: OnnxContext) -> None:
    if get_attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        restrict_attributes(nearest_mode=["round_prefer_floor"])(node, context)
    scales_index = min(len(node.inputs) - 1, 2)  # before opset 11 there is no region
    scales = read_input(node, scales_index, context)
    axes = get_attribute(node, "axes")
    shape = get_input_shape(node, 0, context)
    if shape is None:
        return
    if scales is None and get_optional_input(node, scales_index) is not None and axes:
        is_trivial = [axis % len(shape) for axis in axes] == list(range(len(shape)))
        require(is_trivial, "computed scales must cover all axes, in order")
    mode = get_attribute(node, "mode", "nearest")
    if scales and mode in _MAX_RESIZED_AXES:
        max_count = _MAX_RESIZED_AXES[mode]
        for axis, scale in zip(axes or range(len(shape)), scales, strict=False):
            is_inner = axis % len(shape) >= len(shape) - max_count
            require(scale == 1 or is_inner, f"mode {mode!r} scales only the last {max_count} axes")


def _require_symmetric_int8(node: ir.Node, context: OnnxContext) -> None:
    require(not any(read_input(node, 2, context) or ()), "its zero point must be 0")
    integers = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    dtype = context.get_element_type(integers)
    is_wide = dtype in (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT8, ir.DataType.UINT4)
    require(not is_wide, f"it must be int8, not {ELEMENT_NAMES.get(dtype or ir.DataType.INT8)}")
    require(min(read_input(node, 1, context) or [1]) > 0, "its scale must be positive")


# Other ops


def _require_small_k(node: ir.Node, context: OnnxContext) -> None:
    (k, *_) = read_input(node, 1, context) or [get_attribute(node, "k", 0)]
    require(k < _TOP_K_LIMIT, f"k must be below {_TOP_K_LIMIT:,}")


def _require_lowercase_equation(node: ir.Node, context: OnnxContext) -> None:
    equation = get_attribute(node, "equation", "")
    require(equation == equation.lower(), "its equation must have no capitals")


def _require_static_input(node: ir.Node, context: OnnxContext) -> None:
    shape = get_input_shape(node, 0, context)
    require(shape is None or is_static(shape), "its input must have fixed sizes")


def _require_static_axis(node: ir.Node, context: OnnxContext) -> None:
    shape = get_input_shape(node, 0, context)
    axis = get_attribute(node, "axis", -1)
    require(not shape or isinstance(shape[axis], int), "its axis must have a fixed size")


def _require_real_signal(node: ir.Node, context: OnnxContext) -> None:
    shape = get_input_shape(node, 0, context) or ()
    require(shape[2:] != (2,), "its signal must be real")


def _require_supported_dft(node: ir.Node, context: OnnxContext) -> None:
    is_inverse = bool(get_attribute(node, "inverse", 0))
    is_onesided = bool(get_attribute(node, "onesided", 0))
    has_length = get_optional_input(node, 1) is not None
    require(
        has_length == (is_inverse and is_onesided), "dft_length is for a onesided inverse alone"
    )
    shape = get_input_shape(node, 0, context)
    if not shape:
        return
    default_axis = -2 if context.opset >= 20 else get_attribute(node, "axis", 1)
    (axis, *_) = read_input(node, 2, context) or [default_axis]
    require(axis % len(shape) == len(shape) - 2, "its axis must be -2")
    is_real = shape[-1] == 1
    require(shape[-1] in (1, 2), "its last axis must have the fixed size 1 or 2")
    if is_inverse:
        require(not is_real, "an inverse needs a complex input")
    else:
        require(is_real == is_onesided, "it must be onesided exactly if its input is real")


_POOLING_LIMITS = combine_constraints(
    _require_no_dilation, _require_one_padding, restrict_rank(3, 4, 5)
)
_RECURRENT_LIMITS = combine_constraints(_require_equal_directions, restrict_attributes(layout=[0]))
_NORM_ORDER_LIMIT = restrict_attributes(p=[1, 2])

LIMITS: dict[str, OpConstraint] = {
    ANY_OP: _require_supported_tensors,
    **dict.fromkeys(_OPS_WITH_AXES_AS_SECOND_INPUT, restrict_to_constants(axes=1)),
    **dict.fromkeys(_RANDOM_OPS, restrict_attributes(dtype=[1, 10])),  # float32 and float16
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _require_symmetric_int8),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], restrict_rank(4)),
    **dict.fromkeys(["GRU", "RNN"], _RECURRENT_LIMITS),
    **dict.fromkeys(
        ["BlackmanWindow", "HammingWindow", "HannWindow"], restrict_attributes(output_datatype=[1])
    ),
    "Attention": combine_constraints(
        _require_basic_attention, restrict_attributes(softcap=[0], softmax_precision=[])
    ),
    "AveragePool": _POOLING_LIMITS,
    "BatchNormalization": combine_constraints(
        restrict_attributes(training_mode=[0]), require_single_output
    ),
    "Cast": _require_supported_cast,
    "Conv": combine_constraints(_require_one_padding, restrict_rank(3, 4, 5)),
    "ConvTranspose": combine_constraints(_require_one_padding, restrict_rank(3, 4, 5)),
    "DeformConv": combine_constraints(restrict_rank(3, 4), _require_symmetric_pads),
    "DFT": combine_constraints(restrict_to_constants(axis=2), _require_supported_dft),
    "Dropout": combine_constraints(restrict_to_constants(training_mode=2), _require_inference_mode),
    "Einsum": _require_lowercase_equation,
    "EyeLike": _require_static_input,
    "GridSample": restrict_rank(4, 5),
    "Hardmax": _require_static_axis,
    "If": _require_equal_branches,
    "LayerNormalization": require_single_output,
    "Loop": _require_static_loop,
    "LpNormalization": _NORM_ORDER_LIMIT,
    "LpPool": combine_constraints(_POOLING_LIMITS, _NORM_ORDER_LIMIT),
    "LSTM": combine_constraints(_RECURRENT_LIMITS, restrict_attributes(input_forget=[0])),
    "MaxPool": combine_constraints(_POOLING_LIMITS, require_single_output),
    "OneHot": restrict_to_constants(depth=1),
    "Pad": restrict_to_constants(axes=3),
    "Resize": combine_constraints(
        restrict_attributes(
            coordinate_transformation_mode=_COORDINATE_MODES,
            antialias=[0],
            keep_aspect_ratio_policy=["stretch"],
        ),
        _require_supported_resize,
    ),
    "ScatterND": restrict_attributes(reduction=["none"]),
    "Slice": restrict_to_constants(axes=3),
    "STFT": combine_constraints(
        restrict_to_constants(frame_step=1, window=2, frame_length=3), _require_real_signal
    ),
    "TensorScatter": combine_constraints(
        restrict_rank(4), restrict_attributes(axis=[-2, 2], mode=["linear"])
    ),
    "TopK": combine_constraints(_require_small_k, restrict_attributes(sorted=[1])),
    "Upsample": _require_supported_resize,
}
