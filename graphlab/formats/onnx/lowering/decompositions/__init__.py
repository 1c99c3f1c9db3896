"""Rules that restate an ONNX op in simpler ONNX ops. They run only on ops that a target declines.

The result of a decomposition may be declined too, and is then decomposed in turn.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphlab.formats.onnx.lowering.decompositions import (
    attention,
    elementwise,
    indexing,
    normalization,
    products,
    recurrent,
    reductions,
    resize,
    scatter_gather,
    windows,
)
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model import Model
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.pass_types import (
    FunctionalPass,
    MatchFailure,
    Rule,
    RuleResult,
    Step,
    require,
)

DECOMPOSITIONS = (
    attention.decompose_attention,
    elementwise.decompose_activation,
    elementwise.decompose_clip,
    elementwise.decompose_trilu,
    indexing.decompose_pad,
    indexing.decompose_pixel_shuffle,
    indexing.decompose_slice,
    indexing.decompose_split,
    normalization.decompose_channel_norm,
    normalization.decompose_layer_norm,
    normalization.decompose_lrn,
    products.decompose_einsum,
    products.decompose_mat_mul,
    recurrent.unroll_recurrent,
    reductions.decompose_arg_reduction,
    reductions.decompose_cumulative_sum,
    reductions.decompose_reduction,
    resize.decompose_resize,
    scatter_gather.decompose_constant_indexing,
    scatter_gather.decompose_computed_gather,
    scatter_gather.decompose_computed_scatter,
    windows.decompose_convolution,
    windows.decompose_deconvolution,
    windows.decompose_pooling,
)
"""Those that suit every target."""


class Decomposer:
    """Creates the passes that decompose ops, and records why an op could not be."""

    def __init__(self, rules: Sequence[Rule], cleanup_rules: Sequence[Rule]) -> None:
        self.failure_by_op: dict[str, MatchFailure] = {}
        self._rules = rules
        self._cleanup_rules = cleanup_rules

    def create_pass(self, op_names: Collection[str]) -> FunctionalPass:
        """A pass that decomposes each op in `op_names` once, and then applies the cleanup rules."""

        def decompose_ops(model: Model) -> tuple[Model, list[Step]]:
            """The target has no layer for these ops in this form, so simpler ops replace them."""
            driver = RewriteDriver(model)
            # A replacement may inherit the name of its op, so the ops are selected by identity.
            nodes = {node for node in driver.ir.graph if node.name in op_names}
            rules = [self._restrict_rule(rule, nodes) for rule in self._rules]
            steps = list(driver.apply_passes(rules))
            if not steps:
                return model, []
            steps += driver.apply_passes(self._cleanup_rules)
            return model.replace_graph(driver.ir), steps

        return FunctionalPass(decompose_ops)

    def _restrict_rule(self, rule: Rule, nodes: Collection[ir.Node]) -> Rule:
        @functools.wraps(rule.function)
        def apply_to_selected_op(node: ir.Node, context: OnnxContext) -> RuleResult:
            require(node in nodes, "the target supports it")
            try:
                return rule.function(node, context)
            except MatchFailure as failure:
                self.failure_by_op[str(node.name)] = failure.with_traceback(None)
                raise

        return dataclasses.replace(rule, function=apply_to_selected_op)
