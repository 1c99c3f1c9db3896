"""The state and the helpers that the checks of an ONNX model share."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

import onnx_ir as ir

from graphlab.compatibility.checker import CheckContext
from graphlab.compatibility.findings import FailureStage, Finding
from graphlab.compatibility.targets import Target
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model import Model
from graphlab.model.constants import find_constant_values
from graphlab.model.graph import is_constant_op, walk_nodes


class OnnxCheckContext(CheckContext):
    def __init__(self, model: Model, target: Target | None) -> None:
        super().__init__(model, target)
        self.model_without_example = remove_example_inputs(model)
        self.rule_context = OnnxContext(Model(model.ir, model.format, model.name))
        self.reported_nodes: set[ir.Node] = set()
        """The ops that an earlier finding covers, which later ones leave out."""

    @property
    def targets_installed_runtime(self) -> bool:
        """Whether the target is the installed ONNX Runtime, which is probed for each op."""
        target = self.target
        return target is not None and target.name == "onnxruntime" and target.ops is None

    @cached_property
    def nodes(self) -> list[ir.Node]:
        """All ops but constants, including those in subgraphs and functions."""
        nodes: list[ir.Node] = []
        for graph in self._top_level_graphs:
            nodes += [node for node in walk_nodes(graph) if not is_constant_op(node)]
        return nodes

    def is_compile_time_constant(self, value: ir.Value | None) -> bool:
        """Whether a converter can compute `value`. An omitted input counts as constant."""
        return value is None or value in self._constant_values

    def is_op_type_supported(self, node: ir.Node) -> bool:
        """Whether the target has the type of the standard op `node`. Without a target, it has."""
        return self.target is None or self.target.ops is None or node.op_type in self.target.ops

    def get_failure_stage(self, stage: FailureStage) -> FailureStage | None:
        """`stage`, or None if there is no target, since the finding is then only advice."""
        return None if self.target is None else stage

    def report_nodes(
        self,
        nodes: list[ir.Node],
        code: str,
        stage: FailureStage | None,
        message: str,
        subject: str = "",
    ) -> Finding:
        """Create a finding about `nodes`, and add them to `reported_nodes`."""
        self.reported_nodes.update(nodes)
        return Finding(code, stage, get_op_names(nodes), message, subject=subject)

    @property
    def _top_level_graphs(self) -> list[ir.Graph]:
        functions = self.model.ir.functions.values()
        return [self.model.graph, *(function.graph for function in functions)]

    @cached_property
    def _constant_values(self) -> set[ir.Value]:
        constant_values: set[ir.Value] = set()
        for graph in self._top_level_graphs:
            constant_values |= find_constant_values(
                self.model, graph, include_generated=True, has_static_shape=self._has_static_shape
            )
        return constant_values

    def _has_static_shape(self, value: ir.Value) -> bool:
        return bool(self.rule_context.shape_analysis[value].element_count)


def remove_example_inputs(model: Model) -> Model:
    """`model` as a converter sees it: the file, without the inputs that it was loaded with."""
    if not model.example_inputs:
        return model
    return dataclasses.replace(model, example_inputs=None, measure_types=None)


def get_op_names(nodes: Iterable[ir.Node]) -> list[str]:
    return [str(node.name) for node in nodes]


def format_nodes(nodes: list[ir.Node]) -> str:
    """Returns text such as "op 'a' (Relu) and 2 more"."""
    text = f"op {nodes[0].name!r} ({nodes[0].op_type})"
    if len(nodes) == 1:
        return text
    return f"{text} and {len(nodes) - 1:,} more"


def group_nodes(
    nodes: Iterable[ir.Node], get_key: Callable[[ir.Node], str | None]
) -> dict[str, list[ir.Node]]:
    """Group `nodes` by key, in order of first occurrence. A node without a key is left out."""
    nodes_by_key = defaultdict(list)
    for node in nodes:
        if key := get_key(node):
            nodes_by_key[key].append(node)
    return nodes_by_key
