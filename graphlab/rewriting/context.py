"""What a rule may query about a graph of any dialect, and how it creates ops.

A format adapts rewriting by registering a subclass of `Context`, under its key, in the extension
group "rewrite_contexts".
"""

import dataclasses
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphlab.errors import GraphlabError
from graphlab.model import Format, Model, TensorType
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.graph import (
    UniqueNameGenerator,
    create_weight,
    get_constant_tensor,
    get_defined_values,
    get_stored_tensor,
    get_subgraphs,
    has_single_consumer,
    walk_nodes,
)
from graphlab.model.types import ELEMENT_TYPES, Shape, is_float, name_unknown_dims
from graphlab.rewriting.attributes import (
    create_attribute,
    create_untyped_attribute,
    require_known_attribute,
)
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.rewriting.pass_types import (
    MatchFailure,
    NamedMatchFailure,
    UnknownTypeFailure,
    get_qualified_op_type,
    require,
)
from graphlab.rewriting.provenance import PROVENANCE_KEY

type Operand = ir.Value | ArrayLike | None
"""An input of a new op. An array becomes a weight, and None omits an optional input."""


class Context:
    """A query raises `MatchFailure` unless its answer is certain, which declines the op."""

    default_format: ClassVar[Format | None] = None
    """Set by the one context whose format a pass works on if it names none."""
    identity_op_type: ClassVar[str | None] = None
    """The op that returns its input, if the dialect has one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        defined_values = get_defined_values(model.graph)
        self.tensor_names = UniqueNameGenerator(value.name for value in defined_values)
        self.pending_nodes: list[ir.Node] = []
        """The ops that the current rule has created, which are not in the graph yet."""
        self.iteration_cache: dict[Hashable, Any] = {}
        """A rule's records of earlier ops. It is cleared before each iteration over the graph."""
        self.checks_op_versions = True
        """Whether `require_known_version` applies to the current rule."""
        self._types: dict[ir.Value, TensorType] | None = None

    # Constants

    def is_constant(self, value: ir.Value | None) -> bool:
        """Whether `value` is a stored tensor that no input overrides and no op overwrites."""
        return get_constant_tensor(value) is not None and not self.is_updated_in_place(value)

    def array(self, value: ir.Value | None) -> np.ndarray:
        """The data of the constant `value`. Declines if it is not a constant."""
        tensor = get_constant_tensor(value)
        if tensor is None or self.is_updated_in_place(value):
            raise NamedMatchFailure("{name} is not a constant", value)
        return self.load_array(tensor)

    def scalar(self, value: ir.Value | None, beside: ir.Value | None = None) -> Any:
        """A constant of one element as a Python number.

        Args:
            value: The constant. Any other tensor declines the op.
            beside: The tensor that `value` is broadcast against, whose rank it must not exceed.
        """
        tensor = get_constant_tensor(value)
        if tensor is None or tensor.size != 1:
            raise NamedMatchFailure("{name} is not a single constant", value)
        if len(tensor.shape) and beside is not None:
            require(len(tensor.shape) <= self.rank(beside), "the constant would add axes")
        return self.array(value).item()

    def setting(self, node: ir.Node, name: str, index: int) -> Any:
        """The attribute `name` of `node`, or else its constant input `index`, as a flat list.

        Returns None if both are omitted, and declines if the input is computed.
        """
        if name in node.attributes:
            return np.ravel(node.attributes[name].value).tolist()
        value = get_optional_input(node, index)
        return None if value is None else self.array(value).ravel().tolist()

    # Types

    def shape(self, value: ir.Value | None) -> Shape:
        """The shape of `value`, in which equal strings are equal sizes. Declines if unknown."""
        shape = self.get_shape(value)
        if shape is None:
            raise UnknownTypeFailure("the rank of {name} is not known", value)
        return shape

    def get_static_shape(self, value: ir.Value | None, start: int = 0) -> list[int]:
        """The dimensions of `value` from axis `start` on. Declines if one is dynamic."""
        dims = self.shape(value)[start:]
        static_dims = [dim for dim in dims if isinstance(dim, int)]
        if len(static_dims) != len(dims):
            raise NamedMatchFailure("the sizes of {name} are not fixed", value)
        return static_dims

    def rank(self, value: ir.Value | None) -> int:
        """The number of axes of `value`. Declines if it is unknown."""
        return len(self.shape(value))

    def dtype(self, value: ir.Value | None) -> np.dtype[Any]:
        """The element type of `value`. Declines if it is unknown."""
        element_type = self.get_element_type(value)
        if element_type is None:
            raise UnknownTypeFailure("the type of {name} is not known", value)
        return element_type.numpy()

    # Producers

    def producer(self, value: ir.Value | None, *op_types: str, shared: bool = False) -> ir.Node:
        """The op whose first output is `value`.

        Args:
            value: A tensor.
            *op_types: The qualified op types to accept. Any other declines the op.
            shared: Whether `value` may have several consumers, or be a graph output.
        """
        node = None if value is None else value.producer()
        is_match = node is not None and get_qualified_op_type(node) in op_types
        if node is None or not is_match or node.outputs[0] is not value:
            raise NamedMatchFailure("{name} does not come from " + " or ".join(op_types), value)
        if not shared and not has_single_consumer(value):
            raise NamedMatchFailure("the result of {name} is needed elsewhere", node)
        self.require_known_version(node)
        return node

    def is_produced_by(self, value: ir.Value | None, *op_types: str) -> bool:
        """Whether `producer` finds an op of one of `op_types`, however many ops read `value`."""
        try:
            self.producer(value, *op_types, shared=True)
        except MatchFailure:
            return False
        return True

    # New ops

    def create_weight(self, array: ArrayLike) -> ir.Value:
        """A new constant that holds `array`."""
        return create_weight(None, np.asarray(array))

    def op(self, op_type: str, /, *inputs: Operand, **attributes: Any) -> ir.Value:
        """The output of a new op of the graph's dialect. An array in `inputs` becomes a weight."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(
        self, op_type: str, outputs: int, /, *inputs: Operand, **attributes: Any
    ) -> list[ir.Value]:
        """The outputs of a new op, as in `op`. `outputs` is their count."""
        node = ir.Node(
            self.op_domain,
            op_type.removeprefix(f"{self.op_domain}."),
            self._convert_operands(inputs),
            ir.convenience.convert_attributes(attributes),
            num_outputs=outputs,
        )
        self.pending_nodes.append(node)
        self.finalize_node(node, None)
        return list(node.outputs)

    def like(self, node: ir.Node, *inputs: Operand, **attributes: Any) -> Any:
        """Create a changed copy of `node`, which keeps its name, scope and source line.

        Args:
            node: An op without subgraphs.
            *inputs: All inputs of the copy. By default, those of `node`.
            **attributes: The attributes to set. None removes one.

        Returns:
            The copy's output, or a list if it has several.
        """
        new_attributes = [attr for attr in node.attributes.values() if attr.name not in attributes]
        new_attributes += ir.convenience.convert_attributes(attributes)
        require(not get_subgraphs(node), "an op with a body cannot be copied")
        # An empty name marks an omitted output. The driver names the others.
        outputs = [ir.Value(name=None if value.name else "") for value in node.outputs]
        copy = ir.Node(
            node.domain,
            node.op_type,
            self._convert_operands(inputs or node.inputs),
            new_attributes,
            overload=node.overload,
            outputs=outputs,
            name=node.name,
        )
        copy.metadata_props.update(node.metadata_props)
        self.pending_nodes.append(copy)
        self.finalize_node(copy, node)
        return outputs if len(outputs) > 1 else outputs[0]

    def create_identity(self, value: ir.Value) -> ir.Value:
        """A new tensor with the data of `value`. Declines if the dialect has no identity op."""
        if self.identity_op_type is None:
            raise MatchFailure(f"{self.model.format.name} has no identity op to produce the output")
        return self.op(self.identity_op_type, value)

    def _convert_operands(self, operands: Sequence[Operand]) -> list[ir.Value | None]:
        values = []
        for operand in operands:
            if operand is None or isinstance(operand, ir.Value):
                values.append(operand)
            else:
                values.append(self.create_weight(operand))
        return values

    # Hooks for queries, which a format may override

    def load_array(self, tensor: ir.TensorProtocol) -> np.ndarray:
        return tensor.numpy()

    def get_shape(self, value: ir.Value | None) -> Shape | None:
        """As `shape`, but None if the rank is unknown."""
        return None if value is None else name_unknown_dims(value, self._infer_type(value).shape)

    def get_element_type(self, value: ir.Value | None) -> ir.DataType | None:
        """As `dtype`, but in the IR's terms, and None if it is unknown."""
        if value is None:
            return None
        return ELEMENT_TYPES.get(self._infer_type(value).dtype or "")

    def clear_type_cache(self) -> None:
        """Discard the inferred types, which a change to the graph may have made stale."""
        self._types = None

    def _infer_type(self, value: ir.Value) -> TensorType:
        """An op's new output has no type until `clear_type_cache`, in the next iteration."""
        if get_constant_tensor(value) is not None and value.producer() is None:
            return TensorType.from_value(value)
        if self._types is None:
            self._types = dataclasses.replace(self.model).types
        return self._types.get(value, TensorType())

    def is_updated_in_place(self, value: ir.Value | None) -> bool:
        """Whether an op overwrites `value`."""
        if value is None:
            return False
        get_traits = self.model.dialect.get_traits
        return any(index == 0 and get_traits(node).is_in_place for node, index in value.uses())

    def require_known_version(self, node: ir.Node) -> None:
        """Decline an op whose definition is newer than the built-in rules."""

    # Hooks for edits, which a format may override

    def create_catalog(self) -> OpCatalog:
        """What the dialect offers in place of an op."""
        return OpCatalog(self)

    @cached_property
    def op_domain(self) -> str:
        """The domain of new ops."""
        return next((node.domain for node in self.model.graph), "")

    @cached_property
    def is_editable(self) -> bool:
        """Whether a changed copy of the graph runs and saves as it is displayed.

        A runtime may read an op's arguments from `meta`, which a copy or an edit would leave stale.
        A format that uses `meta` overrides this, and updates it in `__init__` and `finalize_node`.
        """
        graph = self.model.graph
        if graph.meta:
            return False
        return all(node.meta.keys() <= {PROVENANCE_KEY} for node in walk_nodes(graph))

    def require_editable(self) -> None:
        """Raise GraphlabError unless `is_editable`."""
        if not self.is_editable:
            raise GraphlabError(
                f"{self.model.name} cannot be edited, because it keeps state, scales or "
                "arguments outside the graph. "
                f'Call gl.convert(model, "{get_default_format().key}") first.'
            )

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        """Complete or decline a new op. `original` is the op that it copies, if any."""

    def convert_attribute(self, node: ir.Node, name: str, value: object) -> object:
        """Validate `value` for the attribute `name` of `node`, and return it as `like` takes it.

        Without a schema, only an attribute that the op already has is known to take effect.
        """
        require_known_attribute(node, name, node.attributes)
        if value is None:
            return None
        attribute = node.attributes[name]
        if attribute.type is ir.AttributeType.UNDEFINED:
            return create_untyped_attribute(attribute, value)
        return create_attribute(name, value, attribute.type)

    def get_bypass_value(self, node: ir.Node, source: ir.Value) -> ir.Value:
        """The tensor that replaces the output of `node` when its input `source` bypasses it."""
        require(get_stored_tensor(source) is None, f"its input {source.name!r} is a weight")
        return source

    def update_interface(self) -> None:
        """Called on a new copy of the graph, and after an edit has replaced one of its outputs."""

    def transfer_type(self, old_value: ir.Value, new_value: ir.Value) -> None:
        """Declare the type of `new_value`, which has the same data as `old_value`."""
        if new_value.type is None and new_value.shape is None:
            new_value.type = old_value.type
            new_value.shape = old_value.shape

    def declare_output(self, value: ir.Value, tensor_type: TensorType) -> None:
        """Prepare `value`, which has just become a graph output, or raise GraphlabError."""
        if value.const_value is not None:
            raise GraphlabError(
                f"{self.model.name}: {value.name!r} is a weight. Choose a computed tensor."
            )

    def may_affect_shapes(self, weight: ir.Value, array: np.ndarray) -> bool:
        """Whether giving `weight` the data `array` can change the shape of another tensor."""
        if not is_float(array.dtype):
            return True
        get_traits = self.model.dialect.get_traits
        return any(index in get_traits(node).setting_inputs for node, index in weight.uses())

    def reset_declared_shapes(self) -> None:
        """Discard the declared shapes that an edit may have made wrong."""
        for node in walk_nodes(self.model.graph):
            for value in node.outputs:
                value.shape = None

    def redeclare_types(self) -> None:
        """Correct the declared types after an edit. Without type inference, they are discarded."""
        for node in walk_nodes(self.model.graph):
            for value in node.outputs:
                value.type = None


REWRITE_CONTEXTS = ExtensionPoint[type[Context]]("rewrite_contexts", "rewrite context")


def get_context_class(model_format: Format) -> type[Context]:
    """The context that `model_format` has registered, or else the dialect-neutral one."""
    if model_format.key in REWRITE_CONTEXTS:
        return REWRITE_CONTEXTS.load(model_format.key)
    return Context


def get_default_format() -> Format:
    """The format of the built-in rules, and of each pass that names none."""
    for context_class in REWRITE_CONTEXTS.load_all():
        if context_class.default_format is not None:
            return context_class.default_format
    raise AssertionError("no rewrite context sets default_format")


def require_same_inputs(copy: ir.Node, original: ir.Node) -> None:
    """Decline a `copy` with more or fewer inputs, whose roles `original` cannot give."""
    input_count = len(original.inputs)
    require(len(copy.inputs) == input_count, f"a copy of it must have {input_count} inputs")


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    """Input `index` of `node`, or None if it is omitted."""
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None
