"""Apply passes to a copy of a graph, one step at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import onnx_ir as ir

from graphlab.errors import GraphlabError, find_root_cause
from graphlab.model import Model
from graphlab.model.graph import UniqueNameGenerator, get_defined_values, walk_nodes
from graphlab.rewriting.context import get_context_class, get_default_format
from graphlab.rewriting.pass_types import (
    ANY_FORMAT,
    MatchFailure,
    Pass,
    Rule,
    Step,
    get_qualified_op_type,
    require,
)
from graphlab.rewriting.replacement import Replacements, detach_nodes, pair_outputs, replace_node

MAX_REWRITE_DEPTH = 100
"""How many times in a row a replacement may be replaced. More is taken as a cycle of rules."""
MAX_NEW_OPS = 500_000
"""Stops a rule that multiplies its ops before it reaches `MAX_REWRITE_DEPTH`."""

type MatchResult = Replacements | MatchFailure


class RewriteDriver:
    """The same passes always give the same steps, so a history replays them and keeps no copies."""

    def __init__(self, model: Model) -> None:
        model.require_valid()
        self.ir = _clone_ir(model)
        # Rules must hold for all inputs, so they see neither the example nor a chosen runtime.
        self.context = get_context_class(model.format)(Model(self.ir, model.format, model.name))
        self.context.update_interface()
        self._op_names = UniqueNameGenerator(model.nodes)
        self._depth_by_node: dict[ir.Node, int] = {}
        # Two subgraphs may share a tensor name, which would clash once their ops are inlined.
        for subgraph in self.ir.graph.subgraphs():
            for value in get_defined_values(subgraph):
                value.name = self.context.tensor_names.generate_name(str(value.name))

    def apply_passes(self, passes: Sequence[Pass]) -> Iterator[Step]:
        """Apply `passes` lazily. Adjacent rules run together, until none of them matches."""
        self._require_applicable(passes)
        for is_rule_set, group in itertools.groupby(passes, _is_untargeted_rule):
            if is_rule_set:
                yield from self._apply_until_fixed_point(cast(list[Rule], list(group)))
                continue
            for graph_pass in group:
                step = self._apply_once(graph_pass)
                if step is not None:
                    yield dataclasses.replace(step, source_pass=graph_pass)

    def find_matching_ops(self, rule: Rule) -> list[str]:
        """The names of the ops that `rule` would replace."""
        self._require_applicable([rule])
        op_names = []
        for node, result in self._find_matches(rule, walk_nodes(self.ir.graph)):
            if not isinstance(result, MatchFailure):
                op_names.append(str(node.name))
        return op_names

    def get_match_failure_reason(self, rule: Rule, op: str) -> str | None:
        """Why `rule` declines the op named `op`, or None if it matches."""
        self._require_applicable([rule])
        _, result = self._match_named_op(rule, op)
        return str(result) if isinstance(result, MatchFailure) else None

    def _require_applicable(self, passes: Sequence[Pass]) -> None:
        require_format(self.context.model, passes)
        self.context.require_editable()

    def _find_matches(
        self, rule: Rule, nodes: Iterable[ir.Node]
    ) -> Iterator[tuple[ir.Node, MatchResult]]:
        """The result of matching `rule` on each of `nodes`. The graph is not changed."""
        self.context.iteration_cache.clear()
        expected_types = " or ".join(rule.op_types)
        for node in list(nodes):
            op_type = get_qualified_op_type(node)
            try:
                require(rule.matches_op_type(op_type), f"it is {op_type}, not {expected_types}")
                yield node, self._match_rule(rule, node)
            except MatchFailure as failure:
                yield node, failure

    def _match_named_op(self, rule: Rule, op_name: str) -> tuple[ir.Node | None, MatchResult]:
        named_nodes = [node for node in walk_nodes(self.ir.graph) if node.name == op_name]
        match = next(self._find_matches(rule, named_nodes), None)
        if match is None:
            return None, MatchFailure("it is in a function, so apply inline_function first")
        if not self.context.iteration_cache:
            return match
        # The rule records earlier ops, so it must visit them first.
        all_matches = self._find_matches(rule, walk_nodes(self.ir.graph))
        return next((node, result) for node, result in all_matches if node in named_nodes)

    def _apply_once(self, graph_pass: Pass) -> Step | None:
        self.context.clear_type_cache()
        if isinstance(graph_pass, Rule):
            return self._apply_targeted_rule(graph_pass)
        return graph_pass.function(self.context)

    def _apply_targeted_rule(self, rule: Rule) -> Step:
        op_name = str(rule.target_op_name)
        model = dataclasses.replace(self.context.model)  # drops the cached table of op names
        model.get_node(op_name)
        node, result = self._match_named_op(rule, op_name)
        if node is None or isinstance(result, MatchFailure):
            raise GraphlabError(
                f"{model.name}: {rule.name} does not apply to {op_name!r}: {result}."
            )
        step, _ = self._apply_match(rule, node, result)
        if rule.changes_results:
            self.context.reset_declared_shapes()
        return step

    def _apply_until_fixed_point(self, rules: list[Rule]) -> Iterator[Step]:
        """Visit the ops in order, and each new op immediately, until an iteration changes none."""

        @functools.cache
        def select_rules(op_type: str) -> list[Rule]:
            return [rule for rule in rules if rule.matches_op_type(op_type)]

        has_changed = True
        while has_changed:
            has_changed = False
            self.context.iteration_cache.clear()
            self.context.clear_type_cache()
            worklist = list(walk_nodes(self.ir.graph))[::-1]
            while worklist:
                node = worklist.pop()
                if node.graph is None:  # an earlier step removed it
                    continue
                for rule in select_rules(get_qualified_op_type(node)):
                    try:
                        replacements = self._match_rule(rule, node)
                    except MatchFailure:
                        continue
                    step, added_nodes = self._apply_match(rule, node, replacements)
                    yield step
                    worklist += reversed(added_nodes)
                    has_changed = True
                    break

    def _match_rule(self, rule: Rule, node: ir.Node) -> Replacements:
        """Run `rule` on `node`, leaving its new ops in `pending_nodes`. Raises MatchFailure."""
        context = self.context
        self._discard_pending_nodes()
        context.checks_op_versions = rule.checks_op_versions
        try:
            context.require_known_version(node)
            rule_result = rule.function(node, context)
            require(rule_result is not None, "the rule returned nothing")
            replacements = pair_outputs(node, rule_result, context)
            if not rule.changes_results:
                for value in (*replacements.keys(), *replacements.values()):
                    is_mutable = context.is_updated_in_place(value)
                    require(not is_mutable, "a later op overwrites the tensor in place")
            return replacements
        except MatchFailure, GraphlabError:
            self._discard_pending_nodes()
            raise
        except Exception as error:  # a user's rule, or any rule on an invalid op, raises anything
            raise GraphlabError(
                f"{context.model.name}: rule {rule.name} failed on op {node.name!r} "
                f"({node.op_type}) with {type(error).__name__}: {error}. "
                "Correct the rule, or see whether gl.check finds the op invalid."
            ) from error

    def _discard_pending_nodes(self) -> None:
        """Ops that were never inserted would still count as consumers of their inputs."""
        if self.context.pending_nodes:
            detach_nodes(self.context.pending_nodes)
            self.context.pending_nodes.clear()

    def _apply_match(
        self, rule: Rule, node: ir.Node, replacements: Replacements
    ) -> tuple[Step, list[ir.Node]]:
        """Returns the step and the added ops."""
        if not rule.changes_results:
            for old_value, new_value in replacements.items():
                self.context.transfer_type(old_value, new_value)
        replaces_output = any(value.is_graph_output() for value in replacements)
        change = replace_node(node, replacements, self.context, self._op_names)
        if replaces_output:
            self.context.update_interface()
        self._check_termination(rule, node, change.added_nodes)
        added_names = [str(added_node.name) for added_node in change.added_nodes]
        step = Step(rule.name, change.removed_names, added_names, change.replaced_tensors, rule)
        return step, change.added_nodes

    def _check_termination(
        self, rule: Rule, replaced_node: ir.Node, added_nodes: list[ir.Node]
    ) -> None:
        depth = self._depth_by_node.pop(replaced_node, 0) + 1
        self._depth_by_node.update(dict.fromkeys(added_nodes, depth))
        exceeds_limit = depth > MAX_REWRITE_DEPTH or len(self._depth_by_node) > MAX_NEW_OPS
        if added_nodes and exceeds_limit:
            raise GraphlabError(
                f"{self.context.model.name}: rule {rule.name} never finishes with op "
                f"{replaced_node.name!r}: it has made over {MAX_REWRITE_DEPTH} generations or "
                f"{MAX_NEW_OPS:,} ops. Have it decline its own results, or leave out the rule "
                "that undoes it."
            )


def require_format(model: Model, passes: Iterable[Pass]) -> None:
    """Raise GraphlabError unless each of `passes` works on the format of `model`."""
    own_names = (model.format.key, model.format.name.lower())
    for pass_format in dict.fromkeys(graph_pass.format for graph_pass in passes):
        if pass_format == ANY_FORMAT:
            continue
        format_name = pass_format or get_default_format().name
        if format_name.lower() not in own_names:
            raise GraphlabError(
                f"Rules work on {format_name}, and {model.name} is not. "
                f'Call gl.convert(model, "{format_name.lower()}") first.'
            )


def copy_model(model: Model) -> Model:
    """A model with its own copy of the graph, for a `FunctionalPass` to mutate."""
    return model.replace_graph(RewriteDriver(model).ir)


def _clone_ir(model: Model) -> ir.Model:
    try:
        return model.ir.clone()
    except (RuntimeError, ValueError, KeyError) as error:
        reason = str(find_root_cause(error))
        if "scope" in reason:  # onnx_ir takes an undefined value for one of an outer scope
            reason = "an op reads a tensor that nothing produces"
        raise GraphlabError(
            f"{model.name} is invalid and cannot be rewritten: {reason}. Export it again."
        ) from None


def _is_untargeted_rule(graph_pass: Pass) -> bool:
    return isinstance(graph_pass, Rule) and graph_pass.target_op_name is None
