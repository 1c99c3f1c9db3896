"""A format for dense networks: JSON with an input shape and a list of layers."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphlab import GraphlabError
from graphlab.model import (
    Dialect,
    FileMatch,
    Format,
    Kernel,
    LoadRequest,
    Model,
    OpRuntime,
    Runtime,
)
from graphlab.model.dialect import declare_ops
from graphlab.model.graph import create_weight, get_attributes

DOMAIN = "toy"
_MAGIC = b'{"toy":'
_KERNELS = {
    "dense": lambda x, weight: x @ weight,
    "relu": lambda x: np.maximum(x, 0),
    "gain": lambda x, factor: x * np.float32(factor),
}


class NumpyRuntime(OpRuntime):
    name = "numpy"

    def create_kernel(self, node: ir.Node) -> Kernel:
        attributes = get_attributes(node)
        return lambda *arrays: [_KERNELS[node.op_type](*arrays, **attributes)]


class Toy(Format):
    key = "toy"
    name = "Toy"
    suffix = ".toy"
    # "relu" needs no entry, since it is the name of a canonical function.
    dialect = Dialect(declare_ops({"matmul": "dense", "scale": "gain"}))

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        return FileMatch.SIGNATURE if header.startswith(_MAGIC) else FileMatch.NONE

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise GraphlabError(f"{path.name} is corrupt: {error}. Export it again.") from None
        return Model(ir.Model(_build_graph(document), ir_version=10), self, path.name)

    def get_runtimes(self) -> list[type[Runtime]]:
        return [NumpyRuntime]


def _build_graph(document: dict) -> ir.Graph:
    x = ir.val("x", ir.DataType.FLOAT, document["input_shape"])
    graph = ir.Graph([x], [], nodes=[], opset_imports={DOMAIN: 1})
    for layer in document["layers"]:
        inputs = [x]
        shape = list(x.shape)
        if "weight" in layer:
            array = np.array(layer["weight"], np.float32)
            inputs.append(create_weight(f"{layer['name']}.weight", array))
            graph.register_initializer(inputs[-1])
            shape[-1] = array.shape[-1]
        x = ir.val(f"{layer['name']}.output", ir.DataType.FLOAT, shape)
        attributes = layer.get("attributes", {})
        node = ir.node(layer["type"], inputs, attributes, domain=DOMAIN, outputs=[x])
        node.name = layer["name"]
        graph.append(node)
    graph.outputs.append(x)
    return graph


TOY = Toy()
