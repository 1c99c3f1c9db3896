"""A diff as text and tables, for the pages that have no kernel: reports and exported Explorers."""

import math
from dataclasses import dataclass

import numpy as np

from graphlab.comparison import Diff
from graphlab.comparison.fault import Fault
from graphlab.comparison.sample_results import SampleResult
from graphlab.comparison.sample_set import MAX_KEPT_SAMPLES
from graphlab.comparison.tolerances import SEVERITY

_MAX_ROWS = 100
_MIN_LISTED_SAMPLES = 5
"""With fewer flipped samples, those with the largest errors fill the list."""
_MAX_LISTED_ELEMENTS = 8


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


@dataclass
class SavedFault:
    ops: list[str]
    cause: str
    details: str


@dataclass
class SavedDiff:
    """The `diff` of docs/snapshot-format.md."""

    ok: bool
    headline: str
    subtitle: str
    lines: list[str]
    faults: list[SavedFault]
    tables: list[Table]
    coverage: list[str]


def convert_diff(diff: Diff) -> SavedDiff:
    tables = [
        _tabulate_samples(diff),
        _tabulate_decode_steps(diff),
        _tabulate_outputs(diff),
        _tabulate_test_cases(diff),
    ]
    return SavedDiff(
        diff.ok,
        diff.headline,
        diff.subtitle,
        diff.describe_result(),
        [_convert_fault(fault) for fault in diff.faults],
        [_limit_rows(table) for table in tables if table.rows],
        diff.describe_coverage(),
    )


def select_notable_samples(diff: Diff) -> list[SampleResult]:
    """Return the flipped samples, and others with a large error. The most changed is first."""
    results = sorted(diff.sample_results, key=SampleResult.compute_change, reverse=True)
    flipped_count = sum(result.is_flipped for result in results)
    return results[: min(max(flipped_count, _MIN_LISTED_SAMPLES), MAX_KEPT_SAMPLES)]


def describe_sample_selection(diff: Diff) -> str:
    """Return the title of the list of `select_notable_samples`."""
    results = select_notable_samples(diff)
    flipped_count = sum(result.is_flipped for result in diff.sample_results)
    if flipped_count > len(results):
        return f"Flipped samples ({len(results)} of {flipped_count:,})"
    return "Flipped samples" if flipped_count == len(results) else "Samples that changed most"


def format_class(value: object) -> str:
    """Format a label or a prediction briefly. Empty if it is None or has no short form."""
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        items = [format_class(item) for item in value[:_MAX_LISTED_ELEMENTS]]
        return " ".join(items) + (" …" if len(value) > len(items) else "")
    if isinstance(value, float):
        return f"{value:.3g}"
    return str(value) if isinstance(value, int | str) else ""


def format_number(number: float, digit_count: int = 2) -> str:
    return "" if math.isnan(number) else f"{number:.{digit_count}g}"


def _convert_fault(fault: Fault) -> SavedFault:
    details = [fault.kind, fault.describe_frame().strip(" ,"), f"seen with {fault.test_case}"]
    if math.isfinite(fault.errors.rel_l2):
        details.append(f"error at the op {format_number(fault.errors.rel_l2)}")
    cause = f"{fault.cause}. To fix it, {fault.remedy}" if fault.remedy else fault.cause
    return SavedFault(fault.ops, cause, " · ".join(filter(None, [*details, fault.source])))


def _tabulate_samples(diff: Diff) -> Table:
    results = select_notable_samples(diff)
    columns = {
        "Sample": [str(result.sample) for result in results],
        "Input": [result.input or "" for result in results],
        "Label": [format_class(result.label) for result in results],
        "Reference": [format_class(result.reference_score.prediction) for result in results],
        "Model": [format_class(result.score.prediction) for result in results],
        "Error": [format_number(result.rel_l2) for result in results],
    }
    if diff.score and not diff.score.is_percentage:
        columns["Score"] = [format_number(result.score.score, 5) for result in results]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table(describe_sample_selection(diff), list(columns), rows)


def _tabulate_decode_steps(diff: Diff) -> Table:
    rows = []
    for row in diff.decode_steps:
        token = row.text or format_class(row.token)
        reference_token = row.reference_text or format_class(row.reference_token)
        rows.append([str(row.step), reference_token, token, row.status, format_number(row.rel_l2)])
    return Table("Decode steps", ["Step", "Reference", "Model", "Status", "Error"], rows)


def _tabulate_outputs(diff: Diff) -> Table:
    rows = [
        [
            str(row.output or row.reference_output),
            row.status,
            format_number(row.rel_l2),
            row.test_case,
        ]
        for row, _ in diff.outputs.values()
    ]
    return Table("Outputs", ["Output", "Status", "Error", "Worst test case"], rows)


def _tabulate_test_cases(diff: Diff) -> Table:
    """The samples have a table of their own."""
    cases = diff.cases
    if diff.sample_results:
        cases = [case for case in cases if case.is_variant]
    rows = [
        [case.variation, case.status, format_number(case.rel_l2)]
        for case in sorted(cases, key=lambda case: -SEVERITY[case.status])
    ]
    title = "Variants of the first sample" if diff.sample_results else "Test cases"
    return Table(title, ["Inputs", "Status", "Error"], rows)


def _limit_rows(table: Table) -> Table:
    if len(table.rows) <= _MAX_ROWS:
        return table
    title = f"{table.title} ({_MAX_ROWS} of {len(table.rows):,})"
    return Table(title, table.columns, table.rows[:_MAX_ROWS])
