"""The inputs of a graph or of a live module, as far as input preparation needs to know them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from graphlab.execution.dimensions import get_input_shapes
from graphlab.execution.input_roles import (
    LENGTH_NAME_PATTERN,
    MASK_NAME_PATTERN,
    SCALAR_NAME_PATTERN,
)
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.reading import find_module_format
from graphlab.model.sources import LiveModule
from graphlab.model.types import Shape

TOKEN_TYPE_NAME_PATTERN = re.compile("type_id|segment_id")
SAMPLE_RATE_NAME_PATTERN = re.compile("^sr$|sampl(e|ing)_?rate")
STATE_NAME_PATTERN = re.compile(r"past|cache|state(?!s)|^[hc]\d?$")
_AUXILIARY_NAME_PATTERNS = (
    MASK_NAME_PATTERN,
    LENGTH_NAME_PATTERN,
    SCALAR_NAME_PATTERN,
    TOKEN_TYPE_NAME_PATTERN,
    SAMPLE_RATE_NAME_PATTERN,
    STATE_NAME_PATTERN,
    re.compile("position"),
)


class InputSpec(NamedTuple):
    name: str
    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None
    is_required: bool = True

    @property
    def is_auxiliary(self) -> bool:
        """Whether the name is that of a mask, a length or another input that accompanies data."""
        return any(pattern.search(self.name.lower()) for pattern in _AUXILIARY_NAME_PATTERNS)

    def get_static_size(self, axis: int) -> int | None:
        """The size of `axis`, or None if that is dynamic or unknown."""
        size = self.shape[axis] if self.shape else None
        return size if isinstance(size, int) else None


@dataclass
class InputSignature:
    name: str
    """The model's, for messages."""
    specs: dict[str, InputSpec]
    model: Model | None = None
    """None for a live module."""
    float_dtype: np.dtype[Any] | None = None
    """The dtype of a live module's parameters."""
    channel_count: int | None = None
    """The input channels of a live module's first 2-D convolution."""

    @property
    def required_names(self) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.is_required]

    def iterate_data_specs(self) -> Iterator[InputSpec]:
        """The inputs that may take text, an image or audio: the required ones first."""
        specs = [spec for spec in self.specs.values() if spec.is_required]
        for spec in specs or self.specs.values():
            if not spec.is_auxiliary or len(specs) == 1:
                yield spec


class ModuleInspector(Protocol):
    """The part of a `ModuleAdapter` that is needed outside comparisons."""

    def describe_inputs(self, module: Any) -> InputSignature:
        """Return the parameters of the module's `forward`."""


_MODULE_INSPECTORS = ExtensionPoint[ModuleInspector]("module_adapters", "module adapter")


def describe_inputs(target: Model | LiveModule) -> InputSignature:
    if not isinstance(target, Model):
        module_format = find_module_format(target)
        assert module_format is not None
        return _MODULE_INSPECTORS.load(module_format.key).describe_inputs(target)
    specs = {}
    for value, shape in get_input_shapes(target).items():
        name = str(value.name)
        dtype = value.dtype.numpy() if value.dtype else None
        specs[name] = InputSpec(name, dtype, shape, not isinstance(value.type, ir.OptionalType))
    return InputSignature(target.name, specs, target)
