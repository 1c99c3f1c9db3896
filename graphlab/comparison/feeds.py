"""Give two models the same inputs, although names, order, dtypes or layouts differ."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison.metrics import to_real_pairs
from graphlab.comparison.module_adapter import load_module_adapter, trace_module
from graphlab.errors import GraphlabError, format_names
from graphlab.execution.inputs import Feeds, bind_inputs
from graphlab.execution.loading import bind_example_inputs, load, resolve_feeds
from graphlab.model import Model, TensorType
from graphlab.model.preprocessing import copy_preparation_record
from graphlab.model.quantization_params import QuantizationParams
from graphlab.model.reading import find_module_format
from graphlab.model.sources import Dims, Inputs, LiveModule, ModelSource
from graphlab.model.types import is_float

_MIN_IMAGE_RANK = 3
"""A tensor of a lower rank has no channel axis to move."""
_MAX_FOLDED_RANK = 4
"""A format whose tensors have at most this rank reshapes an input that has more axes."""


def is_module(source: object) -> bool:
    """Return whether `source` has no graph until it is traced on inputs."""
    return find_module_format(source) is not None


def resolve_model_and_feeds(
    source: Any, reference: ModelSource | None, inputs: Inputs | None, dims: Dims | None
) -> tuple[Model, Feeds]:
    """Open `source`, and return it with its feeds. It is for the entry points of public calls.

    If `reference` is a `Model`, then `inputs` may have its form, and its example inputs are used
    where `source` has none.
    """
    if is_module(source) and inputs is None and isinstance(reference, Model):
        model = _trace_on_reference_inputs(source, bind_example_inputs(reference, None, dims))
        return model, resolve_feeds(model)
    model = load(source, inputs if is_module(source) else None)
    needs_inputs = inputs is None and model.example_inputs is None and not dims
    if isinstance(reference, Model) and needs_inputs:
        if has_known_inputs(reference) or not model.format.has_batch_axis:
            with contextlib.suppress(GraphlabError):
                return model, adapt_feeds(resolve_feeds(reference), model)
    try:
        bound_model = bind_example_inputs(model, inputs, dims)
        return bound_model, resolve_feeds(bound_model)
    except GraphlabError:
        if isinstance(reference, Model) and inputs is not None:
            with contextlib.suppress(GraphlabError):
                return model, adapt_feeds(bind_inputs(reference, inputs), model)
        raise


def get_required_inputs(model: Model) -> list[ir.Value]:
    """Return the graph inputs that have no default value."""
    return [value for value in model.graph.inputs if value.const_value is None]


def has_known_inputs(model: Model) -> bool:
    """Return whether `model` has example inputs, or static shapes for all required inputs."""
    if model.example_inputs is not None:
        return True
    input_types = map(TensorType.from_value, get_required_inputs(model))
    return all(input_type.size is not None for input_type in input_types)


def adapt_feeds(feeds: Mapping[str, Any], model: Model, source: Model | None = None) -> Feeds:
    """Convert another model's `feeds` to those of `model`.

    Feeds are assigned by name. Each remaining input takes the first unassigned feed that fits it.
    If `source`, the model whose feeds they are, has quantized inputs, their real values are kept.
    """
    source_qparams = source.format.get_input_qparams(source) if source else {}
    model_qparams = model.format.get_input_qparams(model)

    def convert_feed(feed_name: str, value: ir.Value) -> Any:
        qparams_pair = source_qparams.get(feed_name), model_qparams.get(str(value.name))
        return _convert_for_input(_rescale_feed(feeds[feed_name], value, *qparams_pair), value)

    inputs_by_name = {str(value.name): value for value in model.graph.inputs}
    adapted_feeds = {}
    unassigned_names = []
    for name in feeds:
        if name in inputs_by_name:
            adapted_feeds[name] = convert_feed(name, inputs_by_name[name])
        else:
            unassigned_names.append(name)
    for name, value in inputs_by_name.items():
        is_optional = value.const_value is not None or isinstance(value.type, ir.OptionalType)
        if name in adapted_feeds or is_optional:
            continue
        if not unassigned_names:
            raise GraphlabError(
                f"{model.name} takes input {name!r}, which the other model, with "
                f"{format_names(feeds)}, lacks. Compare models that take the same inputs."
            )
        candidates = (convert_feed(feed_name, value) for feed_name in unassigned_names)
        index = _choose_feed_index(candidates, value)
        adapted_feeds[name] = convert_feed(unassigned_names.pop(index), value)
    return bind_inputs(model, copy_preparation_record(feeds, adapted_feeds))


def to_channels_first(feeds: Feeds, model: Model) -> tuple[np.ndarray, ...]:
    """Return the real values of the feeds of `model`, with each image's last axis second."""
    qparams_by_name = model.format.get_input_qparams(model)
    arrays = []
    for name, array in feeds.items():
        if name in qparams_by_name:
            array = qparams_by_name[name].dequantize_array(array)
        if array.ndim >= _MIN_IMAGE_RANK:
            array = np.ascontiguousarray(np.moveaxis(array, -1, 1))
        arrays.append(array)
    return tuple(arrays)


def add_batch_axis(feeds: Feeds) -> Feeds:
    return {name: array[None] for name, array in feeds.items()}


def _trace_on_reference_inputs(module: LiveModule, reference: Model) -> Model:
    """Trace `module` on the inputs of `reference`, whose format may have dropped the batch axis."""
    adapter = load_module_adapter(module)
    feeds = resolve_feeds(reference)
    if not reference.format.has_batch_axis:
        with contextlib.suppress(GraphlabError):
            return trace_module(module, adapter.build_arguments(module, add_batch_axis(feeds)))
    return trace_module(module, adapter.build_arguments(module, feeds))


def _choose_feed_index(candidates: Iterable[Any], value: ir.Value) -> int:
    """Return the index of the first candidate that fits the input `value`, or 0 if none does."""
    for index, data in enumerate(candidates):
        if _is_compatible(data, value):
            return index
    return 0


def _rescale_feed(
    data: Any,
    value: ir.Value,
    data_qparams: QuantizationParams | None,
    input_qparams: QuantizationParams | None,
) -> Any:
    """Return the real values of `data` in the quantization of the input `value`, if it has one."""
    if not isinstance(data, np.ndarray) or not value.dtype:
        return data
    dtype = value.dtype.numpy()
    takes_real_values = input_qparams is not None or is_float(dtype)
    if data_qparams is not None and data.dtype.kind in "iu" and takes_real_values:
        data = data_qparams.dequantize_array(data)
    if input_qparams is not None and is_float(data.dtype):
        return input_qparams.quantize_array(data, dtype)
    return data


def _convert_for_input(data: Any, value: ir.Value) -> Any:
    """Return `data` in the dtype and layout of the input `value`, as far as that is possible."""
    if not isinstance(data, np.ndarray) or not value.dtype:
        return data
    dtype = value.dtype.numpy()
    if data.dtype.kind == "c" and dtype.kind != "c":
        data = to_real_pairs(data)
    has_strings = "O" in (dtype.kind, data.dtype.kind)
    if is_float(dtype) == is_float(data.dtype) and not has_strings:
        data = data.astype(dtype, copy=False)
    elif is_float(data.dtype) and dtype.kind in "biu":
        data = _cast_if_lossless(data, dtype)
    for candidate in _generate_layouts(data):
        if _is_compatible(candidate, value):
            return candidate
    declared_type = TensorType.from_value(value)
    is_folded = data.ndim == _MAX_FOLDED_RANK < len(declared_type.shape or ())
    if is_folded and declared_type.size == data.size:
        return data.reshape([int(size) for size in declared_type.shape or ()])
    return data


def _cast_if_lossless(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """A format with only float tensors holds masks and small integers as floats."""
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    return converted if np.array_equal(converted, array) else array


def _generate_layouts(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `array` unchanged, with a batch axis added or removed, and with its channels moved."""
    batch_layouts = [array, array[None]]
    if array.ndim > 1 and array.shape[0] == 1:
        batch_layouts.append(array[0])
    yield from batch_layouts
    if array.ndim == 2:
        yield array[:, None]  # a recurrent layer has its batch axis second
    for layout in batch_layouts:
        if layout.ndim < _MIN_IMAGE_RANK:
            continue
        for channel_axis in (1, 0):
            yield np.moveaxis(layout, channel_axis, -1)
            yield np.moveaxis(layout, -1, channel_axis)


def _is_compatible(data: Any, value: ir.Value) -> bool:
    """Return whether `data` has the declared shape and dtype of the input `value`."""
    declared_shape = TensorType.from_value(value).shape
    if not isinstance(data, np.ndarray) or declared_shape is None:
        return True
    if len(declared_shape) != data.ndim or not value.dtype:
        return False
    for declared_size, size in zip(declared_shape, data.shape, strict=True):
        if not isinstance(declared_size, str) and declared_size != size:
            return False
    return bool(data.dtype == value.dtype.numpy())
