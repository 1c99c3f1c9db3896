"""An op reads the wrong tensors, or only one side has it."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.causes import CauseKind
from graphlab.model.graph import get_stored_tensor
from graphlab.model.traits import Category
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.expressions import Constant, OpInput, make_constant
from graphlab.root_causes.functions import identify_functions, list_unary_functions
from graphlab.root_causes.parameter_values import SCALAR_OPERAND_NAME, Parameter, list_parameters
from graphlab.root_causes.preprocessing import find_preprocessing
from graphlab.root_causes.problem import FLOAT32_NOISE, Problem
from graphlab.root_causes.regions import Region, list_regions
from graphlab.root_causes.roles import describe_constant_role, precedes_softmax
from graphlab.root_causes.sides import Side
from graphlab.root_causes.statements import Statement, format_value, list_op_types

_COMMUTATIVE_FUNCTIONS = frozenset("add mul maximum minimum equal add_n".split())
_MAX_EARLIER_TENSORS = 12
"""Without a reference graph, so many of the latest tensors of the right shape are tried."""
_MAX_SEARCHED_OPS = 200


def propose_extra_ops(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Leave out one op, or a group of ops."""
    regions: list[Region] = []
    for node in side.nodes:
        output = side.get_output(node)
        if output is not None and side.get_traits(node).function != "identity":
            sources = dict.fromkeys(side.get_inputs(node).values())
            regions += (Region(source, output, [node]) for source in sources)
    regions = [region for region in regions if _may_bypass(side, region)]
    regions += (region for region in list_regions(side) if len(region.nodes) > 1)
    for region in regions:
        edits = region.replace_with(side, lambda source: source)
        if side.is_solution(edits):
            yield _describe_extra_ops(problem, side, region, edits)


def propose_extra_inputs(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Omit an optional input, such as a bias or a mask, or make it neutral."""
    for node in side.nodes:
        traits = side.get_traits(node)
        for index, value in list(side.get_inputs(node).items())[1:]:
            if side.catalog.is_optional_input(node, index):
                replacements: list[Constant | None] = [None]
            elif side is problem.model or traits.category is Category.ELEMENTWISE:
                continue
            else:
                arrays = (np.zeros_like(side[value]), np.ones_like(side[value]))
                replacements = list(map(make_constant, arrays))
            for replacement in replacements:
                edits = [OpEdit(str(node.name), inputs={index: replacement})]
                if side.is_solution(edits):
                    yield _describe_extra_input(problem, side, node, index, edits)


def propose_ignored_tensors(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The model computes what the reference would for a weight of zeros, or a mask of ones."""
    for value in side.constants:
        edits = side.replace_constant(value, np.zeros_like(side[value]))
        if side[value].size > 1 and metrics.is_informative(side[value]) and side.is_solution(edits):
            statement = t"the reference's weight {value.name!r} is missing: the model has zeros"
            yield Hypothesis(edits, statement, t"load weight {value.name!r}")
    for value in side.activations:
        if side.get_producer(value) or metrics.is_informative(side[value]):
            continue
        edits = side.replace_operand(value, make_constant(np.ones_like(side[value])))
        if side.is_solution(edits):
            op_types = list_op_types(side.get_consumers(value))
            statement = t"the model ignores the mask {value.name!r}"
            statement = t"{statement}, which the reference applies in {op_types}"
            yield Hypothesis(edits, statement, t"apply the mask {value.name!r}")


def propose_swapped_inputs(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Exchange two inputs of one op, or two tensors that the slice reads."""
    for node in side.nodes:
        if side.get_traits(node).function in _COMMUTATIVE_FUNCTIONS:
            continue
        is_concatenation = side.get_traits(node).function in ("concat", "stack")
        for (index, first), (other_index, second) in itertools.combinations(
            side.get_inputs(node).items(), 2
        ):
            dtype = side[first].dtype
            is_alike = is_concatenation or side[first].ndim == side[second].ndim
            if first is second or dtype != side[second].dtype:
                continue
            if is_alike or side.get_traits(node).function in ("where", "sub", "div", "pow"):
                inputs = {index: OpInput(dtype, other_index), other_index: OpInput(dtype, index)}
                yield from _try_swap(side, first, second, [OpEdit(str(node.name), inputs=inputs)])
    sources = [value for value in side.activations if _is_source(problem, value)]
    for first, second in itertools.combinations(sources, 2):
        consumers = (*side.get_consumers(first), *side.get_consumers(second))
        if not all(side.may_read(node, item) for item in (first, second) for node in consumers):
            continue
        if _is_other_data(side[first], side[second]):
            edits = side.replace_operand(first, side.refer_to(second))
            edits += side.replace_operand(second, side.refer_to(first))
            yield from _try_swap(side, first, second, edits)


def propose_other_tensors(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Read another tensor of the same shape, such as the one before a normalization."""
    for other_value in list_other_tensors(problem):
        for node in side.nodes:
            for index, value in side.get_inputs(node).items():
                if side.is_constant(value) or not _is_other_data(side[value], side[other_value]):
                    continue
                if not side.may_read(node, other_value):
                    continue
                edits = [OpEdit(str(node.name), inputs={index: side.refer_to(other_value)})]
                if side.is_solution(edits):
                    old_name = describe_tensor(side, value)
                    name = other_value.name
                    statement = t"it reads {old_name}, and {name!r} gives the reference's values"
                    yield Hypothesis(edits, statement, t"read {name!r} instead")


def list_other_tensors(problem: Problem) -> list[ir.Value]:
    """Return the model's tensors that the faulty ops may be meant to read."""
    side = problem.model
    values: list[ir.Value] = []
    if problem.reference:
        for reference_value in problem.reference.activations:
            values += problem.find_model_values(reference_value)[:1]
    program = side.runner.program
    if not problem.has_reference_graph:
        # An input that nothing reads is the most likely one to be meant.
        values += sorted(program.graph.inputs, key=lambda value: value in program.consumers)
        shapes = {side[value].shape for value in (side.result, *side.activations)}
        end = program.producer[side.result].index
        earlier_values: list[ir.Value] = []
        for instruction in program.instructions[max(end - _MAX_SEARCHED_OPS, 0) : end]:
            outputs = instruction.outputs
            earlier_values += (
                item for item in outputs if problem.matcher.shapes.get(item) in shapes
            )
        values += reversed(earlier_values[-_MAX_EARLIER_TENSORS:])
    for value in side.activations:
        # An op's other outputs are alike, as the two states of an LSTM are.
        producer = program.producer.get(value)
        values += producer.outputs if producer else [value]
    return list(filter(side.is_tensor, dict.fromkeys(values)))


def describe_tensor(side: Side, value: ir.Value) -> Statement:
    if value.is_graph_input():
        return t"input {value.name!r}"
    return t"weight {value.name!r}" if side.is_constant(value) else t"tensor {value.name!r}"


def _is_source(problem: Problem, value: ir.Value) -> bool:
    """Whether `value` enters the slice or is known to be right, or is one of several outputs."""
    producer = problem.model.get_producer(value)
    is_right = value in problem.matcher.matches and value not in problem.matcher.faulty_arrays
    return producer is None or is_right or len(producer.outputs) > 1


def _is_other_data(array: np.ndarray, other: np.ndarray) -> bool:
    has_same_type = (array.shape, array.dtype) == (other.shape, other.dtype)
    return has_same_type and metrics.measure_errors(array, other).max_abs > 0


def _may_bypass(side: Side, region: Region) -> bool:
    source, output = side[region.source], side[region.output]
    is_weight = side.is_constant(region.source) and not side.is_constant(region.output)
    if is_weight and (source.size == 1 or metrics.is_informative(source)):
        return False
    if source.dtype != output.dtype:
        return False
    category = side.get_traits(region.nodes[0]).category
    changes_shape = category in (Category.VIEW, Category.COPY, Category.POOLING, Category.LOOKUP)
    is_mask = not metrics.is_informative(source)
    return source.shape == output.shape or changes_shape or is_mask or region.output is side.result


def _try_swap(
    side: Side, first: ir.Value, second: ir.Value, edits: list[OpEdit]
) -> Iterator[Hypothesis]:
    if side.is_solution(edits):
        names = t"{describe_tensor(side, first)} and {describe_tensor(side, second)}"
        yield Hypothesis(edits, t"{names} are swapped", t"exchange {names}")


def _describe_extra_ops(
    problem: Problem, side: Side, region: Region, edits: list[OpEdit]
) -> Hypothesis:
    ops = _describe_region(side, region)
    owner, other = ("model", "reference") if side is problem.model else ("reference", "model")
    statement = t"the {owner} applies {ops}, which the {other} lacks"
    remedy = t"remove {ops}" if side is problem.model else t"add {ops}"
    is_reordering = all(side.get_traits(node).is_data_movement for node in region.nodes)
    kind = CauseKind.LAYOUT if is_reordering else CauseKind.LOGIC
    if graph_input := _find_rearranged_input(side, region.source):
        if step := find_preprocessing(side[region.source], side[region.output]):
            name = graph_input.name
            statement = t"only the {owner} preprocesses {name!r}, by {step.description}"
            statement = t"{problem.input_verdict}: {statement}"
            if side is not problem.model:
                remedy = t"preprocess input {name!r} as the reference does"
            kind = step.kind
    return Hypothesis(edits, statement, remedy, kind, faulty_nodes=region.nodes)


def _find_rearranged_input(side: Side, value: ir.Value) -> ir.Value | None:
    """Return the graph input of which `value` has the elements, at most moved or converted."""
    while producer := side.runner.program.producer.get(value):
        traits = side.get_traits(producer.node)
        is_rearrangement = traits.category in (Category.VIEW, Category.COPY, Category.LOOKUP)
        if not is_rearrangement or not producer.inputs:
            return None
        value = producer.inputs[0]
    return value if value.is_graph_input() else None


def _describe_region(side: Side, region: Region) -> Statement:
    """Name the ops, with the function that they compute or with the other operand."""
    op_types = list_op_types(region.nodes)
    node = region.nodes[-1]
    x, y = side[region.source], side[region.output]
    if len(region.nodes) > 1:
        functions = identify_functions(list_unary_functions(x), [x], y, FLOAT32_NOISE)
        return f"{functions[0].title} ({op_types})" if functions else op_types
    if side.get_traits(node).function == "trilu" and precedes_softmax(side, node):
        return f"a causal mask ({op_types})"
    if scalars := [item.value for item in list_parameters(side) if _is_operand(side, item, node)]:
        return f"{op_types} with {format_value(scalars[0])}"
    operands = {i: item for i, item in side.get_inputs(node).items() if item is not region.source}
    category = side.get_traits(node).category
    if not operands or category not in (Category.ELEMENTWISE, Category.SELECTION):
        return op_types
    index, operand = next(iter(operands.items()))
    if side[operand].size == 1 and get_stored_tensor(operand) is not None:
        role = describe_constant_role(side, node, index)
        return f"{op_types} with {format_value(side[operand])}" + (f" ({role})" if role else "")
    if precedes_softmax(side, node) and not metrics.is_informative(side[operand]):
        return t"an attention mask ({op_types} with {operand.name!r})"
    return t"{op_types} with {describe_tensor(side, operand)}"


def _is_operand(side: Side, parameter: Parameter, node: ir.Node) -> bool:
    """Whether `parameter` is the number with which `node` computes, as in `x * 2`."""
    is_arithmetic = side.get_traits(node).category is Category.ELEMENTWISE
    return is_arithmetic and parameter.node is node and parameter.name == SCALAR_OPERAND_NAME


def _describe_extra_input(
    problem: Problem, side: Side, node: ir.Node, index: int, edits: list[OpEdit]
) -> Hypothesis:
    name = side.catalog.get_input_name(node, index) or f"input {index}"
    operand = t"{name}={side.get_inputs(node)[index].name!r}"
    if side is problem.model:
        statement = t"{node.op_type} takes {operand}, which the reference lacks"
        return Hypothesis(edits, statement, t"remove {operand}")
    statement = t"the reference's {node.op_type} takes {operand}, which is missing in the model"
    return Hypothesis(edits, statement, t"add {operand}")
