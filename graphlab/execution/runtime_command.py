"""A command as a runtime. It gets its inputs and returns its outputs in .npz files."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from graphlab.errors import GraphlabError, TimeLimitError, WorkerCrashError
from graphlab.execution.inputs import read_arrays
from graphlab.model.black_box import LOG_NAME, Runner
from graphlab.system.array_files import write_arrays
from graphlab.system.atomic_files import report_write_errors
from graphlab.system.isolated_function import InterfaceError
from graphlab.system.worker_process import describe_exit_code, is_crash
from graphlab.system.worker_timeouts import call_on_timeout, kill_process_tree

_PLACEHOLDER_NAMES = ("model", "inputs", "outputs")
_PLACEHOLDER = re.compile(r"\{(" + "|".join(_PLACEHOLDER_NAMES) + r")\}")
_SHELL_OPERATORS = frozenset({"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"})
_USAGE = 'Write it as "COMMAND {model} {inputs} {outputs}".'


class CommandRunner(Runner):
    """Runs `command` with no shell, after replacing {model}, {inputs} and {outputs} by paths.

    Raises:
        GraphlabError: `command` lacks a placeholder, needs a shell, or names no executable.
    """

    def __init__(self, command: str) -> None:
        self._arguments = _split_command(command)
        super().__init__(_choose_label(self._arguments))

    def run_file(
        self, model_path: Path, feeds: dict[str, Any], directory: Path, timeout_seconds: float
    ) -> Any:
        inputs_path = directory / "inputs.npz"
        outputs_path = directory / "outputs.npz"
        with report_write_errors(inputs_path):
            write_arrays(inputs_path, feeds)
        paths = {"model": model_path, "inputs": inputs_path, "outputs": outputs_path}
        arguments = [
            _PLACEHOLDER.sub(lambda match: str(paths[match[1]]), argument)
            for argument in self._arguments
        ]
        exit_code = self._run_process(arguments, directory / LOG_NAME, timeout_seconds)
        reason = describe_exit_code(exit_code)
        if is_crash(exit_code):
            raise WorkerCrashError(f"{self.label} crashed ({reason}).", reason)
        if exit_code:
            raise RuntimeError(f"failed with {reason}")
        if not outputs_path.is_file():
            raise RuntimeError("wrote no file at {outputs}")
        try:
            return read_arrays(outputs_path)
        except GraphlabError as error:
            raise InterfaceError(f"{self.label} wrote no valid outputs. {error}") from None

    def _run_process(self, arguments: list[str], log_path: Path, timeout_seconds: float) -> int:
        with report_write_errors(log_path):
            log_file = log_path.open("wb")
        try:
            with log_file:
                process = subprocess.Popen(
                    arguments, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
                )
        except OSError as error:
            raise InterfaceError(
                f"{arguments[0]} cannot start ({error.strerror}). "
                "If it is a script, put its interpreter first."
            ) from None
        try:
            with call_on_timeout(timeout_seconds, lambda: kill_process_tree(process.pid)) as expiry:
                exit_code = process.wait()
        finally:
            if process.poll() is None:  # after an interrupt
                kill_process_tree(process.pid)
                process.wait()
        if expiry.is_set():
            raise TimeLimitError(f"{self.label} did not finish in {timeout_seconds:g} seconds.")
        return exit_code


def _split_command(command: str) -> list[str]:
    subject = f"The runtime command {command!r}"
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":
        lexer.escape = ""  # a backslash separates directories
    try:
        arguments = list(lexer)
    except ValueError as error:
        raise GraphlabError(f"{subject} cannot be split: {error}. {_USAGE}") from None
    for name in _PLACEHOLDER_NAMES:
        if name not in _PLACEHOLDER.findall(command):
            raise GraphlabError(f"{subject} lacks {{{name}}}. {_USAGE}")
    for argument in arguments:
        if argument in _SHELL_OPERATORS:
            raise GraphlabError(
                f"{subject} has {argument!r}, but runs with no shell. Put it in a script."
            )
    arguments[0] = os.path.expanduser(arguments[0])
    if shutil.which(arguments[0]) is None:
        raise GraphlabError(
            f"{subject} starts with {arguments[0]!r}, which is not an executable file or on the "
            "PATH. If it is a script, put its interpreter first."
        )
    return arguments


def _choose_label(arguments: list[str]) -> str:
    """Return the name of the script if an interpreter runs one, and else that of the program."""
    is_script = len(arguments) > 1 and os.path.isfile(arguments[1])
    return Path(arguments[1] if is_script else arguments[0]).name
