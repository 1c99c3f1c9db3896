"""A model as a networkx graph and as DataFrames. Each is a new copy that users may change."""

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from graphlab.model import costs
from graphlab.model.graph import (
    get_attributes,
    get_input_values,
    get_output_values,
    get_stored_tensor,
    get_subgraphs,
)
from graphlab.model.types import TensorType

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

    from graphlab.model.model import Model

_OP_COLUMNS = ["name", "op", "domain", "scope", "inputs", "outputs", "shape", "dtype"]
_COST_COLUMNS = ["parameters", "flops", "bytes"]
_TENSOR_COLUMNS = ["name", "kind", "shape", "dtype", "bytes", "producer", "consumers"]


def get_nested_graphs(model: Model, node: ir.Node) -> dict[str, ir.Graph]:
    """The subgraphs of `node`, or the body of the local function that it calls."""
    function = model.ir.functions.get(node.op_identifier())
    return get_subgraphs(node) if function is None else {function.name: function.graph}


def to_networkx(model: Model, graph: ir.Graph) -> "nx.MultiDiGraph[str]":
    import networkx as nx

    view: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=model.name)
    view.graph["inputs"] = [value.name for value in graph.inputs if value.const_value is None]
    view.graph["outputs"] = [value.name for value in graph.outputs]
    for node in graph:
        view.add_node(
            str(node.name),
            **_describe_op(model, node),
            attributes=get_attributes(node),
            **_describe_operands(model, node),
        )
    for node in graph:
        for value in get_input_values(node):
            producer = value.producer()
            if producer is not None and producer.graph is graph:
                view.add_edge(str(producer.name), str(node.name), **_describe_edge(model, value))
    return view


def build_ops_table(model: Model) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for node in model.graph:
        row = _describe_op(model, node) | _describe_operands(model, node)
        row["name"] = node.name
        row["parameters"] = model.parameter_counts.get(node, 0)
        row["flops"] = costs.count_flops(model, node)
        row["bytes"] = costs.count_bytes(model, node)
        rows.append(row)
    table = pd.DataFrame(rows, columns=_OP_COLUMNS + _COST_COLUMNS)
    return table.astype({"flops": float, "bytes": float}).set_index("name")


def build_tensors_table(model: Model) -> "pd.DataFrame":
    import pandas as pd

    rows = [
        _build_tensor_row(name, value, model.types[value]) for name, value in model.values.items()
    ]
    table = pd.DataFrame(rows, columns=_TENSOR_COLUMNS).astype({"bytes": float}).set_index("name")
    quantized_values = list(model.quantization_table.qparams_by_value)
    if not quantized_values:
        return table
    qparams_rows = [_describe_qparams(model, value) for value in quantized_values]
    return table.join(pd.DataFrame(qparams_rows, [value.name for value in quantized_values]))


def get_value_role(value: ir.Value) -> str:
    if value.is_graph_output():
        return "output"
    if get_stored_tensor(value) is not None:
        return "weight"
    return "input" if value.is_graph_input() else "activation"


def _build_tensor_row(name: str, value: ir.Value, tensor_type: TensorType) -> tuple[Any, ...]:
    dtype, shape = tensor_type
    producer = value.producer()
    producer_name = producer.name if producer else None
    consumer_names = [node.name for node in value.consumers()]
    role = get_value_role(value)
    return name, role, shape, dtype, tensor_type.nbytes, producer_name, consumer_names


def _describe_op(model: Model, node: ir.Node) -> dict[str, Any]:
    return {"op": node.op_type, "domain": node.domain, "scope": model.format.get_scope(node)}


def _describe_operands(model: Model, node: ir.Node) -> dict[str, Any]:
    outputs = get_output_values(node)
    dtype, shape = model.types[outputs[0]] if outputs else TensorType()
    return {
        "inputs": [value.name for value in get_input_values(node)],
        "outputs": [value.name for value in outputs],
        "shape": shape,
        "dtype": dtype,
    }


def _describe_edge(model: Model, value: ir.Value) -> dict[str, Any]:
    dtype, shape = model.types[value]
    return {"tensor": value.name, "shape": shape, "dtype": dtype, **_describe_qparams(model, value)}


def _describe_qparams(model: Model, value: ir.Value) -> dict[str, Any]:
    """Scalars per tensor, arrays per axis, and None for a scale that is computed at run time."""
    qparams = model.quantization_table.qparams_by_value.get(value)
    if qparams is None:
        return {}
    static_qparams = qparams.resolve_static_params()
    if static_qparams is None:
        return dict.fromkeys(["scale", "zero_point", "axis"])
    return {
        "scale": _unwrap_scalar(static_qparams.scale),
        "zero_point": _unwrap_scalar(static_qparams.zero_point),
        "axis": static_qparams.axis,
    }


def _unwrap_scalar(array: np.ndarray) -> Any:
    return array.item() if array.size == 1 else array
