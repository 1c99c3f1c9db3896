"""Variants of convolutions, poolings, products, normalizations, resampling and recurrent ops."""

from typing import Any

import numpy as np

from op_variants.builder import (
    SIZES,
    SPATIAL_SIZES,
    VariantBuilder,
    register_generator,
    sample_booleans,
    sample_floats,
)

SPATIAL_RANKS = (1, 2, 2, 2, 3)
COORDINATE_MODES = """half_pixel half_pixel asymmetric asymmetric align_corners pytorch_half_pixel
    half_pixel_symmetric tf_half_pixel_for_nn tf_crop_and_resize""".split()
NEAREST_MODES = (None, "floor", "floor", "ceil", "round_prefer_ceil")
EINSUM_EQUATIONS = """ij,jk->ik ij,kj->ik bij,bjk->bik bhqd,bhkd->bhqk bchw,oc->bohw i,j->ij i,i->
    ij->ji ijk->j ij,ij->i ii->i ij,jk ...ij,...jk->...ik bi,ioj,bj->bo bqc,bchw->bqhw
    bhwc,hkc->bhwk bmchw,bnmc->bmhwn""".split()
GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
OTHER_ACTIVATIONS = {
    "RNN": ["Relu"],
    "GRU": ["Sigmoid", "Relu"],
    "LSTM": ["Sigmoid", "Relu", "Tanh"],
}


def sample_small_floats(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return sample_floats(rng, shape) / 4


def sample_positive_floats(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.abs(sample_floats(rng, shape)) + np.float32(0.1)


def choose_window(builder: VariantBuilder, rank: int, can_dilate: bool = True) -> dict[str, Any]:
    kernel_shape = builder.choices([1, 2, 3, 3, 5], k=rank)
    attributes: dict[str, Any] = {"kernel_shape": kernel_shape}
    if builder.flip_coin(0.6):
        attributes["strides"] = builder.choices([1, 2, 2, 3], k=rank)
    padding = builder.choice(["explicit"] * 4 + ["none", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if padding == "explicit":
        attributes["pads"] = [builder.randint(0, min(2, size - 1)) for size in kernel_shape * 2]
    elif padding != "none":
        attributes["auto_pad"] = padding
    # With SAME padding, ONNX Runtime rejects dilations, or ignores them against the specification.
    if can_dilate and not padding.startswith("SAME") and builder.flip_coin(0.3):
        attributes["dilations"] = builder.choices([1, 2, 3], k=rank)
    return attributes


@register_generator("Conv ConvTranspose", variant_count=60)
def generate_convolution(builder: VariantBuilder) -> None:
    rank = builder.choice(SPATIAL_RANKS)
    group_count = builder.choice([1, 1, 1, 2, 3, 8])
    group_inputs, group_outputs = builder.choices([1, 1, 2, 3, 4, 8], k=2)
    attributes = choose_window(builder, rank)
    shape = builder.choose_image_shape(group_count * group_inputs, rank)
    weight_shape = [group_count * group_outputs, group_inputs, *attributes["kernel_shape"]]
    if builder.op_type == "ConvTranspose":
        weight_shape[:2] = [group_count * group_inputs, group_outputs]
        strides = attributes.get("strides", [1] * rank)
        if builder.flip_coin(0.3):
            attributes["output_padding"] = [builder.randrange(stride) for stride in strides]
        elif builder.flip_coin(0.2) and "pads" not in attributes:
            sizes = zip(map(builder.get_size, shape[2:]), strides, strict=True)
            attributes["output_shape"] = [size * stride for size, stride in sizes]
    if builder.flip_coin(0.3):
        del attributes["kernel_shape"]
    x = builder.add_input(shape)
    weight = builder.add_operand(weight_shape, 0.9, sample_small_floats)
    bias = builder.add_weight([group_count * group_outputs]) if builder.flip_coin(0.7) else ""
    builder.add_op(x, weight, bias, group=group_count, **attributes)


@register_generator("MaxPool AveragePool", variant_count=50)
def generate_pooling(builder: VariantBuilder) -> None:
    rank = builder.choice(SPATIAL_RANKS)
    is_average = builder.op_type == "AveragePool"
    attributes = choose_window(builder, rank, can_dilate=not is_average or builder.opset >= 19)
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = builder.choice([None, 0, 1])
    if is_average:
        attributes["count_include_pad"] = builder.choice([None, 0, 1])
    shape = builder.choose_image_shape(builder.choose_dim(), rank)
    builder.add_op(builder.add_input(shape), **attributes)


@register_generator("GlobalAveragePool GlobalMaxPool", variant_count=10)
def generate_global_pooling(builder: VariantBuilder) -> None:
    shape = builder.choose_image_shape(builder.choose_dim(), builder.choice(SPATIAL_RANKS))
    builder.add_op(builder.add_input(shape))


@register_generator("MatMul", variant_count=40)
def generate_mat_mul(builder: VariantBuilder) -> None:
    *outer_dims, row_count = builder.choose_shape()[:4]
    inner_size = builder.choose_dim()
    left_shape = [*builder.choose_broadcast_shape(outer_dims), row_count, inner_size]
    right_shape = [*builder.choose_broadcast_shape(outer_dims), inner_size, builder.choose_dim()]
    shapes = [[inner_size] if builder.flip_coin(0.15) else s for s in (left_shape, right_shape)]
    builder.add_op(builder.add_operand(shapes[0], 0.2), builder.add_operand(shapes[1]))


@register_generator("Gemm", variant_count=30)
def generate_gemm(builder: VariantBuilder) -> None:
    m, k, n = (builder.choose_dim() for _ in range(3))
    transposes_left, transposes_right = builder.flip_coin(0.3), builder.flip_coin()
    builder.add_op(
        builder.add_operand([k, m] if transposes_left else [m, k], 0.15),
        builder.add_operand([n, k] if transposes_right else [k, n], 0.7),
        builder.add_operand(builder.choose_broadcast_shape([m, n]), 0.7) * builder.flip_coin(0.8),
        transA=int(transposes_left),
        transB=int(transposes_right),
        alpha=builder.choice([None, None, 0.5, -2.0]),
        beta=builder.choice([None, None, 0.0, 1.5]),
    )


@register_generator("Einsum", variant_count=40, min_opset=12)
def generate_einsum(builder: VariantBuilder) -> None:
    equation = builder.choice(EINSUM_EQUATIONS)
    terms = equation.partition("->")[0].replace("...", "xy").split(",")
    dims = {label: builder.choose_dim(SIZES[:-1]) for label in dict.fromkeys("".join(terms))}
    operands = [builder.add_operand([dims[label] for label in term], 0.2) for term in terms]
    builder.add_op(*operands, equation=equation)


@register_generator("BatchNormalization InstanceNormalization", variant_count=20)
@register_generator("GroupNormalization", variant_count=20, min_opset=21)
def generate_channel_norm(builder: VariantBuilder) -> None:
    channel_count = builder.choice([1, 2, 3, 4, 6, 8, 16])
    shape = builder.choose_image_shape(channel_count, builder.choice([0, *SPATIAL_RANKS]))
    inputs = [builder.add_input(shape)]
    inputs += [builder.add_operand([channel_count], 0.9) for _ in range(2)]
    attributes = {"epsilon": builder.choice([None, 1e-3, 0.1])}
    if builder.op_type == "BatchNormalization":
        inputs.append(builder.add_weight([channel_count]))
        inputs.append(builder.add_weight([channel_count], sample_positive_floats))
    elif builder.op_type == "GroupNormalization":
        attributes["num_groups"] = builder.choice([1, 2, channel_count])
    builder.add_op(*inputs, **attributes)


@register_generator("LayerNormalization", variant_count=25, min_opset=17)
@register_generator("RMSNormalization", variant_count=20, min_opset=23)
def generate_layer_norm(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choice([-1, builder.choose_axis(len(shape))])
    weight_shape = shape[axis:]
    if builder.flip_coin(0.2):
        weight_shape = builder.choose_broadcast_shape(shape)
    inputs = [builder.add_input(shape), builder.add_operand(weight_shape, 0.9)]
    if builder.op_type == "LayerNormalization" and builder.flip_coin(0.7):
        inputs.append(builder.add_operand(weight_shape, 0.9))
    builder.add_op(*inputs, axis=axis, epsilon=builder.choice([None, 1e-3, 0.1]))


@register_generator("LRN", variant_count=15)
def generate_lrn(builder: VariantBuilder) -> None:
    builder.add_op(
        builder.add_input(builder.choose_image_shape(builder.choose_dim(), spatial_rank=2)),
        size=builder.choice([1, 3, 5]),
        alpha=builder.choice([None, 0.5]),
        beta=builder.choice([None, 0.5, 1.0]),
        bias=builder.choice([None, 2.0]),
    )


@register_generator("Resize", variant_count=120)
def generate_resize(builder: VariantBuilder) -> None:
    shape = builder.choose_image_shape(builder.choose_dim(), builder.choice(SPATIAL_RANKS))
    axes = list(range(2, len(shape)))
    if len(shape) == 4 and builder.flip_coin(0.15):  # the channels are last
        axes = [1, 2]
    mode = builder.choice(["nearest", "nearest", "linear", "linear", "cubic"])
    scales = [1.0] * len(shape)
    for axis in axes:
        scales[axis] = builder.choice([2, 2, 2, 3, 4, 1, 0.5, 0.5, 1.5, 0.6, 2.3])
    x = builder.add_input(shape)
    if builder.opset < 11:
        builder.add_op(x, builder.add_constant(scales, np.float32), mode=mode)
        return

    attributes = choose_sampling(builder, mode)
    listed_axes = list(range(len(shape)))
    if builder.opset >= 18 and builder.flip_coin(0.3):
        listed_axes = attributes["axes"] = axes
    omitted = builder.add_constant([], np.float32) if builder.opset < 13 else ""
    region = omitted
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        starts = [builder.choice([0, 0.2, -0.2]) if axis in axes else 0 for axis in listed_axes]
        ends = [builder.choice([1, 0.7, 1.3]) if axis in axes else 1 for axis in listed_axes]
        region = builder.add_constant(starts + ends, np.float32)
        attributes["extrapolation_value"] = builder.choice([None, 10.0])
    if builder.flip_coin():
        listed_scales = builder.add_constant([scales[axis] for axis in listed_axes], np.float32)
        builder.add_op(x, region, listed_scales, **attributes)
        return

    if "axes" in attributes:
        policies = [None, "not_larger", "not_smaller"]
        attributes["keep_aspect_ratio_policy"] = builder.choice(policies)
    sizes = []
    for axis in listed_axes:
        if axis in axes:
            sizes.append(builder.add_constant([builder.choice([*SPATIAL_SIZES, 22, 46])]))
        else:
            input_sizes = builder.add_node("Shape", x)
            sizes.append(builder.add_node("Gather", input_sizes, builder.add_constant([axis])))
    builder.add_op(x, region, omitted, builder.add_node("Concat", *sizes, axis=0), **attributes)


def choose_sampling(builder: VariantBuilder, mode: str) -> dict[str, Any]:
    coordinate_modes = set(COORDINATE_MODES)
    if builder.opset >= 13:
        coordinate_modes.remove("tf_half_pixel_for_nn")
    if builder.opset < 19:
        coordinate_modes.remove("half_pixel_symmetric")
    coordinate_mode = builder.choice(
        [name for name in COORDINATE_MODES if name in coordinate_modes]
    )
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinate_mode}
    if mode == "nearest":
        attributes["nearest_mode"] = builder.choice(NEAREST_MODES)
    elif builder.opset >= 18 and builder.flip_coin(0.3):
        attributes["antialias"] = 1
    if mode == "cubic":
        attributes["cubic_coeff_a"] = builder.choice([None, None, -0.5])
        attributes["exclude_outside"] = builder.choice([None, None, 1])
    return attributes


@register_generator("GridSample", variant_count=50, min_opset=16)
def generate_grid_sample(builder: VariantBuilder) -> None:
    rank = builder.choice([2, 2, 3])
    shape = builder.choose_image_shape(builder.choose_dim(), rank)
    grid_shape = [shape[0], *(builder.choose_dim() for _ in range(rank)), rank]
    mode = builder.choice(["linear", "nearest", "cubic"])
    if builder.opset < 20 and mode != "nearest":
        mode = f"bi{mode}"
    builder.add_op(
        builder.add_input(shape),
        builder.add_operand(grid_shape, 0.3, lambda *arguments: sample_floats(*arguments) / 2),
        mode=mode,
        padding_mode=builder.choice([None, "border", "reflection"]),
        align_corners=builder.choice([None, 1]),
    )


@register_generator("RNN GRU LSTM", variant_count=30)
def generate_recurrent(builder: VariantBuilder) -> None:
    direction = builder.choice(["forward", "forward", "reverse", "bidirectional"])
    direction_count = 2 if direction == "bidirectional" else 1
    feature_count, hidden_size = builder.choices(SIZES, k=2)
    row_count = GATE_COUNTS[builder.op_type] * hidden_size
    batch_dim = builder.choose_batch_dim()

    def add_weight(*shape: int, probability: float = 1) -> str:
        if not builder.flip_coin(probability):
            return ""
        return builder.add_weight([direction_count, *shape], sample_small_floats)

    inputs = [builder.add_input([builder.choose_dim(), batch_dim, feature_count])]
    inputs += [add_weight(row_count, feature_count), add_weight(row_count, hidden_size)]
    inputs += [add_weight(2 * row_count, probability=0.8), ""]
    state_count = 2 if builder.op_type == "LSTM" else 1
    for _ in range(state_count):
        state_shape = [direction_count, batch_dim, hidden_size]
        inputs.append(builder.add_operand(state_shape, 0.3) if builder.flip_coin() else "")
    attributes: dict[str, Any] = {"direction": direction, "hidden_size": hidden_size}
    if builder.op_type == "LSTM":
        inputs.append(add_weight(3 * hidden_size, probability=0.15))
    if builder.op_type == "GRU":
        attributes["linear_before_reset"] = builder.choice([None, 1, 1])
    if builder.flip_coin(0.15):
        attributes["activations"] = OTHER_ACTIVATIONS[builder.op_type] * direction_count
    if builder.flip_coin(0.1):
        attributes["clip"] = 1.0
    builder.add_op(*inputs, output_count=builder.randint(1, 1 + state_count), **attributes)


@register_generator("Attention", variant_count=40, min_opset=23)
def generate_attention(builder: VariantBuilder) -> None:
    batch_dim = builder.choose_batch_dim()
    key_heads = builder.choice([1, 2, 3])
    query_heads = key_heads * builder.choice([1, 1, 2])
    query_count = builder.choose_dim()
    key_count = builder.choice([query_count, builder.choose_dim()])
    head_width = builder.choice([1, 4, 8, 16])
    operands = [
        (query_heads, query_count, head_width),
        (key_heads, key_count, head_width),
        (key_heads, key_count, builder.choice([head_width, 3])),
    ]
    attributes = {
        "is_causal": builder.choice([None, None, 1]),
        "scale": builder.choice([None, 0.3]),
        "softcap": builder.choice([None, None, None, 2.0]),
    }
    if builder.flip_coin(0.7):
        inputs = [builder.add_input([batch_dim, *operand]) for operand in operands]
    else:
        attributes |= {"q_num_heads": query_heads, "kv_num_heads": key_heads}
        inputs = []
        for head_count, token_count, width in operands:
            inputs.append(builder.add_input([batch_dim, token_count, head_count * width]))
    if builder.flip_coin():
        mask_shape = builder.choose_broadcast_shape([batch_dim, query_heads])
        sampler = builder.choice([sample_floats, sample_booleans])
        inputs.append(builder.add_operand([*mask_shape, query_count, key_count], 0.3, sampler))
    builder.add_op(*inputs, **attributes)
