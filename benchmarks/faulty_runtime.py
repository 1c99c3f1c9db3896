"""ONNX Runtime with injected bugs, as a stand-in for a vendor's runtime. It needs no graphlab.

python faulty_runtime.py SPEC.json MODEL INPUTS.npz OUTPUTS.npz runs it as a command.
"""

import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

Arrays = Mapping[str, np.ndarray]

BFLOAT16_OPSET = 13
NARROW_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}


@dataclass
class Bug:
    """It shows in a chain of `ops`, each of which is an op's name or type.

    A chain of several ops is a fusion, which an output inside it stops.
    """

    effect: str
    """One of "scale", "nan", "raise", "crash" and "hang"."""
    ops: Sequence[str]
    factor: float = 1.05
    min_batch: int = 0
    """The bug needs a first input with at least this many rows."""


@dataclass
class FaultyRuntime:
    bugs: Sequence[Bug] = field(default_factory=list)
    precision: str | None = None
    """The type to which each float32 result is rounded."""
    log_path: str | None = None
    """Gets a line for each call, also from another process."""

    def __call__(self, model_path: str, inputs: Arrays) -> dict[str, np.ndarray]:
        if self.log_path:
            with open(self.log_path, "a") as log_file:
                log_file.write("call\n")
        model = onnx.load(model_path)
        if self.precision == "bfloat16" and model.opset_import[0].version < BFLOAT16_OPSET:
            model = onnx.version_converter.convert_version(model, BFLOAT16_OPSET)
        batch = max((len(array) for array in inputs.values() if np.ndim(array) > 1), default=0)
        chains = [(bug, find_chain_ends(model.graph, bug.ops)) for bug in self.bugs]
        if self.precision:
            round_results(model, NARROW_TYPES[self.precision])
        for bug, nodes in chains:
            if batch >= bug.min_batch:
                for node in nodes:
                    apply_bug(model.graph, node, bug)
        return run_onnxruntime(model, inputs)

    def count_calls(self) -> int:
        assert self.log_path is not None
        return Path(self.log_path).read_text().count("\n")

    def save_spec(self, path: Path) -> Path:
        path.write_text(json.dumps(asdict(self)))
        return path

    @classmethod
    def load_spec(cls, path: str) -> FaultyRuntime:
        spec = json.loads(Path(path).read_text())
        return cls(**spec | {"bugs": [Bug(**bug) for bug in spec["bugs"]]})


def run_onnxruntime(model: onnx.ModelProto, inputs: Arrays) -> dict[str, np.ndarray]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(inputs)), strict=True))


def find_chain_ends(graph: onnx.GraphProto, ops: Sequence[str]) -> list[onnx.NodeProto]:
    """Return the last op of each chain of `ops` whose inner tensors are no outputs of `graph`."""
    output_names = {output.name for output in graph.output}
    nodes = [node for node in graph.node if ops[0] in (node.name, node.op_type)]
    for op in ops[1:]:
        inner_names = {node.output[0] for node in nodes} - output_names
        nodes = [
            node
            for node in graph.node
            if op in (node.name, node.op_type) and not inner_names.isdisjoint(node.input)
        ]
    return nodes


def apply_bug(graph: onnx.GraphProto, node: onnx.NodeProto, bug: Bug) -> None:
    if bug.effect == "raise":
        raise RuntimeError("the graph compiler failed with status 7")
    if bug.effect == "crash":
        os.abort()
    if bug.effect == "hang":
        threading.Event().wait()
    factor = np.float32(np.nan if bug.effect == "nan" else bug.factor)
    name = node.output[0]
    node.output[0] = f"{name}/before bug"
    graph.initializer.append(numpy_helper.from_array(np.asarray(factor), f"{name}/factor"))
    graph.node.append(helper.make_node("Mul", [node.output[0], f"{name}/factor"], [name]))


def round_results(model: onnx.ModelProto, element_type: int) -> None:
    graph = onnx.shape_inference.infer_shapes(model).graph
    float_names = {
        value.name
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    for node in list(model.graph.node):
        name = node.output[0]
        if name in float_names and node.op_type != "Constant":
            node.output[0] = f"{name}/wide"
            narrow_name = f"{name}/narrow"
            model.graph.node.extend([
                helper.make_node("Cast", [node.output[0]], [narrow_name], to=element_type),
                helper.make_node("Cast", [narrow_name], [name], to=TensorProto.FLOAT),
            ])  # fmt: skip


if __name__ == "__main__":
    spec_path, model_path, inputs_path, outputs_path = sys.argv[1:]
    np.savez(outputs_path, **FaultyRuntime.load_spec(spec_path)(model_path, np.load(inputs_path)))
