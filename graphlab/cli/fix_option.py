"""`graphlab diff --fix OUT`."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import graphlab as gl
from graphlab.cli.results import EXIT_ERROR, EXIT_FAILURE, EXIT_SUCCESS
from graphlab.display import format_count
from graphlab.system.paths import expand_path


class FixResult(NamedTuple):
    exit_status: int
    lines: list[str]
    summary: dict[str, Any]
    """The value of "fix" in the JSON output."""


def add_fix_option(parser: argparse.ArgumentParser) -> None:
    fix_help = "apply each fault's fix, save the model as OUT, and compare that with the reference"
    parser.add_argument("--fix", type=Path, metavar="OUT", help=fix_help)


def check_fix_option(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Exit with a usage error now, and not after the comparison."""
    if options.fix is None:
        return
    if options.baseline or options.save_baseline or options.runtime_command:
        parser.error("--fix cannot be used with --baseline, --save-baseline or --runtime-command")
    output_path = expand_path(options.fix)
    reference_path = Path(options.reference).expanduser()
    if output_path.exists() and reference_path.exists() and output_path.samefile(reference_path):
        parser.error(f"--fix {options.fix} would replace the reference. Choose another path")


def save_fixed_model(diff: gl.Diff, output_path: Path) -> FixResult:
    """Fix the faults of `diff`. A model that is not ok, and that no fix changes, is not saved."""
    history = diff.apply_fixes()
    is_saved = diff.ok or bool(history.steps)
    verification = history.save(output_path) if is_saved else history.verification
    final_diff = verification.diff
    lines = [f"Applied {format_count(len(history.steps), 'edit')}"]
    if not is_saved:
        lines = [f"No fix applies, so {output_path} was not written"]
    elif verification.faults and final_diff is not None:
        count = len(verification.faults)
        lines.append(f"Unverified, with {format_count(count, 'remaining fault')}:")
        lines += [f"{number}. {item!r}" for number, item in enumerate(final_diff.findings, 1)]
    else:
        lines.append(repr(verification))
    if is_saved:
        lines.append(f"Saved {output_path}")

    exit_status = EXIT_SUCCESS if verification.verified else EXIT_FAILURE
    if not verification.verified and (final_diff is None or final_diff.status == "inconclusive"):
        exit_status = EXIT_ERROR
    summary = {
        "path": str(output_path) if is_saved else None,
        "fix_count": len(history.steps),
        "verified": verification.verified,
        "reason": verification.reason,
        "diff": None if final_diff is None else final_diff.to_dict(),
    }
    return FixResult(exit_status, lines, summary)
