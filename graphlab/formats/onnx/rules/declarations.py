"""Find and correct declared types that contradict what the ops compute."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model import TensorType
from graphlab.model.graph import get_defined_values, get_output_values, walk_nodes
from graphlab.model.types import ELEMENT_NAMES, ELEMENT_TYPES, UNKNOWN_DIM, Shape
from graphlab.rewriting.pass_types import InPlacePass, Step


class TypeConflict(NamedTuple):
    value: ir.Value
    declared_type: TensorType
    actual_type: TensorType

    @property
    def has_wrong_dtype(self) -> bool:
        """If not, only the shape is wrong."""
        return self.declared_type.dtype != self.actual_type.dtype


def find_type_conflicts(context: OnnxContext) -> Iterator[TypeConflict]:
    """The declarations that are provably wrong, in the main graph and its subgraphs."""
    main_graph = context.model.graph
    for graph in (main_graph, *main_graph.subgraphs()):
        for value in get_defined_values(graph):
            declared_type = TensorType.from_value(value)
            actual_type = _get_proven_type(value, context)
            if declared_type.dtype is None or actual_type.dtype is None:
                continue
            has_wrong_shape = _are_shapes_conflicting(declared_type.shape, actual_type.shape)
            if declared_type.dtype != actual_type.dtype or has_wrong_shape:
                yield TypeConflict(value, declared_type, actual_type)


def _get_proven_type(value: ir.Value, context: OnnxContext) -> TensorType:
    if value.const_value is not None and value.producer() is None:
        tensor = value.const_value
        # A default may have another shape than the data that replaces it.
        stored_shape = None if value.is_graph_input() else tuple(tensor.shape.numpy())
        return TensorType(ELEMENT_NAMES[tensor.dtype], stored_shape)
    dtype = context.get_element_type(value)
    shape = context.get_shape(value)
    if dtype is None:
        return TensorType()
    if shape is not None:
        shape = tuple(dim if isinstance(dim, int) else UNKNOWN_DIM for dim in shape)
    return TensorType(ELEMENT_NAMES[dtype], shape)


def _are_shapes_conflicting(declared_shape: Shape | None, actual_shape: Shape | None) -> bool:
    if declared_shape is None or actual_shape is None:
        return False
    if len(declared_shape) != len(actual_shape):
        return True
    for declared_dim, dim in zip(declared_shape, actual_shape, strict=True):
        if isinstance(declared_dim, int) and isinstance(dim, int) and declared_dim != dim:
            return True
    return False


@InPlacePass
def correct_declared_types(context: OnnxContext) -> Step | None:
    """Each declared type that contradicts its op, or its weight's data, becomes the actual one."""
    conflicts = list(find_type_conflicts(context))
    for value, declared_type, actual_type in conflicts:
        value.type = ir.TensorType(ELEMENT_TYPES[str(actual_type.dtype)])
        if _are_shapes_conflicting(declared_type.shape, actual_type.shape):
            dims = actual_type.shape or ()
            value.shape = ir.Shape([None if dim == UNKNOWN_DIM else dim for dim in dims])
    return Step("correct_declared_types", [], [], {}) if conflicts else None


@functools.partial(InPlacePass, changes_results=True)
def retarget_casts(context: OnnxContext) -> Step | None:
    """A Cast whose output is declared with another type casts to that type.

    A converter to float16 leaves such Casts when it changes the declarations and not the ops.
    """
    op_names = []
    for node in walk_nodes(context.model.graph):
        if node.op_type != "Cast" or node.domain:
            continue
        for output in get_output_values(node):
            if output.dtype and output.dtype != node.attributes.get_int("to"):
                node.attributes.add(ir.AttrInt64("to", output.dtype.value))
                op_names.append(str(node.name))
    return Step("retarget_casts", op_names, op_names, {}) if op_names else None
