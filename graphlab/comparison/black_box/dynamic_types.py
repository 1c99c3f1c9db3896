"""Types for the inputs and outputs of a subgraph that keep the model's dynamic dimensions."""

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from graphlab.model import Model, TensorType
from graphlab.model.types import UNKNOWN_DIM


def find_dynamic_types(
    model: Model, measured_types: Mapping[ir.Value, TensorType]
) -> dict[ir.Value, TensorType]:
    """Return `measured_types`, with a dynamic dimension wherever one depends on an input's."""
    inferred_types = dataclasses.replace(model, example_inputs=None, measure_types=None).types
    dim_names: set[int | str] = set()
    for value in model.graph.inputs:
        dim_names.update(TensorType.from_value(value).shape or ())
    types = {}
    for value, measured_type in measured_types.items():
        is_declared = value.is_graph_input() or value.is_graph_output()
        source_type = TensorType.from_value(value) if is_declared else inferred_types.get(value)
        shape = source_type.shape if source_type else None
        sizes = measured_type.shape
        types[value] = measured_type
        if shape is None or sizes is None or len(shape) != len(sizes):
            continue
        dims = list(sizes)
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                # A runtime may try to parse an expression, so only an input's own name is kept.
                dims[axis] = dim if dim in dim_names else UNKNOWN_DIM
        types[value] = TensorType(measured_type.dtype, tuple(dims))
    return types
