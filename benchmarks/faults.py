"""How often `gl.diff` reports exactly the injected faults, in models with anonymised names."""

import copy
import sys
from collections.abc import Iterator

import fault_injection
import numpy as np
import onnx
import onnxslim
import torch
from measurement import Row
from root_causes.harness import UNKNOWN_CAUSE

import graphlab as gl

# For each export and each type of reference.
SINGLE_FAULT_TRIAL_COUNT = 6
DOUBLE_FAULT_TRIAL_COUNT = 4
# A reported fault that spans more ops does not count as localised.
MAX_OPS_PER_FAULT = 16
ROUNDING_TOLERANCE = 5e-6

type Reference = gl.Model | torch.nn.Module | dict[str, np.ndarray]


def is_fault_observable(
    faulty_model: onnx.ModelProto, reference: onnx.ModelProto, x: np.ndarray
) -> bool:
    """Return whether `faulty_model` runs, and its output differs by more than rounding error."""
    try:
        (actual,) = gl.run(faulty_model, x).values()
        (expected,) = gl.run(reference, x).values()
    except gl.GraphlabError:
        return False
    if actual.shape != expected.shape:
        return False
    # The negated comparison counts a NaN as a difference.
    return not np.linalg.norm(actual - expected) <= ROUNDING_TOLERANCE * np.linalg.norm(expected)


def restore_ops(
    model: onnx.ModelProto, valid_model: onnx.ModelProto, op_names: list[str]
) -> onnx.ModelProto:
    """Return a copy of `model` in which the ops `op_names` are those of `valid_model`."""
    model = copy.deepcopy(model)
    for node, valid_node in zip(model.graph.node, valid_model.graph.node, strict=True):
        if node.name in op_names:
            node.CopyFrom(valid_node)
    return model


def dump_tensors(model: gl.Model, x: np.ndarray) -> dict[str, np.ndarray]:
    """Return the input and every op's result, under names that tell only their order."""
    stepper = gl.step(model, x).finish()
    arrays = [x]
    for node in model.graph:
        if node.op_type != "Constant":
            arrays += [stepper[value.name] for value in node.outputs if value.name]
    return {f"dump{index}": array for index, array in enumerate(arrays)}


def is_op_localized(op_name: str, diff: gl.Diff) -> bool:
    return any(
        op_name in fault.ops and len(fault.ops) <= MAX_OPS_PER_FAULT for fault in diff.faults
    )


def run_trial(
    valid_model: onnx.ModelProto,
    reference: Reference,
    x: np.ndarray,
    fault_count: int,
    rng: np.random.Generator,
) -> dict[str, bool]:
    """Inject `fault_count` observable faults into different ops, and score the diff.

    Each must show by itself too: an op that is right on correct inputs is no fault of its own.
    """
    model = valid_model
    fault_types_by_op = {}
    while len(fault_types_by_op) < fault_count:
        faulty_model, fault_type, op_name = fault_injection.inject_fault(model, rng)
        if op_name in fault_types_by_op or not is_fault_observable(faulty_model, model, x):
            continue
        single_fault_model = restore_ops(faulty_model, valid_model, list(fault_types_by_op))
        if not fault_types_by_op or is_fault_observable(single_fault_model, valid_model, x):
            model = faulty_model
            fault_types_by_op[op_name] = fault_type

    diff = gl.diff(model, reference, x)
    are_all_localized = all(is_op_localized(op_name, diff) for op_name in fault_types_by_op)
    if not are_all_localized or len(diff.faults) != fault_count:
        print("missed", fault_types_by_op, diff, file=sys.stderr)
        return {"found": False, "one op": False, "explained": False}
    return {
        "found": True,
        "one op": len(diff.faults[0].ops) == 1,
        "explained": all(not UNKNOWN_CAUSE.match(fault.cause) for fault in diff.faults),
    }


def export_variants(network: torch.nn.Module, example: torch.Tensor) -> list[onnx.ModelProto]:
    """Return the anonymised result of each exporter, before and after onnxslim."""
    exports = [fault_injection.export_network(network, example, dynamo) for dynamo in (True, False)]
    simplified = [onnxslim.slim(fault_injection.anonymize_model(model)) for model in exports]
    return [fault_injection.anonymize_model(model) for model in exports + simplified]


def format_fraction(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)}/{len(outcomes)}"


def measure_network(
    network: torch.nn.Module, example: torch.Tensor, rng: np.random.Generator
) -> Row:
    x = example.numpy()
    variants = export_variants(network, example)
    single_fault_trials = []
    double_fault_trials = []
    false_positives = []
    for index, valid_model in enumerate(variants):
        next_variant = gl.load(variants[(index + 1) % len(variants)])
        for reference in (network, next_variant, dump_tensors(next_variant, x)):
            false_positives.append(not gl.diff(valid_model, reference, x).ok)
            for _ in range(SINGLE_FAULT_TRIAL_COUNT):
                single_fault_trials.append(run_trial(valid_model, reference, x, 1, rng))
            for _ in range(DOUBLE_FAULT_TRIAL_COUNT):
                double_fault_trials.append(run_trial(valid_model, reference, x, 2, rng))

    row: Row = {}
    for metric in single_fault_trials[0]:
        row[f"singles {metric}"] = format_fraction([trial[metric] for trial in single_fault_trials])
    row["doubles found"] = format_fraction([trial["found"] for trial in double_fault_trials])
    row["false alarms"] = format_fraction(false_positives)
    return row


def generate_rows(seed: int = 2027) -> Iterator[Row]:
    for index, (name, network, example) in enumerate(fault_injection.generate_networks()):
        rng = np.random.default_rng(seed + index)
        yield {"network": name} | measure_network(network, example, rng)
