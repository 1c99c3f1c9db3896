"""Seeded random graphs of the patterns that rewrite rules match.

The patterns are chains of layout ops, arithmetic on shapes, layers and identity constants. Each is
generated at random, and kept if ONNX Runtime can run it at every test input shape.

A seed determines its graph through the order of the random choices. Reordering two of them, or
skipping one whose result is unused, changes the graph of every seed.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

Shape = tuple[int, ...]
Feeds = dict[str, np.ndarray]
# Appends ops that consume the named tensor, which has that shape. Returns the name of the result.
PatternBuilder = Callable[[str, Shape], str]

STATIC_SHAPE = (2, 2, 3, 2)
DYNAMIC_SHAPE = ("n", 2, "h", 2)
DYNAMIC_TEST_SHAPES = [(1, 2, 1, 2), (2, 2, 5, 2), (3, 2, 2, 2)]
# The test case whose tensor shapes the pattern builders receive.
REFERENCE_CASE_INDEX = 1
MAX_MAGNITUDE = 1e3
INT64_MAX = 2**63 - 1
INT64_MIN = -(2**63)
ONNXRUNTIME_FATAL_SEVERITY = 4
CAST_TYPES = (
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.BOOL,
    TensorProto.INT8,
)


def generate_feeds(proto: onnx.ModelProto) -> list[Feeds]:
    """Return three test cases for a random graph, of different shapes if its input is dynamic."""
    rng = np.random.default_rng(0)
    batch_dim = proto.graph.input[0].type.tensor_type.shape.dim[0]
    shapes = DYNAMIC_TEST_SHAPES if batch_dim.dim_param else [STATIC_SHAPE] * 3
    return [{"x": 2 * rng.standard_normal(shape, np.float32)} for shape in shapes]


def expose_all_tensors(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which the first output of every node is a graph output."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    del copy.graph.output[:]
    for node in copy.graph.node:
        copy.graph.output.append(onnx.ValueInfoProto(name=node.output[0]))
    return copy


def generate_random_graph(seed: int, opset: int) -> onnx.ModelProto:
    builder = RandomGraphBuilder(seed, opset)
    attempt_count = builder.choose_one(4, 8, 14)
    for _ in range(attempt_count):
        builder.try_add_pattern()
    if not builder.proto.graph.node:
        name = builder.add_node("Relu", "x")
        builder.tensors[name] = builder.tensors["x"]

    computed_names = list(builder.tensors)[1:]
    builder.add_output(computed_names[-1])
    extra_output = builder.choose_one(*computed_names)
    if extra_output != computed_names[-1]:
        builder.add_output(extra_output)
    return builder.proto


class RandomGraphBuilder:
    """Extends `proto` pattern by pattern. `tensors` holds the input and each pattern's result."""

    max_element_count = 5000

    def __init__(self, seed: int, opset: int) -> None:
        self.rng = random.Random(seed)
        self.opset = opset
        self.last_pattern: PatternBuilder = self.add_reshape
        input_shape = self.choose_one(DYNAMIC_SHAPE, STATIC_SHAPE)
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)
        graph = helper.make_graph([], "random", [x], [])
        opset_imports = [helper.make_opsetid("", opset)]
        self.proto = helper.make_model(graph, ir_version=9, opset_imports=opset_imports)
        self.tensors = {"x": generate_feeds(self.proto)[REFERENCE_CASE_INDEX]["x"]}

    def choose_one(self, *options: Any) -> Any:
        """Return a random option. Repeating an option raises its probability."""
        return self.rng.choice(options)

    def add_initializer(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        name = f"k{len(self.proto.graph.initializer)}"
        self.proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def add_node(self, op_type: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Return the name of the new node's output. An input is a tensor name or a constant."""
        input_names = []
        for item in inputs:
            if isinstance(item, str):
                input_names.append(item)
            else:
                input_names.append(self.add_initializer(item))
        output_name = f"t{len(self.proto.graph.node)}"
        node = helper.make_node(op_type, input_names, [output_name], **attributes)
        self.proto.graph.node.append(node)
        return output_name

    def add_output(self, name: str) -> None:
        unknown_dims = [None] * self.tensors[name].ndim
        value_info = helper.make_tensor_value_info(name, TensorProto.FLOAT, unknown_dims)
        self.proto.graph.output.append(value_info)

    def generate_weight(self, *shape: int) -> np.ndarray:
        # There are only three seeds, so that some initializers are duplicates.
        weight_rng = np.random.default_rng(self.rng.randrange(3))
        sign = self.choose_one(1, -1)
        return weight_rng.uniform(0.5, 1.5, shape) * sign

    def generate_optional_bias(self, channel_count: int) -> list[np.ndarray]:
        bias = self.generate_weight(channel_count)
        return self.choose_one([], [bias])

    def generate_feeds(self) -> list[Feeds]:
        return generate_feeds(self.proto)

    def list_patterns(self) -> list[PatternBuilder]:
        return [
            self.add_reshape,
            self.add_squeeze,
            self.add_transpose,
            self.add_slice,
            self.add_casts,
            self.add_arithmetic,
            self.add_arithmetic,
            self.add_layer,
            self.add_layer,
            self.add_batch_norm,
            self.add_pad,
            self.add_concat,
            self.add_shape_computation,
            self.add_unary_op,
        ]

    def try_add_pattern(self) -> None:
        """Append a random pattern to a recent tensor, and roll it back if it is invalid."""
        snapshot = self.proto.SerializeToString()
        recent_names = list(self.tensors)[-2:]
        x = self.choose_one(*recent_names, recent_names[-1])
        patterns = self.list_patterns()
        new_patterns = [self.choose_one(*patterns) for _ in range(2)]
        # Repeating a pattern produces the chains that rules merge.
        self.last_pattern = self.choose_one(self.last_pattern, *new_patterns)
        try:
            name = self.last_pattern(x, self.tensors[x].shape)
            self.tensors[name] = self.evaluate_tensor(name)
        except Exception:
            # The builders do not check their preconditions, so an error of any type rejects one.
            self.proto.ParseFromString(snapshot)

    def evaluate_tensor(self, name: str) -> np.ndarray:
        """Return the tensor's value in the reference case. Raise if it is invalid in any case."""
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = ONNXRUNTIME_FATAL_SEVERITY
        options.intra_op_num_threads = 1
        onnx.shape_inference.infer_shapes(self.proto, check_type=True, strict_mode=True)
        session = ort.InferenceSession(expose_all_tensors(self.proto).SerializeToString(), options)
        arrays = [session.run([name], feeds)[0] for feeds in self.generate_feeds()]
        for array in arrays:
            if array.ndim != arrays[0].ndim:
                raise ValueError(f"The rank of {name} depends on the input shape.")
            if not 0 < array.size < self.max_element_count:
                raise ValueError(f"size={array.size} of {name} is out of range.")
            if not np.abs(array).max() < MAX_MAGNITUDE:
                raise ValueError(f"{name} contains NaN, or a magnitude of {MAX_MAGNITUDE} or more.")
        return arrays[REFERENCE_CASE_INDEX]

    def add_reshape(self, x: str, shape: Shape) -> str:
        if self.choose_one(True, False, False):
            return self.add_node("Flatten", x, axis=self.rng.randrange(len(shape) + 1))
        target_shape = self.choose_one(
            [0, -1], [-1, 2], [0, 0, -1], [0, 2, -1, 1], [-1, 0], [-1], [2, -1, 2]
        )
        return self.add_node("Reshape", x, target_shape)

    def add_squeeze(self, x: str, shape: Shape) -> str:
        op_type = self.choose_one("Squeeze", "Unsqueeze")
        axes = self.choose_one([0], [1], [-1], [0, 2], [-2, 0])
        if self.opset < 13:  # Opset 13 changed `axes` from an attribute to an input.
            return self.add_node(op_type, x, axes=axes)
        return self.add_node(op_type, x, axes)

    def add_transpose(self, x: str, shape: Shape) -> str:
        permutation = self.rng.sample(range(len(shape)), len(shape))
        return self.add_node("Transpose", x, perm=self.choose_one(None, permutation))

    def add_slice(self, x: str, shape: Shape) -> str:
        start = self.choose_one(0, 0, 1, -1, -2)
        end = self.choose_one(1, 2, 3, -1, INT64_MAX, INT64_MIN)
        step = self.choose_one(1, 1, 2, -1)
        axis = self.rng.randrange(-len(shape), len(shape))
        return self.add_node("Slice", x, [start], [end], [axis], [step])

    def add_casts(self, x: str, shape: Shape) -> str:
        for _ in range(self.choose_one(1, 2)):
            x = self.add_node("Cast", x, to=self.choose_one(*CAST_TYPES))
        return self.add_node("Cast", x, to=TensorProto.FLOAT)

    def add_arithmetic(self, x: str, shape: Shape) -> str:
        dims = self.choose_one((), (1,), (2,), (2, 1, 1), (1, 2, 1, 1), (2, 1), (1, 1, 1, 1, 1))
        weight = self.generate_weight(*dims)
        tensor_name = self.choose_one(*self.tensors)
        operand = self.choose_one(np.zeros(dims), np.ones(dims), weight, tensor_name)
        op_types = ["Add", "Sub", "Mul"]
        if isinstance(operand, str):
            op_type = self.choose_one(*op_types)
        else:
            op_type = self.choose_one(*op_types, "Div")
        if op_type == "Div":
            return self.add_node("Div", x, operand)
        return self.add_node(op_type, *self.rng.sample([x, operand], 2))

    def add_layer(self, x: str, shape: Shape) -> str:
        """Add a linear layer to a matrix, or a convolution to a tensor of another rank."""
        bias = self.generate_optional_bias(2)
        if len(shape) == 2:
            attributes = {
                "alpha": self.choose_one(1.0, 0.5),
                "beta": self.choose_one(1.0, 2.0),
                "transB": self.choose_one(0, 1),
            }
            weight = self.generate_weight(shape[1], 2)
            if self.choose_one(False, True):
                return self.add_node("MatMul", x, weight)
            return self.add_node("Gemm", x, weight, *bias, **attributes)

        spatial_rank = len(shape) - 2
        group_count = self.choose_one(1, 2)
        kernel_shape = [self.choose_one(1, 2, 3)] * spatial_rank
        padding = self.choose_one({}, {"pads": [1, 0] * spatial_rank}, {"auto_pad": "SAME_UPPER"})
        weight = self.generate_weight(2, 2 // group_count, *kernel_shape)
        op_type = self.choose_one("Conv", "Conv", "ConvTranspose")
        return self.add_node(op_type, x, weight, *bias, group=group_count, **padding)

    def add_batch_norm(self, x: str, shape: Shape) -> str:
        scale = self.generate_weight(shape[1])
        bias = self.generate_weight(shape[1])
        mean = self.generate_weight(shape[1])
        variance = abs(self.generate_weight(shape[1]))
        epsilon = self.choose_one(1e-5, 0.5)
        return self.add_node("BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon)

    def add_pad(self, x: str, shape: Shape) -> str:
        pads = []
        for axis in list(range(len(shape))) * 2:  # The start of each axis, then the end of each.
            if axis < 2:  # Padding the batch or the channels is rare.
                pads.append(self.choose_one(0, 0, 0, 0, 1))
            else:
                pads.append(self.choose_one(0, 1))
        fill_value = self.choose_one(0.0, 0.0, 1.0)
        mode = self.choose_one("constant", "constant", "edge")
        return self.add_node("Pad", x, pads, fill_value, mode=mode)

    def add_concat(self, x: str, shape: Shape) -> str:
        operand = self.choose_one(*self.tensors)
        inputs = self.choose_one([x], [x, operand], [x, operand])
        return self.add_node("Concat", *inputs, axis=self.choose_one(0, 1, -1))

    def add_shape_computation(self, x: str, shape: Shape) -> str:
        """Scale, reshape or expand `x` by the run-time shape of a tensor."""
        dims = self.add_node("Shape", self.choose_one(x, x, *self.tensors))
        dim = self.add_node("Gather", dims, [self.choose_one(0, 1, 2, -1)])
        if self.choose_one(True, False, False):
            factor = self.add_node("Cast", dim, to=TensorProto.FLOAT)
            return self.add_node("Mul", x, factor)
        leading_dims = self.add_node("Slice", dims, [0], [2])
        parts = self.choose_one([dim, [-1]], [[-1], dim], [leading_dims, [-1]], [dims], [dim, [1]])
        op_type = self.choose_one("Reshape", "Reshape", "Expand")
        target_shape = self.add_node("Concat", *parts, axis=0)
        return self.add_node(op_type, x, target_shape)

    def add_unary_op(self, x: str, shape: Shape) -> str:
        if self.choose_one(True, False, False):
            window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1]}
            return self.add_node("MaxPool", x, ceil_mode=self.choose_one(0, 1), **window)
        return self.add_node(self.choose_one("Identity", "Relu", "Dropout", "Tanh"), x)
