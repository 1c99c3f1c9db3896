"""An accepted result of a diff, as a file. docs/baseline-format.md defines the format."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from graphlab.comparison import metrics
from graphlab.comparison.fault import Fault
from graphlab.comparison.sample_results import Score
from graphlab.comparison.tolerances import INCONCLUSIVE, SKIPPED
from graphlab.errors import GraphlabError
from graphlab.system.atomic_files import write_atomically

if TYPE_CHECKING:
    from graphlab.comparison.result import Diff

FORMAT_NAME = "graphlab-baseline"
VERSION = 1
_SIGNIFICANT_DIGITS = 7
_MAX_STORED_OPS = 20
_REMEDY = "Write it with diff.save_baseline, or with graphlab diff --save-baseline."


class StoredFault(msgspec.Struct):
    kind: str
    cause: str
    ops: list[str]
    reference: str
    rel_l2: float | None
    signature: tuple[int, float, float] | None
    """The size, the mean magnitude and the RMS of the reference's tensor. No name changes them."""


class StoredScore(msgspec.Struct):
    metric: str
    metric_digest: str | None
    value: float | None
    reference_value: float | None
    interval_width: float | None
    """That of the drop's confidence interval."""


class StoredOutput(msgspec.Struct):
    reference_output: str
    status: str
    rel_l2: float | None


class _Header(msgspec.Struct):
    format: str
    version: int


class Baseline(_Header):
    model: str
    reference: str
    status: str
    sample_count: int
    input_digest: str | None
    score: StoredScore | None
    outputs: list[StoredOutput]
    faults: list[StoredFault]


def create_baseline(diff: Diff) -> Baseline:
    """Return what a baseline stores of `diff`."""
    outputs = [
        StoredOutput(row.reference_output, row.status, _round_number(row.rel_l2))
        for row, _ in diff.outputs.values()
        if row.reference_output is not None and row.status != SKIPPED
    ]
    return Baseline(
        FORMAT_NAME,
        VERSION,
        diff.model_name,
        diff.reference_name,
        diff.status,
        diff.samples,
        diff.input_digest,
        None if diff.score is None else _convert_score(diff.score),
        outputs,
        [convert_fault(fault) for fault in diff.faults],
    )


def convert_fault(fault: Fault) -> StoredFault:
    return StoredFault(
        fault.kind,
        fault.cause,
        fault.ops[-_MAX_STORED_OPS:],
        fault.reference,
        _round_number(fault.errors.rel_l2),
        _compute_signature(fault.expected),
    )


def write_baseline(diff: Diff, path: Path) -> None:
    """Raises GraphlabError if `diff` is inconclusive, or `path` cannot be written."""
    if path.suffix.lower() != ".json":
        raise GraphlabError(f"Cannot save a baseline as {path.name!r}. Use the suffix .json.")
    if diff.status == INCONCLUSIVE:
        raise GraphlabError(f"An inconclusive result cannot be a baseline: {diff.reason}.")
    content = msgspec.json.format(msgspec.json.encode(create_baseline(diff)))
    with write_atomically(path) as file:
        file.write(content + b"\n")


def read_baseline(path: Path) -> Baseline:
    """Raises GraphlabError unless `path` is a baseline of a known version."""
    try:
        content = path.read_text("utf-8-sig")
        header = msgspec.json.decode(content, type=_Header)
        if header.format != FORMAT_NAME:
            raise GraphlabError(f"{path} is not a baseline, but {header.format!r}. {_REMEDY}")
        if header.version > VERSION:
            raise GraphlabError(
                f"{path} is a baseline of version {header.version}, and this graphlab reads up to "
                f"version {VERSION}. Update graphlab."
            )
        return msgspec.json.decode(content, type=Baseline)
    except OSError as error:
        raise GraphlabError(
            f"Cannot read the baseline {path}: {error.strerror}. {_REMEDY}"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise GraphlabError(f"{path} is not a valid baseline: {error}. {_REMEDY}") from None


def _convert_score(score: Score) -> StoredScore:
    return StoredScore(
        score.metric,
        score.metric_digest,
        _replace_non_finite(score.model.value),
        _replace_non_finite(score.reference.value),
        _round_number(score.drop.high - score.drop.low),
    )


def _compute_signature(expected: np.ndarray) -> tuple[int, float, float] | None:
    """Return None for a tensor that many others may equal, such as a shape or a mask."""
    if not metrics.is_informative(expected):
        return None
    magnitudes = np.abs(metrics.to_flat_float64(expected))
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    with np.errstate(over="ignore"):
        mean = _round_number(float(magnitudes.mean()))
        rms = _round_number(math.sqrt(np.square(magnitudes).mean()))
    return None if mean is None or rms is None else (expected.size, mean, rms)


def _round_number(number: float) -> float | None:
    """The last digits differ between machines, and would clutter the file's history."""
    return _replace_non_finite(float(f"{number:.{_SIGNIFICANT_DIGITS}g}"))


def _replace_non_finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
