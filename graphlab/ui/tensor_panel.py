"""What the Tensor tab shows: a tensor as real numbers or integers, and the reference's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.arrays import read_stored_array, to_host
from graphlab.model.graph import get_defined_values, get_output_values, get_stored_tensor, is_unused
from graphlab.model.quantization_params import QuantizationParams
from graphlab.model.types import ELEMENT_TYPES, is_float
from graphlab.ui import tensor_view
from graphlab.ui.analysis import Analysis
from graphlab.ui.request_server import BinaryResponse
from graphlab.ui.tensor_view import SliceSelection
from graphlab.ui.token_axes import describe_token_axes


class _Quantization(NamedTuple):
    qparams: QuantizationParams
    integer_dtype: np.dtype[Any]


def summarize_tensor(
    analysis: Analysis,
    name: str | None,
    selections_by_shape: Mapping[tuple[int, ...], SliceSelection],
    as_integers: bool,
) -> BinaryResponse:
    """The `TensorSummary` of widgets/src/panels/tensor.ts, with the heat maps of one slice.

    If `name` is None, the tensor is the result of the op that ran last.
    """
    if name is None:
        name = _get_last_result_name(analysis)
    array = _load_display_array(analysis, name, as_integers)
    if array is None:
        return BinaryResponse({"pending_producer": _get_producer_name(analysis, name)}, [])
    selection = selections_by_shape.get(array.shape) or tensor_view.get_default_slice(array.shape)
    rendered_slice = BinaryResponse(None, [])
    if array.size:
        rendered_slice = _render_with_reference(analysis, name, array, selection, as_integers)
    value = _resolve_value(analysis, name)
    quantization = _find_quantization(analysis, name)
    summary = tensor_view.compute_statistics(array) | {
        "name": name,
        "comparison": _describe_comparison(analysis, name),
        "qparams": quantization and f"{quantization.integer_dtype.name}, {quantization.qparams}",
        "snippet": _format_snippet(analysis.model, name, as_integers),
        "slice_selection": selection,
        "slice": rendered_slice.result,
        "token_axes": describe_token_axes(analysis.model, value, array.shape),
    }
    return BinaryResponse(summary, rendered_slice.buffers)


def render_tensor_slice(
    analysis: Analysis, name: str, selection: SliceSelection, as_integers: bool
) -> BinaryResponse:
    """The result is None if the tensor is not computed yet."""
    array = _load_display_array(analysis, name, as_integers)
    if array is None:
        return BinaryResponse(None, [])
    return _render_with_reference(analysis, name, array, selection, as_integers)


def _render_with_reference(
    analysis: Analysis, name: str, actual: np.ndarray, selection: SliceSelection, as_integers: bool
) -> BinaryResponse:
    expected = None
    # The reference holds real numbers, which cannot be compared with integers.
    if not as_integers or _find_quantization(analysis, name) is None:
        expected = analysis.get_reference_tensor(name, actual.shape)
    arrays = [actual] if expected is None else [actual, expected]
    return BinaryResponse(*tensor_view.render_slice(arrays, selection))


def _get_last_result_name(analysis: Analysis) -> str:
    """The first output that is used, as the front end chooses it."""
    op_name = analysis.stepper.op if analysis.has_stepper else None
    outputs = [] if op_name is None else get_output_values(analysis.model.get_node(op_name))
    if not outputs:
        raise GraphlabError("No op with a result has just run. Step, or select a tensor.")
    used_outputs = [value for value in outputs if not is_unused(value)]
    return str((used_outputs or outputs)[0].name)


def _get_producer_name(analysis: Analysis, name: str) -> str | None:
    """The op that computes the tensor `name`. For an input of a body, that body's first op."""
    value = _resolve_value(analysis, name)
    node = value.producer() or next(iter(value.graph or ()), None)
    return name if node is None else node.name


def _describe_comparison(analysis: Analysis, name: str) -> dict[str, str] | None:
    """The tensor's row in the diff, if that has been computed."""
    row = analysis.get_tensor_row(name)
    if row is None:
        return None
    return {
        column: f"{value:.3g}" if isinstance(value, float) else str(value)
        for column, value in row._asdict().items()
    }


def _format_snippet(model: Model, name: str, as_integers: bool) -> str:
    is_quantized = model.values.get(name) in model.quantization_table.qparams_by_value
    if is_quantized and not as_integers:
        return f"explorer.stepper.real({name!r})"
    return f"explorer.stepper[{name!r}]"


def _load_display_array(analysis: Analysis, name: str, as_integers: bool) -> np.ndarray | None:
    """The tensor `name` as real numbers, or as its quantised integers."""
    array = _load_array(analysis, name)
    quantization = _find_quantization(analysis, name)
    if array is None or quantization is None:
        return array
    qparams, integer_dtype = quantization
    array = to_host(array)
    if not is_float(array.dtype):
        return qparams.unpack_integers(array) if as_integers else qparams.dequantize_array(array)
    if as_integers:
        return qparams.quantize_array(array.astype(np.float32), integer_dtype)
    return array


def _load_array(analysis: Analysis, name: str) -> np.ndarray | None:
    """A weight, or an activation that the stepper has computed. None if it has not yet."""
    if fault := analysis.find_runtime_fault(name):
        return fault.actual
    value = _resolve_value(analysis, name)
    weight = get_stored_tensor(value)
    if weight is not None and not analysis.has_stepper:
        return read_stored_array(weight)  # a model that cannot run still shows its weights
    if not analysis.stepper.has_value(value):
        return None if weight is None else read_stored_array(weight)
    array = metrics.to_array(analysis.stepper.peek_value(value))
    return np.zeros(0) if array is None else array


def _resolve_value(analysis: Analysis, name: str) -> ir.Value:
    """A tensor, or the first output of an op. Open frames come first, since names repeat."""
    model = analysis.model
    open_frames = analysis.stepper.cursor.stack[1:] if analysis.has_stepper else []
    for frame in reversed(open_frames):
        if name in frame.program.values_by_name:
            return frame.program.values_by_name[name]
    if name in model.values:
        return model.values[name]
    for graph in (model.graph, *(function.graph for function in model.ir.functions.values())):
        for body in (graph, *graph.subgraphs()):
            for value in get_defined_values(body):
                if value.name == name:
                    return value
    if name in model.nodes and model.nodes[name].outputs:
        return model.nodes[name].outputs[0]
    return model.get_value(name)


def _find_quantization(analysis: Analysis, name: str) -> _Quantization | None:
    """For a tensor that is quantised, or is the float side of a quantise or dequantise op."""
    model = analysis.model
    table = model.quantization_table
    value = model.values.get(name)
    quantized_value = None if value is None else table.find_quantized_value(value)
    if quantized_value is None:
        return None
    qparams = table.qparams_by_value[quantized_value].resolve_static_params()
    if qparams is None and analysis.has_stepper and analysis.stepper.has_value(quantized_value):
        qparams = analysis.stepper.grid(str(quantized_value.name))
    if qparams is None:
        return None
    element_type = ELEMENT_TYPES[model.types[quantized_value].dtype or "int8"]
    return _Quantization(qparams, element_type.numpy())
