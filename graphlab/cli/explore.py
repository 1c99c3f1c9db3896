"""`graphlab MODEL`, which opens the Explorer in JupyterLab."""

import argparse
from pathlib import Path

import graphlab as gl
from graphlab.cli.arguments import (
    add_decode_options,
    create_parser,
    load_model,
    parse_source,
)
from graphlab.cli.results import (
    EXIT_SUCCESS,
)

_EPILOG = (
    "Without JupyterLab: graphlab diff, check, simplify, quantize and convert. Each has --help."
)


def run_command(arguments: list[str]) -> int:
    parser = create_parser("graphlab", "Open a model in JupyterLab.", _EPILOG)
    reference_help = "a model or dumped tensors to compare with"
    parser.add_argument("--reference", type=parse_source, metavar="MODEL", help=reference_help)
    add_decode_options(parser)
    parser.add_argument("--port", type=int, help="the port on 127.0.0.1")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--version", action="version", version=gl.__version__)
    options = parser.parse_args(arguments)
    _check_model(options)  # so that a bad file is reported here, and not in the browser
    from graphlab.launcher import launch_jupyterlab

    sources = {
        "path": options.model,
        "inputs": options.inputs,
        "reference": options.reference,
    }
    parameters: dict[str, object] = {
        name: str(source) for name, source in sources.items() if source
    }
    parameters["trusted"] = options.trusted
    if options.decode_steps or options.state_binding:
        parameters["decode_steps"] = options.decode_steps
        parameters["state_bindings"] = dict(options.state_binding)
    title = Path(options.model).name
    launch_jupyterlab(title, parameters, options.port, open_browser=not options.no_browser)
    return EXIT_SUCCESS


def _check_model(options: argparse.Namespace) -> None:
    """With a reference, raw inputs may need its tokenizer or processor."""
    from graphlab.execution.input_preparation import has_raw_inputs

    if options.reference and has_raw_inputs(options.inputs) and not options.trusted:
        gl.load(options.model)
    else:
        load_model(options)
