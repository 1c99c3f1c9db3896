"""The random choices that all generators share, and the assembly of a variant."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

type Dim = int | str
type Arrays = dict[str, np.ndarray]
type Sampler = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

OPSETS = (10, 11, 13, 17, 18, 19, 21, 23)
RANKS = (1, 2, 2, 3, 3, 3, 4, 4, 4, 5)
# 1 is frequent. 4, 8 and 16 are vector widths, at which runtimes switch kernels.
SIZES = (1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16)
SPATIAL_SIZES = (1, 2, 3, 4, 5, 6, 7, 9, 12, 14)
BATCH_DIM = "batch"
DYNAMIC_PROBABILITY = 0.3
MAX_ELEMENT_COUNT = 20_000
MAX_ATTEMPT_COUNT = 200
FATAL_LOG_LEVEL = 4


class Generator(NamedTuple):
    function: Callable[[VariantBuilder], None]
    # Ops with more attributes have more variants, so that simple ops do not dominate the totals.
    variant_count: int
    min_opset: int


GENERATORS: dict[str, Generator] = {}


def register_generator(op_types: str, variant_count: int, min_opset: int = 0) -> Callable[..., Any]:
    def register_function(function: Callable[[VariantBuilder], None]) -> Callable[..., None]:
        for op_type in op_types.split():
            GENERATORS[op_type] = Generator(function, variant_count, min_opset)
        return function

    return register_function


def sample_floats(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Normal values, of which a third are multiples of 0.5: zeros, integers and rounding ties."""
    values = rng.standard_normal(shape) * 1.5
    return np.where(rng.random(shape) < 1 / 3, np.round(values * 2) / 2 + 0.0, values).astype("f")


def sample_booleans(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(rng.random(shape) < 0.6)


def make_integer_sampler(low: int, high: int) -> Sampler:
    """If `low` is negative, each sample has a negative value, so the example is typical."""

    def sample_integers(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        values = np.array(rng.integers(low, high, shape))
        if low < 0:
            values.flat[0] = rng.integers(low, 0)
        return values

    return sample_integers


class VariantBuilder(random.Random):
    """Collects the inputs, constants and ops of one variant."""

    def __init__(self, op_type: str, seed: str) -> None:
        super().__init__(seed)
        self.op_type = op_type
        min_opset = GENERATORS[op_type].min_opset
        self.opset = self.choice([opset for opset in OPSETS if opset >= min_opset])
        self.is_dynamic = self.flip_coin(DYNAMIC_PROBABILITY)
        self.array_rng = np.random.default_rng(self.getrandbits(32))
        self.example_sizes: dict[str, int] = {}
        self.inputs: dict[str, tuple[list[Dim], Sampler]] = {}
        self.constants: Arrays = {}
        self.nodes: list[onnx.NodeProto] = []

    def flip_coin(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def choose_dim(self, sizes: Sequence[int] = SIZES) -> Dim:
        """A size, or in a dynamic variant perhaps a symbol."""
        size = self.choice(sizes)
        if size == 1 or not self.is_dynamic or self.flip_coin():
            return size
        name = f"size{len(self.example_sizes)}"
        self.example_sizes[name] = size
        return name

    def choose_batch_dim(self) -> Dim:
        if self.is_dynamic and self.flip_coin():
            self.example_sizes[BATCH_DIM] = 1
            return BATCH_DIM
        return self.choice([1, 1, 1, 1, 2, 3])

    def choose_shape(self, min_rank: int = 1) -> list[Dim]:
        rank = self.choice([rank for rank in RANKS if rank >= min_rank])
        shape = [self.choose_dim() for _ in range(rank)]
        if rank > 1 and self.flip_coin():
            shape[0] = self.choose_batch_dim()
        return shape

    def choose_image_shape(self, channel_count: Dim, spatial_rank: int) -> list[Dim]:
        spatial_dims = [self.choose_dim(SPATIAL_SIZES) for _ in range(spatial_rank)]
        return [self.choose_batch_dim(), channel_count, *spatial_dims]

    def choose_broadcast_shape(self, shape: Sequence[Dim]) -> list[Dim]:
        """`shape`, or a shape that broadcasts to it."""
        if self.flip_coin(0.35):
            return list(shape)
        first_axis = self.choice([0, self.randint(0, len(shape))])
        return [1 if self.flip_coin(0.4) else dim for dim in shape[first_axis:]]

    def choose_axes(self, rank: int, count: int | None = None) -> list[int]:
        """Distinct axes in any order. From opset 11 on, half of them are negative."""
        axes = self.sample(range(rank), count or self.randint(1, rank))
        return [axis - rank if self.opset >= 11 and self.flip_coin() else axis for axis in axes]

    def choose_axis(self, rank: int) -> int:
        return self.choose_axes(rank, 1)[0]

    def get_size(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else self.example_sizes[dim]

    def add_input(self, shape: Sequence[Dim], sampler: Sampler = sample_floats) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (list(shape), sampler)
        return name

    def add_constant(self, data: Any, dtype: Any = np.int64) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(data, dtype)
        return name

    def add_weight(self, shape: Sequence[Dim], sampler: Sampler = sample_floats) -> str:
        array = sampler(self.array_rng, tuple(map(self.get_size, shape)))
        return self.add_constant(array, array.dtype)

    def add_operand(
        self,
        shape: Sequence[Dim],
        constant_probability: float = 0.5,
        sampler: Sampler = sample_floats,
    ) -> str:
        """A weight or an input. It is an input if its shape is dynamic."""
        is_static = all(isinstance(dim, int) for dim in shape)
        if is_static and self.flip_coin(constant_probability):
            return self.add_weight(shape, sampler)
        return self.add_input(shape, sampler)

    def add_node(self, op_type: str, *inputs: str, output_count: int = 1, **attributes: Any) -> str:
        """Add an op, and return its first output. An attribute that is None is omitted."""
        outputs = [f"y{len(self.nodes)}_{index}" for index in range(output_count)]
        input_names = list(inputs)
        while input_names and not input_names[-1]:
            input_names.pop()
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, outputs, name, **attributes))
        return outputs[0]

    def add_op(self, *inputs: str, **attributes: Any) -> str:
        """Add the op under test. The outputs of the last op are those of the model."""
        return self.add_node(self.op_type, *inputs, **attributes)

    def add_op_with_setting(
        self, x: str, name: str, values: list[int] | None, input_opset: int, **attributes: Any
    ) -> str:
        """`values` is the attribute `name`, or from `input_opset` on the second input."""
        if values is None or self.opset < input_opset:
            return self.add_op(x, **{name: values}, **attributes)
        return self.add_op(x, self.add_constant(values), **attributes)

    def generate_feeds(self, sizes: dict[str, int]) -> Arrays:
        feeds = {}
        for name, (dims, sampler) in self.inputs.items():
            shape = tuple(dim if isinstance(dim, int) else sizes[dim] for dim in dims)
            feeds[name] = sampler(self.array_rng, shape)
        return feeds

    def build_proto(self, example: Arrays) -> onnx.ModelProto:
        inputs = []
        for name, (dims, _) in self.inputs.items():
            element_type = helper.np_dtype_to_tensor_dtype(example[name].dtype)
            inputs.append(helper.make_tensor_value_info(name, element_type, dims))
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.nodes[-1].output]
        constants = [numpy_helper.from_array(data, name) for name, data in self.constants.items()]
        graph = helper.make_graph(self.nodes, self.op_type, inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class SweepCase(NamedTuple):
    feeds: Arrays
    expected_outputs: Arrays


class Variant(NamedTuple):
    proto: onnx.ModelProto
    example: Arrays
    # Each has other values than the example. The first two have its shapes. The others have
    # larger dynamic sizes, and a batch of 2 or 1.
    cases: list[SweepCase]


def generate_variant(op_type: str, index: int, seed: int = 0) -> Variant:
    for attempt in range(MAX_ATTEMPT_COUNT):
        builder = VariantBuilder(op_type, f"{seed} {op_type} {index} {attempt}")
        GENERATORS[op_type].function(builder)
        if variant := try_build_variant(builder):
            return variant
    raise ValueError(f"ONNX Runtime rejected {MAX_ATTEMPT_COUNT} variants of {op_type}")


def try_build_variant(builder: VariantBuilder) -> Variant | None:
    """None if the variant is invalid, too large, or has no inputs."""
    example = builder.generate_feeds(builder.example_sizes)
    if not example or max(array.size for array in example.values()) > MAX_ELEMENT_COUNT:
        return None
    proto = builder.build_proto(example)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = FATAL_LOG_LEVEL
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    except Exception:  # ONNX Runtime's errors share no base class
        return None

    cases = generate_cases(session, builder, [builder.example_sizes] * 2)
    if len(cases) < 2:
        return None
    if builder.example_sizes:
        sizes = {name: size + builder.randint(1, 3) for name, size in builder.example_sizes.items()}
        # A target may take any dynamic first axis as a batch, and run one sample at a time.
        first_dims = [dims[0] for dims, _ in builder.inputs.values() if dims]
        single_sample = dict.fromkeys([BATCH_DIM, *map(str, first_dims)], 1)
        size_sets = [sizes, sizes | {BATCH_DIM: 1}, sizes | single_sample]
        size_sets.append(builder.example_sizes | single_sample)
        size_sets += [builder.example_sizes | {name: 1} for name in single_sample if name in sizes]
        cases += generate_cases(session, builder, size_sets)
    for output in proto.graph.output:
        array = cases[0].expected_outputs[output.name]
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        output.type.CopyFrom(helper.make_tensor_type_proto(element_type, [None] * array.ndim))
    return Variant(proto, example, cases)


def generate_cases(
    session: onnxruntime.InferenceSession, builder: VariantBuilder, size_sets: list[dict[str, int]]
) -> list[SweepCase]:
    """A case for each set of sizes at which the model runs and has no empty output."""
    output_names = [output.name for output in session.get_outputs()]
    cases = []
    for sizes in size_sets:
        feeds = builder.generate_feeds(sizes)
        try:
            outputs = session.run(None, feeds)
        except Exception:  # ONNX Runtime's errors share no base class
            continue
        if all(0 < array.size <= 10 * MAX_ELEMENT_COUNT for array in outputs):
            cases.append(SweepCase(feeds, dict(zip(output_names, outputs, strict=True))))
    return cases
