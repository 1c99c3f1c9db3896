"""Recognize the output of a classifier, and convert it to predicted classes."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.traits import Category, OpTraits
from graphlab.model.types import is_float

NO_CLASS = -1
"""The prediction where the scores hold a NaN."""

_SEGMENTATION_RANK = 4
"""An output of this rank is NCHW, with a score for each class along axis 1."""
_PROBABILITY_THRESHOLD = 0.5
_PROBABILITY_SUM_TOLERANCE = 1e-3
_CLASS_NAME = re.compile("logit|prob|class|label|softmax", re.IGNORECASE)
_FEATURE_NAME = re.compile("embed|hidden|pool|feature", re.IGNORECASE)
_CLASS_FUNCTIONS = {"softmax", "log_softmax", "argmax"}
_TRANSPARENT_CATEGORIES = {Category.VIEW, Category.QUANTIZATION}
_TRANSPARENT_FUNCTIONS = {"add", "cast"}
"""The bias of a linear layer may be an op of its own."""


class ClassOutput(NamedTuple):
    """An output that holds classes, or a score for each."""

    name: str
    threshold: float = _PROBABILITY_THRESHOLD
    """A single score above this is class 1."""


def predict_classes(array: np.ndarray, threshold: float = _PROBABILITY_THRESHOLD) -> np.ndarray:
    """Return the argmax of float scores, or compare a single score with `threshold`."""
    if not is_float(array.dtype):
        return array
    if count_classes(array) == 1:
        return np.where(np.isnan(array), NO_CLASS, array > threshold)
    class_axis = _get_class_axis(array)
    return np.where(np.isnan(array).any(class_axis), NO_CLASS, array.argmax(class_axis))


def count_classes(scores: np.ndarray) -> int:
    """Return the size of the class axis of `scores`."""
    return scores.shape[_get_class_axis(scores)] if scores.ndim else 1


def find_class_output(
    outputs: Mapping[str, np.ndarray], model: Model | None, *, has_class_labels: bool
) -> ClassOutput | None:
    """Return the output that holds a classifier's decision, or None if `outputs` have none.

    Without class labels only the first output counts, since a detector has classes too.
    """
    names = list(outputs) if has_class_labels else list(outputs)[:1]
    class_names = [name for name in names if _is_class_output(name, outputs[name], model)]
    if has_class_labels and not class_names:
        class_names = names
    if not class_names:
        return None
    name = class_names[0]
    if _is_logit(name, outputs[name], model):
        return ClassOutput(name, threshold=0)
    return ClassOutput(name)


def _get_class_axis(scores: np.ndarray) -> int:
    return 1 if scores.ndim == _SEGMENTATION_RANK else -1


def _is_class_output(name: str, array: np.ndarray, model: Model | None) -> bool:
    if not array.size:
        return False
    if not is_float(array.dtype) or _CLASS_NAME.search(name):
        return True
    if _FEATURE_NAME.search(name):
        return False
    traits = _find_last_op_traits(name, model)
    function = traits.function if traits else None
    class_count = count_classes(array)
    if class_count == 1:
        return function == "sigmoid"
    if function in _CLASS_FUNCTIONS or _is_distribution(array):
        return True
    has_one_vector_per_row = array.size in (class_count, len(array) * class_count)
    is_linear_head = traits is not None and traits.category == Category.MATRIX_PRODUCT
    return is_linear_head and has_one_vector_per_row


def _is_distribution(scores: np.ndarray) -> bool:
    sums = scores.sum(_get_class_axis(scores), dtype=float)
    return bool((scores >= 0).all()) and np.allclose(sums, 1, atol=_PROBABILITY_SUM_TOLERANCE)


def _is_logit(name: str, array: np.ndarray, model: Model | None) -> bool:
    """Return whether the scores in `array` are unbounded, as opposed to probabilities."""
    if not is_float(array.dtype):
        return False
    traits = _find_last_op_traits(name, model)
    if traits is not None and traits.category == Category.MATRIX_PRODUCT:
        return True
    return "logit" in name.lower() or bool(((array < 0) | (array > 1)).any())


def _find_last_op_traits(name: str, model: Model | None) -> OpTraits | None:
    """Return the traits of the last op that computes output `name`, before views and a bias."""
    if model is None:
        return None
    value: ir.Value | None = model.values.get(name)
    while value is not None and (node := value.producer()) is not None:
        traits = model.dialect.get_traits(node)
        is_transparent_category = traits.category in _TRANSPARENT_CATEGORIES
        if not is_transparent_category and traits.function not in _TRANSPARENT_FUNCTIONS:
            return traits
        value = next(filter(_is_computed, node.inputs), None)
    return None


def _is_computed(value: ir.Value | None) -> bool:
    """False for a constant, and for one that is only converted, as a quantized bias is."""
    node = value.producer() if value is not None else None
    if node is None:
        return False
    return any(source is not None and source.const_value is None for source in node.inputs)
