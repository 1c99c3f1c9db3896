"""Variants of the ops that move, select or create elements."""

import math

import numpy as np
from onnx import TensorProto, numpy_helper

from op_variants.builder import VariantBuilder, make_integer_sampler, register_generator

INT64_MAX = 2**63 - 1


@register_generator("Reshape", variant_count=20)
def generate_reshape(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    copied_count = builder.randint(0, len(shape) - 1)
    remaining_count = math.prod(map(builder.get_size, shape[copied_count:]))
    sizes = []
    for _ in range(builder.randint(0, 2)):
        divisors = [size for size in range(1, 17) if remaining_count % size == 0]
        sizes.append(builder.choice(divisors))
        remaining_count //= sizes[-1]
    sizes.append(-1 if builder.is_dynamic or builder.flip_coin() else remaining_count)
    builder.shuffle(sizes)
    builder.add_op(builder.add_input(shape), builder.add_constant([0] * copied_count + sizes))


@register_generator("Flatten", variant_count=10)
def generate_flatten(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choice([None, len(shape), builder.choose_axis(len(shape))])
    builder.add_op(builder.add_input(shape), axis=axis)


@register_generator("Squeeze Unsqueeze", variant_count=10)
def generate_squeeze(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    if builder.op_type == "Unsqueeze":
        count = builder.randint(1, 2)
        axes = builder.choose_axes(len(shape) + count, count)
    else:
        axes = builder.choose_axes(len(shape))
        for axis in axes:
            shape[axis] = 1
        if not builder.is_dynamic and builder.flip_coin(0.3):
            axes = None
    builder.add_op_with_setting(builder.add_input(shape), "axes", axes, input_opset=13)


@register_generator("Transpose", variant_count=20)
def generate_transpose(builder: VariantBuilder) -> None:
    shape = builder.choose_shape(min_rank=2)
    permutation = builder.sample(range(len(shape)), len(shape))
    builder.add_op(builder.add_input(shape), perm=permutation if builder.flip_coin(0.9) else None)


@register_generator("Concat", variant_count=20)
def generate_concat(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choose_axis(len(shape))
    operands = []
    for _ in range(builder.randint(1, 4)):
        shape[axis] = builder.choose_dim()
        operands.append(builder.add_operand(shape, 0.3))
    builder.add_op(*operands, axis=axis)


@register_generator("Split", variant_count=20)
def generate_split(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choose_axis(len(shape))
    count = builder.randint(1, 3)
    sizes = None
    attributes = {"axis": axis, "output_count": count}
    if builder.flip_coin():
        sizes = [builder.randint(1, 4) for _ in range(count)]
        shape[axis] = sum(sizes)
    elif builder.opset >= 18:
        attributes["num_outputs"] = count
    builder.add_op_with_setting(builder.add_input(shape), "split", sizes, 13, **attributes)


@register_generator("Slice", variant_count=40)
def generate_slice(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axes = builder.choose_axes(len(shape))
    ranges = []
    for axis in axes:
        size = builder.get_size(shape[axis])
        first, last = sorted(builder.randrange(size) for _ in range(2))
        step = builder.choice([1, 1, 1, 2, 3, -1, -2])
        if step > 0:
            start = builder.choice([0, first, first - size, -size - 2])
            end = builder.choice([INT64_MAX, last + 1, last + 1 - size or size + 3])
        else:
            start = builder.choice([-1, last, INT64_MAX])
            end = builder.choice([-INT64_MAX, first - 1 - size])
        ranges.append((start, end, axis, step))
    settings = map(builder.add_constant, zip(*ranges, strict=True))
    builder.add_op(builder.add_input(shape), *settings)


@register_generator("Gather", variant_count=40)
def generate_gather(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choose_axis(len(shape))
    size = builder.get_size(shape[axis])
    sampler = make_integer_sampler(-size if builder.flip_coin(0.4) else 0, size)
    index_shape = builder.choice([[], [1], [3], [50], [1, 5], [2, 3]])
    x = builder.add_operand(shape, 0.3)
    builder.add_op(x, builder.add_operand(index_shape, 0.6, sampler), axis=axis)


@register_generator("ScatterND", variant_count=20, min_opset=11)
def generate_scatter_nd(builder: VariantBuilder) -> None:
    """Exporters write an assignment to a slice in this way, so the indices are mostly constant."""
    shape = builder.choose_shape()
    depth = builder.randint(1, len(shape))
    sizes = np.array([builder.get_size(dim) for dim in shape[:depth]])
    count = builder.randint(1, min(6, int(sizes.prod())))

    def sample_indices(rng: np.random.Generator, _: tuple[int, ...]) -> np.ndarray:
        offsets = rng.choice(sizes.prod(), count, replace=False)
        return np.stack(np.unravel_index(offsets, sizes), -1) - sizes * (builder.opset % 2)

    reduction = builder.choice([None, None, "add", "mul", "max"]) if builder.opset >= 18 else None
    builder.add_op(
        builder.add_operand(shape, 0.2),
        builder.add_operand([count, depth], 0.9, sample_indices),
        builder.add_operand([count, *shape[depth:]], 0.2),
        reduction=reduction,
    )


@register_generator("GatherND", variant_count=15, min_opset=12)
def generate_gather_nd(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    batch_rank = builder.choice([0, 0, 1]) if len(shape) > 1 else 0
    depth = builder.randint(1, len(shape) - batch_rank)
    size = min(map(builder.get_size, shape[batch_rank : batch_rank + depth]))
    index_shape = [*shape[:batch_rank], *builder.choice([[], [3], [2, 3]]), depth]
    indices = builder.add_operand(index_shape, 0.5, make_integer_sampler(-size, size))
    builder.add_op(builder.add_operand(shape, 0.2), indices, batch_dims=batch_rank)


@register_generator("GatherElements ScatterElements", variant_count=15, min_opset=11)
def generate_element_indexing(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    axis = builder.choose_axis(len(shape))
    size = builder.get_size(shape[axis])
    index_shape = list(shape)
    # The result of a scatter is undefined for repeated indices.
    index_shape[axis] = builder.choice([1, 3]) if builder.op_type == "GatherElements" else 1
    inputs = [builder.add_operand(shape, 0.2)]
    inputs.append(builder.add_operand(index_shape, 0.6, make_integer_sampler(-size, size)))
    if builder.op_type == "ScatterElements":
        inputs.append(builder.add_operand(index_shape, 0.2))
    builder.add_op(*inputs, axis=axis)


@register_generator("Pad", variant_count=40)
def generate_pad(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    mode = builder.choice(["constant", "constant", "edge", "reflect", "wrap"])
    axes = builder.choose_axes(len(shape))
    pads = np.zeros((2, len(shape)), int)
    min_pad = builder.choice([0, 0, 0, -1])
    for axis in axes:
        max_pad = min(3, builder.get_size(shape[axis]) - 1) if mode == "reflect" else 3
        pads[:, axis] = [builder.randint(min_pad, max_pad) for _ in range(2)]
    value = builder.choice([None, 0.0, -1.5]) if mode == "constant" else None
    x = builder.add_input(shape)
    if builder.opset < 11:
        builder.add_op(x, pads=pads.ravel().tolist(), mode=mode, value=value)
        return
    settings = ["" if value is None else builder.add_constant(value, np.float32)]
    if builder.opset >= 18 and builder.flip_coin():
        pads = pads[:, axes]
        settings.append(builder.add_constant(axes))
    builder.add_op(x, builder.add_constant(pads.ravel()), *settings, mode=mode)


@register_generator("Tile", variant_count=15)
def generate_tile(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    repeats = [builder.choice([1, 1, 2, 3]) for _ in shape]
    builder.add_op(builder.add_input(shape), builder.add_constant(repeats))


@register_generator("Expand", variant_count=20)
def generate_expand(builder: VariantBuilder) -> None:
    shape = builder.choose_shape()
    x = builder.add_input(builder.choose_broadcast_shape(shape))
    if builder.is_dynamic:
        sizes = builder.add_node("Shape", builder.add_input(shape))
    else:
        sizes = builder.add_constant([1 if builder.flip_coin(0.2) else dim for dim in shape])
    builder.add_op(x, sizes)


@register_generator("ConstantOfShape", variant_count=10)
def generate_constant_of_shape(builder: VariantBuilder) -> None:
    builder.is_dynamic = True
    x = builder.add_input(builder.choose_shape())
    value = builder.choice([None, numpy_helper.from_array(np.float32([2.5]))])
    builder.add_node("Sub", builder.add_op(builder.add_node("Shape", x), value=value), x)


@register_generator("Shape", variant_count=5)
def generate_shape(builder: VariantBuilder) -> None:
    builder.is_dynamic = True
    x = builder.add_input(builder.choose_shape())
    sizes = builder.add_op(x, start=builder.choice([None, -1]) if builder.opset >= 15 else None)
    floats = builder.add_node("Cast", sizes, to=TensorProto.FLOAT)
    builder.add_node("Mul", floats, builder.add_node("ReduceMax", x, keepdims=0))


@register_generator("Range", variant_count=10, min_opset=11)
def generate_range(builder: VariantBuilder) -> None:
    builder.is_dynamic = True
    shape = builder.choose_shape()
    x = builder.add_input(shape)
    axis = builder.add_constant(builder.choose_axis(len(shape)))
    size = builder.add_node("Gather", builder.add_node("Shape", x), axis)
    step = builder.choice([1, 1, 2, -1])
    bounds = [builder.add_constant(builder.choice([0, -2])), size]
    positions = builder.add_op(*bounds[:: np.sign(step)], builder.add_constant(step))
    floats = builder.add_node("Cast", positions, to=TensorProto.FLOAT)
    builder.add_node("Add", floats, builder.add_node("ReduceMax", x, keepdims=0))


@register_generator("Trilu", variant_count=10, min_opset=14)
def generate_trilu(builder: VariantBuilder) -> None:
    diagonal = builder.add_constant(builder.randint(-2, 2)) if builder.flip_coin() else ""
    x = builder.add_input(builder.choose_shape(min_rank=2))
    builder.add_op(x, diagonal, upper=builder.choice([None, 0, 1]))


@register_generator("DepthToSpace SpaceToDepth", variant_count=15)
def generate_pixel_shuffle(builder: VariantBuilder) -> None:
    block_size = builder.choice([1, 2, 2, 3])
    shape = builder.choose_image_shape(builder.choice([1, 2, 3, 4]), spatial_rank=2)
    mode = None
    if builder.op_type == "DepthToSpace":
        shape[1] *= block_size**2
        mode = builder.choice([None, "DCR", "CRD"])
    else:
        shape[2:] = [dim * block_size if isinstance(dim, int) else dim for dim in shape[2:]]
    builder.add_op(builder.add_input(shape), blocksize=block_size, mode=mode)
