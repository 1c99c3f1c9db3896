"""Parse and format the text of a .param file. pnnx writes the same columns."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphlab.errors import GraphlabError
from graphlab.model.graph import MAX_OPS

MAGIC = "7767517"
MAX_BYTES = 2**28
"""The whole text is read into memory."""

ParameterValue = int | float | str | Sequence[int | float]

_HEADER_LINE_COUNT = 2
_COUNTS_LINE = re.compile(r"\s*(?P<layer_count>[0-9]{1,18})\s+[0-9]+\s*")
_COLUMN = re.compile(r'\d+="[^"]*"|\S+')
"""Spaces separate the columns, except inside a quoted parameter value."""
_INTEGER = re.compile(r"[-+]?\d+")
_ARRAY_KEY_BASE = -23300
"""The key of an array with a length prefix is this number minus the parameter's ID."""
_INT32_RANGE = range(-(2**31), 2**31)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_QUOTED_LENGTH = 60


class LayerLine(NamedTuple):
    line_number: int
    op_type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: dict[str, str]


def make_corrupt_file_error(path: Path, cause: str) -> GraphlabError:
    return GraphlabError(
        f"{path.name} is damaged or truncated: {cause}. Download or convert it again."
    )


def parse_layer_lines(path: Path) -> Iterator[LayerLine]:
    """Yield each layer of the file at `path`. Raises GraphlabError if the file is corrupt."""
    numbered_lines = _read_nonblank_lines(path)
    _check_header(path, [line for _, line in numbered_lines])
    for line_number, line in numbered_lines[_HEADER_LINE_COUNT:]:
        try:
            layer_line = _parse_layer_line(line_number, line)
        except ValueError:
            excerpt = line.strip()[:_MAX_QUOTED_LENGTH]
            cause = f"line {line_number} is not a whole layer: {excerpt!r}"
            raise make_corrupt_file_error(path, cause) from None
        yield layer_line


def _read_nonblank_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is not blank, with its line number."""
    if path.stat().st_size > MAX_BYTES:
        raise GraphlabError(
            f"{path.name} has over {MAX_BYTES:,} bytes, the limit for a .param file. Pass a model."
        )
    lines = path.read_text("utf-8-sig", errors="replace").split("\n")
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line.strip()]


def _check_header(path: Path, lines: Sequence[str]) -> None:
    """The first line is the magic number, and the second has the layer and blob counts."""
    if not lines or lines[0].strip() != MAGIC:
        raise GraphlabError(
            f"{path.name} does not start with {MAGIC}, so it is truncated, in ncnn's binary form "
            "or no .param file. Open the text file that the converter wrote."
        )
    counts = _COUNTS_LINE.fullmatch(lines[1]) if len(lines) >= _HEADER_LINE_COUNT else None
    if counts is None:
        cause = "its second line does not give the numbers of layers and blobs"
        raise make_corrupt_file_error(path, cause)

    declared_count = int(counts["layer_count"])
    actual_count = len(lines) - _HEADER_LINE_COUNT
    if max(declared_count, actual_count) > MAX_OPS:
        raise GraphlabError(
            f"{path.name} has over {MAX_OPS:,} ops, which is the limit. Open a part of the model."
        )
    if declared_count != actual_count:
        cause = f"its second line declares {declared_count:,} layers, but {actual_count:,} follow"
        raise make_corrupt_file_error(path, cause)


def _parse_layer_line(line_number: int, line: str) -> LayerLine:
    """The columns are: type, name, input count, output count, inputs, outputs, parameters."""
    layer_type, name, input_count, output_count, *columns = _COLUMN.findall(line)
    inputs_end = int(input_count)
    outputs_end = inputs_end + int(output_count)
    if not 0 <= inputs_end <= outputs_end <= len(columns):
        raise ValueError("the blob counts do not match the columns")
    inputs = columns[:inputs_end]
    outputs = columns[inputs_end:outputs_end]
    params = dict(column.split("=", 1) for column in columns[outputs_end:])
    return LayerLine(line_number, layer_type, name, inputs, outputs, params)


def parse_parameter(key: str, text: str) -> tuple[int, ParameterValue]:
    """The ID and the value of `key=text`. `-23310=2,0.0,6.0` and `10=0.0,6.0` are equivalent."""
    parameter_id = int(key)
    if parameter_id <= _ARRAY_KEY_BASE:
        declared_count, *items = _parse_array(text)
        if declared_count != len(items):
            raise ValueError(f"array {key} declares {declared_count} items, but has {len(items)}")
        return _ARRAY_KEY_BASE - parameter_id, items
    if text[:1].isalpha() or text.startswith('"'):
        return parameter_id, text.strip('"')
    if "," in text:
        return parameter_id, _parse_array(text)
    return parameter_id, _parse_number(text)


def _parse_array(text: str) -> list[int | float]:
    return [_parse_number(item) for item in text.rstrip(",").split(",")]


def _parse_number(text: str) -> int | float:
    if not _INTEGER.fullmatch(text):
        return float(text)
    integer = int(text)
    if integer not in _INT32_RANGE:
        raise ValueError(f"{text} does not fit in 32 bits")
    return integer


def format_param_file(layer_lines: Sequence[str], blob_count: int) -> str:
    return "\n".join([MAGIC, f"{len(layer_lines)} {blob_count}", *layer_lines, ""])


def format_parameter(parameter_id: int, value: ParameterValue) -> str:
    if isinstance(value, str):
        return f'{parameter_id}="{value}"'
    if isinstance(value, Sequence):
        items = [_format_number(item) for item in (len(value), *value)]
        return f"{_ARRAY_KEY_BASE - parameter_id}={','.join(items)}"
    return f"{parameter_id}={_format_number(value)}"


def _format_number(scalar: float) -> str:
    """ncnn reads at most 15 characters, needs a point in a float, and cannot parse infinity."""
    if isinstance(scalar, int):
        return str(scalar)
    clipped = np.float32(np.clip(scalar, -_FLOAT32_MAX, _FLOAT32_MAX))
    return np.format_float_scientific(clipped, trim="0")
