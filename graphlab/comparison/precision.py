"""The numeric precision in which each side of a comparison computes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphlab.comparison import tolerances
from graphlab.comparison.backward_slices import get_machine_epsilon
from graphlab.execution.variants import ValueRange
from graphlab.model import Model, TensorType
from graphlab.model.graph import get_attributes, get_stored_tensor, is_constant_op, walk_nodes
from graphlab.model.types import ELEMENT_NAMES, MACHINE_EPSILONS


@dataclass(frozen=True)
class Precision:
    epsilons: tuple[float, ...]
    """For each side, the machine epsilon of its narrowest float dtype."""
    is_quantized: bool
    is_calibrated: bool
    """Whether a side has static ranges for activations, which hold only for calibration data."""
    runtime_epsilon: float
    """The coarsest rounding that the dtypes of the tensors do not show."""

    @classmethod
    def from_graphs(cls, graphs: Sequence[Model], dump_epsilon: float | None = None) -> Precision:
        """`dump_epsilon` is that of a reference without a graph: dumped tensors or a function."""
        epsilons = [_find_epsilon(graph) for graph in graphs]
        if dump_epsilon:
            epsilons.append(dump_epsilon)
        runtime_epsilons = [graph.runtime.machine_epsilon for graph in graphs]
        return cls(
            tuple(epsilons),
            is_quantized=any(map(_is_quantized, graphs)),
            is_calibrated=any(map(_is_calibrated, graphs)),
            runtime_epsilon=max([tolerances.FLOAT32_EPSILON, *runtime_epsilons]),
        )

    @property
    def epsilon(self) -> float:
        """The coarsest relative spacing on either side."""
        quantization_epsilon = tolerances.QUANTIZATION_EPSILON if self.is_quantized else 0
        return max(*self.epsilons, tolerances.FLOAT32_EPSILON, quantization_epsilon)

    @property
    def noise_epsilon(self) -> float:
        """The minimum relative perturbation. A tensor of a narrow dtype gets a larger one."""
        return self.epsilon if self.is_lossy else self.runtime_epsilon

    @property
    def is_lossy(self) -> bool:
        """Whether the sides may differ by more than rounding, with no faulty op."""
        return self.is_quantized or len(set(self.epsilons)) > 1

    @property
    def value_range(self) -> ValueRange:
        """The input values on which both sides can be expected to agree."""
        if self.is_calibrated:
            return ValueRange.CALIBRATED
        if self.epsilon == tolerances.FLOAT32_EPSILON:
            return ValueRange.ANY
        return ValueRange.SAME_MAGNITUDE


def has_low_precision(model: Model) -> bool:
    """Return whether `model` has inputs or weights narrower than float32, or quantized ops."""
    has_narrow_floats = any(dtype in MACHINE_EPSILONS for dtype in _collect_source_dtypes(model))
    return has_narrow_floats or _has_quantized_op(model, model.graph)


def _collect_source_dtypes(model: Model) -> set[str | None]:
    """Return the dtypes of the inputs and the weights."""
    values = (*model.graph.inputs, *model.graph.initializers.values())
    return {TensorType.from_value(value).dtype for value in values}


def _find_epsilon(model: Model) -> float:
    """Use only declared dtypes: type inference costs more than the comparison of a small model."""
    dtypes = _collect_source_dtypes(model)
    for node in walk_nodes(model.graph):
        dtypes.update(map(ELEMENT_NAMES.get, _list_declared_element_types(model, node)))
    float_dtypes = {dtype for dtype in dtypes if dtype and "float" in dtype}
    if float_dtypes == {"float64"}:
        return tolerances.FLOAT64_EPSILON
    dtype_epsilons = map(get_machine_epsilon, dtypes)
    return max(tolerances.FLOAT32_EPSILON, model.runtime.machine_epsilon, *dtype_epsilons)


def _list_declared_element_types(model: Model, node: ir.Node) -> list[ir.DataType]:
    """Return the element types that the outputs or the attributes of `node` declare."""
    element_types = [value.dtype for value in node.outputs if value.dtype]
    if is_constant_op(node):
        tensor = get_stored_tensor(node.outputs[0]) if node.outputs else None
        if tensor is not None:
            element_types.append(tensor.dtype)
    elif "to" in node.attributes and model.dialect.get_traits(node).function == "cast":
        element_types.append(get_attributes(node).get("to", ir.DataType.UNDEFINED))
    return element_types


def _has_quantized_op(model: Model, nodes: Iterable[ir.Node]) -> bool:
    return any(model.dialect.get_traits(node).is_quantized for node in nodes)


def _is_quantized(model: Model) -> bool:
    return (
        model.format.has_quantized_weights(model)
        or bool(model.quantization_table.qparams_by_value)
        or _has_quantized_op(model, walk_nodes(model.graph))
    )


def _is_calibrated(model: Model) -> bool:
    if model.format.has_static_quantization:
        return _is_quantized(model)
    for value, qparams in model.quantization_table.qparams_by_value.items():
        if _is_activation(model, value) and qparams.resolve_static_params():
            return True
    return False


def _is_activation(model: Model, value: ir.Value) -> bool:
    producer = value.producer()
    if producer is None or get_stored_tensor(value) is not None:
        return False
    # The rows gathered from a quantized table have that table's range, whatever the input is.
    return model.dialect.get_traits(producer).function != "gather"
