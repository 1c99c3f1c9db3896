"""Test whether some ops show a symptom on the runtime, and reduce them to the fewest that do."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphlab.comparison.black_box import reduction
from graphlab.comparison.black_box.probes import Probe, Prober, SearchAbortedError
from graphlab.comparison.black_box.subgraphs import DEFAULT_STYLE, ReferenceRun
from graphlab.comparison.black_box.tensor_checks import TensorCheck, TensorChecker, has_same_sizes
from graphlab.errors import GraphlabError, TimeLimitError
from graphlab.model.traits import Category

_MAX_UNRELATED_FAILURES = 5
"""A runtime that rejects this many subgraphs in a row cannot be bisected."""
_CONTROL_CATEGORIES = (Category.ELEMENTWISE, Category.ACTIVATION, Category.MATRIX_PRODUCT)
"""Every runtime has the most common ops of these."""
_CONTROL_COUNT = 3
_NAME_SEPARATORS = re.compile(r"""[\s'"`(),;\[\]{}<>=]+""")


@dataclass
class Symptom:
    """A call that went wrong. Unless `probe` has an error, `check` is its first wrong tensor."""

    probe: Probe
    check: TensorCheck | None = None

    @property
    def nodes(self) -> list[ir.Node]:
        return self.probe.subgraph.nodes


class WrongShapeError(Exception):
    """Ops that do not fail give a wrong shape, which is the likely cause of a later failure."""

    def __init__(self, symptom: Symptom) -> None:
        super().__init__()
        self.symptom = symptom


class SymptomTester:
    """In each method, `error` is the failure to look for, or None to look for wrong values."""

    def __init__(self, run: ReferenceRun, prober: Prober, checker: TensorChecker) -> None:
        self.style = DEFAULT_STYLE
        self.smallest_symptom: Symptom | None = None
        """That of the running reduction, which is its partial result."""
        self._run = run
        self._prober = prober
        self._checker = checker
        self._symptoms: dict[tuple[frozenset[ir.Node], object], Symptom | None] = {}
        self._unrelated_failure_count = 0

    def run_ops(self, nodes: Sequence[ir.Node], observed: Collection[ir.Value] = ()) -> Probe:
        return self._prober.run_subgraph(self._run.select_subgraph(nodes, observed, self.style))

    def find_symptom(self, probe: Probe) -> Symptom | None:
        if probe.error is not None:
            return Symptom(probe)
        checks = self._checker.check_tensors(probe.subgraph, probe.results)
        wrong_check = next((check for check in checks if check.is_wrong), None)
        return None if wrong_check is None else Symptom(probe, wrong_check)

    def test_ops(
        self, nodes: Sequence[ir.Node], error: GraphlabError | None, *, checks_shapes: bool = False
    ) -> Symptom | None:
        """Return the symptom of `nodes`, if any. `checks_shapes` may raise WrongShapeError."""
        subgraph = self._run.select_subgraph(nodes, style=self.style)
        key = (frozenset(subgraph.nodes), (self.style, error is None))
        if key in self._symptoms:
            return self._symptoms[key]
        probe = self._prober.run_subgraph(subgraph)
        symptom = None
        if error is None and probe.error is None:
            symptom = self.find_symptom(probe)
        elif error is not None and self._prober.is_same_failure(probe.error, error):
            symptom = Symptom(probe)
        elif checks_shapes and self._has_wrong_shape(probe):
            if shape_symptom := self.find_symptom(probe):
                raise WrongShapeError(shape_symptom)
        self._count_unrelated_failure(None if symptom else probe.error)
        self._symptoms[key] = symptom
        return symptom

    def clear_results(self) -> None:
        """Call this before a test for another failure."""
        self._symptoms.clear()

    def reproduce_in_copy(self, symptom: Symptom) -> Symptom:
        """Choose a `style` in which a copy of all ops shows `symptom`, and return that copy's."""
        if not symptom.probe.subgraph.is_original:
            return symptom
        for style in self._run.list_styles():
            self.style = style
            if copy_symptom := self.test_ops(symptom.nodes, symptom.probe.error):
                return copy_symptom
        raise SearchAbortedError(
            "a copy of the graph shows no such fault: it may be intermittent, "
            "or lie in the shapes that the file declares"
        )

    def reduce_ops(self, symptom: Symptom, center: ir.Node | None = None) -> Symptom:
        """Return the symptom of the fewest ops. `center` is one of them, if that is known."""
        smallest_symptom = self.smallest_symptom = symptom

        def is_failing(nodes: list[ir.Node]) -> bool:
            nonlocal smallest_symptom
            new_symptom = self.test_ops(nodes, symptom.probe.error, checks_shapes=True)
            if new_symptom and len(new_symptom.nodes) <= len(smallest_symptom.nodes):
                smallest_symptom = self.smallest_symptom = new_symptom
            return new_symptom is not None

        find_neighbors = self._run.find_neighbors
        if center is None:
            reduction.reduce_items(symptom.nodes, is_failing, find_neighbors)
        else:
            candidates = reduction.sort_by_distance(center, symptom.nodes, find_neighbors)
            reduction.reduce_around(center, candidates, is_failing)
        return smallest_symptom

    def fails_on_control_ops(self, error: GraphlabError) -> bool:
        """Return whether the most common ops fail too, each by itself. No op is then at fault."""
        data_nodes = list(filter(self._run.is_data_op, self._run.nodes))
        nodes_by_type = {node.op_type: node for node in reversed(data_nodes)}
        counts = Counter(node.op_type for node in data_nodes)

        def rank_op(node: ir.Node) -> tuple[bool, int]:
            return self._run.get_traits(node).category in _CONTROL_CATEGORIES, counts[node.op_type]

        controls = sorted(nodes_by_type.values(), key=rank_op, reverse=True)[:_CONTROL_COUNT]
        return len(controls) > 1 and all(self.test_ops([node], error) for node in controls)

    def test_named_ops(self, nodes: Sequence[ir.Node], error: GraphlabError) -> Symptom | None:
        """Test the `nodes` whose name is in the message of `error`, then those whose type is."""
        if isinstance(error, TimeLimitError):
            return None
        words: set[str] = set()
        for word in _NAME_SEPARATORS.split(self._prober.describe_error(error)):
            words.update(word.split(":"), [word.strip(".:")])
        by_name = [node for node in nodes if node.name in words]
        by_type = [node for node in nodes if node.op_type in words]
        for named_nodes in filter(None, (by_name, by_type)):
            if symptom := self.test_ops(named_nodes, error):
                return symptom
        return None

    def _has_wrong_shape(self, probe: Probe) -> bool:
        return not all(
            has_same_sizes(array.shape, self._run.get_shape(value))
            for value, array in probe.results.items()
        )

    def _count_unrelated_failure(self, error: GraphlabError | None) -> None:
        self._unrelated_failure_count = self._unrelated_failure_count + 1 if error else 0
        if error and self._unrelated_failure_count >= _MAX_UNRELATED_FAILURES:
            description = self._prober.describe_error(error)
            raise SearchAbortedError(f"subgraphs fail for another reason: {description}")
