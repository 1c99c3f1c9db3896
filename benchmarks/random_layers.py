"""Seeded random networks for the converters to ncnn and C: every layer type, with rare attributes.

As in `random_graphs`, the order of the random choices determines the network of a seed.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper
from random_graphs import REFERENCE_CASE_INDEX, Feeds, PatternBuilder, RandomGraphBuilder, Shape

OPSET = 20
# Added to each dynamic spatial dimension in the second test case.
DYNAMIC_DIM_INCREMENT = 3
RESIZED_DIMS = [1, 2, 3, 4, 5, 6, 9, 10, 11, 14, 23]
ZERO_PROBABILITY = 0.2
HIDDEN_SIZE = 6
ACTIVATIONS = (
    "Relu Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Elu Selu Celu Gelu Erf Softplus Mish "
    "Abs Neg Exp Clip Pow PRelu Sqrt"
).split()
REDUCTIONS = ("Mean", "Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")


def generate_random_network(
    seed: int, static_shape: bool = False
) -> tuple[onnx.ModelProto, list[Feeds]]:
    """Return a network and two test cases, of different shapes if its input is dynamic."""
    builder = RandomNetworkBuilder(seed, static_shape)
    while len(builder.tensors) < builder.target_tensor_count:
        builder.try_add_pattern()
    builder.add_output(list(builder.tensors)[-1])
    return builder.proto, builder.generate_feeds()


def generate_resized_feeds(proto: onnx.ModelProto, seed: int, count: int) -> list[Feeds]:
    """Return inputs with small and odd dynamic dimensions, and some zero elements.

    The model may reject some of the shapes.
    """
    rng = np.random.default_rng(seed)
    _, *dims = proto.graph.input[0].type.tensor_type.shape.dim
    test_cases = []
    for _ in range(count):
        shape = [1]
        for dim in dims:
            shape.append(dim.dim_value or rng.choice(RESIZED_DIMS))
        x = rng.standard_normal(shape, np.float32) * rng.choice([1, 1, 5])
        is_zero = rng.random(shape) < ZERO_PROBABILITY
        test_cases.append({"x": np.where(is_zero, 0, x).astype(np.float32)})
    return test_cases


class RandomNetworkBuilder(RandomGraphBuilder):
    max_element_count = 200_000

    def __init__(self, seed: int, static_shape: bool) -> None:
        super().__init__(seed, OPSET)
        self.weight_rng = np.random.default_rng(seed)
        self.target_tensor_count = self.choose_one(2, 3, 5)
        self.last_pattern = self.choose_one(*self.list_patterns())

        channel_count = self.choose_one(1, 3, 4, 8, 16, 20, 36)
        spatial_dims = self.choose_spatial_dims()
        shape = (1, channel_count, *spatial_dims)
        if not static_shape and self.choose_one(True, False):
            larger_dims = [dim + DYNAMIC_DIM_INCREMENT for dim in spatial_dims]
            self.input_shapes = [shape, (1, channel_count, *larger_dims)]
            dim_names = ["d", "h", "w"][3 - len(spatial_dims) :]
            declared_shape = ("batch", channel_count, *dim_names)
        else:
            self.input_shapes = [shape, shape]
            declared_shape = shape
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, declared_shape)
        self.proto.graph.input[0].CopyFrom(x)
        self.tensors = {"x": self.generate_feeds()[REFERENCE_CASE_INDEX]["x"]}

    def choose_spatial_dims(self) -> Shape:
        image_dims = (self.choose_one(4, 7, 12), self.choose_one(4, 8, 9, 37))
        sequence_dims = (self.choose_one(6, 19),)
        volume_dims = (3, 4, 5)
        options = [image_dims] * 5 + [sequence_dims, volume_dims, ()]
        return self.choose_one(*options)

    def generate_feeds(self) -> list[Feeds]:
        return [
            {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
            for shape in self.input_shapes
        ]

    def list_patterns(self) -> list[PatternBuilder]:
        return [self.add_convolution] * 4 + [
            self.add_pool,
            self.add_resize,
            self.add_activation,
            self.add_activation,
            self.add_broadcast_op,
            self.add_gate,
            self.add_reduction,
            self.add_normalization,
            self.add_linear,
            self.add_matmul,
            self.add_recurrent_layer,
            self.add_gather,
            self.add_data_movement,
            self.add_reshape,
            self.add_squeeze,
            self.add_transpose,
            self.add_slice,
            self.add_pad,
            self.add_concat,
            self.add_split,
            self.add_shape_computation,
            self.add_computed_slice,
        ]

    def generate_weight(self, *shape: int) -> np.ndarray:
        fan_in = np.prod(shape[1:])
        return self.weight_rng.standard_normal(shape) / np.sqrt(fan_in)

    def choose_values(self, count: int, options: tuple[int, ...]) -> list[int]:
        return [self.choose_one(*options) for _ in range(count)]

    def choose_window_attributes(self, spatial_rank: int) -> dict[str, Any]:
        auto_padding = {"auto_pad": self.choose_one("SAME_UPPER", "SAME_LOWER")}
        random_padding = {"pads": self.choose_values(2 * spatial_rank, (0, 1, 1, 2))}
        unit_padding = {"pads": [1] * 2 * spatial_rank}
        padding = self.choose_one({}, auto_padding, random_padding, unit_padding)
        strides = self.choose_values(spatial_rank, (1, 2, 2, 3))
        return padding | self.choose_one({}, {"strides": strides})

    def add_convolution(self, x: str, shape: Shape) -> str:
        spatial_rank = len(shape) - 2
        in_channels = shape[1]
        group_count = self.choose_one(1, 1, 2, in_channels)
        out_channels = group_count * self.choose_one(1, 1, 2, 5, 16, 24)
        op_type = self.choose_one("Conv", "Conv", "ConvTranspose")
        random_kernel = self.choose_values(spatial_rank, (1, 2, 3, 5))
        kernel_shape = self.choose_one([1] * spatial_rank, [3] * spatial_rank, random_kernel)

        attributes = self.choose_window_attributes(spatial_rank)
        if "auto_pad" not in attributes:
            dilations = self.choose_values(spatial_rank, (1, 2))
            attributes |= self.choose_one({}, {}, {"dilations": dilations})
            if op_type == "ConvTranspose":
                strides = attributes.get("strides", [1] * spatial_rank)
                attributes["output_padding"] = [self.rng.randrange(stride) for stride in strides]

        bias = self.generate_optional_bias(out_channels)
        if op_type == "Conv":
            weight = self.generate_weight(out_channels, in_channels // group_count, *kernel_shape)
        else:
            weight = self.generate_weight(in_channels, out_channels // group_count, *kernel_shape)
        y = self.add_node(op_type, x, weight, *bias, group=group_count, **attributes)
        if self.choose_one(False, True):
            return self.add_activation(y, shape)
        return y

    def add_pool(self, x: str, shape: Shape) -> str:
        op_type = self.choose_one("MaxPool", "AveragePool")
        spatial_rank = len(shape) - 2
        attributes = self.choose_window_attributes(spatial_rank)
        attributes["kernel_shape"] = self.choose_values(spatial_rank, (2, 3, 3))
        if "auto_pad" not in attributes:
            attributes["ceil_mode"] = self.choose_one(0, 1)
        if op_type == "AveragePool":
            attributes["count_include_pad"] = self.choose_one(0, 1)
        if self.choose_one(False, False, True):
            return self.add_node(f"Global{op_type}", x)
        return self.add_node(op_type, x, **attributes)

    def choose_resize_attributes(self) -> dict[str, str]:
        transformation = self.choose_one(
            "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
        )
        nearest = {
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        }
        interpolated = {"mode": self.choose_one("linear", "linear", "cubic")}
        overrides = self.choose_one(nearest, {}, interpolated)
        return {"coordinate_transformation_mode": transformation} | overrides

    def add_resize(self, x: str, shape: Shape) -> str:
        attributes = self.choose_resize_attributes()
        if self.choose_one(False, True):
            spatial_scales = [self.choose_one(2.0, 3.0, 0.5, 1.5) for _ in shape[2:]]
            return self.add_node("Resize", x, "", [1.0, 1.0, *spatial_scales], **attributes)

        source_dims = self.add_node("Shape", self.choose_one(*self.tensors))
        source_spatial_dims = self.add_node("Slice", source_dims, [2], [9])
        if self.choose_one(False, True):
            spatial_dims = self.add_node("Mul", source_spatial_dims, [2])
        else:
            spatial_dims = self.choose_values(len(shape) - 2, (3, 8, 13))
        target_shape = self.add_node("Concat", list(shape[:2]), spatial_dims, axis=0)
        return self.add_node("Resize", x, "", "", target_shape, **attributes)

    def add_activation(self, x: str, shape: Shape) -> str:
        op_type = self.choose_one(*ACTIVATIONS)
        if op_type == "Clip":
            bounds = self.choose_one((0.0, 6.0), (-0.5,), ("", 0.25))
            return self.add_node("Clip", x, *bounds)
        if op_type == "Pow":
            return self.add_node("Pow", x, self.choose_one(2.0, 3.0))
        if op_type == "PRelu":
            per_channel_shape = [shape[1]] + [1] * (len(shape) - 2)
            slope_shape = self.choose_one([1], per_channel_shape)
            return self.add_node("PRelu", x, self.generate_weight(*slope_shape))
        if op_type == "Gelu":
            return self.add_node("Gelu", x, approximate=self.choose_one("none", "tanh"))
        if op_type == "Sqrt":
            positive = self.add_node("Exp", x)
            return self.add_node("Sqrt", positive)
        return self.add_node(op_type, x)

    def add_broadcast_op(self, x: str, shape: Shape) -> str:
        dims = [self.choose_one(1, dim) for dim in shape]
        first_axis = self.rng.randrange(len(shape) + 1)
        operand_shape = dims[first_axis:]
        weight = self.generate_weight(*operand_shape)
        operand = self.choose_one(weight, self.choose_one(*self.tensors))
        if self.choose_one(False, False, False, True):
            divisor = abs(self.generate_weight(*operand_shape)) + 1
            return self.add_node("Div", x, divisor)
        op_type = self.choose_one("Add", "Sub", "Mul", "Max", "Min", "Sum")
        return self.add_node(op_type, *self.rng.sample([x, operand], 2))

    def add_gate(self, x: str, shape: Shape) -> str:
        gate_input = x
        if self.choose_one(False, True):
            gate_input = self.add_node("GlobalAveragePool", x)
        gate = self.add_node(self.choose_one("Sigmoid", "HardSigmoid"), gate_input)
        return self.add_node("Mul", *self.rng.sample([x, gate], 2))

    def add_reduction(self, x: str, shape: Shape) -> str:
        reduction = self.choose_one(*REDUCTIONS)
        axis_count = self.choose_one(1, 1, 2)
        axes = self.rng.sample(range(len(shape)), axis_count)
        return self.add_node(f"Reduce{reduction}", x, axes, keepdims=self.choose_one(0, 1))

    def add_normalization(self, x: str, shape: Shape) -> str:
        op_type = self.choose_one(
            "Softmax",
            "LogSoftmax",
            "LayerNormalization",
            "InstanceNormalization",
            "BatchNormalization",
        )
        axis = self.rng.randrange(len(shape))
        if op_type in ("Softmax", "LogSoftmax"):
            return self.add_node(op_type, x, axis=axis)
        if op_type == "LayerNormalization":
            weight_count = self.choose_one(1, 2)
            weights = [self.generate_weight(*shape[axis:]) for _ in range(weight_count)]
            return self.add_node(op_type, x, *weights, axis=axis, epsilon=0.1)
        weight_count = 2 if op_type == "InstanceNormalization" else 4
        weights = [abs(self.generate_weight(shape[1])) for _ in range(weight_count)]
        return self.add_node(op_type, x, *weights, epsilon=0.1)

    def add_linear(self, x: str, shape: Shape) -> str:
        out_features = self.choose_one(1, 5, 16, 40)
        weight = self.generate_weight(out_features, shape[-1])
        if len(shape) == 2 and self.choose_one(False, True):
            bias = self.generate_weight(out_features)
            return self.add_node("Gemm", x, weight, bias, transB=1, alpha=0.5, beta=2.0)
        y = self.add_node("MatMul", x, weight.T)
        if self.choose_one(False, True):
            return self.add_node("Add", y, self.generate_weight(out_features))
        return y

    def add_matmul(self, x: str, shape: Shape) -> str:
        """Multiply `x` by its transpose, or a constant by `x`."""
        rank = len(shape)
        transposed = self.add_node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
        weight = self.generate_weight(3, shape[-2])
        return self.add_node("MatMul", *self.choose_one((x, transposed), (weight, x)))

    def add_recurrent_layer(self, x: str, shape: Shape) -> str:
        op_type, gate_count = self.choose_one(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        direction_count = self.choose_one(1, 2)
        attributes = {"hidden_size": HIDDEN_SIZE, "direction": "bidirectional"}
        if direction_count == 1:
            attributes["direction"] = self.choose_one("forward", "reverse")
        if op_type == "GRU":
            attributes["linear_before_reset"] = 1

        row_count = gate_count * HIDDEN_SIZE
        input_weight = self.generate_weight(direction_count, row_count, shape[1]) * 4
        hidden_weight = self.generate_weight(direction_count, row_count, HIDDEN_SIZE) * 4
        bias = self.generate_weight(direction_count, 2 * row_count)
        parameters = [input_weight, hidden_weight, bias]
        if self.choose_one(False, True):
            initial_state = self.generate_weight(direction_count, 1, HIDDEN_SIZE)
            parameters += ["", initial_state]  # The empty name omits sequence_lens.
            if op_type == "LSTM":
                parameters.append(initial_state)

        flattened = self.add_node("Reshape", x, [0, 0, -1])
        sequence = self.add_node("Transpose", flattened, perm=[2, 0, 1])
        y = self.add_node(op_type, sequence, *parameters, **attributes)
        final_state = f"{y}_last"
        self.proto.graph.node[-1].output.append(final_state)
        return self.add_node("Identity", self.choose_one(y, y, final_state))

    def add_gather(self, x: str, shape: Shape) -> str:
        indices = self.choose_one(0, -1, 1, [1, 0], [0, 1, -1], [[0], [2]])
        return self.add_node("Gather", x, indices, axis=self.rng.randrange(len(shape)))

    def add_data_movement(self, x: str, shape: Shape) -> str:
        op_type = self.choose_one("DepthToSpace", "SpaceToDepth", "Tile", "Transpose")
        if op_type == "DepthToSpace":
            return self.add_node(op_type, x, blocksize=2, mode=self.choose_one("DCR", "CRD"))
        if op_type == "SpaceToDepth":
            return self.add_node(op_type, x, blocksize=2)
        if op_type == "Tile":
            repeats = [1, *self.choose_values(len(shape) - 1, (1, 2))]
            return self.add_node(op_type, x, repeats)
        high_rank_shape = [1, 2, shape[1] // 2, 2, shape[2] // 2, 2, -1]
        rank = len(high_rank_shape)
        reshaped = self.add_node("Reshape", x, high_rank_shape)
        transposed = self.add_node(op_type, reshaped, perm=self.rng.sample(range(rank), rank))
        return self.add_node("Reshape", transposed, [1, shape[1], -1])

    def add_pad(self, x: str, shape: Shape) -> str:
        pads = []
        for axis in list(range(len(shape))) * 2:  # The start of each axis, then the end of each.
            first_padded_axis = self.choose_one(1, 2, 2)
            if axis >= first_padded_axis:
                pads.append(self.choose_one(0, 1, 2))
            else:
                pads.append(0)
        fill_value = self.choose_one(0.0, 1.5)
        mode = self.choose_one("constant", "edge", "reflect")
        return self.add_node("Pad", x, pads, fill_value, mode=mode)

    def add_slice_bound(self, x: str, axis: int, constants: tuple[int, ...]) -> str | list[int]:
        """Return one of `constants`, or a tensor that is computed from a dimension of `x`."""
        dim = self.add_node("Slice", self.add_node("Shape", x), [axis], [axis + 1])
        offset = [self.choose_one(2, 5, 9)]
        difference = self.add_node("Sub", *self.rng.sample([dim, offset], 2))
        constant = [self.choose_one(*constants)]
        half_difference = self.add_node("Div", difference, [2])
        negated_dim = self.add_node("Neg", dim)
        return self.choose_one(constant, difference, half_difference, negated_dim)

    def add_computed_slice(self, x: str, shape: Shape) -> str:
        """Add a Slice whose bounds are negative, zero or out of range at some input shapes."""
        axis = self.rng.randrange(1, len(shape))
        start = self.add_slice_bound(x, axis, (0, 1, -3, -9, -233))
        end = self.add_slice_bound(x, axis, (2**62, 2**62, -1, 6))
        step = self.choose_one(1, 1, 2)
        return self.add_node("Slice", x, start, end, [axis], [step])

    def add_split(self, x: str, shape: Shape) -> str:
        first = self.add_node("Split", x, axis=self.rng.randrange(len(shape)), num_outputs=2)
        second = f"{first}_second"
        self.proto.graph.node[-1].output.append(second)
        if self.choose_one(False, True):
            return self.add_node("Sub", first, second)
        return self.add_node("Relu", second)
