"""`graphlab diff`."""

import argparse
import json
from pathlib import Path
from typing import Any

import graphlab as gl
from graphlab.cli.arguments import (
    add_decode_options,
    create_parser,
    parse_source,
)
from graphlab.cli.fix_option import add_fix_option, check_fix_option, save_fixed_model
from graphlab.cli.results import (
    EXIT_ERROR,
    EXIT_FAILURE,
    EXIT_SUCCESS,
    report_errors_as_json,
)
from graphlab.cli.sample_options import add_sample_options, read_sample_options

_EPILOG = (
    "Exit status: 0 if the result is ok, no worse than --baseline or saved as a baseline, "
    "1 on a mismatch, too large a loss or a regression, 2 if inconclusive or on an error. "
    "With --fix, it is that of the fixed file."
)
_MAX_SAVED_FAULTS = 10
"""As many as the summary lists. One wrong kernel may be a fault in each layer."""


def run_command(arguments: list[str]) -> int:
    description = "Find the ops at which a model differs from a reference."
    parser = create_parser("graphlab diff", description, _EPILOG)
    reference_help = "a model, or a directory or .npz of dumped tensors"
    parser.add_argument("reference", nargs="?", type=parse_source, help=reference_help)
    tolerance_help = "the relative error that one op may add; measured by default"
    parser.add_argument("--tolerance", type=float, help=tolerance_help)
    output_tolerance_help = "the output error up to which a lossy result is ok; 0.1"
    parser.add_argument("--output-tolerance", type=float, help=output_tolerance_help)
    vary_help = "do not try other sizes, masks, flags and values"
    parser.add_argument("--no-vary-inputs", action="store_true", help=vary_help)
    add_sample_options(parser)
    baseline_help = "fail only on a new fault or a worse score than this file has"
    parser.add_argument("--baseline", type=Path, metavar="FILE", help=baseline_help)
    save_help = "accept the result, and store it in this .json file"
    parser.add_argument("--save-baseline", type=Path, metavar="FILE", help=save_help)
    parser.add_argument("--report", type=Path, metavar="FILE", help="write this .html page")
    faults_help = "save a minimal model for each fault, in DIR/1, DIR/2 and so on"
    parser.add_argument("--save-faults", type=Path, metavar="DIR", help=faults_help)
    add_fix_option(parser)
    _add_runtime_options(parser)
    add_decode_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(arguments)
    _check_runtime_options(parser, options)
    check_fix_option(parser, options)
    with report_errors_as_json(options.json):
        if options.baseline:
            _check_baseline(options.baseline)
        diff = gl.diff(
            *_resolve_sides(options),
            options.inputs,
            tolerance=options.tolerance,
            output_tolerance=options.output_tolerance,
            vary_inputs=not options.no_vary_inputs,
            decode_steps=options.decode_steps,
            state_bindings=dict(options.state_binding) or None,
            max_drop=options.max_drop,
            **read_sample_options(options),
        )
        if not options.json:
            print(diff)
        if options.report:
            diff.save_report(options.report)
        if options.save_faults:
            for number, fault in enumerate(diff.faults[:_MAX_SAVED_FAULTS], start=1):
                fault.save(options.save_faults / str(number))
        summary = diff.to_dict() | _apply_baseline_options(diff, options)
        if options.fix:
            result = save_fixed_model(diff, options.fix)
            json_text = json.dumps(summary | {"fix": result.summary}, indent=2)
            print(json_text if options.json else "\n".join(["", *result.lines]))
            return result.exit_status
    if options.json:
        print(json.dumps(summary, indent=2))
    if diff.status == "inconclusive":
        return EXIT_ERROR
    return EXIT_SUCCESS if summary["ok"] else EXIT_FAILURE


def _add_runtime_options(parser: argparse.ArgumentParser) -> None:
    command_help = (
        'run the model with "COMMAND {model} {inputs} {outputs}", which reads and writes .npz '
        "files; the reference is then by default the model itself"
    )
    parser.add_argument("--runtime-command", metavar="COMMAND", help=command_help)
    timeout_help = "the limit for one call of that command; 600"
    parser.add_argument("--runtime-timeout", type=float, metavar="SECONDS", help=timeout_help)
    precision_help = "such as float32, float16 or int8; inferred by default"
    parser.add_argument("--runtime-precision", metavar="TYPE", help=precision_help)


def _check_runtime_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.runtime_command is not None:
        return
    if options.reference is None:
        parser.error("give a reference, or --runtime-command")
    if options.runtime_timeout is not None or options.runtime_precision is not None:
        parser.error("--runtime-timeout and --runtime-precision need --runtime-command")


def _resolve_sides(options: argparse.Namespace) -> tuple[Any, Any]:
    """Return the model, on the runtime command if there is one, and the reference."""
    from graphlab.execution.runtime_command import CommandRunner

    reference = None
    if options.reference is not None:
        reference = _resolve_diff_source(options.reference, options)
    if options.runtime_command is None:
        return _resolve_diff_source(options.model, options), reference
    runner = CommandRunner(options.runtime_command)
    model = gl.load(options.model, trusted=options.trusted)
    black_box = model.on(
        runner, timeout_seconds=options.runtime_timeout, precision=options.runtime_precision
    )
    return black_box, model if reference is None else reference


def _check_baseline(path: Path) -> None:
    """Report an unreadable baseline now, and not after the comparison."""
    from graphlab.comparison.baseline import read_baseline

    read_baseline(path)


def _apply_baseline_options(diff: gl.Diff, options: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of the summary that a baseline decides. A regression is never saved."""
    from graphlab.comparison.regressions import find_regressions

    fields: dict[str, Any] = {}
    lines = []
    if options.baseline:
        regressions = find_regressions(diff, options.baseline)
        fields = {"ok": not regressions, "regressions": regressions}
        lines = [f"No worse than the baseline {options.baseline}"]
        if regressions:
            lines = [f"Worse than the baseline {options.baseline}:", *regressions]
    if options.save_baseline and fields.get("ok", True):
        diff.save_baseline(options.save_baseline)
        fields["ok"] = True
        lines.append(f"Saved the baseline {options.save_baseline}")
    if lines and not options.json:
        print("", *lines, sep="\n")
    return fields


def _resolve_diff_source(source: Path | str, options: argparse.Namespace) -> Any:
    """`gl.diff` has no `trusted` option, so a trusted model is loaded first."""
    from graphlab.comparison.opening import open_trusted_source
    from graphlab.comparison.reference import is_dump

    if not options.trusted or is_dump(source):
        return source
    return open_trusted_source(source, options.inputs)
