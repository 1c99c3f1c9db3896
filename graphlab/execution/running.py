"""`gl.run`."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.execution.input_search import run_on_generated_inputs
from graphlab.execution.loading import load
from graphlab.execution.program import Program, ValueStore
from graphlab.model import GraphRuntime, Model, OpRuntime, Recording
from graphlab.model.arrays import to_host
from graphlab.model.sources import Dims, Inputs, ModelSource

_RECORDED_RUN_NUMBER = 2
"""Recording costs time, so it waits until the same input shapes have come twice in a row."""


class _PreviousRun(NamedTuple):
    input_signature: Hashable = None
    repeat_count: int = 0
    """The consecutive runs with this signature."""
    recording: Recording | None = None


def run(
    model: ModelSource, inputs: Inputs | None = None, *, dims: Dims | None = None
) -> dict[str, Any]:
    """Run a model: op by op, unless its runtime runs only full graphs.

    Args:
        model: Anything that `gl.load` opens.
        inputs: By default, those that the model was loaded with, or else generated ones.
        dims: Sizes for generated inputs, such as {"batch": 2}.

    Returns:
        Each output by name: an array, or a list or dict for a sequence or a map.

    Raises:
        GraphlabError: The inputs do not fit the model, or an op fails.
    """
    loaded_model = load(model, inputs, dims=dims)
    if loaded_model.example_inputs is not None:
        return compute_outputs(loaded_model, loaded_model.example_inputs)
    _, outputs = run_on_generated_inputs(
        loaded_model, lambda feeds: compute_outputs(loaded_model, feeds)
    )
    return outputs


def compute_outputs(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs of `model` by name, for `feeds` that are already bound."""
    return {name: to_host(data) for name, data in compute_device_outputs(model, feeds).items()}


def compute_device_outputs(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Like `compute_outputs`, but a large output stays on its device, as a `DeviceArray`."""
    runtime = model.runtime
    if isinstance(runtime, GraphRuntime) and not isinstance(runtime, OpRuntime):
        return _run_full_graph(model, runtime, feeds)
    return _run_op_by_op(runtime.get_optimized_model(model), feeds)


def _run_full_graph(
    model: Model, runtime: GraphRuntime, feeds: Mapping[str, Any]
) -> dict[str, Any]:
    model.require_valid()
    with runtime.open_session(model) as session:
        outputs = session.run_graph(feeds)
    names = [str(value.name) for value in model.graph.outputs]
    return dict(zip(names, outputs, strict=True))


def _run_op_by_op(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Repeated runs with the same input shapes replay a recording, if the runtime makes one."""
    program = Program.from_model(model)
    values = ValueStore(program, feeds)
    signature = _get_input_signature(feeds)
    # It leaves the cache while in use, so that two threads never share a recording.
    previous_run = model.cache.pop("previous run", _PreviousRun())
    if previous_run.input_signature != signature:
        previous_run = _PreviousRun()
    repeat_count = previous_run.repeat_count + 1
    recording = previous_run.recording
    if recording is None or not _try_replay(recording, feeds, values):
        recording = None
        if repeat_count == _RECORDED_RUN_NUMBER:
            recording = program.runtime.start_recording(feeds)
        recording = _execute_and_record(program, values, recording)
    outputs = {}
    for name, value in program.outputs.items():
        # An output may be a view of a weight or of a reused buffer, so the caller gets a copy.
        outputs[name] = copy.deepcopy(program.runtime.to_array(values[value]))
    model.cache["previous run"] = _PreviousRun(signature, repeat_count, recording)
    return outputs


def _execute_and_record(
    program: Program, values: ValueStore, recording: Recording | None
) -> Recording | None:
    """Run every instruction. Returns `recording` if it accepted them all."""
    instructions = iterate_with_progress(program.compute_instructions, "Running")
    for instruction in program.execute_instructions(values, instructions, free=True):
        if recording is None:
            continue
        node = instruction.node
        if not recording.record_op(node, instruction.kernel, values, instruction.values_to_free):
            recording = None
    return recording


def _try_replay(
    recording: Recording, feeds: Mapping[str, Any], values: dict[ir.Value, Any]
) -> bool:
    try:
        values.update(recording.replay_run(feeds))
    except Exception:  # a shape depends on the data, or an op fails; the op-by-op run reports it
        return False
    return True


def _get_input_signature(feeds: Mapping[str, Any]) -> Hashable:
    return tuple(
        (name, getattr(data, "shape", None), getattr(data, "dtype", None))
        for name, data in feeds.items()
    )
