"""Weights that are tensor subclasses, such as torchao's. Each inner tensor is an initializer."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphlab.formats.torch.calls import OpTarget, iterate_leaves

INNER_TENSOR_OP = OpTarget("export", "access_subclass_inner_tensor", "default")

type WeightData = ir.TensorProtocol | dict[str, WeightData]
"""A tensor, or the inner tensors of a subclass by attribute name."""


class OpaqueSubclassError(ValueError):
    """An op takes a tensor subclass itself, so only the subclass's code defines the result."""


@dataclass(frozen=True)
class SubclassWeight:
    name: str
    inner_weights: dict[str, ir.Value | SubclassWeight]
    """By attribute name."""


def reject_subclasses(arguments: list[Any], consumer_name: str) -> None:
    """Raise OpaqueSubclassError if any leaf of `arguments` is a `SubclassWeight`."""
    for argument in iterate_leaves(arguments):
        if isinstance(argument, SubclassWeight):
            raise OpaqueSubclassError(
                f"weight {argument.name!r} is a tensor subclass that {consumer_name} takes whole"
            )
