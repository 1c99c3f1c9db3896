"""Which ops PyTorch dispatches to QNNPACK, and where a quantised graph falls back to float.

The conditions are those of PyTorch's source, in aten/src/ATen/native/quantized/cpu.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphlab.compatibility.findings import Finding
from graphlab.compatibility.targets import Target, TargetAnalysis
from graphlab.display import format_count
from graphlab.errors import GraphlabError, format_names
from graphlab.execution import profile
from graphlab.model import Model, costs
from graphlab.model.constants import find_constant_values
from graphlab.model.graph import get_attributes, get_input_values, get_output_values
from graphlab.model.types import Shape

if TYPE_CHECKING:
    import pandas as pd

# The values of the column "runs_on".
RUNS_ON_QNNPACK = "qnnpack"
RUNS_ON_OTHER_INTEGER = "other integer kernel"
RUNS_ON_FLOAT = "float"
RUNS_AS_CONVERSION = "conversion"
RUNS_AS_NO_OP = "no work"

OP_PATTERNS_BY_KERNEL = {
    "convolution": r"conv[123]d(_relu|_dynamic)?|convolution|(QLinear)?Conv",
    "deconvolution": r"conv_transpose[12]d(_dynamic)?|ConvTranspose",
    "fully connected": (
        r"linear(_relu)?(_dynamic)?|addmm|quantized_(lstm|gru|rnn\w+)(_cell)?"
        r"|Q?Gemm|(QLinear)?MatMul"
    ),
    "max pooling": r"(quantized_)?max_pool[12]d|MaxPool",
    "average pooling": r"(adaptive_)?avg_pool[12]d|_adaptive_avg_pool2d|(QLinear)?AveragePool",
    "global average pooling": r"mean|(QLinear)?GlobalAveragePool|ReduceMean",
    "add": r"add(_relu)?_?|(QLinear)?Add",
    "channel shuffle": r"channel_shuffle",
    "sigmoid": r"sigmoid|(QLinear)?Sigmoid",
    "tanh": r"tanh|Tanh",
    "leaky ReLU": r"leaky_relu_?|(QLinear)?LeakyRelu",
    "hardsigmoid": r"hardsigmoid|HardSigmoid",
    "hardswish": r"hardswish|HardSwish",
    "clamp": r"relu|clamp|hardtanh_?|Relu|Clip",
    "softmax": r"softmax|(QLinear)?Softmax",
}
"""For each QNNPACK kernel, a pattern of the op types that it implements."""

_SOFTMAX_SCALE_AND_ZERO_POINT = (1 / 256, 0)
_PROFILE_RUN_COUNT = 5
_MAX_LISTED_OP_TYPES = 4


def create_target() -> Target:
    return Target("qnnpack", version="in PyTorch 2.16", analyze_model=analyze_model)


def analyze_model(model: Model) -> TargetAnalysis:
    """Where each op runs. For a model that is not yet quantised: where it would."""
    constant_values = find_constant_values(model)
    coverage = _build_coverage_table(model, constant_values)
    findings = [
        *_report_float_fallbacks(model, coverage, constant_values),
        *_report_unsupported_ops(model, coverage),
    ]
    return TargetAnalysis(findings, coverage, _summarize_coverage(coverage))


# Kernel selection


def _find_kernel(op_type: str) -> str | None:
    for kernel, pattern in OP_PATTERNS_BY_KERNEL.items():
        if re.fullmatch(pattern, op_type):
            return kernel
    return None


def _find_unsupported_reason(node: ir.Node, kernel: str | None, model: Model) -> str | None:
    """Why PyTorch would not use QNNPACK's `kernel` for `node`."""
    if kernel is None:
        return "QNNPACK has no kernel for it"
    if kernel == "leaky ReLU":
        return "QNNPACK has a leaky ReLU kernel, but PyTorch never calls it"
    attributes = get_attributes(node)
    activations = [value for value in get_input_values(node) if value.const_value is None]
    input_shape = _get_first_shape(activations, model)
    output_shape = _get_first_shape(get_output_values(node), model)
    if activations and _is_quantized_but_not_uint8(activations[0], model):
        return "QNNPACK takes only uint8"
    if attributes.get("ceil_mode"):
        return "QNNPACK cannot round a pooling's size up"
    if "adaptive" in node.op_type and not _is_evenly_reduced(input_shape, output_shape):
        return "QNNPACK pools only where the sizes divide"
    if kernel == "add":
        shapes = [model.types[value].shape for value in activations]
        if shapes != [input_shape, input_shape]:
            return "QNNPACK adds only equal shapes"
    if "MatMul" in node.op_type and len(activations) > 1:
        return "QNNPACK needs a constant matrix"
    if node.op_type == "mean" and (len(input_shape) != 4 or attributes.get("dim") != [2, 3]):
        return "QNNPACK takes only dim=[2, 3]"
    if kernel == "softmax" and not _has_softmax_qparams(node, model):
        return "QNNPACK's softmax must have the scale 1/256 and the zero point 0"
    return None


def _get_first_shape(values: list[ir.Value], model: Model) -> Shape:
    if not values:
        return ()
    return model.types[values[0]].shape or ()


def _is_quantized_but_not_uint8(value: ir.Value, model: Model) -> bool:
    is_quantized = value in model.quantization_table.qparams_by_value
    return is_quantized and model.types[value].dtype != "uint8"


def _is_evenly_reduced(input_shape: Shape, output_shape: Shape) -> bool:
    """Whether the shapes differ, and each static output size divides its input size."""
    for input_dim, output_dim in zip(input_shape, output_shape, strict=False):
        if isinstance(input_dim, int) and isinstance(output_dim, int) and input_dim % output_dim:
            return False
    return input_shape != output_shape


def _has_softmax_qparams(node: ir.Node, model: Model) -> bool:
    """Whether the output's scale and zero point are QNNPACK's, or are not known yet."""
    qparams = model.quantization_table.qparams_by_value.get(node.outputs[0])
    static_qparams = qparams.resolve_static_params() if qparams else None
    if static_qparams is None:
        return True
    return (static_qparams.scale, static_qparams.zero_point) == _SOFTMAX_SCALE_AND_ZERO_POINT


# The coverage table


def _build_coverage_table(model: Model, constant_values: set[ir.Value]) -> pd.DataFrame:
    import pandas as pd

    rows = []
    for node in model.graph:
        kernel = _find_kernel(node.op_type)
        runs_on, reason = _classify_op(node, kernel, model, constant_values)
        rows.append((node.name, node.op_type, runs_on, kernel, reason))
    coverage = pd.DataFrame(rows, columns=["name", "op", "runs_on", "kernel", "reason"])
    coverage = coverage.set_index("name")
    with contextlib.suppress(GraphlabError):  # a model that does not run has no times
        timed_model = model.on("torch", engine="qnnpack") if model.format.key == "torch" else model
        timings = profile(timed_model, runs=_PROFILE_RUN_COUNT, warmup=1).table
        coverage["median_ms"] = timings["median_ms"]
    return coverage


def _classify_op(
    node: ir.Node, kernel: str | None, model: Model, constant_values: set[ir.Value]
) -> tuple[str, str | None]:
    """The columns "runs_on" and "reason" of `node`."""
    table = model.quantization_table
    is_constant = not get_input_values(node) or constant_values.issuperset(get_output_values(node))
    if is_constant or costs.count_bytes(model, node) == 0:
        return RUNS_AS_NO_OP, None
    if node in table.quantizers or node in table.dequantizers:
        return RUNS_AS_CONVERSION, None
    reason = _find_unsupported_reason(node, kernel, model)
    if not table.qparams_by_value:
        if _is_folded_by_quantization(node, model):
            return RUNS_AS_NO_OP, "quantising folds it into the layer before it"
        return (RUNS_ON_FLOAT if reason else RUNS_ON_QNNPACK), reason
    if not _computes_on_integers(node, model):
        return RUNS_ON_FLOAT, reason or "it was left in float, though QNNPACK has a kernel"
    return (RUNS_ON_OTHER_INTEGER if reason else RUNS_ON_QNNPACK), reason


def _is_folded_by_quantization(node: ir.Node, model: Model) -> bool:
    function = model.dialect.get_traits(node).function
    return function in ("batch_norm", "dropout") or node.op_type == "relu_"


def _computes_on_integers(node: ir.Node, model: Model) -> bool:
    if model.dialect.get_traits(node).is_quantized:
        return True
    table = model.quantization_table
    first_input_and_output = [*get_input_values(node)[:1], *get_output_values(node)[:1]]
    if any(value in table.qparams_by_value for value in first_input_and_output):
        return True
    # An ONNX runtime fuses a float op with the DequantizeLinear and QuantizeLinear around it.
    is_between_pair = all(table.find_quantized_value(value) for value in first_input_and_output)
    return model.format.key == "onnx" and is_between_pair


def _summarize_coverage(coverage: pd.DataFrame) -> str:
    runs_on = coverage["runs_on"]
    qnnpack_count = (runs_on == RUNS_ON_QNNPACK).sum()
    compute_count = (~runs_on.isin([RUNS_AS_NO_OP, RUNS_AS_CONVERSION])).sum()
    return f"{qnnpack_count:,} of {format_count(compute_count, 'op')} have its kernels"


# Findings


def _report_float_fallbacks(
    model: Model, coverage: pd.DataFrame, constant_values: set[ir.Value]
) -> Iterator[Finding]:
    """A finding for each float region that lies between a dequantise op and a quantise op."""
    table = model.quantization_table
    if not table.quantizers:
        return
    for op_names in _find_float_regions(model, coverage, constant_values):
        nodes = [model.nodes[name] for name in op_names]
        if table.quantizers.isdisjoint(nodes) or table.dequantizers.isdisjoint(nodes):
            continue
        rows = coverage.loc[op_names]
        float_op_types = dict.fromkeys(rows["op"][rows["runs_on"] == RUNS_ON_FLOAT])
        if not float_op_types:
            continue
        message = (
            f"The graph drops to float for {format_names(float_op_types, _MAX_LISTED_OP_TYPES)}, "
            f"and goes back to integers.{_describe_latency(op_names, coverage)}"
        )
        yield Finding("float-fallback", None, op_names, message)


def _find_float_regions(
    model: Model, coverage: pd.DataFrame, constant_values: set[ir.Value]
) -> list[list[str]]:
    """The ops that float activations connect, as components in execution order."""
    import networkx as nx

    is_integer_op = coverage["runs_on"].isin([RUNS_ON_QNNPACK, RUNS_ON_OTHER_INTEGER])
    integer_op_names = set(coverage.index[is_integer_op])
    quantized_values = model.quantization_table.qparams_by_value
    graph: nx.Graph[str] = nx.Graph()
    for node in model.graph:
        for value in get_input_values(node):
            producer = value.producer()
            if producer is None or value in quantized_values or value in constant_values:
                continue
            if integer_op_names.isdisjoint([producer.name, node.name]):
                graph.add_edge(str(producer.name), str(node.name))
    index_by_name = {name: index for index, name in enumerate(coverage.index)}
    components = nx.connected_components(graph)
    regions = [sorted(component, key=index_by_name.__getitem__) for component in components]
    return sorted(regions, key=lambda op_names: index_by_name[op_names[0]])


def _report_unsupported_ops(model: Model, coverage: pd.DataFrame) -> Iterator[Finding]:
    """A finding for each op type and reason for which QNNPACK is not used."""
    op_names_by_group = defaultdict(list)
    for name, op_type, runs_on, reason in coverage[["op", "runs_on", "reason"]].itertuples():
        if runs_on in (RUNS_ON_OTHER_INTEGER, RUNS_ON_FLOAT):
            op_names_by_group[op_type, runs_on, reason].append(str(name))
    for (op_type, runs_on, reason), op_names in op_names_by_group.items():
        subject = format_count(len(op_names), f"{op_type} op")
        fallback = _describe_fallback(model, runs_on, len(op_names))
        message = f"{subject} {fallback}: {reason}.{_describe_latency(op_names, coverage)}"
        yield Finding("unsupported-op", None, op_names, message, subject=op_type)


def _describe_fallback(model: Model, runs_on: str, op_count: int) -> str:
    if not model.quantization_table.qparams_by_value:
        return "would run elsewhere"
    verb = "runs" if op_count == 1 else "run"
    if runs_on == RUNS_ON_FLOAT:
        return f"{verb} in float"
    return f"{verb} on PyTorch's own integer kernel"


def _describe_latency(op_names: list[str], coverage: pd.DataFrame) -> str:
    if "median_ms" not in coverage:
        return ""
    latency_ms = coverage["median_ms"][op_names].sum()
    total_ms = coverage["median_ms"].sum() or 1
    return f" That takes {latency_ms:.3g} ms, {latency_ms / total_ms:.0%} of the time."
