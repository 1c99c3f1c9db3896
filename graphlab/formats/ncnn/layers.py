"""The names, defaults and enum values of layer parameters, which a .param file gives only by ID."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir

DOMAIN = "ncnn"

UNSET = -233
"""ncnn's sentinel for a size or an index that is absent."""
PAD_SAME_UPPER = -233
PAD_SAME_LOWER = -234
"""As a convolution's padding, these select automatic padding, like ONNX's `auto_pad`."""
NO_BATCH_AXIS = 233
"""As a Reshape's batch axis, this means that the blob has none."""
PARAMETER_ID_COUNT = 32
_FEATURE_MASK_ID = 31
"""Every layer has this parameter, which disables optimizations."""

CONVOLUTION_LAYERS = """
    Convolution Convolution1D Convolution3D
    ConvolutionDepthWise ConvolutionDepthWise1D ConvolutionDepthWise3D
""".split()
DECONVOLUTION_LAYERS = """
    Deconvolution Deconvolution1D Deconvolution3D
    DeconvolutionDepthWise DeconvolutionDepthWise1D DeconvolutionDepthWise3D
""".split()
RECURRENT_LAYERS = ("LSTM", "GRU", "RNN")

SIDES_BY_AXIS = {"w": ("left", "right"), "h": ("top", "bottom"), "d": ("front", "behind")}
"""The two ends of each spatial axis, as they appear in the names of padding parameters."""

# In "3:stride_w=1", 3 is the parameter's ID and 1 its default. An entry without an ID has the ID
# after the previous entry's. A default may name another parameter, and is 0 if it is omitted.
_ACTIVATION = "9:activation_type activation_params"
_WEIGHT = f"0:num_output 5:bias_term weight_data_size {_ACTIVATION}"
_WINDOW_1D = "1:kernel_w dilation_w=1 stride_w=1 pad_left 15:pad_right=pad_left"
_WINDOW_2D = f"""{_WINDOW_1D} 11:kernel_h=kernel_w dilation_h=dilation_w stride_h=stride_w
    pad_top=pad_left 16:pad_bottom=pad_top"""
_WINDOW_3D = f"""{_WINDOW_2D} pad_behind=pad_front 21:kernel_d=kernel_w dilation_d=dilation_w
    stride_d=stride_w pad_front=pad_left"""
_OUTPUT_PADDING = "18:output_pad_right output_pad_bottom=output_pad_right"
_POOLING_1D = """0:pooling_type kernel_w stride_w=1 pad_left global_pooling pad_mode
    avgpool_count_include_pad adaptive_pooling out_w 14:pad_right=pad_left"""
_POOLING_2D = f"""{_POOLING_1D} 11:kernel_h=kernel_w stride_h=stride_w pad_top=pad_left
    15:pad_bottom=pad_top 18:out_h=out_w"""
_RECURRENT = "num_output weight_data_size direction 8:int8_scale_term"
_YOLO = "num_class=20 num_box=5 confidence_threshold=0.01 nms_threshold=0.45 biases"
_BOX_VARIANCES = "variance_x=0.1 variance_y=0.1 variance_w=0.2 variance_h=0.2"
_MAX_FLOAT32 = 3.4028234663852886e38

_CONVOLUTION_TEMPLATES = {
    "Convolution{}1D": f"{_WEIGHT} {_WINDOW_1D} 18:pad_value dynamic_weight",
    "Convolution{}": f"{_WEIGHT} {_WINDOW_2D} 8:int8_scale_term 18:pad_value dynamic_weight",
    "Convolution{}3D": f"{_WEIGHT} {_WINDOW_3D} 18:pad_value",
    "Deconvolution{}1D": f"""{_WEIGHT} {_WINDOW_1D} 18:output_pad_right 20:output_w
        28:dynamic_weight""",
    "Deconvolution{}": f"""{_WEIGHT} {_WINDOW_2D} {_OUTPUT_PADDING} output_w output_h=output_w
        28:dynamic_weight""",
    "Deconvolution{}3D": f"""{_WEIGHT} {_WINDOW_3D} {_OUTPUT_PADDING}
        output_pad_behind=output_pad_right 25:output_w output_h=output_w output_d=output_w""",
}

PARAMETER_DECLARATIONS = {
    **{template.format(""): spec for template, spec in _CONVOLUTION_TEMPLATES.items()},
    **{
        template.format("DepthWise"): f"{spec} 7:group=1"
        for template, spec in _CONVOLUTION_TEMPLATES.items()
    },
    **dict.fromkeys(["AbsVal", "BNLL", "DeepCopy", "Erf", "Flatten", "Mish", "Noop"], ""),
    **dict.fromkeys(["Sigmoid", "Softplus", "Split", "Swish", "TanH"], ""),
    **dict.fromkeys(["Concat", "CumulativeSum", "GLU"], "axis"),
    **dict.fromkeys(["Exp", "Log"], "base=-1.0 scale=1.0 shift"),
    **dict.fromkeys(["HardSigmoid", "HardSwish"], "alpha=0.2 beta=0.5"),
    **dict.fromkeys(["LayerNorm", "RMSNorm"], "affine_size eps=0.001 affine=1"),
    **dict.fromkeys(["GRU", "RNN"], _RECURRENT),
    "ArgMax": "out_max_val topk=1",
    "BatchNorm": "channels eps",
    "Bias": "bias_data_size",
    "BinaryOp": "op_type with_scalar b",
    "CELU": "alpha=1.0",
    "Cast": "type_from type_to",
    "Clip": f"min={-_MAX_FLOAT32} max={_MAX_FLOAT32}",
    "CopyTo": "woffset hoffset coffset 9:starts 11:axes 13:doffset",
    "Crop": """woffset hoffset coffset outw outh outc woffset2 hoffset2 coffset2 starts ends axes
        13:doffset outd doffset2 19:starts_expr ends_expr axes_expr""",
    "DeformableConv2D": f"{_WEIGHT} {_WINDOW_2D}",
    "Dequantize": "scale_data_size=1 bias_data_size",
    "DetectionOutput": f"""num_class nms_threshold=0.05 nms_top_k=300 keep_top_k=100
        confidence_threshold=0.5 {_BOX_VARIANCES}""",
    "Diag": "diagonal",
    "Dropout": "scale=1.0",
    "ELU": "alpha=0.1",
    "Einsum": "equation_mat",
    "Eltwise": "op_type coeffs",
    "Embed": "num_output input_dim bias_term weight_data_size 18:int8_scale_term",
    "ExpandDims": "3:axes",
    "Flip": "axes",
    "Fold": f"{_WINDOW_2D} 20:output_w output_h=output_w",
    "GELU": "fast_gelu",
    "Gemm": """alpha=1.0 beta=1.0 transA transB constantA constantB constantC constantM constantN
        constantK constant_broadcast_type_C output_N1M output_elempack output_elemtype
        output_transpose 18:quantize_term 20:constant_TILE_M constant_TILE_N constant_TILE_K""",
    "GridSample": "sample_type=1 padding_mode=1 align_corner permute_fusion",
    "GroupNorm": "group=1 channels eps=0.001 affine=1",
    "InnerProduct": f"num_output bias_term weight_data_size 8:int8_scale_term {_ACTIVATION}",
    "Input": "w h c 11:d 29:strict_shape",  # strict_shape is graphlab's own, and ncnn ignores it
    "InstanceNorm": "channels eps=0.001 affine=1",
    "Interp": """resize_type height_scale=1.0 width_scale=1.0 output_height output_width
        dynamic_target_size align_corner 9:size_expr""",
    "InverseSpectrogram": "n_fft returns hoplen winlen=n_fft window_type center=1 7:normalized",
    "LRN": "region_type local_size=5 alpha=1.0 beta=0.75 bias=1.0",
    "LSTM": f"{_RECURRENT} 3:hidden_size=num_output",
    "MVN": "normalize_variance across_channels eps=0.0001",
    "MatMul": "transB",
    "MemoryData": "w h c 11:d 21:load_type=1",
    "MultiHeadAttention": """embed_dim num_heads=1 weight_data_size kdim=embed_dim vdim=embed_dim
        attn_mask scale kv_cache 18:quantize_term""",
    "Normalize": """across_spatial channel_shared eps=0.0001 scale_data_size across_channel=1
        9:eps_mode""",
    "PReLU": "num_slope",
    "PSROIPooling": "pooled_width=7 pooled_height=7 spatial_scale=0.0625 output_dim",
    "Packing": "out_elempack=1 use_padding cast_type_from cast_type_to",
    "Padding": "top bottom left right type value per_channel_pad_data_size front behind",
    "Permute": "order_type",
    "PixelShuffle": "upscale_factor=1 mode",
    "Pooling1D": _POOLING_1D,
    "Pooling": _POOLING_2D,
    "Pooling3D": f"""{_POOLING_2D} 16:pad_behind=pad_front 21:kernel_d=kernel_w stride_d=stride_w
        pad_front=pad_left 28:out_d=out_w""",
    "Power": "power=1.0 scale=1.0 shift",
    "PriorBox": f"""min_sizes max_sizes aspect_ratios {_BOX_VARIANCES} flip=1 clip image_width
        image_height step_width={UNSET}.0 step_height={UNSET}.0 offset step_mmdetection
        center_mmdetection""",
    "Proposal": """feat_stride=16 base_size=16 pre_nms_topN=6000 after_nms_topN=300 nms_thresh=0.7
        min_size=16""",
    "Quantize": "scale_data_size=1",
    "ROIAlign": "pooled_width pooled_height spatial_scale=1.0 sampling_ratio aligned version",
    "ROIPooling": "pooled_width pooled_height spatial_scale=1.0",
    "ReLU": "slope",
    "Reduction": "operation reduce_all=1 coeff=1.0 axes keepdims fixbug0",
    "Reorg": "stride=1 mode",
    "Requantize": """scale_in_data_size=1 scale_out_data_size=1 bias_data_size activation_type
        activation_params""",
    "Reshape": f"""w={UNSET} h={UNSET} c={UNSET} 6:shape_expr 11:d={UNSET}
        input_batch_axis={NO_BATCH_AXIS} output_batch_axis={NO_BATCH_AXIS}""",
    "RotaryEmbed": "interleaved",
    "SDPA": "5:attn_mask scale kv_cache 18:int8_scale_term",
    "SELU": "alpha=1.67326324 lambda=1.050700987",
    "SPP": "pooling_type pyramid_height=1",
    "Scale": "scale_data_size bias_term",
    "Shrink": "bias lambd=0.5",
    "ShuffleChannel": "group=1 reverse",
    "Slice": "slices axis indices",
    "Softmax": "axis fixbug0",
    "Spectrogram": """n_fft power hoplen winlen=n_fft window_type center=1 pad_type=2 normalized
        onesided=1""",
    "Squeeze": "squeeze_w squeeze_h squeeze_c axes 11:squeeze_d",
    "StatisticsPooling": "include_stddev",
    "Threshold": "threshold",
    "Tile": "axis tiles=1 repeats",
    "UnaryOp": "op_type",
    "Unfold": f"{_WINDOW_2D} 18:pad_value",
    "YoloDetectionOutput": _YOLO,
    "Yolov3DetectionOutput": f"{_YOLO} mask anchors_scale",
}

_COMPUTED_DEFAULTS: dict[str, Callable[[LayerParams], float]] = {
    "Spectrogram hoplen": lambda params: params.n_fft // 4,
    "InverseSpectrogram hoplen": lambda params: params.n_fft // 4,
    "MultiHeadAttention scale": lambda params: (params.embed_dim // params.num_heads) ** -0.5,
}

# In each of these lists, a name's index is its enum value in ncnn.
ACTIVATIONS = "none relu leaky_relu clip sigmoid mish hard_swish".split()
BINARY_OPERATIONS = """add sub mul div max min pow rsub rdiv rpow atan2 ratan2 fmod rfmod logaddexp
    floor_divide rfloor_divide remainder rremainder""".split()
UNARY_OPERATIONS = """abs neg floor ceil square sqrt rsqrt exp log sin cos tan asin acos atan
    reciprocal tanh log10 round trunc sign expm1 sinh asinh cosh acosh atanh log1p""".split()
REDUCTIONS = "sum asum sumsquare mean max min prod l1 l2 logsum logsumexp".split()


class PoolingType(enum.IntEnum):
    MAX = 0
    AVERAGE = 1


class PoolingPadMode(enum.IntEnum):
    """How a pooling layer rounds its output size, or pads automatically."""

    CEIL = 0
    FLOOR = 1
    SAME_UPPER = 2
    SAME_LOWER = 3


class PaddingType(enum.IntEnum):
    CONSTANT = 0
    REPLICATE = 1
    REFLECT = 2


class ResizeType(enum.IntEnum):
    NEAREST = 1
    BILINEAR = 2
    BICUBIC = 3


class GridSampleType(enum.IntEnum):
    LINEAR = 1
    NEAREST = 2
    CUBIC = 3


class GridPaddingMode(enum.IntEnum):
    ZEROS = 1
    BORDER = 2
    REFLECTION = 3


class Direction(enum.IntEnum):
    """The order in which a recurrent layer reads its sequence."""

    FORWARD = 0
    REVERSE = 1
    BIDIRECTIONAL = 2


class GemmBiasType(enum.IntEnum):
    """The shape of a Gemm's constant C, for an output of shape [M, N]."""

    NONE = -1
    SCALAR = 0
    VECTOR_M = 1
    MATRIX_M_1 = 2
    MATRIX_M_N = 3
    VECTOR_N = 4


_ENUM_LABELS = {
    "activation_type": ACTIVATIONS,
    "BinaryOp op_type": BINARY_OPERATIONS,
    "UnaryOp op_type": UNARY_OPERATIONS,
    "Eltwise op_type": ["product", "sum", "max"],
    "operation": REDUCTIONS,
    "pooling_type": ["max", "average"],
    "pad_mode": [
        "round up",
        "round down",
        "same size, odd pixel last",
        "same size, odd pixel first",
    ],
    "resize_type": ["none", "nearest", "bilinear", "bicubic"],
    "direction": ["forward", "reverse", "both"],
    "Padding type": ["constant", "repeat the edge", "mirror"],
}
"""The label of each enum value, by "<layer type> <parameter>" or by the parameter alone."""


class ParameterSpec(NamedTuple):
    id: int
    default: int | float | str
    """A value, or the name of the parameter whose value is the default."""


def is_built_in(layer_type: str) -> bool:
    return layer_type in PARAMETER_DECLARATIONS


@functools.lru_cache(maxsize=256)
def get_parameter_specs(layer_type: str) -> dict[str, ParameterSpec]:
    """The ID and the default of each parameter of `layer_type`, by name."""
    specs = {"featmask": ParameterSpec(_FEATURE_MASK_ID, 0)}
    parameter_id = -1
    for entry in PARAMETER_DECLARATIONS.get(layer_type, "").split():
        id_text, _, declaration = entry.rpartition(":")
        name, _, default_text = declaration.partition("=")
        parameter_id = int(id_text) if id_text else parameter_id + 1
        specs[name] = ParameterSpec(parameter_id, _parse_default(default_text))
    return specs


def _parse_default(text: str) -> int | float | str:
    if text.isidentifier():
        return text
    return float(text) if "." in text else int(text or 0)


@functools.lru_cache(maxsize=256)
def get_parameter_names(layer_type: str) -> dict[int, str]:
    """The name of each parameter of `layer_type`, by ID."""
    return {spec.id: name for name, spec in get_parameter_specs(layer_type).items()}


def get_spatial_axes(layer_type: str) -> str:
    """The axes that the window of a convolution or a pooling moves along, outermost first."""
    if layer_type.endswith("1D"):
        return "w"
    if layer_type.endswith("3D"):
        return "dhw"
    return "hw"


def list_enum_labels(layer_type: str, name: str) -> list[str]:
    """The label of each value of the parameter `name`. Empty unless it is an enum."""
    return _ENUM_LABELS.get(f"{layer_type} {name}") or _ENUM_LABELS.get(name, [])


def get_enum_labels(node: ir.Node) -> dict[str, str]:
    """The label of each enum parameter's value, by parameter name."""
    # These two select the layer's function, so their default has a label too.
    values: dict[str, Any] = {"op_type": 0, "pooling_type": 0}
    for name, attribute in node.attributes.items():
        values[name] = attribute.value

    specs = get_parameter_specs(node.op_type)
    label_by_name = {}
    for name, value in values.items():
        labels = list_enum_labels(node.op_type, name)
        if name in specs and isinstance(value, int) and 0 <= value < len(labels):
            label_by_name[name] = labels[value]
    return label_by_name


class LayerParams:
    """A layer's parameters with their defaults, as `params.kernel_w` or `params["kernel_w"]`.

    A parameter that the layer's type does not have reads as 0.
    """

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.layer_type = node.op_type

    def __getattr__(self, name: str) -> Any:
        if name in self.node.attributes:
            return self.node.attributes[name].value
        spec = get_parameter_specs(self.layer_type).get(name)
        if spec is None:
            return 0
        if compute_default := _COMPUTED_DEFAULTS.get(f"{self.layer_type} {name}"):
            return compute_default(self)
        if isinstance(spec.default, str):
            return getattr(self, spec.default)
        return spec.default

    __getitem__ = __getattr__


def get_unstated_defaults(node: ir.Node) -> dict[str, float]:
    """The parameters that a layer does not state, and whose default is a constant other than 0."""
    defaults = {}
    for name, spec in get_parameter_specs(node.op_type).items():
        if name not in node.attributes and not isinstance(spec.default, str):
            if spec.default not in (0, UNSET, NO_BATCH_AXIS):
                defaults[name] = spec.default
    return defaults


def count_directions(params: LayerParams) -> int:
    """The number of directions of a recurrent layer."""
    return 2 if params.direction == Direction.BIDIRECTIONAL else 1
