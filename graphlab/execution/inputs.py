"""Validate the inputs that a user passes, and bind them to a model's input names."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.execution.container_inputs import validate_map_input
from graphlab.execution.input_completion import create_missing_caches
from graphlab.execution.input_preparation import prepare_inputs
from graphlab.model import Model, TensorType
from graphlab.model.format import FORMATS
from graphlab.model.maps import get_map_type
from graphlab.model.preprocessing import copy_preparation_record
from graphlab.model.repository import load_repository
from graphlab.model.types import Shape, get_dtype_name, is_float
from graphlab.system.paths import expand_path
from graphlab.system.source_files import CORRUPT_NUMPY_FILE_ERRORS

Feeds = dict[str, Any]
"""Validated data for each input, by name."""

MAX_LISTED_INPUTS = 8
"""In an error message. A decoder has an input for each layer of its cache."""


def bind_inputs(model: Model, inputs: Any) -> Feeds:
    """Text, images and audio are prepared first, and the result is then a `PreparedFeeds`.

    The arrays are copies, so that the caller's later changes do not reach a run in progress.
    """
    inputs = prepare_inputs(model, inputs, [model.preprocessor])
    value_by_name = {str(value.name): value for value in model.graph.inputs}
    required_names = [name for name, value in value_by_name.items() if value.const_value is None]
    flat_inputs = model.format.flatten_inputs(model, read_arrays(inputs))
    provided_inputs = _assign_names(model, flat_inputs, required_names)
    provided_inputs = dict(load_repository().flatten_caches(provided_inputs))
    provided_inputs |= create_missing_caches(model, provided_inputs)
    _reject_unknown_names(model, provided_inputs, value_by_name)
    provided_inputs = model.format.adapt_inputs(model, provided_inputs)
    for name in required_names:
        if isinstance(value_by_name[name].type, ir.OptionalType):
            provided_inputs.setdefault(name, None)
    missing_values = [value_by_name[name] for name in required_names if name not in provided_inputs]
    if missing_values:
        raise _make_missing_inputs_error(model, missing_values)
    feeds = {}
    for name, value in value_by_name.items():
        if name in provided_inputs:
            subject = f"{model.name}: input {name!r}"
            if map_type := get_map_type(value):
                feeds[name] = validate_map_input(provided_inputs[name], map_type, subject)
                continue
            expected_type = TensorType.from_input(value)
            feeds[name] = validate_input(provided_inputs[name], value.type, expected_type, subject)
    if model.enforces_guards:
        model.format.check_inputs(model, feeds)
    return copy_preparation_record(inputs, feeds)


def _reject_unknown_names(
    model: Model, provided_inputs: Feeds, value_by_name: Mapping[str, ir.Value]
) -> None:
    for name in provided_inputs:
        if name not in value_by_name:
            suggestion = format_name_suggestion(name, value_by_name)
            raise GraphlabError(f"{model.name} has no input {name!r}. {suggestion}")


def _make_missing_inputs_error(model: Model, missing_values: list[ir.Value]) -> GraphlabError:
    descriptions = [
        f"{value.name!r}: {TensorType.from_input(value)}"
        for value in missing_values[:MAX_LISTED_INPUTS]
    ]
    return GraphlabError(
        f"{model.name} is missing input {'; '.join(descriptions)}. "
        "Give every input, or none to have them generated."
    )


def read_arrays(inputs: Any, only: str | None = None) -> Any:
    """The arrays at a .npy or .npz path, or the one named `only`. Other `inputs` pass through."""
    if not isinstance(inputs, str | os.PathLike):
        return inputs
    path = expand_path(inputs)
    try:
        with path.open("rb") as file:
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return _to_native_byte_order(contents)
            if only is not None:
                return _to_native_byte_order(np.asarray(contents[only]))
            # np.savez gives these names to the arrays that it gets without a keyword.
            positional_names = [f"arr_{index}" for index in range(len(contents.files))]
            arrays = {name: _to_native_byte_order(array) for name, array in contents.items()}
            return tuple(arrays.values()) if contents.files == positional_names else arrays
    except OSError as error:
        raise GraphlabError(
            f"Cannot read arrays from {path}: {error.strerror}. Check the path."
        ) from None
    except CORRUPT_NUMPY_FILE_ERRORS:
        raise GraphlabError(
            f"{path.name} is damaged, holds pickled objects or is not a NumPy file. "
            "Save plain arrays with np.save or np.savez."
        ) from None


def _to_native_byte_order(data: Any) -> Any:
    """Runtimes reject or misread the other order. A member of an archive may be plain bytes."""
    if isinstance(data, np.ndarray) and not data.dtype.isnative:
        return data.astype(data.dtype.newbyteorder("="))
    return data


def _assign_names(model: Model, inputs: Any, required_names: list[str]) -> Feeds:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    items = tuple(inputs) if _has_item_per_input(model, inputs, required_names) else (inputs,)
    if len(items) != len(required_names):
        raise GraphlabError(
            f"{model.name} takes {len(required_names)} inputs ({format_names(required_names)}) "
            f"but got {len(items)}. Pass a dict by name, or a tuple in this order."
        )
    return dict(zip(required_names, items, strict=True))


def _has_item_per_input(model: Model, inputs: Any, required_names: list[str]) -> bool:
    """A list may instead be one input: a nested list of numbers, or a sequence of tensors."""
    if isinstance(inputs, tuple):
        return True
    if not isinstance(inputs, list) or not all(hasattr(item, "shape") for item in inputs):
        return False
    return len(required_names) != 1 or isinstance(model.graph.inputs[0].type, ir.TensorType)


def validate_input(
    data: Any, value_type: ir.TypeProtocol | None, expected: TensorType, subject: str
) -> Any:
    """A copy of `data`, if it has `value_type` and the `expected` shape. Errors name `subject`."""
    if isinstance(value_type, ir.OptionalType):
        if data is None:
            return None
        return validate_input(data, value_type.elem_type, TensorType(), subject)
    if isinstance(value_type, ir.SequenceType):
        if not isinstance(data, list | tuple):
            raise GraphlabError(
                f"{subject} is a sequence, but got {type(data).__name__}. Pass a list of arrays."
            )
        return [validate_input(item, value_type.elem_type, TensorType(), subject) for item in data]
    dtype = value_type.dtype.numpy() if value_type is not None and value_type.dtype else None
    array = convert_to_array(data, dtype, subject)
    if dtype is not None:
        _check_dtype(get_dtype_name(array.dtype), get_dtype_name(dtype), subject)
    if expected.shape is not None:
        _check_shape(array.shape, expected.shape, subject)
    return np.array(array, dtype, order="C")


def convert_to_array(data: Any, dtype: np.dtype[Any] | None, subject: str) -> np.ndarray:
    """`data` as an array. Python numbers take `dtype` if it can hold them; arrays keep theirs."""
    framework_array = _convert_framework_tensor(data)
    if framework_array is not None:
        return framework_array
    try:
        array = np.asarray(data)
    except ValueError:
        raise GraphlabError(f"{subject} is a ragged list. Pass an array.") from None
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise GraphlabError(
            f"{subject} must be an array, but has type {type(data).__name__}. Pass a NumPy array."
        )
    if array.dtype.kind == "S":
        try:
            return np.char.decode(array, "utf-8")
        except UnicodeDecodeError:
            raise GraphlabError(
                f"{subject} holds bytes that are not UTF-8. Decode them with np.char.decode."
            ) from None
    has_python_numbers = not hasattr(data, "dtype") and array.dtype.kind in "biuf"
    if has_python_numbers and dtype is not None and dtype.kind != "O":
        converted = array.astype(dtype)
        if is_float(dtype) or np.array_equal(converted, array):
            return converted
    return array


def _convert_framework_tensor(data: object) -> np.ndarray | None:
    if isinstance(data, np.ndarray | np.generic | int | float | list | tuple):
        return None
    for model_format in FORMATS.load_all():
        array = model_format.convert_tensor(data)
        if array is not None:
            return array
    return None


def _check_dtype(actual: str, expected: str, subject: str) -> None:
    if actual != expected:
        raise GraphlabError(
            f"{subject} must have type {expected}, but has {actual}. Use .astype({expected!r})."
        )


def _check_shape(actual: tuple[int, ...], expected: Shape, subject: str) -> None:
    if _matches_shape(actual, expected):
        return
    remedy = "Reshape it, or export the model with dynamic dimensions."
    if _matches_shape((1, *actual), expected):
        remedy = "Add the batch axis with x[None]."
    elif len(actual) == 4:
        batch, height, width, channels = actual
        if _matches_shape((batch, channels, height, width), expected):
            remedy = "It has its channels last: use x.transpose(0, 3, 1, 2)."
    expected_text = ", ".join(map(str, expected))
    raise GraphlabError(
        f"{subject} must have shape [{expected_text}], but has {list(actual)}. {remedy}"
    )


def _matches_shape(actual: tuple[int, ...], expected: Shape) -> bool:
    """A named dimension matches any size."""
    if len(actual) != len(expected):
        return False
    pairs = zip(actual, expected, strict=True)
    return all(isinstance(dim, str) or dim == size for size, dim in pairs)
