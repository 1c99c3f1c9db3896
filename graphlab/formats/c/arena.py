"""Give every tensor an offset in one static array. Tensors with disjoint lifetimes may overlap."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphlab import plots
from graphlab.display import abbreviate_number, format_count, render_html_summary
from graphlab.formats.c.bands import Chain, find_chains
from graphlab.formats.c.calls import BINARY_OPS, FLOAT_BYTES, UNARY_OPS, count_elements

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

ALIGNMENT = 16
"""In floats: a cache line, and the widest vector."""

# Optimal packing is NP-hard. Placing the largest first comes close, and other orders closer.
_ATTEMPT_COUNT = 60
_LARGE_GRAPH_ATTEMPT_COUNT = 2
_LARGE_GRAPH_BUFFER_COUNT = 2000
_SIZE_JITTER_PER_ATTEMPT = 1 / 8
_SUMMARY_ROW_COUNT = 10
_ELEMENTWISE_OPS = frozenset([*UNARY_OPS, *BINARY_OPS, "check_range"])


@dataclass(eq=False)
class Buffer:
    """One tensor, or several of which each overwrites the one before. Sizes are in floats."""

    tensors: list[ir.Value]
    size: int
    first_layer: int
    last_layer: int
    offset: int = 0

    @property
    def lifetime(self) -> slice:
        return slice(self.first_layer, self.last_layer + 1)


class MemoryPlan:
    """Where generated C keeps its tensors.

    Attributes:
        arena_bytes: The size of the static array.
        lower_bound: The most bytes that are live at once, which no plan can go below.
    """

    def __init__(self, graph: ir.Graph, name: str = "") -> None:
        self.name = name
        self.chains = find_chains(graph)
        self.buffers = _create_buffers(graph)
        _fit_buffers_to_chains(self.buffers, self.chains, graph)
        packer = _BufferPacker(self.buffers, len(graph))
        self.lower_bound = FLOAT_BYTES * packer.lower_bound
        self.arena_bytes = FLOAT_BYTES * packer.assign_offsets()
        self.offsets: dict[ir.Value, int] = {}
        for buffer in self.buffers:
            self.offsets.update(dict.fromkeys(buffer.tensors, buffer.offset))

    @property
    def table(self) -> "pd.DataFrame":
        """A row per buffer, with its offset and size in bytes, and its lifetime in layers."""
        import pandas as pd

        rows = []
        for buffer in self.buffers:
            extent = FLOAT_BYTES * buffer.offset, FLOAT_BYTES * buffer.size
            rows.append((buffer.tensors[0].name, *extent, buffer.first_layer, buffer.last_layer))
        columns = ["tensor", "offset", "bytes", "first_layer", "last_layer"]
        return pd.DataFrame(rows, columns=columns).set_index("tensor")

    def plot(self) -> "Figure":
        """Plot each buffer as a rectangle, with layers across and offsets upward."""
        return plots.plot_buffers(self.table, self.arena_bytes, self.lower_bound, repr(self))

    def __repr__(self) -> str:
        buffer_count = format_count(len(self.buffers), "buffer")
        return (
            f"{self.name}: an arena of {abbreviate_number(self.arena_bytes)}B for {buffer_count}; "
            f"the lower bound is {abbreviate_number(self.lower_bound)}B"
        )

    def _repr_html_(self) -> str:
        return render_html_summary(repr(self), [], self.table.nlargest(_SUMMARY_ROW_COUNT, "bytes"))


def align_size(size: int) -> int:
    """Round a count of floats up to a multiple of `ALIGNMENT`."""
    return size + -size % ALIGNMENT


def _create_buffers(graph: ir.Graph) -> list[Buffer]:
    """The inputs and outputs are the caller's own arrays, and need no buffer."""
    last_uses: dict[ir.Value | None, int] = {}
    for layer, node in enumerate(graph):
        last_uses.update(dict.fromkeys(node.inputs, layer))
    buffer_by_value: dict[ir.Value, Buffer] = {}
    for layer, node in enumerate(graph):
        output = node.outputs[0]
        if output.is_graph_output():
            continue
        size = count_elements(output)
        buffer = Buffer([], align_size(size), layer, layer)
        if node.op_type in _ELEMENTWISE_OPS:
            # An elementwise op can overwrite an input of its size that no later op reads.
            for value in filter(None, node.inputs):
                is_dead = value in buffer_by_value and last_uses[value] == layer
                if is_dead and count_elements(value) == size:
                    buffer = buffer_by_value[value]
                    break
        buffer.tensors.append(output)
        buffer.last_layer = last_uses.get(output, layer)
        buffer_by_value[output] = buffer
    return list(dict.fromkeys(buffer_by_value.values()))


def _fit_buffers_to_chains(buffers: list[Buffer], chains: list[Chain], graph: ir.Graph) -> None:
    """All tensors of a chain are live at once, but only a few rows of the inner ones."""
    layer_by_node = {node: layer for layer, node in enumerate(graph)}
    for chain in chains:
        layers = range(layer_by_node[chain.nodes[0]], layer_by_node[chain.nodes[-1]] + 1)
        band_sizes = chain.compute_band_sizes()
        for buffer in buffers:
            if buffer.first_layer in layers:
                buffer.first_layer = layers[0]
            if buffer.last_layer in layers:
                buffer.last_layer = layers[-1]
            buffer.size = align_size(band_sizes.get(buffer.tensors[0], buffer.size))


class _BufferPacker:
    def __init__(self, buffers: list[Buffer], layer_count: int) -> None:
        self._buffers = buffers
        self._rng = random.Random(0)
        live_buffers: list[list[Buffer]] = [[] for _ in range(layer_count)]
        for buffer in buffers:
            for layer_buffers in live_buffers[buffer.lifetime]:
                layer_buffers.append(buffer)
        live_sizes = [sum(buffer.size for buffer in layer) for layer in live_buffers]
        self.lower_bound = max(live_sizes, default=0)
        self._peak_live_size = {buffer: max(live_sizes[buffer.lifetime]) for buffer in buffers}
        self._conflicts: dict[Buffer, set[Buffer]] = {
            buffer: set().union(*live_buffers[buffer.lifetime]) - {buffer} for buffer in buffers
        }

    def assign_offsets(self) -> int:
        """Keep the best of several greedy placements, and return its size in floats."""
        is_large = len(self._buffers) >= _LARGE_GRAPH_BUFFER_COUNT
        best_size = 0
        best_offsets: list[int] = []
        for attempt in range(_LARGE_GRAPH_ATTEMPT_COUNT if is_large else _ATTEMPT_COUNT):
            size = self._place_in_order(self._order_buffers(attempt))
            if attempt == 0 or size < best_size:
                best_size = size
                best_offsets = [buffer.offset for buffer in self._buffers]
            if best_size == self.lower_bound:
                break
        for buffer, offset in zip(self._buffers, best_offsets, strict=True):
            buffer.offset = offset
        return best_size

    def _order_buffers(self, attempt: int) -> list[Buffer]:
        """Largest first, with more jitter in each attempt.

        Odd attempts start with the buffers that are live when the most memory is in use.
        """
        if attempt % 2 == 0:
            max_jitter = 1 + attempt * _SIZE_JITTER_PER_ATTEMPT
            return sorted(self._buffers, key=lambda buffer: -self._jitter_size(buffer, max_jitter))
        return sorted(
            self._buffers,
            key=lambda buffer: (-self._peak_live_size[buffer], -self._jitter_size(buffer, attempt)),
        )

    def _jitter_size(self, buffer: Buffer, max_factor: float) -> float:
        return buffer.size * self._rng.uniform(1, max_factor)

    def _place_in_order(self, buffers: Sequence[Buffer]) -> int:
        """Give each buffer the lowest offset that is free, and return the arena's size."""
        placed_buffers: set[Buffer] = set()
        for buffer in buffers:
            buffer.offset = 0
            conflicts = self._conflicts[buffer] & placed_buffers
            for other in sorted(conflicts, key=lambda other: other.offset):
                if other.offset >= buffer.offset + buffer.size:
                    break
                buffer.offset = max(buffer.offset, other.offset + other.size)
            placed_buffers.add(buffer)
        return max((buffer.offset + buffer.size for buffer in buffers), default=0)
