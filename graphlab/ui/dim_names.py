"""Short names for dynamic dimensions, and for the expressions that are computed from them."""

import re
from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from graphlab.model import TensorType
from graphlab.model.types import Shape

_MAX_UNABBREVIATED_NAME_LENGTH = 6
_MAX_ABBREVIATED_NAME_LENGTH = 9
_MAX_EXPRESSION_LENGTH = 12
_IMAGE_CHANNEL_COUNTS = (1, 3)
_DEFAULT_STEM = "d"
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_DOWNSAMPLED_DIM = re.compile(r"\((?P<name>\w+)[+-]\d+\)//(?P<divisor>\d+)([+-]\d)?")
"""What strided windows make of a dimension, such as '(H+3)//4'."""


class DimNames:
    """Gives each distinct dimension of a model a distinct label."""

    def __init__(self, inputs: Iterable[ir.Value]) -> None:
        self._definitions: dict[str, str] = {}
        """For each short name that has been assigned, the text that it abbreviates."""
        self._labels: dict[str, str] = {}
        self._counts_by_stem: Counter[str] = Counter()
        for value in inputs:
            self._add_input_dims(TensorType.from_input(value).shape or ())
        self._input_name_pattern = _compile_name_pattern(list(self._labels))

    def format_dim(self, dim: int | str) -> str:
        if isinstance(dim, int):
            return str(dim)
        if dim not in self._labels:
            self._labels[dim] = self._abbreviate_expression(dim)
        return self._labels[dim]

    def find_definitions(self, labels: list[str]) -> dict[str, str]:
        """The definitions of `labels`, and of the names in them and in their definitions."""
        definitions = {}
        for label in labels:
            names = re.findall(r"\w+", f"{label} {self._definitions.get(label, '')}")
            for name in (label, *names):
                if name in self._definitions:
                    definitions[name] = self._definitions[name]
        return definitions

    def _add_input_dims(self, shape: Shape) -> None:
        for axis, dim in enumerate(shape):
            if not isinstance(dim, str) or dim in self._labels:
                continue
            label = _abbreviate_input_dim(dim, shape, axis)
            if not label or label in self._labels.values():
                label = self._generate_name(label or _DEFAULT_STEM)
            self._labels[dim] = label
            if label != dim:
                self._definitions[label] = dim

    def _abbreviate_expression(self, dim: str) -> str:
        input_names = [self._labels[name] for name in self._input_name_pattern.findall(dim)]
        expression = self._input_name_pattern.sub(lambda match: self._labels[match[0]], dim)
        compact_expression = expression.replace(" ", "")
        is_short = len(compact_expression) <= _MAX_EXPRESSION_LENGTH
        label = None
        if match := _DOWNSAMPLED_DIM.fullmatch(compact_expression):
            label = f"{match['name']}/{match['divisor']}"
        elif is_short and compact_expression not in self._definitions:
            return compact_expression
        if label is None or label in self._definitions:
            has_one_input = len(set(input_names)) == 1
            label = self._generate_name(input_names[0] if has_one_input else _DEFAULT_STEM)
        self._definitions[label] = expression
        return label

    def _generate_name(self, stem: str) -> str:
        self._counts_by_stem[stem] += 1
        return stem + str(self._counts_by_stem[stem]).translate(_SUBSCRIPTS)


def _abbreviate_input_dim(name: str, shape: Shape, axis: int) -> str:
    """Returns '' if `name` has no short form."""
    if len(shape) == 4 and shape[1] in _IMAGE_CHANNEL_COUNTS:
        return "NCHW"[axis]
    if len(name) <= _MAX_UNABBREVIATED_NAME_LENGTH:
        return name
    first_word = re.split(r"[\W_]", name)[0]
    is_usable = len(first_word) <= _MAX_ABBREVIATED_NAME_LENGTH and not first_word.isdigit()
    return first_word if is_usable else ""


def _compile_name_pattern(names: list[str]) -> re.Pattern[str]:
    """A pattern that matches any of `names` as an entire word, preferring the longest."""
    if not names:
        return re.compile(r"(?!)")  # matches nothing
    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)({alternatives})(?!\w)")
