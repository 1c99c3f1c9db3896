"""Inspect one step of a history: the ops around it, and their cost before and after."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.execution import Stepper, profile
from graphlab.execution.loading import attach_example_inputs, resolve_feeds
from graphlab.model import Model, TensorType, copying, costs
from graphlab.model.graph import get_input_values, is_constant_op, pause_gc, walk_nodes
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.pass_types import Step
from graphlab.rewriting.stage import Stage

# These limits keep the picture of a step readable.
MAX_DISPLAYED_OPS = 24
_MAX_NEIGHBORS = 8
_MAX_CONSUMERS_PER_OP = 3


class Cost(NamedTuple):
    """None is a figure that is not available, such as the latency of a model that does not run."""

    ops: int
    traffic_bytes: int | None = None
    latency_ms: float | None = None


def measure_model_cost(model: Model) -> Cost:
    nodes = [node for node in model.graph if not is_constant_op(node)]
    try:
        model = attach_example_inputs(model, resolve_feeds(model))
        byte_counts = [costs.count_bytes(model, node) or 0 for node in nodes]
        latency_ms = float(profile(model).table["median_ms"].sum()) if nodes else 0.0
    except GraphlabError:
        return Cost(len(nodes))
    return Cost(len(nodes), sum(byte_counts), latency_ms)


class StepInspector:
    """Keeps its position in the replay of a stage, so that the next step costs one step."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._driver: RewriteDriver | None = None
        self._remaining_steps: Iterator[Step] = iter(())
        self._replayed_count = 0
        self._get_cached_stepper = functools.cache(_create_stepper)

    def extract_step_models(self, step_index: int) -> tuple[Model | None, Model | None]:
        """The step's ops and their neighbors as two small models: before it, and after it."""
        step = self._stage.steps[step_index]
        removed_names = step.removed[-MAX_DISPLAYED_OPS:]
        old_nodes = _add_neighbors(_find_nodes(self._get_graph_before(step_index), removed_names))
        model_before = self._extract_model(old_nodes, self._stage.start)

        graph_after = self._get_graph_after(step_index)
        new_nodes = _add_neighbors(_find_nodes(graph_after, step.added[:MAX_DISPLAYED_OPS]))
        new_nodes += _find_nodes(graph_after, [node.name for node in old_nodes])
        return model_before, self._extract_model(new_nodes, self._stage.end)

    def measure_step_cost(self, step_index: int) -> tuple[Cost, Cost]:
        """The cost of the removed ops and of the added ops, each run alone on their real inputs."""
        step = self._stage.steps[step_index]
        removed_nodes = _find_nodes(self._get_graph_before(step_index), step.removed)
        cost_before = self._measure_nodes(removed_nodes, self._stage.start, step_index)
        added_nodes = _find_nodes(self._get_graph_after(step_index), step.added)
        return cost_before, self._measure_nodes(added_nodes, self._stage.end, step_index + 1)

    def _measure_nodes(self, nodes: list[ir.Node], full_model: Model, step_count: int) -> Cost:
        """`nodes` are those after `step_count` steps, and `full_model` is an end of the stage."""
        nodes = [node for node in nodes if not is_constant_op(node)]
        extracted = self._extract_model(nodes, full_model)
        if extracted is None:
            return Cost(0, 0, 0.0)
        replayed_graph = None if self._driver is None else self._driver.ir.graph
        if nodes[0].graph not in (full_model.graph, replayed_graph):
            return Cost(len(nodes))  # a stepper does not keep the tensors of a subgraph
        try:
            feeds = self._compute_feeds(extracted, full_model, step_count)
            op_names = [str(node.name) for node in extracted.graph]
            typed_model = extracted.extract(op_names, like=feeds)
            return measure_model_cost(attach_example_inputs(typed_model, feeds))
        except GraphlabError:
            return Cost(len(nodes))

    def _compute_feeds(
        self, extracted: Model, full_model: Model, step_count: int
    ) -> dict[str, object]:
        names = [str(value.name) for value in extracted.graph.inputs]
        if all(name in full_model.values for name in names):
            source_model = full_model
            stepper = self._get_cached_stepper(full_model)
        else:  # a tensor exists only between two steps
            source_model = self._stage.replay_steps(step_count)
            stepper = _create_stepper(source_model)
        return {name: _compute_tensor(stepper, source_model.get_value(name)) for name in names}

    def _get_graph_before(self, step_index: int) -> ir.Graph:
        if self._stage.is_atomic:
            return self._stage.start.graph
        return self._replay_to(step_index)

    def _get_graph_after(self, step_index: int) -> ir.Graph:
        if self._stage.is_atomic:
            return self._stage.end.graph
        return self._replay_to(step_index + 1)

    def _replay_to(self, step_count: int) -> ir.Graph:
        """The graph after `step_count` steps. The next call mutates it."""
        driver = self._driver
        self._driver = None  # an interrupt would leave it in the middle of a step
        with pause_gc():
            if driver is None or step_count < self._replayed_count:
                driver = RewriteDriver(self._stage.start)
                self._remaining_steps = driver.apply_passes(self._stage.passes)
                self._replayed_count = 0
            for _ in itertools.islice(self._remaining_steps, step_count - self._replayed_count):
                self._replayed_count += 1
        self._driver = driver
        return driver.ir.graph

    def _extract_model(self, nodes: Sequence[ir.Node], full_model: Model) -> Model | None:
        """A model of those `nodes` that are in the same graph as the first."""
        if not nodes:
            return None
        node_set = set(nodes)
        sorted_nodes = [node for node in nodes[0].graph or () if node in node_set]
        types = {}
        for node in sorted_nodes:
            for value in (*get_input_values(node), *node.outputs):
                types[value] = self._types_by_name[value.name]
        extracted = copying.extract_nodes(full_model.ir, sorted_nodes, None, types)
        full_model.format.finalize_extracted_model(extracted, full_model)
        return dataclasses.replace(
            full_model, ir=extracted, example_inputs=None, measure_types=None, cache={}
        )

    @functools.cached_property
    def _types_by_name(self) -> dict[str | None, TensorType]:
        """A tensor keeps its name for as long as it keeps its data."""
        types: dict[str | None, TensorType] = defaultdict(TensorType)
        for model in (self._stage.end, self._stage.start):
            types.update((value.name, tensor_type) for value, tensor_type in model.types.items())
        return types


def _find_nodes(graph: ir.Graph, names: Iterable[str | None]) -> list[ir.Node]:
    name_set = set(names)
    return [node for node in walk_nodes(graph) if node.name in name_set]


def _add_neighbors(nodes: list[ir.Node]) -> list[ir.Node]:
    """`nodes`, followed by some of their producers and consumers."""
    producers = []
    consumers: list[ir.Node] = []
    for node in nodes:
        producers += [producer for producer in node.predecessors() if not is_constant_op(producer)]
        consumers += node.successors()[:_MAX_CONSUMERS_PER_OP]
    node_set = set(nodes)
    neighbors = [node for node in dict.fromkeys(producers + consumers) if node not in node_set]
    return nodes + neighbors[:_MAX_NEIGHBORS]


def _create_stepper(model: Model) -> Stepper:
    return Stepper(model, resolve_feeds(model))


def _compute_tensor(stepper: Stepper, value: ir.Value) -> object:
    producer = value.producer()
    if producer is not None and not stepper.has_value(value):
        stepper.run_to(str(producer.name))
    return stepper[str(value.name)]
