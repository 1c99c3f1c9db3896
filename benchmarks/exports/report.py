"""The tables of the benchmark: a row per case, then the totals per input mode."""

import sys
import textwrap
from collections.abc import Iterator, Sequence

from measurement import Row

from exports.cache import get_cache_directory, get_exported_files
from exports.case import select_definitions
from exports.evaluation import INPUT_MODES, DiffResult, run_diff
from exports.oracle import confirm_label

MAX_MESSAGE_LENGTH = 400


def format_status(result: DiffResult) -> str:
    return f"**{result.status}** (wrong)" if result.is_wrong else result.status


def summarize_results(results: Sequence[DiffResult], input_mode: str) -> Row:
    selected = [result for result in results if result.input_mode == input_mode]
    broken = [result for result in selected if result.definition.is_broken]
    correct = [result for result in selected if not result.definition.is_broken]
    undecided_names = [result.definition.name for result in broken if result.is_undecided]
    return {
        "inputs": input_mode,
        "broken passed": f"{sum(result.is_wrong for result in broken)}/{len(broken)}",
        "correct rejected": f"{sum(result.is_wrong for result in correct)}/{len(correct)}",
        "diff s": sum(result.seconds for result in selected),
        "broken with an error or inconclusive": ", ".join(undecided_names) or "none",
    }


def generate_rows(*patterns: str) -> Iterator[Row]:
    """Evaluate the cases that match `patterns`. Print wrong or undecided diffs to stderr."""
    results = []
    for definition in select_definitions(patterns):
        files = get_exported_files(definition, get_cache_directory())
        agrees_on_example = confirm_label(definition, files)
        row: Row = {
            "case": definition.name,
            "label": definition.label,
            "exporter": type(definition.build_case().exporter).__name__,
            "agrees on the example": "yes" if agrees_on_example else "no",
        }
        for input_mode in INPUT_MODES:
            result = run_diff(definition, files, input_mode)
            results.append(result)
            row[input_mode] = format_status(result)
            row[f"{input_mode} s"] = result.seconds
            if result.is_wrong or result.is_undecided:
                message = textwrap.shorten(result.message, MAX_MESSAGE_LENGTH)
                print(f"{definition.name}, {input_mode}: {message}", file=sys.stderr)
        yield row
    for input_mode in INPUT_MODES:
        yield summarize_results(results, input_mode)
