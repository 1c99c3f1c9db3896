"""`graphlab simplify`."""

from typing import Any

import graphlab as gl
from graphlab.cli.arguments import (
    add_output_options,
    create_parser,
    get_default_output,
    load_model,
    parse_list,
)
from graphlab.cli.results import SAVE_EPILOG, save_result


def run_command(arguments: list[str]) -> int:
    description = "Rewrite a model, verify the result and save it as ONNX."
    parser = create_parser("graphlab simplify", description, SAVE_EPILOG)
    add_output_options(parser, "MODEL.simplified.onnx")
    passes_help = "the default is simplify"
    parser.add_argument(
        "--passes", type=parse_list, default="simplify", metavar="A,B", help=passes_help
    )
    parser.add_argument("--opset", type=int, help="move to this opset first")
    options = parser.parse_args(arguments)
    output_path = options.output or options.output_option
    output_path = output_path or get_default_output(options.model, ".simplified.onnx")
    passes: list[Any] = []
    if options.shape:
        passes.append(gl.passes.fix_shapes(dict(options.shape)))
    if options.opset:
        passes.append(gl.passes.set_opset(options.opset))
    history = gl.convert(load_model(options), "onnx", verify=False)
    history.apply([*passes, options.passes])
    return save_result(history, output_path, options.no_verify)
