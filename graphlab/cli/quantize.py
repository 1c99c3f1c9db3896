"""`graphlab quantize`."""

import argparse
import json
from pathlib import Path
from typing import Any

import graphlab as gl
from graphlab.cli.arguments import (
    add_output_path,
    create_parser,
    get_default_output,
    load_model,
    parse_list,
)
from graphlab.cli.results import (
    EXIT_FAILURE,
    EXIT_INTERRUPTED,
    EXIT_SUCCESS,
    report_errors_as_json,
)
from graphlab.cli.sample_options import add_sample_options, read_sample_options
from graphlab.system.paths import expand_path

_EPILOG = (
    "Ctrl+C ends the search, and saves the best model so far. Exit status: 0 if the budget is met, "
    "1 if the saved model does not meet it, 2 if nothing is saved, 130 after Ctrl+C."
)


def run_command(arguments: list[str]) -> int:
    options = _create_parser().parse_args(arguments)
    with report_errors_as_json(options.json):
        output_path = options.output or options.output_option
        output_path = output_path or get_default_output(options.model, ".int8.onnx")
        _check_output_path(output_path)
        result = _tune_model(options)
        result.model.save(output_path)
    if options.json:
        print(json.dumps(_describe_result(result, output_path)))
    else:
        table = result.trials.drop(columns="reason")
        print(table.to_string(float_format="{:.4g}".format, na_rep="", index=False))
        print("", result, f"Saved {output_path}", sep="\n")
    if result.is_interrupted:
        return EXIT_INTERRUPTED
    return EXIT_SUCCESS if result.ok else EXIT_FAILURE


def _create_parser() -> argparse.ArgumentParser:
    description = "Find the smallest 8-bit model within an accuracy budget, and save it as ONNX."
    parser = create_parser("graphlab quantize", description, _EPILOG)
    add_output_path(parser, "MODEL.int8.onnx")
    add_sample_options(parser)
    forms_help = "those of qdq, operator, dynamic and weights that the result may have"
    parser.add_argument("--forms", type=parse_list, metavar="A,B", help=forms_help)
    keep_help = (
        "an op, an op type or a scope such as '*/ffn/lin2' to keep in float; may be repeated"
    )
    parser.add_argument("--keep", action="append", metavar="PATTERN", help=keep_help)
    parser.add_argument("--exhaustive", action="store_true", help="score every recipe in full")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _check_output_path(path: Path) -> None:
    """A search may take minutes, so an unusable path is reported before it."""
    if path.suffix.lower() != ".onnx" or not expand_path(path).parent.is_dir():
        raise gl.GraphlabError(
            f"Cannot save as {path}. Name an .onnx file in an existing directory."
        )


def _tune_model(options: argparse.Namespace) -> gl.TuningResult:
    if options.samples is None:
        raise gl.GraphlabError("graphlab quantize needs --samples, a few hundred real inputs.")
    arguments = read_sample_options(options)
    for name in ("max_drop", "forms", "keep", "exhaustive"):
        if getattr(options, name) is not None:
            arguments[name] = getattr(options, name)
    return gl.tune_quantization(load_model(options), **arguments)


def _describe_result(result: gl.TuningResult, output_path: Path) -> dict[str, Any]:
    description = {
        "status": result.status,
        "ok": result.ok,
        "interrupted": result.is_interrupted,
        "output": str(output_path),
        "metric": result.metric_name,
        "max_drop": result.max_drop,
        "score": result.score and result.score._asdict(),
        "drop": result.drop and result.drop._asdict(),
        "options": result.options,
        "float_tensors": result.float_tensors,
        "trials": result.list_rows(),
    }
    # JSON has no NaN and no infinity.
    return json.loads(json.dumps(description), parse_constant=lambda _: None)
