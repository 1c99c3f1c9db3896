"""Find a condition or a trip count that sends the model down another path than the reference.

Every op on the wrong path differs from the reference, although none is at fault. So the model is
unrolled again with the decision corrected, and the fault is sought in the ops that compute it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import diagnosis, metrics
from graphlab.comparison.fault import Fault
from graphlab.comparison.reference import ReferenceTensor
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.comparison.tolerances import MAX_SAME_VALUES_ERROR
from graphlab.execution.unrolling import CallKey, Decision, UnrolledCall, UnrolledRun
from graphlab.model.graph import get_subgraphs

type Corrections = dict[CallKey, list[Any]]
"""For some executions of ops with bodies, the decisions that the reference implies."""


def find_correction(
    matcher: TensorMatcher,
    run: UnrolledRun,
    reference_run: UnrolledRun | None,
    corrections: Corrections,
) -> Corrections | None:
    """Return the right decisions of the first call that took another path than the reference."""
    for call in run.calls:
        if call.key in corrections or not call.decisions:
            continue
        scalars = _list_scalars(call)
        counterpart = _find_counterpart(call, run, reference_run)
        if call.is_loop or (counterpart is not None and counterpart.is_loop):
            if counterpart is not None and _has_other_iterations(call, counterpart):
                return {call.key: _list_scalars(counterpart)}
        elif _has_other_condition(call, counterpart) or _matches_other_branch(matcher, call):
            return {call.key: [not scalars[0]]}
    return None


def list_values(run: UnrolledRun, corrections: Corrections) -> list[ir.Value]:
    """Return the flat value of each decision of the corrected calls."""
    calls = [call for call in run.calls if call.key in corrections]
    return [decision.value for call in calls for decision in call.decisions]


def build_faults(
    matcher: TensorMatcher,
    run: UnrolledRun,
    reference_run: UnrolledRun | None,
    corrections: Corrections,
) -> list[Fault]:
    """Return a fault for each corrected call whose decision no faulty tensor explains."""
    faults = []
    for call in run.calls:
        if call.key not in corrections:
            continue
        wrong_decision = next(_find_wrong_decisions(matcher, call), None)
        if wrong_decision is not None:
            counterpart = _find_counterpart(call, run, reference_run)
            faults.append(_build_fault(matcher, call, wrong_decision, counterpart))
    return faults


def _list_scalars(call: UnrolledCall) -> list[Any]:
    return [decision.scalar for decision in call.decisions]


def _find_counterpart(
    call: UnrolledCall, run: UnrolledRun, reference_run: UnrolledRun | None
) -> UnrolledCall | None:
    """Return the reference's call of the same name, or else the only one of the same op type."""
    if reference_run is None:
        return None

    def select_similar(calls: list[UnrolledCall]) -> list[UnrolledCall]:
        return [other for other in calls if other.node.op_type == call.node.op_type]

    candidates = select_similar(reference_run.calls)
    for candidate in candidates:
        if candidate.key == call.key:
            return candidate
    if len(candidates) == 1 and len(select_similar(run.calls)) == 1:
        return candidates[0]
    return None


def _has_other_iterations(call: UnrolledCall, counterpart: UnrolledCall) -> bool:
    """Decisions are comparable only if both loops have a trip count, or neither has."""
    scalars = _list_scalars(call)
    expected_scalars = _list_scalars(counterpart)
    has_inputs = [value is not None for value in call.node.inputs[:2]]
    if has_inputs != [value is not None for value in counterpart.node.inputs[:2]]:
        return False
    is_complete = not call.is_truncated and not counterpart.is_truncated
    if is_complete and len(scalars) == len(expected_scalars):
        return False  # two limits may differ, and neither be reached
    pairs = zip(scalars, expected_scalars, strict=False)
    return any(scalar != expected for scalar, expected in pairs)


def _has_other_condition(call: UnrolledCall, counterpart: UnrolledCall | None) -> bool:
    """Conditions are comparable only if the branches are in the same order on both sides."""
    if counterpart is None or _list_scalars(counterpart) == _list_scalars(call):
        return False
    return _list_op_types(call) == _list_op_types(counterpart)


def _list_op_types(call: UnrolledCall) -> dict[str, list[str]]:
    bodies = get_subgraphs(call.node)
    return {name: [node.op_type for node in body] for name, body in bodies.items()}


def _is_wrong(matcher: TensorMatcher, value: ir.Value) -> bool:
    return value in matcher.faulty_arrays or value not in matcher.matches


def _matches_other_branch(matcher: TensorMatcher, call: UnrolledCall) -> bool:
    """Return whether the reference has the outputs of the branch that `call` did not take."""
    if not any(_is_wrong(matcher, value) for value in call.outputs):
        return False
    runtime = matcher.program.runtime
    decision = call.decisions[0]
    try:
        arguments = matcher.cache.get_native_tensors(call.inputs)
        condition = np.full(np.shape(matcher.cache[decision.value]), not decision.scalar)
        arguments[call.inputs.index(decision.value)] = runtime.from_numpy(condition, decision.value)
        results = call.kernel(*arguments)
    except Exception:  # the other branch need not accept these inputs; runtimes raise any class
        return False
    for value, result in zip(call.outputs, results, strict=True):
        array = metrics.to_array(runtime.to_numpy(result))
        if not _is_wrong(matcher, value) or array is None or not metrics.is_informative(array):
            continue
        candidates = matcher.reference.find_nearest_tensors(array, MAX_SAME_VALUES_ERROR)
        if not all(_is_input(matcher, call, item.reference_tensor) for item in candidates):
            return True
    return False


def _is_input(matcher: TensorMatcher, call: UnrolledCall, tensor: ReferenceTensor) -> bool:
    """A branch may return one of its inputs, which the reference has on either path."""
    input_matches = filter(None, map(matcher.matches.get, call.inputs))
    return any(
        np.array_equal(item.reference_tensor.sample, tensor.sample) for item in input_matches
    )


def _find_wrong_decisions(matcher: TensorMatcher, call: UnrolledCall) -> Iterator[Decision]:
    """Yield the decisions that stay wrong once every faulty tensor is replaced."""
    for decision in call.decisions:
        if np.asarray(matcher.cache[decision.value]).item() != decision.scalar:
            yield decision


def _build_fault(
    matcher: TensorMatcher, call: UnrolledCall, decision: Decision, counterpart: UnrolledCall | None
) -> Fault:
    actual = np.asarray(matcher.cache[decision.value])
    op_name = str(call.node.name)
    nodes = matcher.build_slice(decision.value).nodes
    is_branch = counterpart is not None and not counterpart.is_loop and not call.is_loop
    if is_branch and counterpart is not None and _list_scalars(counterpart) == [actual.item()]:
        nodes = []
        cause = "its branches are swapped: the other one gives the reference's values"
    elif isinstance(decision.scalar, bool):
        cause = f"the condition of {op_name!r} is {actual.item()}, and the reference's path differs"
    else:
        cause = (
            f"the trip count of {op_name!r} is {actual.item()}, "
            f"where the reference has {decision.scalar}"
        )
    fault = diagnosis.make_fault(matcher.model, nodes, cause, str(decision.value.name))
    if not nodes:
        fault.ops = [op_name]
        fault.call_stack = call.frame_path.call_stack
        fault.iteration = call.frame_path.iteration
    fault.actual = actual
    fault.expected = np.full_like(actual, decision.scalar)
    fault.errors = metrics.measure_errors(fault.actual, fault.expected)
    return fault
