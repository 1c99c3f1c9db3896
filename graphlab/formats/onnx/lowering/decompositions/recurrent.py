"""The decomposition of RNN, GRU and LSTM into one copy of their cell for each time step."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.lowering.op_params import RecurrentInput
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import is_unused
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_MAX_STEP_COUNT = 256
_MAX_UNROLLED_WEIGHTS = 2**24
"""A target stores the recurrent weight once for each step."""
_SUPPORTED_ACTIVATIONS = {"Sigmoid", "Tanh", "Relu", "HardSigmoid", "Softplus"}


@rule(*op_params.RECURRENT_ACTIVATIONS)
def unroll_recurrent(node: ir.Node, context: OnnxContext) -> list[ir.Value | None]:
    """For a static number of steps, a recurrent op is its cell's formula, once for each step."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    builder.require_float32(x)
    step_count = context.shape(x)[0]
    require(not node.attributes.get_int("layout"), "its batch axis is first")
    require(isinstance(step_count, int), "its number of steps is dynamic")
    steps = range(int(step_count))
    weight_count = len(steps) * math.prod(context.get_static_shape(node.inputs[2]))
    is_small = len(steps) <= _MAX_STEP_COUNT and weight_count <= _MAX_UNROLLED_WEIGHTS
    require(steps and is_small, "it has too many steps to unroll")

    step_orders = {
        "forward": [steps],
        "reverse": [steps[::-1]],
        "bidirectional": [steps, steps[::-1]],
    }
    results_by_direction = []
    for index, order in enumerate(step_orders[node.attributes.get_string("direction", "forward")]):
        results_by_direction.append(_Cell(node, index, builder).unroll_steps(order))

    outputs: list[ir.Value | None] = []
    for index, value in enumerate(node.outputs):
        if is_unused(value):
            outputs.append(None)
            continue
        axis = 1 if index == 0 else 0  # the sequence has its time axis before the direction
        parts = [builder.insert_axes(results[index], [axis]) for results in results_by_direction]
        outputs.append(context.op("Concat", *parts, axis=axis))
    return outputs


class _Cell:
    """One direction of a recurrent op. Its states are [batch, hidden]."""

    def __init__(self, node: ir.Node, direction_index: int, builder: OpBuilder) -> None:
        self._node = node
        self._direction_index = direction_index
        self._builder = builder
        self._create_op = builder.create_op
        context = builder.context
        hidden_weight = context.array(node.inputs[RecurrentInput.HIDDEN_WEIGHT])[direction_index]
        row_count, self._hidden_size = hidden_weight.shape
        gate_count = row_count // self._hidden_size
        self._hidden_weights: list[ir.Value] = [
            context.create_weight(w.T) for w in np.split(hidden_weight, gate_count)
        ]
        biases = op_params.get_optional_constant(node, RecurrentInput.BIAS, context)
        bias = np.zeros(2 * row_count, np.float32) if biases is None else biases[direction_index]
        biases_by_operand = bias.reshape(2, gate_count, -1)
        input_biases = biases_by_operand[0]
        self._hidden_biases: np.ndarray = biases_by_operand[1]
        self._peepholes = op_params.get_optional_constant(node, RecurrentInput.PEEPHOLE, context)

        input_weight = context.array(node.inputs[RecurrentInput.INPUT_WEIGHT])[direction_index]
        self._input_terms: list[ir.Value] = []
        for weight, input_bias in zip(
            np.split(input_weight, gate_count), input_biases, strict=True
        ):
            product = context.op("MatMul", node.inputs[0], weight.T)
            self._input_terms.append(context.op("Add", product, input_bias))

        defaults = op_params.RECURRENT_ACTIVATIONS[node.op_type]
        names = list(node.attributes.get_strings("activations") or defaults * 2)
        self._activations = names[direction_index * len(defaults) :][: len(defaults)]
        has_parameters = {"activation_alpha", "activation_beta"} & node.attributes.keys()
        is_supported = _SUPPORTED_ACTIVATIONS.issuperset(names) and not has_parameters
        require(
            is_supported and len(self._activations) == len(defaults), "it has another activation"
        )
        require(not node.attributes.get_int("input_forget"), "it couples two gates")

    def unroll_steps(self, steps: range) -> list[ir.Value]:
        """The hidden states of all steps, and then the final states."""
        states = [self._read_initial_state(RecurrentInput.HIDDEN_STATE)]
        if self._node.op_type == "LSTM":
            states.append(self._read_initial_state(RecurrentInput.CELL_STATE))
        step_functions: dict[str, Callable[..., list[ir.Value]]] = {
            "RNN": self._step_rnn,
            "GRU": self._step_gru,
            "LSTM": self._step_lstm,
        }
        lengths = get_optional_input(self._node, RecurrentInput.SEQUENCE_LENGTHS)
        outputs = {}
        for step in steps:
            terms = [self._create_op("Gather", term, np.int64(step)) for term in self._input_terms]
            new_states = step_functions[self._node.op_type](terms, *states)
            output = new_states[0]
            if lengths is not None:  # past its length, a sample keeps its states and outputs zeros
                is_valid = self._create_op("Greater", lengths, np.int32(step))
                is_valid = self._builder.insert_axes(is_valid, [1])
                output = self._create_op("Where", is_valid, output, np.float32(0))
                state_pairs = zip(new_states, states, strict=True)
                new_states = [self._create_op("Where", is_valid, *pair) for pair in state_pairs]
            states = new_states
            outputs[step] = self._builder.insert_axes(output, [0])
        return [self._create_op("Concat", *map(outputs.get, sorted(steps)), axis=0), *states]

    def _read_initial_state(self, index: int) -> ir.Value:
        if state := get_optional_input(self._node, index):
            return self._create_op("Gather", state, np.int64(self._direction_index))
        batch_size = self._builder.read_size(self._node.inputs[0], 1)
        return self._builder.expand_tensor(np.float32(0), [batch_size, self._hidden_size])

    def _step_rnn(self, terms: list[ir.Value], hidden: ir.Value) -> list[ir.Value]:
        return [self._activate_sum(0, terms[0], self._project_state(0, hidden))]

    def _step_gru(self, terms: list[ir.Value], hidden: ir.Value) -> list[ir.Value]:
        update = self._activate_sum(0, terms[0], self._project_state(0, hidden))
        reset = self._activate_sum(0, terms[1], self._project_state(1, hidden))
        if self._node.attributes.get_int("linear_before_reset"):
            hidden_term = self._create_op("Mul", reset, self._project_state(2, hidden))
        else:
            hidden_term = self._project_state(2, self._create_op("Mul", reset, hidden))
        candidate = self._activate_sum(1, terms[2], hidden_term)
        kept_part = self._create_op("Mul", update, self._create_op("Sub", hidden, candidate))
        return [self._create_op("Add", candidate, kept_part)]

    def _step_lstm(self, terms: list[ir.Value], hidden: ir.Value, cell: ir.Value) -> list[ir.Value]:
        def compute_gate(index: int, peephole_input: ir.Value) -> ir.Value:
            gate_terms = [terms[index], self._project_state(index, hidden)]
            if self._peepholes is not None:
                weight = self._peepholes[self._direction_index].reshape(3, -1)[index]
                gate_terms.append(self._create_op("Mul", peephole_input, weight))
            return self._activate_sum(0, *gate_terms)

        # The order of the gates is input, output, forget, cell.
        candidate = self._activate_sum(1, terms[3], self._project_state(3, hidden))
        added_part = self._create_op("Mul", compute_gate(0, cell), candidate)
        kept_part = self._create_op("Mul", compute_gate(2, cell), cell)
        cell = self._create_op("Add", kept_part, added_part)
        activated_cell = self._create_op(self._activations[2], cell)
        return [self._create_op("Mul", compute_gate(1, cell), activated_cell), cell]

    def _project_state(self, gate_index: int, state: ir.Value) -> ir.Value:
        product = self._create_op("MatMul", state, self._hidden_weights[gate_index])
        return self._create_op("Add", product, self._hidden_biases[gate_index])

    def _activate_sum(self, activation_index: int, *terms: ir.Value) -> ir.Value:
        total = self._builder.combine_tensors("Add", terms)
        if limit := self._node.attributes.get_float("clip"):
            total = self._create_op("Max", total, np.float32(-limit))
            total = self._create_op("Min", total, np.float32(limit))
        return self._create_op(self._activations[activation_index], total)
