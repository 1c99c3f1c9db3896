"""Search the families of edits for the cause of each fault of one tensor matching."""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.causes import Cause, CauseFinder, FaultSite, RootCause
from graphlab.comparison.diagnosis import find_source_line
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.constants import find_constant_values
from graphlab.rewriting.context import get_context_class
from graphlab.root_causes.budget import BudgetExhaustedError
from graphlab.root_causes.confirmation import Confirmation, SecondRun
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.families import FAMILIES, FIX_FAMILIES, WIDE_FAMILIES, Family
from graphlab.root_causes.fixes import create_fix
from graphlab.root_causes.grafting import graft_reference_ops
from graphlab.root_causes.problem import FLOAT32_NOISE, Problem
from graphlab.root_causes.repair import apply_fixes
from graphlab.root_causes.sides import GraphFacts, Side
from graphlab.root_causes.statements import render_statement
from graphlab.root_causes.symptoms import describe_consequence, describe_symptom
from graphlab.root_causes.widening import create_site, generate_wider_slices

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

_MAX_FAILED_SEARCHES = 2
"""Of slices with the same op types. The later ones only get the family that last succeeded."""
_MAX_TOTAL_FAILED_SEARCHES = 24
"""Of all slices, wider ones included. A tolerance that is too small makes every op a fault."""


class _Solution(NamedTuple):
    family: Family
    side: Side
    hypothesis: Hypothesis


class CauseSearch(CauseFinder):
    apply_fixes = staticmethod(apply_fixes)

    def __init__(self, matcher: TensorMatcher) -> None:
        self._matcher = matcher
        self._facts = _collect_facts(matcher.model)
        reference_model = matcher.reference.model
        self._reference_facts = _collect_facts(reference_model) if reference_model else None
        self._last_families: dict[Hashable, Family] = {}
        """One mistake often repeats in every layer, and its family is then tried first."""
        self._failure_counts: Counter[Hashable] = Counter()
        self._explained_values: set[ir.Value] = set()
        self._sites_by_input: dict[ir.Value, FaultSite] = {}

    def find_root_causes(self, sites: Sequence[FaultSite]) -> list[tuple[FaultSite, RootCause]]:
        results = []
        sites_by_value = {site.model_slice.result: site for site in sites}
        for site in reversed(sites):
            self._sites_by_input |= dict.fromkeys(site.model_slice.input_values, site)
        faulty_nodes: set[ir.Node] = set()
        for site in iterate_with_progress(sites, "Searching for causes"):
            # A wrong mask shows in every layer, but it is one fault, which needs one search.
            is_explained = site.model_slice.result in self._explained_values
            if is_explained or not faulty_nodes.isdisjoint(site.suspect_nodes):
                continue
            with np.errstate(all="ignore"):  # a wrong hypothesis may overflow or divide by zero
                site, root_cause = self._explain_site(site, sites_by_value)
            results.append((site, root_cause))
            faulty_nodes.update(root_cause.faulty_nodes or site.suspect_nodes)
            self._explained_values.update(sites_by_value.keys() & site.model_slice.output_values)
        return results

    def _explain_site(
        self, site: FaultSite, sites_by_value: Mapping[ir.Value, FaultSite]
    ) -> tuple[FaultSite, RootCause]:
        """One edit that explains several neighboring faults is simpler than one for each."""
        inner_sites = {}
        matcher, explained_values = self._matcher, self._explained_values
        for wide_slice in generate_wider_slices(
            matcher, site, self._sites_by_input, explained_values
        ):
            values = [value for value in wide_slice.output_values if value in sites_by_value]
            inner_sites[wide_slice] = [sites_by_value[value] for value in values]
        shared_slices = {key: sites for key, sites in inner_sites.items() if len(sites) > 1}
        if result := self._explain_wide_slices(shared_slices):
            return result
        unfinished_topics: set[str] = set()
        if root_cause := self._search_families(site, FAMILIES, unfinished_topics):
            return site, root_cause
        other_slices = {key: sites for key, sites in inner_sites.items() if len(sites) <= 1}
        if result := self._explain_wide_slices(other_slices):
            return result
        topics = dict.fromkeys(family.topic for family in FAMILIES)
        ruled_out = tuple(topic for topic in topics if topic not in unfinished_topics)
        return site, describe_symptom(site)._replace(ruled_out=ruled_out)

    def _explain_wide_slices(
        self, inner_sites: Mapping[BackwardSlice, list[FaultSite]]
    ) -> tuple[FaultSite, RootCause] | None:
        for wide_slice, sites in inner_sites.items():
            wide_site = create_site(self._matcher, wide_slice)
            root_cause = wide_site and self._search_families(wide_site, WIDE_FAMILIES, set())
            if wide_site and root_cause:
                nodes = set(root_cause.faulty_nodes).union(*(site.suspect_nodes for site in sites))
                faulty_nodes = tuple(node for node in wide_slice.nodes if node in nodes)
                return wide_site, root_cause._replace(faulty_nodes=faulty_nodes)
        return None

    def _search_families(
        self, site: FaultSite, families: Sequence[Family], unfinished_topics: set[str]
    ) -> RootCause | None:
        """Add to `unfinished_topics` those of `families` that were not searched to their end."""
        signature = (families, *(node.op_type for node in site.suspect_nodes))
        last_family = self._last_families.get(signature)
        remaining_families = [last_family] if last_family else []
        has_failed_often = self._failure_counts.total() >= _MAX_TOTAL_FAILED_SEARCHES
        if not has_failed_often and self._failure_counts[signature] < _MAX_FAILED_SEARCHES:
            remaining_families += families
        problem = self._create_problem(site) if remaining_families else None
        if problem is None or len(remaining_families) < len(families):
            unfinished_topics.update(family.topic for family in families)
        if problem is None:
            return None
        confirmation = Confirmation(problem, self._second_run)
        solution = _find_solution(problem, confirmation, remaining_families, unfinished_topics)
        if solution is None:
            self._failure_counts[signature] += 1
            return None
        self._last_families[signature] = solution.family
        return _describe_solution(problem, confirmation, solution)

    def _create_problem(self, site: FaultSite) -> Problem | None:
        """Return None unless the faulty value is a tensor of real numbers that can be rerun."""
        if not site.suspect_nodes or site.actual.dtype.kind in "OUSc" or not site.expected.size:
            return None
        try:
            problem = Problem(self._matcher, site, self._facts, self._reference_facts)
        except GraphlabError:
            return None
        return problem if problem.model.is_tensor(problem.model.result) else None

    @functools.cached_property
    def _second_run(self) -> SecondRun | None:
        return SecondRun(self._matcher) if self._reference_facts else None


def _collect_facts(model: Model) -> GraphFacts:
    catalog = get_context_class(model.format)(model).create_catalog()
    return GraphFacts(model, catalog, find_constant_values(model, include_generated=True))


def _find_solution(
    problem: Problem,
    confirmation: Confirmation,
    families: Iterable[Family],
    unfinished_topics: set[str],
) -> _Solution | None:
    """Return the first confirmed hypothesis, and add to `unfinished_topics` on the way."""
    for family in families:
        side = problem.reference if family.edits_reference else problem.model
        if side is None or (family.edits_reference and problem.has_moved_ops):
            continue
        problem.budget.start_family()
        hypotheses = []
        try:
            for hypothesis in family.propose(problem, side):
                if confirmation.is_confirmed(side, hypothesis):
                    hypotheses.append(hypothesis)
                    if problem.max_error <= FLOAT32_NOISE:
                        break
        except BudgetExhaustedError, GraphlabError, ValueError, IndexError, TypeError:
            # The last three come from NumPy, for shapes and types that the family does not fit.
            unfinished_topics.add(family.topic)
        if hypotheses:
            return _Solution(family, side, _select_best(side, hypotheses))
    return None


def _select_best(side: Side, hypotheses: Sequence[Hypothesis]) -> Hypothesis:
    """Within the tolerance of a narrow type, several edits may pass. The nearest one is right."""
    if len(hypotheses) == 1:
        return hypotheses[0]
    results = (side.runner.run_edits(item.edits, side.budget) for item in hypotheses)
    errors = [side.target.measure_error(result) for result in results]
    return hypotheses[int(np.argmin(errors))]


def _describe_solution(
    problem: Problem, confirmation: Confirmation, solution: _Solution
) -> RootCause:
    _, side, hypothesis = solution
    nodes = _list_faulty_nodes(side, hypothesis)
    source_line = find_source_line(side.model, nodes)
    edits = hypothesis.list_fix_edits()
    if side is not problem.model:
        edits, nodes = _find_model_edits(problem, confirmation)
    message = render_statement(hypothesis.statement)
    consequence = describe_consequence(problem.site)
    return RootCause(
        Cause(hypothesis.kind, message + consequence),
        tuple(nodes),
        mistake=render_statement(hypothesis.statement, includes_names=False),
        remedy=render_statement(hypothesis.remedy),
        source=source_line,
        fix=create_fix(problem.facts, edits, message),
    )


def _find_model_edits(
    problem: Problem, confirmation: Confirmation
) -> tuple[Sequence[OpEdit], list[ir.Node]]:
    """Return the edits that fix a cause which was found in the reference, and the faulty ops."""
    problem.budget.renew()
    if solution := _find_solution(problem, confirmation, FIX_FAMILIES, set()):
        hypothesis = solution.hypothesis
        return hypothesis.list_fix_edits(), _list_faulty_nodes(problem.model, hypothesis)
    with contextlib.suppress(GraphlabError):  # the reference's ops cannot be extracted
        return graft_reference_ops(problem), []
    return [], []


def _list_faulty_nodes(side: Side, hypothesis: Hypothesis) -> list[ir.Node]:
    edited_names = {edit.op_name for edit in hypothesis.edits}
    edited_nodes = [node for node in side.slice.nodes if node.name in edited_names]
    return list(hypothesis.faulty_nodes or edited_nodes)
