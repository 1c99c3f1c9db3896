"""The part of `isolated_function.py` that runs in the child process."""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

type Response = tuple[str | None, Any]
"""The description of an exception or None, and the result."""

_functions: list[Callable[..., Any]] = []


def load_function(pickled_function: bytes, import_directories: list[str]) -> None:
    sys.path += import_directories
    _functions[:] = [pickle.loads(pickled_function)]


def call_loaded_function(arguments: tuple[Any, ...], log_path: str) -> Response:
    return call_with_log(_functions[0], arguments, log_path)


def call_with_log(
    function: Callable[..., Any], arguments: tuple[Any, ...], log_path: str
) -> Response:
    """Call `function`, with its standard output and error in the file `log_path`."""
    with _redirect_output(log_path):
        try:
            return None, _convert_to_plain_data(function(*arguments))
        except (Exception, SystemExit) as error:  # the parent reports whatever it raises
            return "".join(traceback.format_exception_only(error)), None


@contextlib.contextmanager
def _redirect_output(log_path: str) -> Iterator[None]:
    """Redirect the descriptors, which native code writes to. A notebook replaces the streams."""
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__
    with open(log_path, "ab") as log_file, open(os.devnull, "wb") as null_file:
        for descriptor in (1, 2):
            os.dup2(log_file.fileno(), descriptor)
        try:
            yield
        finally:
            for descriptor in (1, 2):
                os.dup2(null_file.fileno(), descriptor)


def _convert_to_plain_data(data: Any) -> Any:
    """Replace a runtime's own tensors and containers, which may not be picklable."""
    if data is None or isinstance(data, str | int | float):
        return data
    if isinstance(data, Mapping):
        return {_convert_key(key): _convert_to_plain_data(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_convert_to_plain_data(item) for item in data]
    array = np.asarray(data)
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(f"the result holds a {type(data).__name__}, which is not an array")
    return array


def _convert_key(key: object) -> str | int:
    return key if isinstance(key, str | int) else str(key)
