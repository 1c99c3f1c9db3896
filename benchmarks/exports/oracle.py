"""Confirms the label of a case on native runtimes, without graphlab."""

import math

import numpy as np
import torch

from exports.cache import ExportedFiles, suppress_warnings
from exports.case import Case, CaseDefinition, Outputs
from exports.exporters import Inputs, get_parameter_names
from exports.runtimes import ExecutionError, make_file_runner, make_module_runner

RELATIVE_TOLERANCE = 1e-4
LOSSY_RELATIVE_L2_TOLERANCE = 0.04
# An error ratio is an error divided by its tolerance. No case may lie between these limits, where
# its label would be ambiguous.
MAX_CORRECT_ERROR_RATIO = 1
MIN_BROKEN_ERROR_RATIO = 5


class LabelError(AssertionError):
    """The native runtime contradicts the label of a case."""


def compute_array_error_ratio(actual: np.ndarray, expected: np.ndarray, case: Case) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    is_finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), is_finite):
        return math.inf
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    finite_expected = expected[is_finite].astype(np.float64)
    error = np.abs(actual[is_finite] - finite_expected)
    if case.is_lossy:
        tolerance = case.absolute_tolerance + LOSSY_RELATIVE_L2_TOLERANCE * np.linalg.norm(
            finite_expected
        )
        return float(np.linalg.norm(error) / tolerance)
    tolerances = case.absolute_tolerance + RELATIVE_TOLERANCE * np.abs(finite_expected)
    return float(np.max(error / tolerances, initial=0))


def compute_error_ratio(actual: Outputs, expected: Outputs, case: Case) -> float:
    if len(actual) != len(expected):
        return math.inf
    return max(
        compute_array_error_ratio(*pair, case) for pair in zip(actual, expected, strict=True)
    )


def derive_value_probes(case: Case) -> list[Inputs]:
    """Return the example with zero, negative and rescaled floats, as probes of a correct case."""
    transforms = [torch.zeros_like, lambda tensor: -tensor.abs()]
    if not case.is_lossy:
        # A calibrated range is only valid for data of the calibration's scale.
        transforms += [lambda tensor: tensor * 1e-3, lambda tensor: tensor * 10]
    probes = []
    for transform in transforms:
        probe = [transform(x) if x.is_floating_point() else x for x in case.example]
        probes.append(tuple(probe))
    return probes


def measure_error_ratios(definition: CaseDefinition, files: ExportedFiles) -> list[float]:
    """Return the error ratio of the example, then of each probe. State persists between calls."""
    case = definition.build_case()
    input_names = getattr(case.exporter, "input_names", None) or get_parameter_names(
        case.module, case.example
    )
    run_model = make_file_runner(files.model_path, input_names)
    if files.reference_path is None:
        run_reference = make_module_runner(case.module)
    else:
        run_reference = make_file_runner(files.reference_path, input_names)
    probes = [case.example, *case.probes]
    if not definition.is_broken:
        probes += derive_value_probes(case)
    ratios = []
    for probe in probes:
        expected = run_reference(probe)
        try:
            actual = run_model(probe)
        except ExecutionError:
            if probe is case.example:
                # A file that fails on its own example is a mistake in the case, not a silent fault.
                raise
            ratios.append(math.inf)
            continue
        if case.canonicalize_outputs is not None:
            actual = case.canonicalize_outputs(probe, actual)
            expected = case.canonicalize_outputs(probe, expected)
        ratios.append(compute_error_ratio(actual, expected, case))
    return ratios


def confirm_label(definition: CaseDefinition, files: ExportedFiles) -> bool:
    """Raise LabelError if the label is wrong. Return whether the outputs agree on the example."""
    with suppress_warnings():
        ratios = measure_error_ratios(definition, files)
    if definition.is_broken:
        is_confirmed = max(ratios) >= MIN_BROKEN_ERROR_RATIO
    else:
        is_confirmed = max(ratios) <= MAX_CORRECT_ERROR_RATIO
    if not is_confirmed:
        formatted_ratios = ", ".join(f"{ratio:.3g}" for ratio in ratios)
        raise LabelError(
            f"{definition.name} is labelled {definition.label}, "
            f"but has error ratios {formatted_ratios}."
        )
    return ratios[0] <= MAX_CORRECT_ERROR_RATIO
