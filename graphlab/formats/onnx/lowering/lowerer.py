"""Translate an ONNX graph to the layers of an inference engine. ncnn and C differ in their rules.

A rule matches one op and returns the blob that holds its output. It may match earlier ops too and
build on their inputs, because unused layers are dropped in the end. An unsupported op becomes a
placeholder layer, so it is reported only if an output depends on it.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim
from graphlab.model import Format, Model
from graphlab.model.graph import (
    UniqueNameGenerator,
    create_weight,
    find_ancestors,
    get_input_values,
    get_output_values,
    get_subgraphs,
    is_constant_op,
)
from graphlab.rewriting.pass_types import (
    MatchFailure,
    Pass,
    Rule,
    Step,
    UnknownTypeFailure,
    get_qualified_op_type,
)

_PLACEHOLDER_OP_TYPE = "missing"
_IR_VERSION = 10
"""`ir.Model` requires one. It has no meaning outside ONNX."""
_ROLE_KEY = "role"


class Blob(NamedTuple):
    """A tensor of the target format, with the elements of an ONNX tensor, perhaps reshaped."""

    value: ir.Value
    shape: tuple[SymbolicDim, ...]
    axis_order: tuple[int, ...] = ()
    """The order of its axes in memory, outermost first. Empty for the natural order."""


class FailureCause(enum.Enum):
    NO_RULE = enum.auto()
    DECLINED = enum.auto()
    MISSING_OUTPUT = enum.auto()
    """A rule lowered the op, but not each of its outputs."""
    UNSUPPORTED_GRAPH_OUTPUT = enum.auto()


class LoweringFailure(NamedTuple):
    """Why an op cannot be lowered."""

    cause: FailureCause
    op_type: str
    match_failure: MatchFailure | None = None

    @property
    def is_secondary(self) -> bool:
        """Whether it may follow from an earlier unsupported op, after which types are unknown."""
        return isinstance(self.match_failure, UnknownTypeFailure)

    def format_reason(self) -> str:
        """A predicate for the target's name. It names no tensor, so that reasons repeat."""
        if self.cause is FailureCause.NO_RULE:
            return f"has no {self.op_type}"
        if self.match_failure is None:
            return f"has {self.op_type}, but not all of its results"
        if self.cause is FailureCause.DECLINED:
            return f"has {self.op_type}, but {self.match_failure.format_without_names('an input')}"
        return f"cannot give this output, as {self.match_failure.format_without_names('it')}"


class Lowerer(OnnxContext):
    """The context of a lowering rule. Creating it lowers `model`; `build_model` has the result."""

    format: ClassVar[Format]
    domain: ClassVar[str]

    def __init__(self, model: Model, rules: Sequence[Rule]) -> None:
        super().__init__(Model(model.ir, model.format, model.name))
        self.value_map: dict[ir.Value, Blob] = {}
        self.shape_values: set[ir.Value] = set()
        """The tensors that are computed from shapes alone."""
        self.auxiliary_layer_passes: dict[ir.Node, Pass] = {}
        """The layers that stand for no op, each with the pass that explains it."""
        self._rules = rules
        self._source_model = model
        self._source_op_by_layer: dict[ir.Node, ir.Node] = {}
        self._rule_by_op: dict[ir.Node, Pass] = {}
        self._failure_by_op: dict[ir.Node, LoweringFailure] = {}

        fed_inputs = [value for value in model.graph.inputs if value.const_value is None]
        self.inputs = [self._lower_graph_input(value) for value in fed_inputs]
        for node in iterate_with_progress(model.graph, "Lowering"):
            self._lower_node(node)
        self.outputs: list[ir.Value] = []
        for value in model.graph.outputs:  # `lower_output` reads the earlier outputs
            self.outputs.append(self._lower_graph_output(value))
        self._drop_unused_layers()

    def lower_input(self, value: ir.Value) -> Blob:
        """The blob for the graph input `value`."""
        raise NotImplementedError

    def lower_output(self, value: ir.Value) -> ir.Value:
        """A layer's output that holds the graph output `value`, and no other graph output."""
        raise NotImplementedError

    def map_value(self, value: ir.Value, blob: Blob) -> None:
        """Record that `blob` holds the ONNX tensor `value`."""
        self.value_map[value] = blob
        blob.value.name = blob.value.name or value.name

    def sanitize_name(self, name: str) -> str:
        """`name` without what the target format cannot store."""
        return name

    def emit_node(
        self, op_type: str, inputs: Sequence[ir.Value], settings: dict[str, Any], outputs: int = 1
    ) -> ir.Node:
        """A new layer for the current op, with the attributes `settings` and `outputs` outputs."""
        attributes = ir.convenience.convert_attributes(settings)
        layer = ir.Node(self.domain, op_type, inputs, attributes, num_outputs=outputs)
        self._source_op_by_layer[layer] = self._current_op
        return layer

    def create_layer_weight(self, role: str, array: np.ndarray) -> ir.Value:
        """A float32 weight, which `build_model` names "<layer>.<role>"."""
        weight = create_weight(None, np.asarray(array, np.float32))
        weight.meta[_ROLE_KEY] = role
        return weight

    def producer(self, value: ir.Value | None, *op_types: str, shared: bool = False) -> ir.Node:
        """As in `Context`, but a Shape op does not count as a consumer of `value`."""
        if value is not None and not shared and not value.is_graph_output():
            data_consumers = [node for node in value.consumers() if node.op_type != "Shape"]
            shared = len(data_consumers) == 1
        return super().producer(value, *op_types, shared=shared)

    @property
    def failures(self) -> dict[str, LoweringFailure]:
        """The unsupported ops that an output depends on. Secondary failures count only alone."""
        failures = {}
        for layer, source_op in self._source_op_by_layer.items():
            if layer.op_type == _PLACEHOLDER_OP_TYPE:
                failures[str(source_op.name)] = self._failure_by_op[source_op]
        primary_failures = {
            op_name: failure for op_name, failure in failures.items() if not failure.is_secondary
        }
        return primary_failures or failures

    def _lower_graph_input(self, value: ir.Value) -> ir.Value:
        try:
            self.map_value(value, self.lower_input(value))
        except MatchFailure:  # its consumers fail too, and give the reason
            return ir.Value(name=value.name)
        return self.value_map[value].value

    def _lower_graph_output(self, value: ir.Value) -> ir.Value:
        source_op = value.producer() or ir.Node("", "output", [], name=str(value.name))
        self._current_op = source_op
        try:
            return self.lower_output(value)
        except MatchFailure as match_failure:
            has_own_failure = source_op in self._failure_by_op and source_op not in self._rule_by_op
            if not has_own_failure:
                self._failure_by_op[source_op] = LoweringFailure(
                    FailureCause.UNSUPPORTED_GRAPH_OUTPUT,
                    source_op.op_type,
                    match_failure.with_traceback(None),
                )
        inputs = [self.value_map[value].value] if value in self.value_map else []
        return self.emit_node(_PLACEHOLDER_OP_TYPE, inputs, {}).outputs[0]

    def _lower_node(self, node: ir.Node) -> None:
        self._current_op = node
        computed_inputs = [value for value in get_input_values(node) if not self.is_constant(value)]
        if self._computes_on_shapes(node, computed_inputs):
            self.shape_values.update(node.outputs)
        self._failure_by_op[node] = self._apply_first_rule(node)
        for value in get_output_values(node):
            if value not in self.value_map and not self.is_constant(value):
                self._map_to_placeholder(value, computed_inputs)

    def _computes_on_shapes(self, node: ir.Node, computed_inputs: list[ir.Value]) -> bool:
        if get_qualified_op_type(node) in ("Shape", "Size"):
            return True
        if not computed_inputs or not self.shape_values.issuperset(computed_inputs):
            return False
        return not get_subgraphs(node)

    def _apply_first_rule(self, node: ir.Node) -> LoweringFailure:
        """Returns the failure to report if an output of `node` is left without a blob."""
        op_type = get_qualified_op_type(node)
        failure = LoweringFailure(FailureCause.NO_RULE, op_type)
        if is_constant_op(node):
            return failure
        for rule in self._rules:
            if not rule.matches_op_type(op_type):
                continue
            try:
                self.require_known_version(node)
                result = rule.function(node, self)
            except MatchFailure as match_failure:
                match_failure.with_traceback(None)  # its frames would keep arrays alive
                failure = LoweringFailure(FailureCause.DECLINED, op_type, match_failure)
                continue
            blobs = [result] if isinstance(result, Blob) else result
            for value, blob in zip(node.outputs, blobs, strict=False):
                if blob is not None:
                    self.map_value(value, blob)
            self._rule_by_op[node] = rule
            return LoweringFailure(FailureCause.MISSING_OUTPUT, op_type)
        return failure

    def _map_to_placeholder(self, value: ir.Value, computed_inputs: list[ir.Value]) -> None:
        """The placeholder reads the op's inputs, so that earlier failures are reported too."""
        inputs = []
        for input_value in computed_inputs:
            if input_value in self.value_map and input_value not in self.shape_values:
                inputs.append(self.value_map[input_value].value)
        try:
            shape = self.lower_input(value).shape
        except MatchFailure:
            shape = ()
        placeholder = self.emit_node(_PLACEHOLDER_OP_TYPE, inputs, {})
        self.map_value(value, Blob(placeholder.outputs[0], shape))

    def _drop_unused_layers(self) -> None:
        used_layers = find_ancestors(self.outputs, is_boundary=lambda _: False)
        for layer in self._source_op_by_layer.keys() - used_layers:
            del self._source_op_by_layer[layer]

    def list_notes(self) -> list[str]:
        """What users must know about the lowered model, beyond the notes of its source."""
        return []

    def build_model(self) -> tuple[Model, list[Step]]:
        """The lowered model, and a step for each op that became layers."""
        layers_by_op = defaultdict(list)
        for layer, source_op in self._source_op_by_layer.items():
            layers_by_op[source_op].append(layer)
        graph = self._build_graph(layers_by_op)
        covered_ops = _group_covered_ops(self._source_model.graph, list(layers_by_op))
        steps = []
        for source_op, layers in layers_by_op.items():
            steps += self._build_steps(source_op, covered_ops[source_op], layers, graph)
        lowered_ir = ir.Model(graph, ir_version=_IR_VERSION)
        notes = (*self._source_model.notes, *self.list_notes())
        return Model(lowered_ir, self.format, self.model.name, notes=notes), steps

    def _build_steps(
        self, source_op: ir.Node, covered_ops: list[ir.Node], layers: list[ir.Node], graph: ir.Graph
    ) -> list[Step]:
        """A step for each auxiliary layer, and then the step of `source_op` itself."""
        steps = []
        added_names = []
        for layer in layers:
            auxiliary_pass = self.auxiliary_layer_passes.get(layer)
            if auxiliary_pass is None or layer is layers[-1]:
                added_names.append(str(layer.name))
            else:
                steps.append(Step(auxiliary_pass.name, [], [str(layer.name)], {}, auxiliary_pass))
        tensors = {}
        for node in covered_ops:
            for value in node.outputs:
                blob = self.value_map.get(value)
                if blob is not None and blob.value.graph is graph:
                    tensors[str(value.name)] = str(blob.value.name)
        removed_names = [str(node.name) for node in covered_ops]
        rule = self._rule_by_op.get(source_op)
        rule_name = rule.name if rule else "lower_output"
        return [*steps, Step(rule_name, removed_names, added_names, tensors, rule)]

    def _build_graph(self, layers_by_op: dict[ir.Node, list[ir.Node]]) -> ir.Graph:
        self._name_layers(layers_by_op)
        weights = self._name_tensors(layers_by_op)
        self._detach_dropped_layers()
        return ir.Graph(
            self.inputs,
            self.outputs,
            nodes=self._source_op_by_layer.keys(),
            initializers=weights,
            opset_imports={self.domain: 1},
        )

    def _name_layers(self, layers_by_op: dict[ir.Node, list[ir.Node]]) -> None:
        """The last layer of an op computes its output, and gets its name."""
        layer_names = UniqueNameGenerator()
        for source_op, layers in layers_by_op.items():
            for layer in layers:
                suffix = "" if layer is layers[-1] else f"_{layer.op_type}"
                name = self.sanitize_name(f"{source_op.name}{suffix}")
                layer.name = layer_names.generate_name(name)
                layer.metadata_props.update(source_op.metadata_props)

    def _name_tensors(self, layers_by_op: dict[ir.Node, list[ir.Node]]) -> list[ir.Value]:
        """Graph inputs and outputs come first, to keep their names. Returns the weights."""
        tensor_names = UniqueNameGenerator()

        def generate_name(requested_name: str | None) -> str:
            return tensor_names.generate_name(self.sanitize_name(str(requested_name)))

        source_outputs = dict(zip(self.outputs, self._source_model.graph.outputs, strict=True))
        for value in (*self.inputs, *source_outputs):
            value.name = generate_name(source_outputs.get(value, value).name)
        weights = []
        for layer in itertools.chain.from_iterable(layers_by_op.values()):
            for value in layer.outputs:
                if value not in source_outputs:
                    value.name = generate_name(value.name or f"{layer.name}_output")
            for value in get_input_values(layer):
                if value.name is None:
                    role = value.meta.pop(_ROLE_KEY)
                    value.name = tensor_names.generate_name(f"{layer.name}.{role}")
                    weights.append(value)
        return weights

    def _detach_dropped_layers(self) -> None:
        values = list(self.inputs)
        for layer in self._source_op_by_layer:
            values += layer.outputs
        for value in values:
            for consumer, index in value.uses():
                if consumer not in self._source_op_by_layer:
                    consumer.replace_input_with(index, None)


def _group_covered_ops(graph: ir.Graph, lowered_ops: list[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    """For each of `lowered_ops`, the ops of `graph` that its layers replace, in execution order.

    An op without layers of its own belongs to its first consumer, or else to the last lowered op.
    """
    owner_by_op = {node: node for node in lowered_ops}
    for node in reversed(graph):
        if node in owner_by_op:
            continue
        consumers = [consumer for consumer in node.successors() if consumer in owner_by_op]
        owner_by_op[node] = owner_by_op[consumers[0]] if consumers else lowered_ops[-1]
    covered_ops = defaultdict(list)
    for node in graph:
        covered_ops[owner_by_op[node]].append(node)
    return covered_ops
