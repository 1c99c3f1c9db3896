"""Compare later calls, in which a side that keeps state differs from one that has dropped it."""

import re

import onnx_ir as ir

from graphlab.comparison import diagnosis, tolerances
from graphlab.comparison.cases import CaseContext, ComparisonCase
from graphlab.comparison.module_subject import ModuleSubject
from graphlab.comparison.result import Diff
from graphlab.comparison.subjects import Subject
from graphlab.comparison.tolerances import LOSSY, MISMATCH
from graphlab.errors import GraphlabError, format_names
from graphlab.execution.input_roles import infer_roles
from graphlab.execution.inputs import Feeds
from graphlab.execution.resizing import make_perturbed_copy
from graphlab.model import Model
from graphlab.model.cache_names import parse_cache_name
from graphlab.model.graph import find_ancestors
from graphlab.model.traits import Category

CALL_COUNT = 4
"""A running maximum shows only on other inputs, and a delay line only after several calls."""
_MAX_LISTED_NAMES = 4
_UNNAMED_TENSOR = re.compile(r"constant(_\d+)?")
"""A recorded tensor that is no attribute of the module."""
_OVERWRITING_FUNCTIONS = ("overwrite", "fill")


def compare_later_calls(context: CaseContext, feeds: Feeds) -> Diff | None:
    """Compare the outputs of repeated calls. Returns None if neither side can keep state."""
    binding = context.binding
    reference = binding.reference
    assert isinstance(reference, Subject)
    model_state = binding.model.find_state()
    reference_state = reference.find_state()
    has_state = bool(model_state or reference_state)
    # A module may keep state that `find_state` cannot see, as in a closure.
    has_module = any(isinstance(subject, ModuleSubject) for subject in binding.subjects)
    if context.has_random_ops or not (has_module or has_state):
        return None
    diff = _compare_last_call(context, reference, "a second call", [feeds, feeds])
    if has_state and diff.status != MISMATCH:
        calls = _generate_distinct_calls(binding.interface_model, feeds)
        case_name = f"call {CALL_COUNT}, on other inputs"
        later_diff = _compare_last_call(context, reference, case_name, calls)
        if later_diff.status == MISMATCH:
            diff = later_diff
    max_loss = tolerances.MAX_LOSS_GROWTH * context.explained_loss
    if has_state and diff.status == LOSSY and diff.output_error > max_loss:
        reason = "the loss grows from call to call"
        diff.cases[0] = diff.cases[0]._replace(status=MISMATCH, reason=reason)
    if diff.status == MISMATCH:
        cause = (
            f"the state differs: the model {_describe_state(model_state)}, "
            f"and the reference {_describe_state(reference_state)}"
        )
        fault = diagnosis.make_fault(binding.interface_model, [], cause)
        fault.test_case = diff.cases[0].variation
        fault.inputs = binding.model.bind_feeds(feeds)
        diff.faults.append(fault)
    return diff


def describe_unshared_state(model: Model, reference: Model) -> str | None:
    """Return a message if only one side's outputs depend on state. A few calls may not show it."""
    model_state = _find_live_state(model)
    reference_state = _find_live_state(reference)
    if bool(model_state) == bool(reference_state):
        return None
    role = "model" if model_state else "reference"
    names = format_names(model_state or reference_state, _MAX_LISTED_NAMES)
    return f"only the {role} keeps state from call to call: {names}"


def _generate_distinct_calls(interface_model: Model, feeds: Feeds) -> list[Feeds]:
    roles = infer_roles(interface_model, feeds)
    calls = []
    for index in range(CALL_COUNT):
        calls.append(
            {name: make_perturbed_copy(data, roles[name], index) for name, data in feeds.items()}
        )
    return calls


def _compare_last_call(
    context: CaseContext, reference: Subject, case_name: str, calls: list[Feeds]
) -> Diff:
    case = ComparisonCase(case_name, calls[-1], expected=None, is_variant=True)
    try:
        case.expected = reference.run_calls(calls)
        actual = context.binding.model.run_calls(calls)
    except GraphlabError as error:
        return context.make_skipped_diff(case, error)
    comparison = context.compare_outputs(case, actual, is_baseline=False)
    return context.make_diff(case, [row for row in comparison.rows if row.reference_output])


def _describe_state(state_names: list[str]) -> str:
    if not state_names:
        return "keeps no state"
    return f"updates {format_names(state_names, _MAX_LISTED_NAMES)} in each call"


def _find_live_state(model: Model) -> list[str]:
    """Return the names of the state tensors on which the outputs depend."""
    state_names = model.runtime.find_state()
    if any(parse_cache_name(str(value.name)) for value in model.graph.outputs):
        # The cache object is built for each call, and a recording sees its counters as constants.
        state_names = [name for name in state_names if not _UNNAMED_TENSOR.fullmatch(name)]
    if not state_names:
        return []
    live_nodes = find_ancestors(model.graph.outputs, lambda value: False)
    live_names = []
    for name in dict.fromkeys(state_names):
        value = model.graph.initializers.get(name)
        if value is None:
            continue
        live_uses = [(node, index) for node, index in value.uses() if node in live_nodes]
        if any(_is_state_read(model, node, index) for node, index in live_uses):
            live_names.append(name)
    return live_names


def _is_state_read(model: Model, node: ir.Node, index: int) -> bool:
    """Return whether the output of `node` depends on the state that is its input `index`."""
    traits = model.dialect.get_traits(node)
    if traits.category is Category.NORMALIZATION:
        return False  # in training mode, it updates its statistics but does not use them
    is_overwritten = index == 0 and traits.function in _OVERWRITING_FUNCTIONS
    return not is_overwritten
