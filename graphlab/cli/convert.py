"""`graphlab convert`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import graphlab as gl
from graphlab.cli.arguments import (
    add_output_options,
    create_parser,
    get_default_output,
    load_model,
)
from graphlab.cli.results import (
    SAVE_EPILOG,
    save_result,
)

if TYPE_CHECKING:
    from graphlab.model import Format


def run_command(arguments: list[str]) -> int:
    description = "Convert a model, verify the result and save it."
    parser = create_parser("graphlab convert", description, SAVE_EPILOG)
    add_output_options(parser, "MODEL with the new suffix")
    format_help = "such as torch, onnx, ncnn or c; by default that of the output's suffix"
    parser.add_argument("--to", metavar="FORMAT", type=str.lower, help=format_help)
    parser.add_argument("--fp16", action="store_true", help="for ncnn, store weights in 16 bits")
    options = parser.parse_args(arguments)
    output_path = options.output or options.output_option
    target_format = _choose_target_format(parser, options.to, output_path)
    if options.fp16 and "fp16" not in target_format.save_options:
        parser.error("--fp16 is for ncnn")
    if output_path is None:
        suffix = target_format.converted_infix + target_format.suffix
        output_path = get_default_output(options.model, suffix).absolute()
    is_local = isinstance(options.model, Path)
    if is_local and output_path.exists() and output_path.samefile(options.model):
        parser.error(f"{output_path} is the model itself: name another output")
    history = gl.History(load_model(options), verify=False)
    if options.shape:
        history.convert("onnx").apply(gl.passes.fix_shapes(dict(options.shape)))
    history.convert(target_format.key)
    save_options = {"fp16": True} if options.fp16 else {}
    return save_result(history, output_path, options.no_verify, **save_options)


def _choose_target_format(  # noqa: RET503  (parser.error exits)
    parser: argparse.ArgumentParser, format_key: str | None, output_path: Path | None
) -> Format:
    from graphlab.model.format import FORMATS
    from graphlab.rewriting.lowerings import list_target_keys

    target_keys = list_target_keys()
    if format_key in target_keys:
        return FORMATS.load(format_key)
    if format_key is not None:
        parser.error(f"--to must be one of {', '.join(target_keys)}, and not {format_key!r}")
    suffix = output_path.suffix.lower() if output_path else None
    for target_format in map(FORMATS.load, target_keys):
        if suffix in (target_format.suffix, *target_format.other_suffixes):
            return target_format
    parser.error("give --to, or an output whose suffix names a format")
