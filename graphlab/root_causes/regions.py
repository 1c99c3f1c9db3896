"""The groups of ops in a slice that together are one function of one tensor, as a GELU's are."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from graphlab.model.traits import Category
from graphlab.root_causes.edits import OpEdit
from graphlab.root_causes.expressions import Expression, OpInput
from graphlab.root_causes.sides import Formula, Side
from graphlab.root_causes.statements import MAX_QUOTED_ELEMENTS

_MAX_REGION_OPS = 20
"""Enough for a decomposed normalization, or for GELU's tanh approximation."""


class Region(NamedTuple):
    source: ir.Value
    output: ir.Value
    nodes: list[ir.Node]
    """In execution order. They read no activation but `source` and each other's outputs."""

    def replace_with(self, side: Side, formula: Formula) -> list[OpEdit]:
        """Return the edits after which `output` is `formula` of `source`."""
        return [side.replace_output(self.output, formula(self._refer_to_source(side)))]

    def _refer_to_source(self, side: Side) -> Expression:
        for index, value in side.get_inputs(self.nodes[-1]).items():
            if value is self.source:
                return OpInput(side[value].dtype, index)
        return side.refer_to(self.source)


def list_regions(side: Side) -> list[Region]:
    """Return the regions whose output has the shape of their source, the smallest first."""
    if list_regions not in side.cache:
        regions: list[Region] = []
        for node in side.nodes:
            if (output := side.get_output(node)) is not None:
                regions += _grow_regions(side, node, output)
        regions = [item for item in regions if side[item.source].shape == side[item.output].shape]
        side.cache[list_regions] = sorted(regions, key=lambda region: len(region.nodes))
    return side.cache[list_regions]


def _grow_regions(side: Side, last_node: ir.Node, output: ir.Value) -> Iterator[Region]:
    """Absorb the latest producer again and again. Where one input remains, that is a region."""
    index_by_node = side.runner.program.index_by_node
    nodes = {last_node}
    while len(nodes) <= _MAX_REGION_OPS:
        inputs = {value for node in nodes for value in side.get_inputs(node).values()}
        sources = [
            value
            for value in inputs
            if side.get_producer(value) not in nodes and _carries_data(side, value)
        ]
        if len(sources) == 1:
            yield Region(sources[0], output, sorted(nodes, key=index_by_node.__getitem__))
        producers = list(filter(None, map(side.get_producer, sources)))
        if not producers:
            return
        nodes.add(max(producers, key=index_by_node.__getitem__))


def _carries_data(side: Side, value: ir.Value) -> bool:
    """Whether `value` is an activation, and not a constant or the size of a tensor."""
    if side.is_constant(value):
        return False
    producer = side.runner.program.producer.get(value)
    if producer is None:
        return True
    if side.get_traits(producer.node).category is Category.SHAPE:
        return False
    array = side[value]
    return array.dtype.kind != "i" or array.ndim > 1 or array.size > MAX_QUOTED_ELEMENTS
