"""TensorRT as a target. docs/doctor.md names the source of these facts."""

import onnx

from graphlab.compatibility.targets import ANY_OP, Target
from graphlab.formats.onnx.checks.tensorrt_limits import LIMITS

_VERSION = "11.5"
_OPSETS = (9, 25)
_UNSUPPORTED_OPS = """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger Det DynamicQuantizeLinear ImageDecoder MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit
    TfIdfVectorizer Unique
""".split()

# The parser narrows float64 to float32.
_IEEE_FLOATS = ("float32", "float16", "float64")
_FLOATS = (*_IEEE_FLOATS, "bfloat16")
_NUMBERS = (*_FLOATS, "int32", "int64")
_QUANTIZED_TYPES = ("int8", "int4", "float8_e4m3fn", "float4_e2m1fn")
_ALL_TYPES = (*_NUMBERS, "bool", *_QUANTIZED_TYPES)

_IEEE_FLOAT_OPS = """
    DeformConv GlobalLpPool HardSwish LpNormalization LpPool Mish NonMaxSuppression RoiAlign
""".split()
_FLOAT_OPS = """
    Einsum Erf Gemm GridSample Hardmax MatMul MaxPool PRelu QuantizeLinear ReduceLogSumExp Resize
    Upsample
""".split()
_ARITHMETIC_OPS = """
    Abs Add ArgMax ArgMin Clip CumSum DepthToSpace Div Greater GreaterOrEqual Less LessOrEqual Max
    Min Mod Mul Neg Pow ReduceL1 ReduceL2 ReduceLogSum ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Sign SpaceToDepth Sub TopK
""".split()
_DTYPES = {
    ANY_OP: _ALL_TYPES,
    **dict.fromkeys(_IEEE_FLOAT_OPS, _IEEE_FLOATS),
    **dict.fromkeys(_FLOAT_OPS, _FLOATS),
    **dict.fromkeys(_ARITHMETIC_OPS, _NUMBERS),
    # Only an input or an output of the network may be uint8.
    **dict.fromkeys(["Cast", "CastLike", "Identity", "Shape", "Size"], (*_ALL_TYPES, "uint8")),
    "DequantizeLinear": _QUANTIZED_TYPES,
    "Range": ("float32", "float64", "int32", "int64"),
}


def create_tensorrt_target() -> Target:
    schemas = onnx.defs.get_all_schemas_with_history()
    standard_ops = {
        schema.name
        for schema in schemas
        if not schema.domain and schema.since_version <= _OPSETS[1]
    }
    return Target(
        "tensorrt",
        ops=standard_ops.difference(_UNSUPPORTED_OPS),
        opsets=_OPSETS,
        version=_VERSION,
        dynamic_quant_scale=False,
        per_channel_quant="weights",
        containers=False,
        functions=True,
        limits=LIMITS,
        dtypes=_DTYPES,
    )
