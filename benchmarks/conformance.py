"""The ONNX standard's node tests: of those that ONNX Runtime passes, how many `gl.run` passes."""

import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import onnx
from measurement import Row
from onnx import numpy_helper

import graphlab as gl
from graphlab.formats.onnx import ort_values

if TYPE_CHECKING:
    from onnx.backend.test.case.test_case import TestCase

ONNXRUNTIME_FATAL_SEVERITY = 4
STRING_DTYPE_KINDS = "OUS"

# A tensor, a sequence or an empty optional.
type Value = np.ndarray | list[Value] | None
Runner = Callable[[onnx.ModelProto, dict[str, Value]], list[Value]]


def load_cases() -> list[TestCase]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def convert_to_numpy(data: object) -> Value:
    if data is None:
        return None
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    if isinstance(data, list):
        return [convert_to_numpy(item) for item in data]
    return np.asarray(data)


def is_value_close(actual: Value, expected: Value, case: TestCase) -> bool:
    if expected is None:
        return actual is None
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return False
        return all(is_value_close(*pair, case) for pair in zip(actual, expected, strict=True))
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return False
    if expected.dtype.kind in STRING_DTYPE_KINDS:
        return actual.tolist() == expected.tolist()
    if actual.dtype != expected.dtype:
        return False
    return np.allclose(
        actual.astype(np.float64), expected.astype(np.float64), case.rtol, case.atol, equal_nan=True
    )


def run_onnxruntime(proto: onnx.ModelProto, feeds: dict[str, Value]) -> list[Value]:
    import onnxruntime as ort

    ort.set_default_logger_severity(ONNXRUNTIME_FATAL_SEVERITY)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(proto.SerializeToString(), options)
    return ort_values.run_session(session, feeds, ort.RunOptions())


def run_graphlab(proto: onnx.ModelProto, feeds: dict[str, Value]) -> list[Value]:
    """Return the outputs of the third run, the first that replays a recording of the op loop."""
    model = gl.load(proto)
    for _ in range(3):
        outputs = list(gl.run(model, feeds).values())
    return outputs


def find_failure_reason(case: TestCase, runner: Runner) -> str | None:
    input_names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        feeds = dict(zip(input_names, convert_to_numpy(list(inputs)), strict=False))
        try:
            actual = runner(case.model, feeds)
            if not is_value_close(actual, convert_to_numpy(list(outputs)), case):
                return "wrong result"
        except Exception as error:
            return str(error)
    return None


def run_cases(cases: list[TestCase]) -> tuple[int, dict[str, str]]:
    """Return how many cases ONNX Runtime passes, and graphlab's failures among those, by name."""
    supported_cases = [case for case in cases if not find_failure_reason(case, run_onnxruntime)]
    failure_reasons = {}
    for case in supported_cases:
        reason = find_failure_reason(case, run_graphlab)
        if reason:
            failure_reasons[case.name] = reason
    return len(supported_cases), failure_reasons


def generate_rows() -> Iterator[Row]:
    cases = load_cases()
    supported_count, failure_reasons = run_cases(cases)
    for name, reason in failure_reasons.items():
        print(name, reason, file=sys.stderr)
    passed_count = supported_count - len(failure_reasons)
    yield {
        "cases": len(cases),
        "ONNX Runtime passes": supported_count,
        "gl.run passes": passed_count,
        "percent": f"{passed_count / supported_count:.2%}",
    }
