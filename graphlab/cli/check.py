"""`graphlab check`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import graphlab as gl
from graphlab.cli.arguments import create_parser, load_model, parse_list
from graphlab.cli.results import EXIT_FAILURE, EXIT_SUCCESS, report_errors_as_json, save_result

_EPILOG = (
    "Exit status: 0 if no finding is a failure, 1 if one is or --fix is unverified, 2 on an error."
)


def run_command(arguments: list[str]) -> int:
    parser = create_parser("graphlab check", "Say why a model will not convert.", _EPILOG)
    parser.add_argument(
        "target", nargs="?", help="such as onnxruntime, openvino, tensorrt, ncnn, c or qnnpack"
    )
    parser.add_argument("--target", dest="target_option", metavar="NAME", help="the same")
    parser.add_argument("--ops", type=parse_list, metavar="A,B", help="the ops of a custom target")
    bounds = ("OLDEST", "NEWEST")
    parser.add_argument("--opsets", type=int, nargs=2, metavar=bounds, help="and its opsets")
    fix_help = "apply the fixes, save there, and report what is left"
    parser.add_argument("--fix", type=Path, metavar="OUTPUT", help=fix_help)
    verify_help = "do not verify the file that --fix saves"
    parser.add_argument("--no-verify", action="store_true", help=verify_help)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(arguments)
    target = options.target or options.target_option
    if options.ops or options.opsets:
        if target:
            parser.error("give a target's name, or --ops and --opsets, but not both")
        target = {"ops": options.ops, "opsets": options.opsets}
    save_status = EXIT_SUCCESS
    with report_errors_as_json(options.json):
        report = gl.check(load_model(options), target)
        if options.fix:
            history = report.fix(verify=False)
            with contextlib.redirect_stdout(sys.stderr):
                print(report)  # the fixes' labels say which sizes were chosen
                save_status = save_result(history, options.fix, options.no_verify)
            report = gl.check(history.model, report.target)
    print(json.dumps(_serialize_report(report), indent=2) if options.json else report)
    return save_status if report.ok else EXIT_FAILURE


def _serialize_report(report: gl.Report) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "ok": report.ok,
        "target": str(report.target) if report.target else None,
        "findings": [_serialize_finding(finding) for finding in report.findings],
    }
    if report.coverage is not None:
        summary["coverage"] = json.loads(report.coverage.to_json(orient="index"))
    return summary


def _serialize_finding(finding: gl.Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "stage": finding.stage,
        "ops": finding.ops,
        "message": finding.message,
        "fix": finding.fix.label if finding.fix else None,
    }
