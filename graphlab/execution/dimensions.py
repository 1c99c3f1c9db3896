"""Sizes for the dynamic dimensions of a model's inputs."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.model import Model, TensorType
from graphlab.model.types import Shape, name_unknown_dims

DEFAULT_LENGTH = 16
DEFAULT_IMAGE_SIZE = 224
"""ImageNet's crop size, and a multiple of the usual total stride of 32."""
DEFAULT_AUDIO_SAMPLE_COUNT = 16000
"""One second at the usual rate of speech models."""
SEQUENCE_NAME_PATTERN = re.compile("seq|len|time|sample")

_RGB_CHANNEL_COUNT = 3
_IMAGE_CHANNEL_COUNTS = (1, _RGB_CHANNEL_COUNT)
_SUM_OR_PRODUCT = re.compile(r"\w+( ?([-+*/]|//) ?\w+){1,8}")
_SYMBOL = re.compile(r"\b[^\W\d]\w*")
_LINEAR_IN_ONE_SYMBOL = re.compile(
    r"(?P<factor>\d{1,4}) ?\* ?[^\W\d]\w*(?: ?(?P<sign>[-+]) ?(?P<offset>\d+))?"
)


def get_input_shapes(model: Model) -> dict[ir.Value, Shape | None]:
    """The shape of each required input, in which every dynamic dimension has a name."""
    suggested_shapes = model.format.get_default_shapes(model)
    shapes = {}
    for value in model.graph.inputs:
        if value.const_value is None:
            shape = suggested_shapes.get(str(value.name)) or TensorType.from_value(value).shape
            shapes[value] = name_unknown_dims(value, shape)
    return shapes


def resolve_dims(model: Model, requested_dims: Mapping[str, int] | None = None) -> dict[str, int]:
    """A size for each dynamic dimension: from `requested_dims`, or else a default."""
    requested_dims = requested_dims or {}
    shapes = [shape for shape in get_input_shapes(model).values() if shape]
    default_sizes = _choose_default_sizes(shapes, model.format.has_batch_axis)
    sizes = default_sizes | model.format.get_default_dims(model)
    _check_requested_dims(model, requested_dims, sizes)
    sizes |= requested_dims
    for name in default_sizes:
        if name not in requested_dims:
            sizes[name] = _fit_size_to_expression(name, sizes)
    return sizes


def _check_requested_dims(
    model: Model, requested_dims: Mapping[str, int], known_names: Iterable[str]
) -> None:
    for name, size in requested_dims.items():
        if name not in known_names:
            suggestion = format_name_suggestion(name, known_names)
            raise GraphlabError(f"{model.name} has no dynamic dimension {name!r}. {suggestion}")
        if not isinstance(size, int | np.integer) or size < 0:
            raise GraphlabError(
                f"dims gives {size!r} for {name!r}. Use a whole number of zero or more."
            )


def _choose_default_sizes(shapes: list[Shape], has_batch_axis: bool) -> dict[str, int]:
    has_sequence_input = any(len(shape) in (2, 3) and isinstance(shape[1], str) for shape in shapes)
    sizes = {}
    for shape in reversed(shapes):  # so that the first input with a dimension decides its size
        batched_shape = shape if has_batch_axis else (1, *shape)
        for axis, dim in enumerate(batched_shape):
            if isinstance(dim, str):
                sizes[dim] = _choose_size(dim.lower(), axis, batched_shape, has_sequence_input)
    return sizes


def _choose_size(name: str, axis: int, shape: Shape, has_sequence_input: bool) -> int:
    if "past" in name and "+" not in name:
        return 0  # an empty cache agrees with a mask of any length
    if "batch" in name or (axis == 0 and not SEQUENCE_NAME_PATTERN.search(name)):
        return 1
    if "sample" in name:
        return DEFAULT_AUDIO_SAMPLE_COUNT
    is_attention_mask = has_sequence_input and shape[1:2] == (1,)
    is_image = len(shape) == 4 and not re.search("seq|len", name) and not is_attention_mask
    if not is_image:
        return DEFAULT_LENGTH
    is_channels_last = shape[3] in _IMAGE_CHANNEL_COUNTS
    if "channel" in name or (axis == 1 and not is_channels_last):
        return _RGB_CHANNEL_COUNT
    return DEFAULT_IMAGE_SIZE


def _fit_size_to_expression(name: str, sizes: Mapping[str, int]) -> int:
    """The size of `name`, made consistent with it if it is an expression such as '2*n + 1'."""
    derived_size = evaluate_dimension(name, sizes)
    if derived_size is not None:
        return derived_size
    size = sizes[name]
    match = _LINEAR_IN_ONE_SYMBOL.fullmatch(name)
    if match is None:
        return size
    offset = int(match["sign"] + match["offset"]) if match["sign"] else 0
    return size + (offset - size) % get_size_multiple(name)


def evaluate_dimension(name: str, sizes: Mapping[str, int]) -> int | None:
    """The value of an expression such as '2*n + 1'. None unless `sizes` has all its symbols."""
    if not _SUM_OR_PRODUCT.fullmatch(name):
        return None
    if not all(symbol in sizes for symbol in _SYMBOL.findall(name)):
        return None
    size = ir.SymbolicDim(name).evaluate(sizes)
    return size if isinstance(size, int) and size >= 0 else None


def get_size_multiple(name: str) -> int:
    """The difference between consecutive valid sizes of a dimension: 8 for '8*n + 1'."""
    match = _LINEAR_IN_ONE_SYMBOL.fullmatch(name)
    return max(int(match["factor"]), 1) if match else 1
