"""Variants of activations, arithmetic, logic and reductions."""

import numpy as np
from onnx import TensorProto

from op_variants.builder import (
    VariantBuilder,
    make_integer_sampler,
    register_generator,
    sample_booleans,
    sample_floats,
)

FLOAT_ATTRIBUTES = {
    "LeakyRelu": {"alpha": [0.1, 0.0, 1.5, -0.5]},
    "Elu": {"alpha": [0.5, 2.0, -1.0]},
    "Celu": {"alpha": [0.5, 2.0]},
    "Selu": {"alpha": [1.0, 2.5], "gamma": [0.5, 3.0]},
    "HardSigmoid": {"alpha": [1 / 6, 1.0, -0.25], "beta": [0.0, 0.6]},
    "Shrink": {"bias": [0.5, 1.5], "lambd": [0.0, 1.0]},
    "ThresholdedRelu": {"alpha": [0.0, 0.5, -1.0]},
}


def sample_special_floats(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Floats of which a fifth are infinite or NaN."""
    special_values = rng.choice(np.float32([np.inf, -np.inf, np.nan]), shape)
    return np.where(rng.random(shape) < 0.2, special_values, sample_floats(rng, shape))


@register_generator(
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Dropout Erf Exp Floor Identity Log Neg
    Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh HardSwish Mish""",
    variant_count=5,
)
@register_generator(" ".join(FLOAT_ATTRIBUTES), variant_count=10)
def generate_unary(builder: VariantBuilder) -> None:
    attributes = {}
    for name, choices in FLOAT_ATTRIBUTES.get(builder.op_type, {}).items():
        attributes[name] = builder.choice([None, *choices])
    builder.add_op(builder.add_input(builder.choose_shape()), **attributes)


@register_generator("Gelu", variant_count=10, min_opset=20)
def generate_gelu(builder: VariantBuilder) -> None:
    approximation = builder.choice([None, "none", "tanh"])
    builder.add_op(builder.add_input(builder.choose_shape()), approximate=approximation)


@register_generator("Clip", variant_count=15)
def generate_clip(builder: VariantBuilder) -> None:
    x = builder.add_input(builder.choose_shape())
    if builder.opset < 11:
        builder.add_op(x, min=builder.choice([None, -1.0, 0.0]), max=builder.choice([None, 0.5]))
        return
    bounds = [builder.add_operand([], 0.8) if builder.flip_coin(0.7) else "" for _ in range(2)]
    builder.add_op(x, *bounds)


@register_generator("PRelu", variant_count=20)
def generate_prelu(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    slope_shape = builder.choose_broadcast_shape(shape)
    if len(shape) > 1 and builder.flip_coin(0.4):
        slope_shape = [shape[1]] + [1] * (len(shape) - 2)
    builder.add_op(builder.add_input(shape), builder.add_operand(slope_shape, 0.8))


@register_generator("Add Sub Mul Div Pow Mod Max Min Sum Mean", variant_count=20)
@register_generator("Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor", variant_count=10)
def generate_arithmetic(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    is_variadic = builder.op_type in ("Max", "Min", "Sum", "Mean")
    sampler = sample_booleans if builder.op_type in ("And", "Or", "Xor") else sample_floats
    operands = []
    for _ in range(builder.choice([1, 2, 2, 3]) if is_variadic else 2):
        operands.append(builder.add_operand(builder.choose_broadcast_shape(shape), 0.3, sampler))
    if builder.op_type == "Pow" and builder.flip_coin():
        exponent = builder.choice([2, 3, 4, 9, 0.5, -0.5, -1, -2, 0, 1, 1.5])
        operands[1] = builder.add_constant(exponent, np.float32)
    builder.add_op(*operands, fmod=1 if builder.op_type == "Mod" else None)


@register_generator("Not IsNaN IsInf", variant_count=5)
def generate_predicate(builder: VariantBuilder) -> None:
    sampler = sample_booleans if builder.op_type == "Not" else sample_special_floats
    attributes = {}
    if builder.op_type == "IsInf":
        attributes[builder.choice(["detect_negative", "detect_positive"])] = builder.randint(0, 1)
    builder.add_op(builder.add_input(builder.choose_shape(), sampler), **attributes)


@register_generator("Where", variant_count=30)
def generate_where(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    condition = builder.add_operand(builder.choose_broadcast_shape(shape), 0.3, sample_booleans)
    branches = []
    for _ in range(2):
        sampler = builder.choice([sample_floats, sample_special_floats])
        branches.append(builder.add_operand(builder.choose_broadcast_shape(shape), 0.4, sampler))
    builder.add_op(condition, *branches)


@register_generator("Cast", variant_count=15)
def generate_cast(builder: VariantBuilder) -> None:
    sampler = builder.choice([sample_floats, sample_booleans, make_integer_sampler(-5, 6)])
    x = builder.add_input(builder.choose_shape(), sampler)
    types = [TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64, TensorProto.INT32]
    y = builder.add_op(x, to=builder.choice(types))
    builder.add_node("Cast", y, to=TensorProto.FLOAT)


@register_generator(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""",
    variant_count=15,
)
def generate_reduction(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axes = builder.choose_axes(len(shape)) if builder.flip_coin(0.85) else None
    input_opset = 13 if builder.op_type == "ReduceSum" else 18
    attributes = {"keepdims": builder.choice([None, 0, 1])}
    if builder.opset >= input_opset and builder.flip_coin(0.3):
        attributes["noop_with_empty_axes"] = 1
    builder.add_op_with_setting(builder.add_input(shape), "axes", axes, input_opset, **attributes)


@register_generator("ArgMax ArgMin", variant_count=15)
def generate_arg_reduction(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    builder.add_op(
        builder.add_input(shape),
        axis=builder.choose_axis(len(shape)),
        keepdims=builder.choice([None, 0]),
        select_last_index=builder.choice([None, 1]) if builder.opset >= 12 else None,
    )


@register_generator("TopK", variant_count=15, min_opset=11)
def generate_top_k(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choose_axis(len(shape))
    count = builder.add_constant([builder.randint(1, builder.get_size(shape[axis]))])
    largest = builder.choice([None, 0])
    builder.add_op(builder.add_input(shape), count, output_count=2, axis=axis, largest=largest)


@register_generator("Softmax LogSoftmax", variant_count=20)
def generate_softmax(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choose_axis(len(shape)) if builder.flip_coin(0.8) else None
    builder.add_op(builder.add_input(shape), axis=axis)


@register_generator("CumSum", variant_count=20, min_opset=11)
def generate_cumulative_sum(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    builder.add_op(
        builder.add_input(shape),
        builder.add_constant(builder.choose_axis(len(shape))),
        exclusive=builder.choice([None, 0, 1]),
        reverse=builder.choice([None, 0, 1]),
    )
