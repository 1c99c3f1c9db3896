"""Provenance: the ops of an earlier model that each op came from.

When a stage ends, each op that it created gets the names of its source ops in `node.meta`. These
name ops of the model at the start of that stage. `meta` is cloned and pickled but never saved, and
names do not keep the old graph alive.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.graph import walk_nodes
from graphlab.rewriting.pass_types import Step

if TYPE_CHECKING:
    from graphlab.rewriting.stage import Stage

PROVENANCE_KEY = "source_ops"

MAX_SOURCE_OPS = 32
"""Without a limit, merging a chain of ops pair by pair would take quadratic time."""

type SourceOps = tuple[str, ...]
"""Op names. The first is the primary source, which is the op that was replaced."""


def map_ops_to_original(original: Model, stages: Sequence[Stage]) -> dict[str, SourceOps]:
    """For each op of the final main graph, the ops of `original` that it came from.

    Args:
        original: The model at the start of `stages`.
        stages: Consecutive stages, such as `History.stages`.

    Returns:
        The source ops by op name. An unchanged op is its own source. An op without a source, such
        as one that an external optimizer inserted, is left out.
    """
    final_model = stages[-1].end if stages else original
    op_names = [str(node.name) for node in final_model.graph]
    traced_ops: dict[str, SourceOps] = {op_name: (op_name,) for op_name in op_names}
    for stage in reversed(stages):
        if stage.end.ir is stage.start.ir:  # its records belong to an earlier stage
            continue
        recorded_sources = _read_provenance(stage.end)
        for op_name, names in traced_ops.items():
            traced_ops[op_name] = _resolve_sources(names, recorded_sources)
    return {op_name: names for op_name, names in traced_ops.items() if names}


def record_provenance(start: Model, end: Model, steps: Sequence[Step]) -> None:
    """Write the sources of each op that `steps` created to the new model `end`."""
    if end.ir is start.ir:
        return
    if end.format is start.format:
        _record_rewrite(end.graph, steps)
    else:
        _record_lowering(end.graph, steps)


def _record_rewrite(graph: ir.Graph, steps: Sequence[Step]) -> None:
    """A step may replace the ops of an earlier step."""
    sources_by_op: dict[str, SourceOps] = {}
    for step in steps:
        if not step.added:
            continue
        step_sources = _resolve_sources(reversed(step.removed), sources_by_op)
        removed_names = set(step.removed)
        for op_name in step.added:
            if op_name in removed_names:  # a changed op is its own primary source
                own_sources = sources_by_op.get(op_name, (op_name,))
                sources_by_op[op_name] = _deduplicate_names([*own_sources, *step_sources])
            else:
                sources_by_op[op_name] = step_sources
    for node in walk_nodes(graph):
        if node.name in sources_by_op:
            node.meta[PROVENANCE_KEY] = sources_by_op[node.name]
        elif node.meta:  # cloning copied the record of an earlier stage
            node.meta.pop(PROVENANCE_KEY, None)


def _record_lowering(graph: ir.Graph, steps: Sequence[Step]) -> None:
    """Every op is new, and each step names ops of the source model."""
    sources_by_op: dict[str | None, SourceOps] = {}
    for step in steps:
        sources_by_op.update(dict.fromkeys(step.added, _deduplicate_names(reversed(step.removed))))
    for node in reversed(graph):
        sources = sources_by_op.get(node.name, ())
        if not sources and (consumers := node.successors()):  # such as a layout conversion
            sources = consumers[0].meta.get(PROVENANCE_KEY, ())
        for inner_node in walk_nodes([node]):
            inner_node.meta[PROVENANCE_KEY] = sources


def _read_provenance(model: Model) -> dict[str, SourceOps]:
    sources_by_op = {}
    for node in walk_nodes(model.graph):
        if PROVENANCE_KEY in node.meta:
            sources_by_op[str(node.name)] = node.meta[PROVENANCE_KEY]
    return sources_by_op


def _resolve_sources(op_names: Iterable[str], sources_by_op: dict[str, SourceOps]) -> SourceOps:
    """The sources of all `op_names`. An op without a record is its own source."""
    sources: list[str] = []
    for op_name in op_names:
        sources += sources_by_op.get(op_name, (op_name,))
    return _deduplicate_names(sources)


def _deduplicate_names(names: Iterable[str]) -> SourceOps:
    return tuple(itertools.islice(dict.fromkeys(names), MAX_SOURCE_OPS))
