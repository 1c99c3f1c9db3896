"""The context of ONNX rules, which adds opsets, op schemas and sound shape analysis."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.onnx import declared_types, in_place, op_versions
from graphlab.formats.onnx.format import ONNX
from graphlab.formats.onnx.rules.op_catalog import OnnxCatalog
from graphlab.formats.onnx.shape_inference.sound import ShapeAnalysis
from graphlab.formats.onnx.shape_inference.value_info import (
    MAX_SHAPE_TENSOR_SIZE,
    SymbolicData,
    is_static,
)
from graphlab.formats.onnx.weights import read_prefix_bytes
from graphlab.model import Model, TensorType
from graphlab.model.costs import count_stored_elements
from graphlab.model.graph import get_constant_tensor, get_defined_values, walk_nodes
from graphlab.model.types import ELEMENT_TYPES, Shape
from graphlab.rewriting.attributes import create_attribute, require_known_attribute
from graphlab.rewriting.context import Context, Operand
from graphlab.rewriting.pass_types import MatchFailure, NamedMatchFailure, require

AXES_INPUT_OPSET = 13
"""From this opset on, Squeeze and Unsqueeze take their axes, and Split its sizes, as inputs."""
MIN_GROWTH_LIMIT_BYTES = 2**14
"""Lets a step in a small model create a mask or a table of positions."""
_ELEMENTS_PER_GROWTH_BYTE = 250
"""At 4 bytes per element, this limits a step to a thousandth of the model's size."""


class OnnxContext(Context):
    """The `context` of an ONNX rule. A query declines the op unless it holds for all inputs."""

    default_format = ONNX
    identity_op_type = "Identity"
    op_domain = ""
    is_editable = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.runtime = model.op_runtime
        self.shape_analysis = ShapeAnalysis(model)
        self.layout_change_counts: Counter[str | None] = Counter()
        """How often `sink_transpose` has rewritten each op, by name."""
        opset_imports = model.ir.opset_imports
        self.opset = opset_imports.get("", 0)
        self._has_unreviewed_opset = any(
            opset_imports.get(domain, 0) > reviewed_opset
            for domain, reviewed_opset in op_versions.REVIEWED_OPSETS.items()
        )

    @cached_property
    def max_growth_bytes(self) -> int:
        """The bytes by which one step may enlarge the model."""
        relative_limit = count_stored_elements(self.model) // _ELEMENTS_PER_GROWTH_BYTE
        return max(MIN_GROWTH_LIMIT_BYTES, relative_limit)

    def is_random(self, node: ir.Node) -> bool:
        """Whether `node`, or an op in its subgraphs or functions, draws random numbers."""
        return self.model.dialect.is_random(self.model.ir, node)

    def is_filled_with(self, value: ir.Value | None, scalar: float) -> bool:
        """Whether `value` is a non-empty constant whose elements all equal `scalar` exactly."""
        tensor = get_constant_tensor(value)
        if tensor is None or tensor.dtype.is_string() or tensor.size == 0:
            return False
        if self.is_updated_in_place(value):
            return False
        # The first element rules out most weights without reading them from the file.
        element_bytes = np.array(scalar).astype(tensor.dtype.numpy()).tobytes()
        if not read_prefix_bytes(tensor).startswith(element_bytes):
            return False
        return bool((self.array(value) == scalar).all())

    def get_element_count(self, value: ir.Value | None) -> int | None:
        """The number of elements of `value`, or None unless its shape is static."""
        return None if value is None else self.shape_analysis[value].element_count

    def get_symbolic_data(self, value: ir.Value) -> SymbolicData:
        """The elements of a tensor that holds sizes, with None for an unknown one."""
        symbolic_data = self.shape_analysis[value].symbolic_data
        if symbolic_data is None:
            raise NamedMatchFailure("the entries of {name} are not known", value)
        return symbolic_data

    def get_static_data(self, value: ir.Value) -> np.ndarray:
        """The data of a tensor that holds sizes. Declines if one is dynamic."""
        symbolic_data = self.get_symbolic_data(value)
        require(is_static(symbolic_data), "it depends on a size that is only known at run time")
        return np.array(symbolic_data, self.dtype(value)).reshape(self.get_static_shape(value))

    def get_equivalence_key(self, value: ir.Value | None) -> Hashable:
        """A key that is equal only for equal tensors: a small constant's data, or else `value`."""
        tensor = get_constant_tensor(value)
        if tensor is None or tensor.size > MAX_SHAPE_TENSOR_SIZE or tensor.dtype.is_string():
            return value
        if self.is_updated_in_place(value):
            return value
        if value not in self.iteration_cache:
            data = tensor.numpy().tobytes()
            self.iteration_cache[value] = (tensor.dtype, tensor.shape.numpy(), data)
        return self.iteration_cache[value]

    def ops(
        self, op_type: str, outputs: int, /, *inputs: Operand, **attributes: Any
    ) -> list[ir.Value]:
        """The outputs of a new standard op. Declines if the model's opset lacks `op_type`."""
        require(onnx.defs.has(op_type, self.opset, ""), f"opset {self.opset} has no {op_type}")
        return super().ops(op_type, outputs, *inputs, **attributes)

    def create_unsqueeze(self, x: Operand, axes: Sequence[int]) -> ir.Value:
        """A new Unsqueeze, in the form that the model's opset has."""
        if self.opset < AXES_INPUT_OPSET:
            return self.op("Unsqueeze", x, axes=list(axes))
        return self.op("Unsqueeze", x, np.array(axes, np.int64))

    def inline_graph(
        self,
        body: ir.Graph,
        inputs: Sequence[Operand],
        prefix: str = "",
        attributes: Mapping[str, ir.Attr] | None = None,
    ) -> list[ir.Value]:
        """Copy the ops of a subgraph or a function, and return the copy's outputs.

        Args:
            body: The graph to copy.
            inputs: The arguments for its inputs. The remaining inputs are omitted.
            prefix: Goes before the name of each copied op and tensor.
            attributes: The attributes of the call, which a function's ops refer to.
        """
        copy = body.clone(allow_outer_scope_values=True)
        arguments: dict[ir.Value | None, ir.Value | None] = dict.fromkeys(copy.inputs)
        arguments.update(zip(copy.inputs, self._convert_operands(inputs), strict=False))
        for graph in (copy, *copy.subgraphs()):
            for value in get_defined_values(graph):
                value.name = self.tensor_names.generate_name(f"{prefix}{value.name}")
        for node in walk_nodes(copy):
            node.name = f"{prefix}{node.name}"
            for index, operand in enumerate(node.inputs):
                node.replace_input_with(index, arguments.get(operand, operand))
            _resolve_attribute_references(node, attributes or {})
        nodes = list(copy)
        outputs = [arguments.get(value) or value for value in copy.outputs]
        copy.outputs.clear()
        copy.initializers.clear()
        copy.remove(nodes)
        self.pending_nodes += nodes
        return outputs

    # Hooks for queries

    def load_array(self, tensor: ir.TensorProtocol) -> np.ndarray:
        return self.runtime.load_weight(tensor)

    def get_shape(self, value: ir.Value | None) -> Shape | None:
        return None if value is None else self.shape_analysis[value].shape

    def get_element_type(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self.shape_analysis[value].dtype

    def clear_type_cache(self) -> None:
        self.shape_analysis.clear_cache()

    def is_updated_in_place(self, value: ir.Value | None) -> bool:
        """For example, a BatchNormalization in training mode overwrites its statistics."""
        if value is None or not self._has_in_place_updates:
            return False
        return in_place.is_updated_in_place(self.model.ir, value)

    @cached_property
    def _has_in_place_updates(self) -> bool:
        nodes = itertools.chain(self.model.graph, *self.model.ir.functions.values())
        return in_place.has_in_place_updates(nodes)

    def require_known_version(self, node: ir.Node) -> None:
        """Decline an op that may have changed since the last reviewed opset."""
        if not self._has_unreviewed_opset or not self.checks_op_versions:
            return
        reviewed_opset = op_versions.REVIEWED_OPSETS.get(node.domain)
        if reviewed_opset is None:
            return
        opset = self.model.ir.opset_imports.get(node.domain, 0)
        if reason := op_versions.find_incompatibility(node, opset, reviewed_opset, []):
            raise MatchFailure(f"the rule knows opsets up to {reviewed_opset}, and {reason}")

    # Hooks for edits

    def create_catalog(self) -> OnnxCatalog:
        return OnnxCatalog(self)

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        if original is None:
            self.require_known_version(node)

    def convert_attribute(self, node: ir.Node, name: str, value: object) -> object:
        """Validate against the op's schema. A custom op has none, and takes any attribute."""
        opset = self.model.ir.opset_imports.get(node.domain, 0)
        if not onnx.defs.has(node.op_type, opset, node.domain):
            return value
        definitions: Any = onnx.defs.get_schema(node.op_type, opset, node.domain).attributes
        require_known_attribute(node, name, definitions)
        if value is None:
            require(not definitions[name].required, f"{node.op_type} requires attribute {name!r}")
            return None
        return create_attribute(name, value, ir.AttributeType(definitions[name].type.value))

    def get_bypass_value(self, node: ir.Node, source: ir.Value) -> ir.Value:
        is_output = node.outputs[0].is_graph_output()
        if is_output and not declared_types.has_inferable_type(source, self.model):
            # As the output, `source` would lose its declared type, which nothing could restore.
            return self.create_identity(source)
        return source

    def transfer_type(self, old_value: ir.Value, new_value: ir.Value) -> None:
        """ONNX infers the types of intermediate tensors, so they need no declaration."""

    def declare_output(self, value: ir.Value, tensor_type: TensorType) -> None:
        dtype, shape = tensor_type
        if dtype not in ELEMENT_TYPES:
            raise GraphlabError(
                f"{self.model.name}: the type of {value.name!r} is not known. "
                "Load the model with inputs."
            )
        if value.producer() is not None:
            value.type = ir.TensorType(ELEMENT_TYPES[dtype])
            # The example's sizes may not hold for other inputs, so only the rank is declared.
            value.shape = None if shape is None else ir.Shape([None] * len(shape))
        self.reset_declared_shapes()

    def may_affect_shapes(self, weight: ir.Value, array: np.ndarray) -> bool:
        return array.size <= MAX_SHAPE_TENSOR_SIZE

    def reset_declared_shapes(self) -> None:
        """Intermediate tensors lose their shapes, and the outputs get the proven dimensions."""
        shape_analysis = ShapeAnalysis(self.model)
        for node in walk_nodes(self.model.graph):
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
                elif value.graph is self.model.graph:
                    _declare_static_dims(value, shape_analysis[value].shape)

    def redeclare_types(self) -> None:
        declared_types.redeclare_types(self.model.ir)


def _resolve_attribute_references(node: ir.Node, call_attributes: Mapping[str, ir.Attr]) -> None:
    """Replace each reference by the call's attribute, or drop it if the call has none."""
    for name, attribute in list(node.attributes.items()):
        if not attribute.is_ref():
            continue
        del node.attributes[name]
        call_attribute = call_attributes.get(attribute.ref_attr_name or "")
        if call_attribute is not None and call_attribute.value is not None:
            node.attributes.add(ir.Attr(name, call_attribute.type, call_attribute.value))


def _declare_static_dims(output: ir.Value, inferred_shape: Shape | None) -> None:
    """A dimension that is not proven static keeps its declaration, if the rank is unchanged."""
    if inferred_shape is None:
        return
    dims: list[int | ir.SymbolicDim | None] = [None] * len(inferred_shape)
    if output.shape is not None and len(output.shape) == len(inferred_shape):
        dims = list(output.shape)
    for axis, inferred_dim in enumerate(inferred_shape):
        if isinstance(inferred_dim, int):
            dims[axis] = inferred_dim
    output.shape = ir.Shape(dims)
