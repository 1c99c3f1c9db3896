"""The pipeline from ONNX to an inference engine: canonicalize, lower, and optimize the result."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphlab.display import format_count
from graphlab.errors import GraphlabError, UnsupportedConversionError, format_names
from graphlab.formats.onnx.lowering.decompositions import DECOMPOSITIONS, Decomposer
from graphlab.formats.onnx.lowering.float32 import narrow_float64, propagate_example
from graphlab.formats.onnx.lowering.lowerer import FailureCause, Lowerer, LoweringFailure
from graphlab.formats.onnx.rules.cleanup import remove_identity
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.external_passes import set_opset
from graphlab.formats.onnx.rules.folding import fold_constants
from graphlab.model import Model, TensorType
from graphlab.model.graph import pause_gc
from graphlab.rewriting.history import History
from graphlab.rewriting.input_shapes import fix_shapes
from graphlab.rewriting.pass_types import Pass, Rule, RuleResult, rule
from graphlab.rewriting.provenance import map_ops_to_original, record_provenance
from graphlab.rewriting.stage import Stage, run_passes

LOWERING_OPSET = 23
"""It has Gelu and the normalizations as single ops, which "simplify" can then recognize."""

_MAX_FOLDED_BYTES = 2**28
"""Room for a dequantized or tiled weight, but not for a constant that exhausts the memory."""
_MAX_LISTED_OPS = 4
_MAX_DECOMPOSITION_DEPTH = 8
"""How many times in a row the result of a decomposition may be decomposed."""


@dataclass(frozen=True)
class LoweringTarget:
    """The passes and rules that lower ONNX to one format."""

    name: str
    pre_passes: Sequence[Pass]
    """The passes that change the model's inputs. They run before "simplify"."""
    lowerer_class: type[Lowerer]
    rules: Sequence[Rule]
    post_passes: Sequence[Pass]
    """The passes on the lowered graph."""
    get_skip_reason: Callable[[], str | None]
    """Returns why the format's models cannot run on this machine, if they cannot."""
    validate_model: Callable[[Model], None] = lambda model: None
    """Raises GraphlabError for a problem of the entire model, before any op is reported."""
    supports_dynamic_shapes: bool = True
    decompositions: Sequence[Rule] = DECOMPOSITIONS
    """The rules that restate a declined op in other ONNX ops."""

    @property
    def op_types(self) -> set[str]:
        """The ops that have a rule or a decomposition, which may still decline some forms."""
        all_rules = (*self.rules, *self.decompositions)
        return {op_type for item in all_rules for op_type in item.op_types}


@rule
def fold_large_constants(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A layer needs constant weights. So they are computed now, though that enlarges the file."""
    context.max_growth_bytes = _MAX_FOLDED_BYTES
    return fold_constants.function(node, context)


class LoweringPipeline:
    """Lower `model` to `target`, without `target.post_passes` or verification.

    `gl.check` then lists the unsupported ops, and `gl.convert` calls `build_stages`. With
    `may_fix_shapes`, dynamic inputs get the example's shapes if the target requires that.
    """

    def __init__(self, model: Model, target: LoweringTarget, may_fix_shapes: bool = False) -> None:
        self.target = target
        self._notes: tuple[str, ...] = ()
        prepared = History(model, verify=False).apply([narrow_float64, target.pre_passes])
        can_fix_shapes = may_fix_shapes and _can_fix_shapes(prepared.model)
        if target.supports_dynamic_shapes or not can_fix_shapes:
            self._lower_at_best_opset(prepared.copy())
            if not can_fix_shapes or not self.lowerer.failures:
                return
        self._lower_at_best_opset(prepared.apply(fix_shapes()))
        input_types = prepared.model.inputs.items()
        sizes = "; ".join(f"{name} is {tensor_type}" for name, tensor_type in input_types)
        self._notes = (f"It holds only for the example's sizes: {sizes}.",)

    def _lower_at_best_opset(self, history: History) -> None:
        self.history = history
        opset = history.model.ir.opset_imports.get("", LOWERING_OPSET)
        if opset < LOWERING_OPSET:
            # If the upgrade fails, the rules decline the old op versions that they do not support.
            with contextlib.suppress(GraphlabError):
                history.apply(set_opset(LOWERING_OPSET))
        self._simplify_and_lower()
        if opset > LOWERING_OPSET and self.lowerer.failures:
            # The downgrade expands newer ops, such as Swish, to ops that have rules.
            with contextlib.suppress(GraphlabError):
                self.history = history.copy().apply(set_opset(LOWERING_OPSET))
                self._simplify_and_lower()

    def _simplify_and_lower(self) -> None:
        self.history.apply("simplify")
        with pause_gc():
            self._lower_model()
            if self.lowerer.failures and self.history.matches(fold_large_constants):
                self.history.apply([fold_large_constants, "simplify"])
                self._lower_model()
            if self.lowerer.failures:
                self._expand_unsupported_constructs()
            self._decompose_declined_ops()

    def _lower_model(self) -> None:
        self.lowerer = self.target.lowerer_class(self.history.model, self.target.rules)

    def _expand_unsupported_constructs(self) -> None:
        """No target has loops or `ai.onnx.ml`, but many of those expand to ops that it has."""
        step_count = len(self.history.steps)
        self.history.apply(["expand_ml_ops", "unroll_loop"])
        if len(self.history.steps) > step_count:
            self.history.apply("simplify")
            self._lower_model()

    def _decompose_declined_ops(self) -> None:
        """The result is not simplified: that would recognize the formulas and restore the ops."""
        self._decomposer = Decomposer(
            self.target.decompositions, cleanup_rules=[remove_identity, fold_large_constants]
        )
        self._initial_failures = self._map_failures_to_original()
        for _ in range(_MAX_DECOMPOSITION_DEPTH):
            declined_ops = set(self.lowerer.failures)
            if not declined_ops:
                return
            step_count = len(self.history.steps)
            self.history.apply(self._decomposer.create_pass(declined_ops))
            if len(self.history.steps) == step_count:
                return
            self._lower_model()

    def get_unsupported_reasons(self) -> dict[str, str]:
        """The reason for each op of the original model that cannot be lowered.

        If a part of a decomposed op is declined, it is the reason why the op itself was.
        """
        reasons = {}
        for op_name, failure in self._map_failures_to_original().items():
            initial_failure = self._initial_failures.get(op_name, failure)
            has_own_reason = initial_failure.cause is not FailureCause.NO_RULE
            reasons[op_name] = (initial_failure if has_own_reason else failure).format_reason()
        return reasons

    def _map_failures_to_original(self) -> dict[str, LoweringFailure]:
        failures = self.lowerer.failures
        if not failures:
            return {}
        sources_by_op = map_ops_to_original(self.history.original, self.history.stages)
        failure_by_source = {}
        for op_name, failure in failures.items():
            match_failure = self._decomposer.failure_by_op.get(op_name)
            if failure.cause is FailureCause.NO_RULE and match_failure is not None:
                failure = LoweringFailure(FailureCause.DECLINED, failure.op_type, match_failure)
            primary_source = sources_by_op.get(op_name, (op_name,))[0]
            failure_by_source[primary_source] = failure
        return failure_by_source

    def build_stages(self) -> list[Stage]:
        """All stages, including the post-passes. Raises UnsupportedConversionError."""
        simplified_model = self.history.model
        self.target.validate_model(simplified_model)
        self._require_supported_ops()
        lowered_model, steps = self.lowerer.build_model()
        record_provenance(simplified_model, lowered_model, steps)
        lowered_model = dataclasses.replace(lowered_model, notes=lowered_model.notes + self._notes)
        lowered_model = propagate_example(simplified_model, lowered_model)
        skip_reason = self.target.get_skip_reason()
        stages = [Stage(simplified_model, lowered_model, steps, skip_reason=skip_reason)]
        for post_pass in self.target.post_passes:  # one by one, so that each has its own stage
            stages += run_passes(stages[-1].end, [post_pass])
        # The lowered graph may not run until all post-passes are done.
        partial_stages = [dataclasses.replace(stage, is_partial=True) for stage in stages[:-1]]
        return [*self.history.stages, *partial_stages, stages[-1]]

    def _require_supported_ops(self) -> None:
        reasons = self.get_unsupported_reasons()
        if not reasons:
            return
        op_names_by_reason = defaultdict(list)
        for op_name, reason in reasons.items():
            op_names_by_reason[reason].append(op_name)
        target_name = self.target.name
        reason_count = format_count(len(op_names_by_reason), "reason")
        lines = [f"{self.history.original.name} cannot go to {target_name}, for {reason_count}:"]
        for reason, op_names in op_names_by_reason.items():
            lines.append(f"- {target_name} {reason}: {format_names(op_names, _MAX_LISTED_OPS)}")
        lines.append(
            f'gl.check(model, "{target_name}") shows the ops, and which rewrites would cure them.'
        )
        raise UnsupportedConversionError("\n".join(lines), op_names=reasons)


def _can_fix_shapes(model: Model) -> bool:
    """Whether `model` has a dynamic input, and example inputs to take its shape from."""
    has_dynamic_input = any(
        TensorType.from_value(value).size is None for value in model.graph.inputs
    )
    return has_dynamic_input and bool(model.example_inputs)
