"""The search for a runtime's faults. Each round finds some, and then tests the remaining ops.

Wrong values are looked for in the inner tensors first, which takes one call. A failure, and a fault
that vanishes when its tensor is an output, take a bisection.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphlab.comparison.black_box import patterns, reduction
from graphlab.comparison.black_box.observation import Observer
from graphlab.comparison.black_box.probes import Probe, SearchAbortedError
from graphlab.comparison.black_box.subgraphs import DEFAULT_STYLE
from graphlab.comparison.black_box.symptoms import Symptom, SymptomTester, WrongShapeError
from graphlab.comparison.black_box.tensor_checks import TensorCheck
from graphlab.errors import GraphlabError

_MAX_CONFIRMATIONS_PER_PATTERN = 3
"""Further wrong ops of the same type cost no call, and share an earlier one's reproducer."""
_NEIGHBORHOOD_SIZE = 16
"""An op that is right by itself is tried with this many of its nearest ops."""

type Instance = list[ir.Node]


@dataclass
class FaultSite:
    nodes: list[ir.Node]
    reproducer: Symptom
    """The smallest call that went wrong. It has `nodes`, or else ops of the same types."""
    check: TensorCheck | None
    """The wrong tensor of `nodes`. None for a failure."""
    is_minimal: bool = True
    """False if the search ended before it had reduced `nodes`."""
    is_hidden_by_outputs: bool = False
    """Whether the same ops were right when all their tensors were outputs."""
    untested_count: int = 0
    """The other instances of the same op types that were left out, though some fail too."""
    affects_any_op: bool = False
    """Whether the most common ops fail in the same way, so that `nodes` are all ops."""


class FaultSearch:
    """`sites` and `abort_reason` are valid at any time, so also after an interrupt."""

    def __init__(self, observer: Observer) -> None:
        self.sites: list[FaultSite] = []
        self.abort_reason: str | None = None
        self._observer = observer
        self._run = observer.run
        self._prober = observer.prober
        self._tester = SymptomTester(observer.run, observer.prober, observer.checker)
        self._remaining_nodes = list(self._run.nodes)
        self._round_symptom: Symptom | None = None
        """That of all remaining ops, with which the running round has started."""
        self._unconfirmed_checks: list[TensorCheck] = []
        self._can_observe = True
        self._has_full_graph_run = False

    def find_faults(self, full_probe: Probe, *, is_suspect: bool) -> None:
        """Explain the call `full_probe` of the full graph.

        If `is_suspect`, its inner tensors are checked even if its outputs are within tolerance.
        """
        self._has_full_graph_run = full_probe.error is None
        try:
            symptom = self._tester.find_symptom(full_probe)
            if symptom is None and is_suspect and self._find_wrong_ops():
                symptom = self._test_remaining_ops()
            while symptom is not None:
                symptom = self._run_round(symptom)
        except SearchAbortedError as error:
            self.abort_reason = str(error)
        finally:
            self._add_partial_sites()

    def _run_round(self, symptom: Symptom) -> Symptom | None:
        """Add the sites that explain `symptom`, and return the symptom of the other ops."""
        site_count = len(self.sites)
        self._round_symptom = self._tester.smallest_symptom = symptom
        if symptom.probe.error is None:
            self._explain_wrong_values(symptom)
        else:
            self._explain_failure(symptom, symptom.probe.error)
        self._round_symptom = None
        if len(self.sites) == site_count or not self._remaining_nodes:
            return None
        if self._tester.style.is_dynamic:  # static shapes avoid this fault and any other
            return None
        next_symptom = self._test_remaining_ops()
        if next_symptom is not None and self._add_other_instances(self.sites[-1]):
            return self._test_remaining_ops()
        return next_symptom

    def _test_remaining_ops(self) -> Symptom | None:
        """Run the graph without the faulty ops, whose outputs get the correct values."""
        self._tester.clear_results()
        probe = self._tester.run_ops(self._remaining_nodes)
        if probe.error is not None and self._has_full_graph_run:
            description = self._prober.describe_error(probe.error)
            raise SearchAbortedError(f"the other ops cannot run by themselves: {description}")
        return self._tester.find_symptom(probe)

    # Fault sites

    def _add_site(self, site: FaultSite) -> None:
        self.sites.append(site)
        self._tester.smallest_symptom = None
        self._exclude_ops(site.nodes)

    def _add_reduced_site(self, symptom: Symptom, center: ir.Node | None = None) -> None:
        try:
            symptom = self._tester.reduce_ops(symptom, center)
        except WrongShapeError as error:
            symptom = self._tester.reduce_ops(error.symptom)
        site = FaultSite(symptom.nodes, symptom, symptom.check)
        if symptom.check is not None and self._tester.style == DEFAULT_STYLE:
            observed_tensor = self._observer.tensors.get(symptom.check.value)
            site.is_hidden_by_outputs = bool(observed_tensor and not observed_tensor.is_wrong)
        self._add_site(site)

    def _add_partial_sites(self) -> None:
        """If the search has ended within a round, add what it knows about that round's fault."""
        if self._round_symptom is None:
            return
        checks = list(filter(self._is_unexplained, self._unconfirmed_checks))
        for check in checks:
            self.sites.append(FaultSite(check.nodes, self._round_symptom, check, is_minimal=False))
        symptom = self._tester.smallest_symptom
        if symptom is not None and not checks:
            self.sites.append(FaultSite(symptom.nodes, symptom, symptom.check, is_minimal=False))

    def _is_unexplained(self, check: TensorCheck) -> bool:
        return set(check.nodes).issubset(self._remaining_nodes)

    def _exclude_ops(self, nodes: Sequence[ir.Node]) -> None:
        node_set = set(nodes)
        self._remaining_nodes = [node for node in self._remaining_nodes if node not in node_set]

    # Wrong values

    def _explain_wrong_values(self, symptom: Symptom) -> None:
        narrow_type = self._observer.checker.narrow_type
        if self._find_wrong_ops():
            return
        if not self._can_observe:
            self._observer.infer_precision(symptom.probe)
        if self._observer.checker.narrow_type is not narrow_type:
            narrow_symptom = self._tester.find_symptom(symptom.probe)
            if narrow_symptom is None:
                return
            symptom = narrow_symptom
        if self._can_observe and len(self._remaining_nodes) > _NEIGHBORHOOD_SIZE:
            wrong_checks = self._observer.observe_layer_inputs(self._remaining_nodes)
            if wrong_checks and self._confirm_checks(wrong_checks[:1]):
                return
        self._add_reduced_site(self._tester.reproduce_in_copy(symptom))

    def _find_wrong_ops(self) -> bool:
        """Add the faults that show in the inner tensors, and return whether there are any."""
        if not self._can_observe:
            return False
        wrong_checks = self._observer.observe_all_tensors(self._remaining_nodes)
        self._can_observe = wrong_checks is not None
        if not wrong_checks:
            return False
        if self._confirm_checks(wrong_checks):
            return True
        self._can_observe = False  # the extra outputs themselves cause these errors
        return False

    def _confirm_checks(self, wrong_checks: list[TensorCheck]) -> bool:
        """Add a site for each check whose ops are wrong in a subgraph too."""
        site_count = len(self.sites)
        self._unconfirmed_checks = wrong_checks
        call_counts: Counter[patterns.Signature] = Counter()
        sites_by_signature: dict[patterns.Signature, FaultSite] = {}
        for check in filter(self._is_unexplained, wrong_checks):
            signature = patterns.get_signature(check.nodes)
            call_counts[signature] += 1
            if call_counts[signature] > _MAX_CONFIRMATIONS_PER_PATTERN:
                if sibling := sites_by_signature.get(signature):
                    self._add_site(FaultSite(check.nodes, sibling.reproducer, check))
            elif symptom := self._tester.test_ops(check.nodes, None):
                self._add_reduced_site(symptom)
                sites_by_signature.setdefault(signature, self.sites[-1])
            elif call_counts.total() == 1 and self._confirm_in_neighborhood(check):
                break  # the next step covers its other instances
        self._unconfirmed_checks = []
        return len(self.sites) > site_count

    def _confirm_in_neighborhood(self, check: TensorCheck) -> bool:
        center = check.nodes[-1]
        neighbors = reduction.sort_by_distance(
            center, self._remaining_nodes, self._run.find_neighbors
        )
        symptom = self._tester.test_ops([*check.nodes, *neighbors[:_NEIGHBORHOOD_SIZE]], None)
        if symptom is not None:
            self._add_reduced_site(symptom, center)
        return symptom is not None

    # Failures

    def _explain_failure(self, symptom: Symptom, error: GraphlabError) -> None:
        # A mistake in the code that calls the runtime must not be blamed on the first op.
        if not self._prober.success_count and self._tester.fails_on_control_ops(error):
            self._add_site(FaultSite(symptom.nodes, symptom, None, affects_any_op=True))
            return
        if named_symptom := self._tester.test_named_ops(self._remaining_nodes, error):
            self._add_reduced_site(named_symptom)
            return
        symptom = self._tester.reproduce_in_copy(symptom)
        if self._tester.style.is_dynamic and self._tester.fails_on_control_ops(error):
            self._add_site(FaultSite(symptom.nodes, symptom, None, affects_any_op=True))
        else:
            self._add_reduced_site(symptom)

    # Other instances of a fault

    def _add_other_instances(self, site: FaultSite) -> bool:
        """Test the ops of the same types in one call, and return whether any go wrong too."""
        error = site.reproducer.probe.error
        if error is None and len(site.nodes) == 1 and self._can_observe:
            return False  # their tensors have been checked
        instances = patterns.find_instances(site.nodes, self._remaining_nodes)
        if not instances:
            return False
        if error is None:
            return self._add_wrong_instances(site, instances)
        return self._add_failing_instance(instances, error)

    def _add_wrong_instances(self, site: FaultSite, instances: list[Instance]) -> bool:
        site_count = len(self.sites)
        instances_by_last_node = {instance[-1]: instance for instance in instances}
        # Adjacent instances need an output between them.
        last_values = {value for node in instances_by_last_node for value in node.outputs}
        probe = self._tester.run_ops(_join_instances(instances), last_values)
        for check in self._observer.checker.check_tensors(probe.subgraph, probe.results):
            if check.is_wrong and (nodes := instances_by_last_node.pop(check.nodes[-1], None)):
                self._add_site(dataclasses.replace(site, nodes=nodes, check=check))
        return len(self.sites) > site_count

    def _add_failing_instance(self, instances: list[Instance], error: GraphlabError) -> bool:
        """A failure hides the next one, so only one more instance is worth a bisection."""

        def is_failing(candidates: list[Instance]) -> bool:
            return self._tester.test_ops(_join_instances(candidates), error) is not None

        if not is_failing(instances):
            return False
        index = reduction.find_last_needed(instances, is_failing)
        symptom = self._tester.test_ops(instances[index], error)
        if symptom is None:
            return False
        site = FaultSite(symptom.nodes, symptom, None)
        self._add_site(site)
        later_instances = instances[index + 1 :]
        if later_instances and is_failing(later_instances):
            site.untested_count = len(later_instances)
            self._exclude_ops(_join_instances(later_instances))
        return True


def _join_instances(instances: list[Instance]) -> list[ir.Node]:
    return [node for instance in instances for node in instance]
