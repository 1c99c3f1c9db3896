"""The `graphlab` command. It imports the library only after parsing, so that --help is instant."""

import sys
import warnings
from collections.abc import Sequence

import graphlab as gl
from graphlab.cli import check, convert, diff, explore, quantize, simplify
from graphlab.cli.results import EXIT_ERROR, EXIT_INTERRUPTED

_COMMANDS = {
    "diff": diff.run_command,
    "check": check.run_command,
    "simplify": simplify.run_command,
    "quantize": quantize.run_command,
    "convert": convert.run_command,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default the process's, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            if arguments and arguments[0] in _COMMANDS:
                return _COMMANDS[arguments[0]](arguments[1:])
            return explore.run_command(arguments)
    except gl.GraphlabError as error:
        print(f"graphlab: {error}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"graphlab: {message}", file=sys.stderr)
