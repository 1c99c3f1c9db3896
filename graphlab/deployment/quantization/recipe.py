"""The options of one quantization."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from graphlab.errors import GraphlabError, format_name_suggestion

FORMS = ("qdq", "operator", "dynamic", "weights")
ACTIVATION_TYPES = ("uint8", "int8", "uint16", "int16")
WEIGHT_TYPES = ("int8", "uint8", "int7")
CALIBRATION_METHODS = ("minmax", "percentile", "entropy")
MATRIX_PRODUCT_OP_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather")
"""With embeddings, which are products with one-hot rows. These hold nearly all weights."""

_FORM_DESCRIPTIONS = {
    "qdq": "static",
    "operator": "static operators",
    "dynamic": "dynamic",
    "weights": "weights only",
}


@dataclass(frozen=True)
class Recipe:
    """The arguments of `gl.passes.quantize`, which documents them.

    Raises:
        GraphlabError: An option is unknown, or does not suit the others.
    """

    form: str = "qdq"
    per_channel: bool = True
    activations: str = "uint8"
    weights: str = "int8"
    calibration: str = "minmax"
    smoothing: float | None = None
    op_types: tuple[str, ...] | None = None
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("form", self.form, FORMS)
        check_choice("activations", self.activations, ACTIVATION_TYPES)
        check_choice("weights", self.weights, WEIGHT_TYPES)
        check_choice("calibration", self.calibration, CALIBRATION_METHODS)
        if self.smoothing is not None:
            is_number = isinstance(self.smoothing, int | float) and self.smoothing is not True
            if not is_number or not 0 < self.smoothing <= 1:
                raise GraphlabError(
                    f"smoothing={self.smoothing!r} must be above 0 and at most 1. "
                    "Use 0.5 to share the outliers evenly between activations and weights."
                )
        if self.op_types is not None and not self.op_types:
            raise GraphlabError("op_types= is empty. Name op types, or pass None for all.")
        if self.form == "operator" and self.has_16_bit_activations:
            raise GraphlabError(
                f"ONNX has no integer ops for activations={self.activations!r}. Use form='qdq'."
            )
        if self.is_static and self.activations == "int8" and self.weights == "uint8":
            raise GraphlabError(
                "ONNX Runtime has no kernels for activations='int8' with weights='uint8'. "
                "Use weights='int8' or 'int7'."
            )

    @property
    def is_static(self) -> bool:
        """Whether the ranges of activations come from samples."""
        return self.form in ("qdq", "operator")

    @property
    def has_16_bit_activations(self) -> bool:
        return self.is_static and self.activations.endswith("16")

    def get_options(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def describe_recipe(self) -> str:
        """A short label, such as "dynamic, smoothed"."""
        parts = [_FORM_DESCRIPTIONS[self.form]]
        if self.op_types == MATRIX_PRODUCT_OP_TYPES:
            parts.append("matrix products")
        elif self.op_types:
            parts.append("+".join(self.op_types))
        if self.is_static and self.activations != "uint8":
            parts.append(f"{self.activations} activations")
        if self.is_static and self.calibration != "minmax":
            parts.append(self.calibration)
        if self.smoothing:
            parts.append("smoothed")
        if not self.per_channel:
            parts.append("per tensor")
        return ", ".join(parts)


def check_choice(option: str, choice: str, choices: Collection[str]) -> None:
    if choice not in choices:
        suggestion = format_name_suggestion(choice, choices)
        raise GraphlabError(f"{option}={choice!r} is not known. {suggestion}")
