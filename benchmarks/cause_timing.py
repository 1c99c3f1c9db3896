"""How long the cause of one fault takes in a real model, whose reference is its PyTorch graph."""

import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import onnx
import zoo
from root_causes.harness import find_op, set_attributes, transform_weights

import graphlab as gl
from graphlab.root_causes.search import CauseSearch

type GraphEdit = Callable[[onnx.GraphProto], None]


def replace_op_type(op_type: str, index: int, new_op_type: str) -> GraphEdit:
    def edit_graph(graph: onnx.GraphProto) -> None:
        node = find_op(graph, op_type, index)
        node.op_type = new_op_type
        node.ClearField("attribute")

    return edit_graph


FAULTS: dict[str, dict[str, GraphEdit]] = {
    "resnet50": {
        "padding": set_attributes("Conv", 2, pads=[0, 0, 2, 2]),
        "flipped kernel": transform_weights("Conv", 48, {1: lambda w: np.flip(w, (2, 3))}),
        "scaled bias": transform_weights("Conv", 25, {2: lambda bias: bias * 2}),
        "activation": replace_op_type("Relu", 20, "Elu"),
        "missing activation": replace_op_type("Relu", 1, "Identity"),
    },
    "bert": {
        "epsilon": set_attributes("LayerNormalization", 12, epsilon=1e-3),
        "softmax axis": set_attributes("Softmax", 3, axis=2),
        "scaled weight": transform_weights("MatMul", -1, {1: lambda weight: weight * 1.1}),
        "GELU approximation": set_attributes("Gelu", 5, approximate="tanh"),
    },
}


def generate_rows(*names: str) -> Iterator[dict[str, str | float]]:
    for name in names or FAULTS:
        feeds = zoo.generate_feeds(name)
        reference = gl.load(zoo.load_module(name), feeds["x"])
        for fault_name, edit_graph in FAULTS[name].items():
            model = onnx.load(zoo.export_to_onnx(name))
            edit_graph(model.graph)
            search_seconds, diff = measure_search(model, reference, feeds)
            causes = " // ".join(fault.cause for fault in diff.faults)
            yield {"model": name, "fault": fault_name, "search s": search_seconds, "cause": causes}


def measure_search(
    model: onnx.ModelProto, reference: gl.Model, feeds: dict[str, np.ndarray]
) -> tuple[float, gl.Diff]:
    """Return the time that a diff spends in the search, with its confirmation, and the diff."""
    find_root_causes = CauseSearch.find_root_causes
    durations = []

    def time_search(search: CauseSearch, sites: list) -> list:
        start_time = time.perf_counter()
        results = find_root_causes(search, sites)
        durations.append(time.perf_counter() - start_time)
        return results

    with mock.patch.object(CauseSearch, "find_root_causes", time_search):
        diff = gl.diff(model, reference, feeds, vary_inputs=False)
    return sum(durations), diff
