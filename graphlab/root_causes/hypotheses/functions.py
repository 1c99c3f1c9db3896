"""An op, or a group of ops, computes another function than the reference's does."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from graphlab.model.traits import Category
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.expressions import OpInput
from graphlab.root_causes.functions import (
    IDENTITY,
    Function,
    identify_functions,
    list_binary_functions,
    list_unary_functions,
)
from graphlab.root_causes.primitives import apply_formula
from graphlab.root_causes.problem import FLOAT32_NOISE, Problem
from graphlab.root_causes.regions import Region, list_regions
from graphlab.root_causes.sides import Side
from graphlab.root_causes.statements import list_op_types

_FUNCTION_CATEGORIES = (Category.ACTIVATION, Category.ELEMENTWISE, Category.COMPARISON)


def propose_functions(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Another known function for the last ops, or one that the reference has for earlier ops."""
    yield from _propose_unary_functions(problem, side, is_guided=True)
    for node in side.nodes:
        yield from _propose_binary_functions(side, node)


def propose_inner_functions(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Every known function, for every group of ops."""
    yield from _propose_unary_functions(problem, side, is_guided=False)


def propose_op_types(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Another op of the same category, with the same inputs and attributes."""
    for node in side.nodes:
        for op_type in side.catalog.list_alternative_op_types(node):
            edits = [OpEdit(str(node.name), op_type=op_type)]
            if not side.is_solution(edits):
                continue
            if side is problem.model:
                statement = f"{node.op_type}, where the reference computes {op_type}"
                yield Hypothesis(edits, f"another function: {statement}", f"use {op_type}")
            else:
                statement = f"it computes {op_type}, where the reference has {node.op_type}"
                yield Hypothesis(edits, f"another function: {statement}", f"use {node.op_type}")


def _propose_unary_functions(problem: Problem, side: Side, is_guided: bool) -> Iterator[Hypothesis]:
    for region in list_regions(side):
        own_function = _identify_region(side, region)
        is_known = own_function is not None or _is_single_function_op(side, region.nodes)
        is_last = region.output is side.result
        if is_guided:
            functions = _list_likely_functions(problem, side, region) if is_known else []
        elif is_last:
            functions = [] if is_known else _identify_target(side, region)
        else:
            functions = list_unary_functions(side[region.source]) if is_known else []
        own_name = side.get_traits(region.nodes[0]).function if len(region.nodes) == 1 else None
        for function in functions:
            # Another setting of the same function, or no function at all, is a simpler edit.
            is_simpler = function is IDENTITY or function.name == own_name
            if function == own_function or (is_simpler and is_guided):
                continue
            edits = region.replace_with(side, function.formula)
            if side.is_solution(edits):
                yield _make_hypothesis(edits, region.nodes, own_function, function)


def _is_single_function_op(side: Side, nodes: Sequence[ir.Node]) -> bool:
    if len(nodes) > 1:
        return False
    traits = side.get_traits(nodes[0])
    return traits.category is Category.ACTIVATION or traits.function == "identity"


def _identify_region(side: Side, region: Region) -> Function | None:
    """Return the known function that the ops of `region` compute."""
    x, y = side[region.source], side[region.output]
    max_error = max(side.max_error, FLOAT32_NOISE)
    candidates = list_unary_functions(x)
    functions = identify_functions(candidates, [x], y, max_error)
    own_names = {side.get_traits(node).function for node in region.nodes}
    # On small inputs, ReLU6 is ReLU.
    functions.sort(key=lambda function: function.name not in own_names)
    if functions and functions[0] is IDENTITY and own_names != {"identity"}:
        return None
    return next(iter(functions), None)


def _list_likely_functions(problem: Problem, side: Side, region: Region) -> list[Function]:
    if region.output is side.result:
        functions = _identify_target(side, region)
        return sorted(functions, key=lambda item: not _is_in_reference(problem, item))
    functions = list_unary_functions(side[region.source])
    return [function for function in functions if _is_in_reference(problem, function)]


def _is_in_reference(problem: Problem, function: Function) -> bool:
    names = problem.reference_functions
    has_clipping = not names.isdisjoint({"relu6", "hard_tanh"})
    return function.name in names or (function.name == "clip" and has_clipping)


def _identify_target(side: Side, region: Region) -> list[Function]:
    x, y = side[region.source], side.target.array
    if np.all(y == y.flat[0]):  # many functions give a constant, so it shows none of them
        return []
    functions = identify_functions(list_unary_functions(x, y), [x], y, side.max_error)
    # On positive inputs, a ReLU cannot be told from no op at all.
    return [IDENTITY] if IDENTITY in functions else functions


def _propose_binary_functions(side: Side, node: ir.Node) -> Iterator[Hypothesis]:
    inputs = side.get_inputs(node)
    output = side.get_output(node)
    if side.get_traits(node).category not in _FUNCTION_CATEGORIES or output is None:
        return
    arrays = [side[value] for value in inputs.values()]
    if len(arrays) != 2 or arrays[0].dtype != arrays[1].dtype or arrays[0].dtype == bool:
        return
    functions = list_binary_functions(arrays[0].dtype, side[output].dtype)
    own_functions = identify_functions(functions, arrays, side[output], side.max_error)
    own_name = side.get_traits(node).function
    own_functions.sort(key=lambda function: function.name != own_name)
    if output is side.result:
        functions = identify_functions(functions, arrays, side.target.array, side.max_error)
    operands = [OpInput(side[value].dtype, index) for index, value in inputs.items()]
    for function in functions:
        edits = [side.replace_output(output, function.formula(*operands))]
        if function in own_functions or _returns_operand(function, arrays):
            continue
        if side.is_solution(edits):
            yield _make_hypothesis(edits, [node], next(iter(own_functions), None), function)


def _returns_operand(function: Function, arrays: list[np.ndarray]) -> bool:
    """Whether `function` does nothing on these arrays, as min(x, 2) does for small x."""
    result = apply_formula(function.formula, *arrays)
    return any(np.array_equal(result, array) for array in arrays)


def propose_moved_functions(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """An activation belongs on the other side of its neighbor, as of a residual addition."""
    for region in list_regions(side):
        function = _identify_region(side, region)
        if function is None or function is IDENTITY:
            continue
        removal = region.replace_with(side, IDENTITY.formula)
        if region.output is side.result:
            node = side.get_producer(region.source)
            values = list(side.get_inputs(node).values()) if node else []
            position, other_position = "after", "before"
        else:
            node = side.nodes[0]
            values = [side.result] if node in side.get_consumers(region.output) else []
            position, other_position = "before", "after"
        for value in values:
            if side.is_constant(value) or side[value].dtype != side[region.source].dtype:
                continue
            edits = removal + side.transform_tensor(value, function.formula)
            if node and side.is_solution(edits):
                statement = (
                    f"{function.title} comes {position} {node.op_type}, "
                    f"and in the reference {other_position} it"
                )
                yield Hypothesis(edits, statement, f"apply it {other_position} {node.op_type}")


def _make_hypothesis(
    edits: list[OpEdit], nodes: list[ir.Node], own_function: Function | None, function: Function
) -> Hypothesis:
    op_types = list_op_types(nodes)
    if own_function is None or own_function.title.lower() == op_types.lower():
        subject = op_types
    elif len(nodes) == 1 and own_function is not IDENTITY:
        subject = f"{op_types} computes {own_function.title}"
    else:
        subject = f"it computes {own_function.title}"
    statement = f"another function: {subject}, where the reference computes {function.title}"
    remedy = f"compute {function.title}"
    count = function.free_parameter_count
    return Hypothesis(edits, statement, remedy, free_parameter_count=count, faulty_nodes=nodes)
