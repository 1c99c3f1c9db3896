"""The role of each input of a model, inferred from its name, its values and its consumers."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.execution.input_uses import find_uses, is_stored_table_index
from graphlab.model import Dialect, Model
from graphlab.model.types import is_float

MAX_SCALAR_INPUT_SIZE = 4
"""Speech models pack a few settings, such as the noise and length scales, into one input."""
SCALAR_NAME_PATTERN = re.compile("scale|speed|temperature|rate")
LENGTH_NAME_PATTERN = re.compile("len(gth)?s?$")
MASK_NAME_PATTERN = re.compile("masks?($|[^a-z])")

_BOX_NAME_PATTERN = re.compile("(box(es)?|^rois?|anchors?)$")
_BOX_INPUTS = {"roi_align": 1, "non_max_suppression": 0}
"""For each function, the index of the input that holds boxes."""
_BOX_COORDINATE_COUNT = 4


class InputRole(Enum):
    DATA = auto()
    """Floats of any value."""
    MASK = auto()
    SCALAR = auto()
    """A flag or a number that controls the computation."""
    LENGTHS = auto()
    POSITIONS = auto()
    TOKENS = auto()
    """Indices into a stored table, which are never negative."""
    INTEGERS = auto()
    OPAQUE = auto()
    """Boxes, strings and sequences, whose structure a change of values would break."""


def infer_roles(model: Model, feeds: Mapping[str, Any]) -> dict[str, InputRole]:
    value_by_name = {value.name: value for value in model.graph.inputs}
    roles = {}
    for name, data in feeds.items():
        value = value_by_name.get(name)
        roles[name] = _infer_role(model.dialect, name.lower(), data, value, len(feeds) == 1)
    return roles


def _infer_role(
    dialect: Dialect, name: str, data: Any, value: ir.Value | None, is_only_input: bool
) -> InputRole:
    if not isinstance(data, np.ndarray) or data.dtype.kind in "OUS":
        return InputRole.OPAQUE
    if name == "use_cache_branch":  # it must agree with the length of the cache
        return InputRole.OPAQUE
    if is_bounding_box_input(dialect, name, data.shape, value):
        return InputRole.OPAQUE
    if is_float(data.dtype):
        return _infer_float_role(name, data, is_only_input)
    if MASK_NAME_PATTERN.search(name):
        return InputRole.MASK
    if LENGTH_NAME_PATTERN.search(name) and data.ndim <= 1:
        return InputRole.LENGTHS
    if "position" in name and data.ndim:
        return InputRole.POSITIONS
    is_token = name.endswith("ids") or (value is not None and is_stored_table_index(dialect, value))
    if data.size == 1 and not is_token and data.ndim < 2:
        return InputRole.SCALAR
    if data.dtype.kind == "b" or (data.size > 1 and _is_binary(data)):
        return InputRole.MASK
    return InputRole.TOKENS if is_token else InputRole.INTEGERS


def _infer_float_role(name: str, data: np.ndarray, is_only_input: bool) -> InputRole:
    # An additive attention mask has no positive values.
    if MASK_NAME_PATTERN.search(name) and (_is_binary(data) or (data <= 0).all()):
        return InputRole.MASK
    is_small = 0 < data.size <= MAX_SCALAR_INPUT_SIZE
    if data.size == 1 or (is_small and SCALAR_NAME_PATTERN.search(name)):
        return InputRole.SCALAR
    # A black-and-white image is binary too, so only a matrix beside other inputs is a mask.
    may_be_mask = not is_only_input and data.ndim <= 2 and data.size > MAX_SCALAR_INPUT_SIZE
    if may_be_mask and np.array_equal(np.unique(data), (0, 1)):
        return InputRole.MASK
    return InputRole.DATA


def _is_binary(array: np.ndarray) -> bool:
    return bool(np.isin(array, (0, 1)).all())


def is_bounding_box_input(
    dialect: Dialect, name: str, shape: tuple[int, ...], value: ir.Value | None
) -> bool:
    """Whether each row is two corners of a box, the smaller one first."""
    if shape[-1:] != (_BOX_COORDINATE_COUNT,):
        return False
    if _BOX_NAME_PATTERN.search(name):
        return True
    if value is None:
        return False
    uses = find_uses(dialect, value)
    return any(_BOX_INPUTS.get(use.traits.function) == use.input_index for use in uses)
