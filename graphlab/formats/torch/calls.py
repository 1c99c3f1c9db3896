"""A PyTorch call as an `onnx_ir` node.

The tensors among its arguments become the node's inputs, and a `Call` records their positions.
An argument is a tree: a leaf, or a list of trees.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir


@dataclass(frozen=True)
class InputReference:
    """A leaf that refers to `node.inputs[index]`."""

    index: int


@dataclass(frozen=True)
class SubgraphReference:
    """A leaf that refers to the graph in `node.attributes[name]`."""

    name: str


@dataclass(frozen=True)
class TorchConstant:
    """A leaf that names a member of the torch module, such as float32 or channels_last."""

    name: str

    def __repr__(self) -> str:
        return self.name


PATH_GUARD_MESSAGE = "these inputs take another path"
"""The argument of the assertion op with which a saved file checks its recorded path."""

OPAQUE_NAMESPACE = "opaque"
"""That of an op which calls the `forward` of a submodule that cannot be traced."""

DEVICE = TorchConstant("device")
"""The device on which the model runs, whichever one it was traced on."""


class PackedWeights(list[Any]):
    """The tensors and settings inside packed quantized weights.

    Args:
        items: The leaves of the packed object's state.
        structure: What `quantized.WeightPacker` needs to pack `items` again.
        attributes: The settings to display as attributes of the node, such as a stride.
    """

    def __init__(
        self,
        items: Iterable[Any] = (),
        structure: Any = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(items)
        self.structure = structure
        self.attributes = dict(attributes or {})


class OpTarget(NamedTuple):
    """The three parts of a name such as `aten.add.Tensor`."""

    namespace: str
    op_type: str
    overload: str


type Argument = tuple[str, Any]
"""A parameter name, and its tree."""


@dataclass(frozen=True)
class Call:
    """The arguments of an op, and the context in which it was called."""

    positional: list[Argument]
    keywords: list[Argument]
    scope: str = ""
    stack_trace: str = ""
    autocast_dtype: TorchConstant | None = None
    """Set inside an autocast region."""
    returns_list: bool = False
    recorded_result: Any = None
    """The scalar, or the list of output shapes, on which the recorded Python code may branch."""
    opaque_function: Any = None
    """The `OpaqueCall` of an opaque op."""

    @property
    def arguments(self) -> list[Argument]:
        return self.positional + self.keywords


def make_node(
    name: str,
    target: OpTarget,
    positional: Sequence[Argument],
    keywords: Sequence[Argument],
    outputs: Sequence[ir.Value],
    **call_fields: Any,
) -> ir.Node:
    """Create the node of a call. `call_fields` are the other fields of its `Call`.

    The leaves of `positional` and `keywords` may be values and graphs.
    """
    inputs: list[ir.Value] = []
    attributes: list[ir.Attr] = []

    def make_reference(leaf: Any) -> Any:
        if isinstance(leaf, ir.Value):
            inputs.append(leaf)
            return InputReference(len(inputs) - 1)
        if isinstance(leaf, ir.Graph):
            attributes.append(ir.AttrGraph(str(leaf.name), leaf))
            return SubgraphReference(str(leaf.name))
        return leaf

    call = Call(
        map_arguments(make_reference, positional),
        map_arguments(make_reference, keywords),
        **call_fields,
    )
    attributes += _make_constant_attributes(call)
    node = ir.Node(
        target.namespace,
        target.op_type,
        inputs,
        attributes,
        overload=target.overload,
        outputs=outputs,
        name=name,
    )
    node.meta["call"] = call
    return node


def _make_constant_attributes(call: Call) -> Iterator[ir.Attr]:
    """An attribute for each argument that refers to no input and no subgraph."""
    for index, (name, tree) in enumerate(call.arguments):
        if isinstance(tree, PackedWeights):
            for attribute_name, setting in tree.attributes.items():
                yield ir.Attr(attribute_name, ir.AttributeType.UNDEFINED, setting)
        elif not has_leaf(tree, (InputReference, SubgraphReference)):
            constant = map_leaves(_to_attribute_value, tree)
            yield ir.Attr(name or f"argument {index}", ir.AttributeType.UNDEFINED, constant)


def _to_attribute_value(leaf: Any) -> Any:
    return leaf.name if isinstance(leaf, TorchConstant) else leaf


def get_call(node: ir.Node) -> Call:
    return node.meta["call"]


def find_opaque_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.domain == OPAQUE_NAMESPACE]


def is_scalar(value: ir.Value) -> bool:
    """Whether `value` is a Python number, such as a size, and not a tensor."""
    return value.meta.get("scalar", False)


def select_values(items: Iterable[Any]) -> list[ir.Value]:
    """The graph values among `items`, without the Python constants."""
    return [item for item in items if isinstance(item, ir.Value)]


def map_arguments(function: Callable[[Any], Any], arguments: Iterable[Argument]) -> list[Argument]:
    """Apply `function` to each leaf of each of `arguments`."""
    return [(name, map_leaves(function, tree)) for name, tree in arguments]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of `tree`. Tuples become lists."""
    if not isinstance(tree, list | tuple):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    if isinstance(tree, PackedWeights):
        return PackedWeights(items, tree.structure, tree.attributes)
    return items


def iterate_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from iterate_leaves(item)
    else:
        yield tree


def has_leaf(tree: Any, leaf_type: type | tuple[type, ...]) -> bool:
    """Whether any leaf of `tree` is an instance of `leaf_type`."""
    return any(isinstance(leaf, leaf_type) for leaf in iterate_leaves(tree))
