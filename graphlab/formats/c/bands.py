"""Find the chains of convolutions that run a few rows at a time, as in kernels/bands.c.

The graph stays as it is, so each layer of a chain still steps and compares on its own.
"""

import itertools
import math
from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.c.calls import FLOAT_BYTES, count_elements
from graphlab.model.graph import get_attributes

_BANDED_OPS = ("conv", "pointwise", "depthwise")
_MIN_INNER_BYTES = 2**19
"""A smaller tensor stays in the second-level cache as a whole."""
_MAX_BAND_BYTES = 2**18
"""For all inner tensors of a chain together."""
_MAX_WEIGHT_BYTES = 2**17
"""For all layers of a chain together, which read them again for each band."""


class Chain(NamedTuple):
    nodes: list[ir.Node]
    """Consecutive layers, of which each alone reads the result of the one before."""
    row_step: int
    """The rows of the first layer's input that each round adds."""

    def compute_band_sizes(self) -> dict[ir.Value, int]:
        """For each inner tensor, an upper bound on the floats that are live at once."""
        sizes = {}
        input_row_count = self.row_step
        for node, consumer in itertools.pairwise(self.nodes):
            fields = get_attributes(node)
            _, height, width, channel_count = fields["out"]
            # The last round also adds the rows that reach into the padding.
            row_count = math.ceil((input_row_count + _count_overlap(node)) / fields["stride"][0])
            live_row_count = min(row_count + _count_overlap(consumer), height)
            sizes[node.outputs[0]] = live_row_count * width * channel_count
            input_row_count = row_count
        return sizes


def find_chains(graph: ir.Graph) -> list[Chain]:
    groups: list[list[ir.Node]] = []
    for node in graph:
        if groups and _can_extend(groups[-1], node):
            groups[-1].append(node)
        else:
            groups.append([node])
    return [Chain(nodes, _choose_row_step(nodes)) for nodes in groups if len(nodes) > 1]


def _count_overlap(node: ir.Node) -> int:
    """The rows of a window beyond its first."""
    fields = get_attributes(node)
    return (fields["kernel"][0] - 1) * fields["dilation"][0]


def _can_run_in_bands(node: ir.Node) -> bool:
    """It has one image, and each of its windows has a row inside that image."""
    if node.op_type not in _BANDED_OPS:
        return False
    fields = get_attributes(node)
    batch_size, height, *_ = fields["in"]
    top_padding = fields.get("pad", [0])[0]
    last_top = (fields["out"][1] - 1) * fields["stride"][0] - top_padding
    return batch_size == 1 and 0 <= top_padding <= _count_overlap(node) and last_top < height


def _can_extend(nodes: list[ir.Node], node: ir.Node) -> bool:
    producer = nodes[-1]
    if not _can_run_in_bands(producer) or not _can_run_in_bands(node):
        return False
    inner = producer.outputs[0]
    is_private = list(inner.uses()) == [(node, 0)] and not inner.is_graph_output()
    has_same_rows = get_attributes(producer)["out"] == get_attributes(node)["in"]
    is_large = FLOAT_BYTES * count_elements(inner) >= _MIN_INNER_BYTES
    weights = filter(None, (layer.inputs[1] for layer in (*nodes, node)))
    weight_count = sum(map(count_elements, weights))
    has_small_weights = FLOAT_BYTES * weight_count <= _MAX_WEIGHT_BYTES
    return is_private and has_same_rows and is_large and has_small_weights


def _choose_row_step(nodes: list[ir.Node]) -> int:
    """A multiple of the chain's stride, so that each round gives each layer as many rows."""
    stride = math.prod(get_attributes(node)["stride"][0] for node in nodes)
    height = get_attributes(nodes[0])["in"][1]
    inner_bytes = FLOAT_BYTES * sum(count_elements(node.outputs[0]) for node in nodes[:-1])
    return stride * max(height * _MAX_BAND_BYTES // inner_bytes // stride, 1)
