"""Lowerings are the edges between formats, and a conversion is the shortest path over them.

Each is a function in the extension group "lowerings", named "<source key>-to-<target key>". It
takes a model, and returns a `Lowering` or, if it runs passes of its own, a list of stages.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable

from graphlab.errors import GraphlabError
from graphlab.execution.loading import attach_example_inputs
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.format import FORMATS
from graphlab.model.graph import get_output_values
from graphlab.model.lowering import Lowering
from graphlab.rewriting.pass_types import FunctionalPass, Pass, Step
from graphlab.rewriting.provenance import record_provenance
from graphlab.rewriting.stage import Stage

type LoweringFunction = Callable[[Model], Lowering | list[Stage]]

LOWERINGS = ExtensionPoint[LoweringFunction]("lowerings", "lowering")

_SEPARATOR = "-to-"


def find_conversion_targets(format_key: str) -> list[str]:
    """The keys of the formats that `format_key` converts to, nearest first."""
    return list(_find_shortest_paths(format_key))


def list_target_keys() -> list[str]:
    """The key of each format that a conversion can end at, in the order of the longest path."""
    target_keys: list[str] = []
    for source_key in _list_source_keys():
        target_keys += find_conversion_targets(source_key)
    return list(dict.fromkeys(target_keys))


def lower_model(model: Model, to: str) -> list[Stage]:
    """The unverified stages that convert `model` to the format whose key is `to`."""
    stages: list[Stage] = []
    for source_key, target_key in itertools.pairwise(_find_path(model, str(to).lower())):
        lower = LOWERINGS.load(f"{source_key}{_SEPARATOR}{target_key}")
        result = lower(model)
        if isinstance(result, Lowering):
            stages.append(_build_stage(model, result, FunctionalPass(lower, format=source_key)))
        else:
            stages += result
        model = stages[-1].end
    return stages


def _find_path(model: Model, target_key: str) -> list[str]:
    """The keys of the formats on the way, including both ends."""
    source_key = model.format.key
    if target_key in (source_key, model.format.name.lower()):
        return [source_key]
    if f"{source_key}{_SEPARATOR}{target_key}" in LOWERINGS:  # a built-in edge needs no scan
        return [source_key, target_key]
    paths = _find_shortest_paths(source_key)
    if target_key not in paths:
        raise GraphlabError(
            f"Cannot convert {model.name} ({model.format.name}) to {target_key!r}. "
            f"{_describe_edges()}, and each may go on from there."
        )
    return paths[target_key]


def _find_shortest_paths(source_key: str) -> dict[str, list[str]]:
    """A path to each other reachable format, by breadth-first search."""
    edges = _build_edges()
    paths = {source_key: [source_key]}
    queue = [source_key]
    for key in queue:
        for target_key in edges.get(key, ()):
            if target_key not in paths:
                paths[target_key] = [*paths[key], target_key]
                queue.append(target_key)
    del paths[source_key]
    return paths


def _build_edges() -> dict[str, list[str]]:
    """The direct targets of each format. Model files come before generated source code."""
    edges = defaultdict(list)
    for name in LOWERINGS.names:
        source_key, separator, target_key = name.partition(_SEPARATOR)
        if separator:
            edges[source_key].append(target_key)
    return {key: sorted(targets, key=_is_write_only) for key, targets in edges.items()}


def _is_write_only(format_key: str) -> bool:
    try:
        return FORMATS.load(format_key).input_suffix is None
    except GraphlabError:  # a broken extension must not block the other conversions
        return True


def _list_source_keys() -> list[str]:
    """The formats that have a lowering, those with the most reachable targets first."""
    return sorted(_build_edges(), key=lambda key: len(_find_shortest_paths(key)), reverse=True)


def _describe_edges() -> str:
    """Returns text such as "A goes to 'b', and B to 'c' or 'd'"."""
    edges = _build_edges()
    clauses: list[str] = []
    for key in _list_source_keys():
        verb = "to" if clauses else "goes to"
        targets = " or ".join(map(repr, edges[key]))
        clauses.append(f"{_get_format_name(key)} {verb} {targets}")
    return f"{', '.join(clauses[:-1])}, and {clauses[-1]}"


def _get_format_name(format_key: str) -> str:
    try:
        return FORMATS.load(format_key).name
    except GraphlabError:
        return format_key


def _build_stage(source: Model, lowering: Lowering, lowering_pass: Pass) -> Stage:
    """An atomic stage with a step for each op of `source`."""
    steps = []
    for node in source.graph:
        lowered_nodes = lowering.lowered_nodes_by_source.get(node, [])
        new_outputs = get_output_values(lowered_nodes[-1]) if lowered_nodes else []
        output_pairs = zip(get_output_values(node), new_outputs, strict=False)
        tensors = {str(old.name): str(new.name) for old, new in output_pairs}
        added_names = [str(lowered_node.name) for lowered_node in lowered_nodes]
        rule_name = f"lower {node.op_type}"
        steps.append(Step(rule_name, [str(node.name)], added_names, tensors, lowering_pass))
    record_provenance(source, lowering.model, steps)
    lowered_model = dataclasses.replace(lowering.model, preprocessor=source.preprocessor)
    if not source.example_inputs:
        return Stage(source, lowered_model, steps)
    return Stage(source, attach_example_inputs(lowered_model, source.example_inputs), steps)
