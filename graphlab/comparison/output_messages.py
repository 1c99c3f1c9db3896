"""Format the reason why an output is a mismatch."""

import numpy as np

from graphlab.comparison import metrics, tolerances
from graphlab.comparison.output_error import OutputError, SliceError
from graphlab.comparison.output_pairing import MisplacedOutput, OutputPair, Outputs


def describe_output_error(pair: OutputPair, error: OutputError) -> str:
    """Describe an `error` that is more than rounding."""
    subject = f"output {pair.name!r}"
    if not error.is_finite:
        return _describe_non_finite_error(subject, error)
    if error.is_discrete or not error.groupings:
        wrong_count = np.count_nonzero(error.actual != error.expected)
        return f"{subject} differs in {wrong_count:,} of {error.expected.size:,} elements"
    worst_slice = error.find_worst_slice()
    outlier_error = tolerances.CORRUPTED_SLICE_ERROR_RATIO * error.errors.rel_l2
    if worst_slice and worst_slice.rel_l2 > outlier_error:
        return (
            f"{subject} has a relative error of {worst_slice.rel_l2:.2g} at "
            f"{_format_slice(worst_slice)}, which is more than rounding"
        )
    return f"the error of {subject} is more than rounding"


def describe_corrupted_slice(pair: OutputPair, corrupted_slice: SliceError) -> str:
    return (
        f"in output {pair.name!r}, {_format_slice(corrupted_slice)} has a relative error of "
        f"{corrupted_slice.rel_l2:.2g}, which the rest of the output hides"
    )


def describe_misplaced_output(
    pair: OutputPair, misplaced_output: MisplacedOutput, expected: Outputs
) -> str:
    source_pair = misplaced_output.pair
    if misplaced_output.is_duplicate:
        return f"output {pair.name!r} duplicates output {source_pair.name!r}"
    reference_key = expected.get_key(str(source_pair.reference_name))
    return f"the outputs are swapped: {pair.name!r} holds the reference's {reference_key!r}"


def _describe_non_finite_error(subject: str, error: OutputError) -> str:
    actual = metrics.to_flat_float64(error.actual)
    is_expected_finite = np.isfinite(metrics.to_flat_float64(error.expected))
    for label, is_special in (("NaN", np.isnan), ("Inf", np.isinf)):
        if count := np.count_nonzero(is_special(actual) & is_expected_finite):
            return (
                f"{subject} has {label} in {count:,} of {error.expected.size:,} elements "
                "where the reference is finite"
            )
    return f"the reference has NaN or Inf where {subject} has another value"


def _format_slice(slice_error: SliceError) -> str:
    return f"index {slice_error.position} of axis {slice_error.axis}"
