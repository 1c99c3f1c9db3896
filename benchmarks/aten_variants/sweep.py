"""Converts many cases in one module, because each export has a fixed cost."""

import enum
import itertools
import json
import logging
import math
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from exports.runtimes import flatten_outputs
from measurement import Row

import graphlab as gl
from aten_variants.cases import GROUPS, expand_template, generate_inputs
from graphlab.errors import WorkerCrashError
from graphlab.system.worker_process import WorkerProcess

WORKER_PATH = Path(__file__).with_name("runtime_worker.py")
CASES_PER_MODULE = 30
MAX_DYNAMIC_CASES_PER_TEMPLATE = 6
TOLERANCE = 2e-4
EXAMPLE_SEED = 0
PROBE_SEED = 1
RESULTS_PATH = Path(__file__).parents[2] / "docs" / "coverage_aten.json"
MISSING_KERNEL_MESSAGE = "Could not find an implementation for"
NAMESPACE = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "math": math}

Tensors = dict[str, torch.Tensor]
logger = logging.getLogger(__name__)


class Status(enum.StrEnum):
    RIGHT = "right"
    # It is right, but the file declares a static size where a dynamic one was requested.
    FIXED_SIZES = "fixed_sizes"
    # The conversion's error names the op, or ONNX Runtime's does as it has no kernel for the type.
    REJECTED = "rejected"
    # The outputs differ, the file is invalid, or the conversion's error names no op.
    WRONG = "wrong"


class Result(NamedTuple):
    expression: str
    status: Status
    reason: str = ""


class Case(torch.nn.Module):
    def __init__(self, expression: str) -> None:
        super().__init__()
        self.expression = expression
        self.code = compile(expression, "<case>", "eval")

    def forward(self, inputs: Tensors) -> Any:
        return eval(self.code, NAMESPACE | inputs)

    def select_inputs(self, inputs: Tensors) -> Tensors:
        return {name: inputs[name].clone() for name in self.code.co_names if name in inputs}


class CaseList(torch.nn.Module):
    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__()
        self.cases = torch.nn.ModuleList(cases)

    def forward(self, inputs: list[Tensors]) -> list[Any]:
        """Each case has its own inputs, so that none makes another's dimensions static."""
        return [case(tensors) for case, tensors in zip(self.cases, inputs, strict=True)]


class Sweep:
    """With `is_dynamic`, the probe also has other sizes than the example."""

    def __init__(self, is_dynamic: bool) -> None:
        self.is_dynamic = is_dynamic
        self.example = generate_inputs(EXAMPLE_SEED)
        self.probe = generate_inputs(PROBE_SEED, growth=int(is_dynamic))
        self.static_probe = generate_inputs(PROBE_SEED)
        self.worker = WorkerProcess(WORKER_PATH, "ONNX Runtime")

    def is_valid(self, case: Case) -> bool:
        try:
            case(self.example)
            case(self.probe)
        except RuntimeError, IndexError, TypeError, ValueError:
            return False
        return not self.is_dynamic or any(self.find_dynamic_dims(case).values())

    def convert_cases(self, cases: Sequence[Case]) -> list[Result]:
        """A failure that names no op is isolated by bisection."""
        if not cases:
            return []
        model = None
        try:
            model = self.load_cases(cases)
            converted = gl.convert(model, "onnx", verify=False).model
        except gl.GraphlabError as error:
            failed_cases = find_failed_cases(cases, model, error)
            if not failed_cases:
                middle = len(cases) // 2
                return self.convert_cases(cases[:middle]) + self.convert_cases(cases[middle:])
            names_op = getattr(error, "op_names", None) or "aten." in str(error)
            status = Status.REJECTED if names_op else Status.WRONG
            results = [Result(case.expression, status, str(error)) for case in failed_cases]
            return results + self.convert_cases([c for c in cases if c not in failed_cases])
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "cases.onnx")
            converted.save(path)
            return list(self.judge_file(onnx.load(path), cases))

    def find_dynamic_dims(self, case: Case) -> dict[str, dict[int, Any]]:
        dims = {}
        for name, tensor in case.select_inputs(self.example).items():
            axes = np.flatnonzero(np.not_equal(tensor.shape, self.probe[name].shape))
            dims[name] = dict.fromkeys(axes.tolist(), torch.export.Dim.AUTO)
        return dims

    def load_cases(self, cases: Sequence[Case]) -> gl.Model:
        inputs = [case.select_inputs(self.example) for case in cases]
        dims = (list(map(self.find_dynamic_dims, cases)),) if self.is_dynamic else None
        return gl.load(CaseList(cases), (inputs,), dynamic_shapes=dims)

    def judge_file(self, proto: onnx.ModelProto, cases: Sequence[Case]) -> Iterator[Result]:
        """Each case runs as its own part of the file, so an invalid op fails only that case."""
        inputs = iter(proto.graph.input)
        outputs = iter(proto.graph.output)
        for case in cases:
            case_inputs = list(itertools.islice(inputs, len(case.select_inputs(self.example))))
            case_outputs = list(itertools.islice(outputs, len(flatten_outputs(case(self.example)))))
            yield self.judge_case(extract_graph(proto, case_inputs, case_outputs), case)

    def judge_case(self, proto: onnx.ModelProto, case: Case) -> Result:
        probe = case.select_inputs(self.probe)
        has_fixed_sizes = not all(
            map(accepts_shape, proto.graph.input, probe.values(), strict=True)
        )
        if has_fixed_sizes:
            probe = case.select_inputs(self.static_probe)
        arrays = [tensor.numpy() for tensor in probe.values()]
        try:
            actual = self.worker.call_function("run_model", proto.SerializeToString(), arrays)
        except (RuntimeError, WorkerCrashError) as error:
            status = Status.REJECTED if MISSING_KERNEL_MESSAGE in str(error) else Status.WRONG
            return Result(case.expression, status, str(error))
        if reason := find_mismatch(actual, flatten_outputs(case(probe))):
            return Result(case.expression, Status.WRONG, reason)
        return Result(case.expression, Status.FIXED_SIZES if has_fixed_sizes else Status.RIGHT)


def accepts_shape(declared: onnx.ValueInfoProto, tensor: torch.Tensor) -> bool:
    pairs = zip(declared.type.tensor_type.shape.dim, tensor.shape, strict=True)
    return all(dim.dim_value == size or not dim.HasField("dim_value") for dim, size in pairs)


def extract_graph(
    proto: onnx.ModelProto, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """Unlike `onnx.utils.Extractor`, this follows the values that subgraphs capture."""
    required_names = {value.name for value in outputs}
    nodes = []
    for node in reversed(proto.graph.node):
        if not required_names.isdisjoint(filter(None, node.output)):
            nodes.append(node)
            required_names.update(iterate_input_names(node))
    graph = onnx.helper.make_graph(
        reversed(nodes), "case", inputs, outputs, proto.graph.initializer
    )
    return onnx.helper.make_model(
        graph,
        ir_version=proto.ir_version,
        opset_imports=proto.opset_import,
        functions=proto.functions,
    )


def iterate_input_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from iterate_input_names(inner_node)


def find_failed_cases(
    cases: Sequence[Case], model: gl.Model | None, error: gl.GraphlabError
) -> Sequence[Case]:
    if model is None or len(cases) == 1:
        return cases if len(cases) == 1 else []
    scopes = {model.format.get_scope(model.nodes[name]) for name in getattr(error, "op_names", ())}
    return [case for index, case in enumerate(cases) if f"cases.{index}" in scopes]


def find_mismatch(actual_outputs: list[np.ndarray], expected_outputs: list[np.ndarray]) -> str:
    if len(actual_outputs) != len(expected_outputs):
        return f"there are {len(actual_outputs)} outputs, expected {len(expected_outputs)}"
    for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return (
                f"output {index} is {actual.dtype}{actual.shape}, "
                f"expected {expected.dtype}{expected.shape}"
            )
        tolerance = TOLERANCE if expected.dtype.kind == "f" else 0
        is_close = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
        if not is_close.all():
            return f"output {index} has {actual[~is_close][:3]}, expected {expected[~is_close][:3]}"
    return ""


def sweep_group(sweep: Sweep, group: str) -> list[Result]:
    expressions = []
    for template in GROUPS[group]:
        variants = expand_template(template)
        if sweep.is_dynamic and len(variants) > MAX_DYNAMIC_CASES_PER_TEMPLATE:
            variants = random.Random(template).sample(variants, MAX_DYNAMIC_CASES_PER_TEMPLATE)
        expressions += variants
    results = []
    with warnings.catch_warnings(action="ignore"):
        cases = filter(sweep.is_valid, map(Case, expressions))
        for batch in itertools.batched(cases, CASES_PER_MODULE, strict=False):
            results += sweep.convert_cases(batch)
    return results


def save_results(mode: str, group: str, results: Sequence[Result]) -> None:
    """Replace one entry of the file, with the count of right cases and each other expression."""
    entries = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    entry: dict[str, Any] = {
        status: sorted(result.expression for result in results if result.status is status)
        for status in Status
    }
    entry[Status.RIGHT] = len(entry[Status.RIGHT])
    entries.setdefault(mode, {})[group] = entry
    RESULTS_PATH.write_text(json.dumps(entries, indent=1) + "\n")


def generate_rows(*selection: str) -> Iterator[Row]:
    """`selection` holds names of groups, and optionally "dynamic" and "save"."""
    torch.set_num_threads(1)
    sweep = Sweep(is_dynamic="dynamic" in selection)
    for group in [name for name in GROUPS if name in selection] or GROUPS:
        results = sweep_group(sweep, group)
        for result in results:
            if result.status != Status.RIGHT:
                logger.warning("%s: %s: %s", result.status, result.expression, result.reason)
        if "save" in selection:
            save_results("dynamic" if sweep.is_dynamic else "static", group, results)
        counts = Counter(result.status for result in results)
        yield {"group": group, "cases": len(results)} | {name: counts[name] for name in Status}
