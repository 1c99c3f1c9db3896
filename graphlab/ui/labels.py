"""Shapes, weights and constants as labels that are short enough for the graph."""

from collections.abc import Iterable

import onnx_ir as ir

from graphlab.model import Model, TensorType
from graphlab.model.graph import get_stored_tensor
from graphlab.model.quantization_params import QuantizationTable
from graphlab.model.types import ELEMENT_NAMES
from graphlab.ui.dim_names import DimNames

DIM_SEPARATOR = "×"

_MAX_WRITTEN_ELEMENTS = 16
# A caption has less room than the Op tab. Short lists of integers are usually axes or shapes.
_MAX_CAPTION_FLOATS = 1
_MAX_CAPTION_INTEGERS = 4
_MAX_EXACT_INTEGER = 1e12
"""A larger integer is usually a sentinel, such as the end of an unbounded slice."""


class TensorLabels:
    """The labels of one model's tensors.

    Args:
        model: The model that holds the tensors.
        show_values: If False, no label reveals a weight's data.
        infer_types: If False, only the inputs and the stored tensors have a known type.
    """

    def __init__(self, model: Model, show_values: bool, infer_types: bool = True) -> None:
        self._model = model
        self._show_values = show_values
        self._get_type = model.types.__getitem__ if infer_types else _get_declared_type
        self._quantization_table = model.quantization_table if show_values else QuantizationTable()
        self._dim_names = DimNames(model.graph.inputs)
        self._shape_labels: dict[TensorType, str] = {}
        self._weight_labels: dict[ir.Value, str] = {}

    def is_quantized(self, value: ir.Value) -> bool:
        return value in self._quantization_table.qparams_by_value

    def format_dtype(self, value: ir.Value) -> str:
        return self._get_type(value).dtype or ""

    def format_shape(self, value: ir.Value) -> str:
        """Returns text such as 'batch×12×sequence' or 'N×24×H/2'."""
        tensor_type = self._get_type(value)
        label = self._shape_labels.get(tensor_type)
        if label is None:
            label = self._shape_labels[tensor_type] = self._build_shape_label(tensor_type)
        return label

    def find_dim_definitions(self, shape_label: str) -> dict[str, str]:
        """The definitions of the short names in a result of `format_shape`."""
        return self._dim_names.find_definitions(shape_label.split(DIM_SEPARATOR))

    def format_quantization(self, value: ir.Value) -> str:
        """Returns text such as 'uint8, scale 0.02, zero 128', or '' if it is not quantised."""
        qparams = self._quantization_table.describe_qparams(value)
        return f"{self.format_dtype(value)}, {qparams}" if qparams else ""

    def format_weight(self, value: ir.Value) -> str:
        """The data of a small constant, or else text such as '⟨64×3×7×7⟩'."""
        if value not in self._weight_labels:
            self._weight_labels[value] = (
                self._format_quantized_weight(value)
                or self._format_weight_data(value)
                or f"⟨{self.format_shape(value)}⟩"
            )
        return self._weight_labels[value]

    def _build_shape_label(self, tensor_type: TensorType) -> str:
        dtype = tensor_type.dtype or ""
        is_container = "<" in dtype
        if tensor_type.shape is None or is_container:
            return dtype
        return join_dims(map(self._dim_names.format_dim, tensor_type.shape))

    def _format_weight_data(self, value: ir.Value) -> str | None:
        tensor_type = self._get_type(value)
        is_float = "float" in str(tensor_type.dtype)
        max_size = _MAX_CAPTION_FLOATS if is_float else _MAX_CAPTION_INTEGERS
        if not self._show_values or tensor_type.size is None or tensor_type.size > max_size:
            return None
        return format_small_constant(self._model, value)

    def _format_quantized_weight(self, value: ir.Value) -> str | None:
        """Returns text such as '⟨64×3×7×7 int8, axis 0⟩', but None for a bias."""
        if len(self._get_type(value).shape or ()) <= 1:
            return None
        quantized_value = self._quantization_table.find_quantized_value(value)
        if quantized_value is None:
            return None
        qparams = self._quantization_table.qparams_by_value[quantized_value].resolve_static_params()
        if qparams is None:
            return None
        if qparams.packing:
            label = f"{self.format_shape(value)} {qparams.packing[0]} bits"
        else:
            label = f"{self.format_shape(value)} {self.format_dtype(quantized_value)}"
        if qparams.axis is not None and not qparams.block_size:
            label += f", axis {qparams.axis}"
        return f"⟨{label}⟩"


def join_dims(dims: Iterable[int | str]) -> str:
    return DIM_SEPARATOR.join(map(str, dims)) or "scalar"


def _get_declared_type(value: ir.Value) -> TensorType:
    """The types that a file declares for computed tensors are often stale, so they are ignored."""
    tensor = get_stored_tensor(value)
    if tensor is not None:
        return TensorType(ELEMENT_NAMES.get(tensor.dtype), tuple(tensor.shape.numpy()))
    if value.is_graph_input():
        return TensorType.from_input(value)
    return TensorType()


def format_small_constant(model: Model, value: ir.Value) -> str | None:
    """The data of `value`, if it is a constant of a few elements."""
    tensor = get_stored_tensor(value)
    if tensor is None:
        return _format_value_attribute(model, value.producer())
    try:
        if tensor.size > _MAX_WRITTEN_ELEMENTS:
            return None
        data = tensor.numpy().tolist()
    except Exception:  # each format's loader has its own errors, which a run reports
        return None
    return _format_data(data)


def _format_value_attribute(model: Model, node: ir.Node | None) -> str | None:
    """Some dialects pass an axis or a size as an op that holds it in the attribute "value"."""
    if node is None or node.inputs or "value" not in node.attributes:
        return None
    data = node.attributes["value"].value
    if data is None or model.dialect.get_traits(node).function not in ("full", "constant"):
        return None
    return _format_data(data)


def _format_data(data: object) -> str:
    if isinstance(data, list):
        return f"[{', '.join(map(_format_data, data))}]"
    if isinstance(data, float) or (isinstance(data, int) and abs(data) > _MAX_EXACT_INTEGER):
        return f"{data:.4g}"
    return str(data)
