"""A dialect maps the op types of one format onto canonical functions and their traits."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import onnx_ir as ir

from graphlab.model.functions import FUNCTIONS
from graphlab.model.graph import walk_nodes
from graphlab.model.traits import OpTraits
from graphlab.model.types import TensorType

TraitRefiner = Callable[[ir.Node, OpTraits], OpTraits]
"""Takes a node and the traits of its op type, and returns the traits for its attributes."""

_NAMESPACE = re.compile(r".*(\.|::)")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_IGNORED_IN_KEYS = re.compile(r"[123]d|_")

# Op types come from files, so the caches that they index need a bound.
_MAX_CACHE_SIZE = 4096


def normalize_op_type(op_type: str) -> str:
    """Return `op_type` in snake case, without its namespace: "nn.LayerNorm" gives "layer_norm"."""
    name = _NAMESPACE.sub("", op_type)
    return _WORD_BOUNDARY.sub("_", name).lower().strip("_")


def make_op_key(op_type: str) -> str:
    """Return the table key of `op_type`. "MaxPool", "max_pool2d" and "nn.MaxPool1d" share one."""
    return _IGNORED_IN_KEYS.sub("", _NAMESPACE.sub("", op_type).lower())


_FUNCTIONS_BY_KEY = {make_op_key(function): traits for function, traits in FUNCTIONS.items()}


def declare_ops(op_types_by_function: Mapping[str, str], **overrides: Any) -> dict[str, OpTraits]:
    """Return a part of a dialect's table, indexed by `make_op_key`.

    Args:
        op_types_by_function: For each canonical function, its space-separated op types.
        **overrides: The fields of `OpTraits` in which these ops differ from their functions.
    """
    table = {}
    for function, op_types in op_types_by_function.items():
        traits = dataclasses.replace(FUNCTIONS[function], **overrides)
        for op_type in op_types.split():
            table[make_op_key(op_type)] = traits
    return table


@functools.lru_cache(maxsize=_MAX_CACHE_SIZE)
def derive_traits(function: str, **overrides: Any) -> OpTraits:
    """Return the traits of a canonical `function` with `overrides`. It is cached, for refiners."""
    return dataclasses.replace(FUNCTIONS[function], **overrides)


class Dialect:
    """The traits of one format's ops.

    An undeclared op is the canonical function of its own name, as "Relu" is "relu". If there is
    none, its category is `Category.OTHER` and its function is its normalised name.

    Args:
        ops: The declared ops, from `declare_ops`.
        refiners: For each op type whose traits depend on the node, the function that finds them.
    """

    def __init__(
        self,
        ops: Mapping[str, OpTraits] | None = None,
        refiners: Mapping[str, TraitRefiner] | None = None,
    ) -> None:
        self._ops = _FUNCTIONS_BY_KEY | dict(ops or {})
        self._refiners = {make_op_key(name): refine for name, refine in (refiners or {}).items()}
        self._cache: dict[tuple[str, str], tuple[OpTraits, TraitRefiner | None]] = {}

    def get_traits(self, node: ir.Node) -> OpTraits:
        """Return the traits of `node`."""
        key = (node.domain, node.op_type)
        traits, refine = self._cache.get(key) or self._add_to_cache(*key)
        return traits if refine is None else refine(node, traits)

    def get_traits_by_op_type(self, op_type: str, domain: str = "") -> OpTraits:
        """Return the traits of `op_type` with default attributes, for callers that have no node."""
        traits, _ = self._cache.get((domain, op_type)) or self._add_to_cache(domain, op_type)
        return traits

    def is_random(self, ir_model: ir.Model, node: ir.Node) -> bool:
        """Return whether `node`, or an op in its subgraphs or functions, draws random numbers."""
        for inner_node in walk_nested_nodes(ir_model, node):
            if self.get_traits(inner_node).may_be_random and self.is_sampling_enabled(inner_node):
                return True
        return False

    # A subclass may override the remaining public methods.

    def resolve_traits(self, domain: str, op_type: str) -> OpTraits:
        """Compute the traits of an op type. The result is cached."""
        return self._ops.get(make_op_key(op_type)) or OpTraits(normalize_op_type(op_type))

    def resolve_refiner(self, op_type: str) -> TraitRefiner | None:
        """Find the refiner of an op type, if it has one. The result is cached."""
        return self._refiners.get(make_op_key(op_type))

    def is_sampling_enabled(self, node: ir.Node) -> bool:
        """Return whether a node that `may_be_random` is so. Dropout in evaluation mode is not."""
        return True

    def count_weight_elements(self, node: ir.Node, index: int, tensor: ir.TensorProtocol) -> int:
        """Return the unpacked and unpadded size of `tensor`, which is input `index` of `node`."""
        return tensor.size

    def _add_to_cache(self, domain: str, op_type: str) -> tuple[OpTraits, TraitRefiner | None]:
        if len(self._cache) >= _MAX_CACHE_SIZE:
            self._cache.clear()
        entry = (self.resolve_traits(domain, op_type), self.resolve_refiner(op_type))
        self._cache[domain, op_type] = entry
        return entry


class ModelWithDialect(Protocol):
    """The part of `Model` that the analyses of costs and constants read."""

    @property
    def dialect(self) -> Dialect: ...

    @property
    def types(self) -> Mapping[ir.Value, TensorType]: ...

    @property
    def ir(self) -> ir.Model: ...


def walk_nested_nodes(
    ir_model: ir.Model, node: ir.Node, visited_functions: set[ir.Function] | None = None
) -> Iterator[ir.Node]:
    """Yield `node`, the ops in its subgraphs, and the ops of the functions that any of them call.

    Each function is entered once, and added to `visited_functions`, which calls may share.
    """
    if visited_functions is None:
        visited_functions = set()
    pending_nodes = [node]
    while pending_nodes:
        for inner_node in walk_nodes([pending_nodes.pop()]):
            yield inner_node
            if not ir_model.functions:
                continue
            function = ir_model.functions.get(inner_node.op_identifier())
            if function is not None and function not in visited_functions:
                visited_functions.add(function)
                pending_nodes.extend(function)
