"""Find the quantized tensors of an ONNX graph.

A tensor's scale and zero point are further inputs of the ops that produce or consume it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.formats.onnx.dialect import DIALECT
from graphlab.model.graph import get_stored_tensor
from graphlab.model.quantization_params import QuantizationParams, QuantizationTable

QPARAMS_PRESERVING_OPS = frozenset(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Gather MaxPool Relu Clip Pad "
    "Resize Expand DepthToSpace NhwcMaxPool".split()
)
"""The output of these has the scale and the zero point of their first input."""

_PACKED_BIT_WIDTHS = (2, 4, 8)

DeclaredQparams = Iterator[tuple[ir.Value | None, QuantizationParams]]


class _OperandLayout(NamedTuple):
    """Input indices. A scale follows each operand, and a zero point follows each scale."""

    operand_indices: Sequence[int]
    output_scale_index: int | None
    """None if the output is not quantized."""


_UNARY_LAYOUT = _OperandLayout([0], 3)
_BINARY_LAYOUT = _OperandLayout([0, 3], 6)
_OPERAND_LAYOUTS = {
    "QLinearConv": _BINARY_LAYOUT,
    "QLinearMatMul": _BINARY_LAYOUT,
    "QLinearAdd": _BINARY_LAYOUT,
    "QLinearMul": _BINARY_LAYOUT,
    "QLinearSigmoid": _UNARY_LAYOUT,
    "QLinearLeakyRelu": _UNARY_LAYOUT,
    "QLinearAveragePool": _UNARY_LAYOUT,
    "QLinearGlobalAveragePool": _UNARY_LAYOUT,
    "QLinearSoftmax": _UNARY_LAYOUT,
    "QLinearReduceMean": _UNARY_LAYOUT,
    "QGemm": _OperandLayout([0, 3], 7),
    "QLinearWhere": _OperandLayout([1, 4], 7),
    "DynamicQuantizeMatMul": _OperandLayout([1], None),
}


def build_quantization_table(graph: ir.Graph) -> QuantizationTable:
    """The quantized tensors of `graph`, without those of its subgraphs."""
    table = QuantizationTable()
    for node in graph:
        if not node.inputs or not node.outputs:
            continue
        if DIALECT.get_traits(node).is_quantized:
            _add_quantized_op(table, node)
        elif node.op_type in QPARAMS_PRESERVING_OPS:
            _propagate_to_outputs(table, node)
    if table.qparams_by_value:
        _propagate_to_gathered_tables(table, graph)
    return table


def _add_quantized_op(table: QuantizationTable, node: ir.Node) -> None:
    read_qparams = _QPARAMS_READERS.get(node.op_type)
    if read_qparams is None:
        return
    for value, qparams in read_qparams(node):
        if value is None or qparams.scale is None or _is_scaled_float(value, qparams):
            continue
        table.qparams_by_value.setdefault(value, qparams)
        if value.producer() is not node:
            table.qparams_by_use[node, value] = qparams
    if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
        if node.outputs[0] in table.qparams_by_value:
            table.quantizers.add(node)
    elif node.op_type == "DequantizeLinear" and node.inputs[0] in table.qparams_by_value:
        table.dequantizers.add(node)


def _propagate_to_outputs(table: QuantizationTable, node: ir.Node) -> None:
    qparams = _get_per_tensor_qparams(table, node.inputs[0])
    if qparams is None:
        return
    outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
    for value in outputs:
        table.qparams_by_value[value] = qparams


def _propagate_to_gathered_tables(table: QuantizationTable, graph: ir.Graph) -> None:
    """An embedding table is dequantized only after its rows are gathered."""
    for node in reversed(graph):
        if node.op_type != "Gather":
            continue
        qparams = _get_per_tensor_qparams(table, node.outputs[0])
        if qparams is not None:
            table.qparams_by_value.setdefault(node.inputs[0], qparams)  # type: ignore[arg-type]


def _get_per_tensor_qparams(
    table: QuantizationTable, value: ir.Value | None
) -> QuantizationParams | None:
    """The parameters of `value`, unless it has a stored scale for each channel or block."""
    if value is None or value not in table.qparams_by_value:
        return None
    qparams = table.qparams_by_value[value]
    scale = get_stored_tensor(qparams.scale)
    return qparams if scale is None or scale.size == 1 else None


def _is_scaled_float(value: ir.Value, qparams: QuantizationParams) -> bool:
    """An 8-bit float has a scale too, but its representable numbers are not evenly spaced."""
    if qparams.packing:
        return False
    for operand in (value, qparams.zero_point):
        if isinstance(operand, ir.Value) and operand.dtype and operand.dtype.is_floating_point():
            return True
    return False


def _get_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _get_zero_point(node: ir.Node, index: int, default: int = 0) -> Any:
    return _get_input(node, index) or default


def _read_qparams_at(
    node: ir.Node, scale_index: int, axis: int | None = None
) -> QuantizationParams:
    scale = _get_input(node, scale_index)
    zero_point = _get_zero_point(node, scale_index + 1)
    return QuantizationParams(scale, zero_point, axis, node.attributes.get_int("block_size", 0))


def _read_quantize_qparams(node: ir.Node) -> DeclaredQparams:
    yield node.outputs[0], _read_qparams_at(node, 1, node.attributes.get_int("axis", 1))


def _read_dequantize_qparams(node: ir.Node) -> DeclaredQparams:
    yield node.inputs[0], _read_qparams_at(node, 1, node.attributes.get_int("axis", 1))


def _read_dynamic_quantize_qparams(node: ir.Node) -> DeclaredQparams:
    match node.outputs:
        case (output, scale, zero_point):
            yield output, QuantizationParams(scale, zero_point)


def _read_integer_layer_qparams(node: ir.Node) -> DeclaredQparams:
    """The inputs are: data, weight, the data's zero point, the weight's zero point."""
    axis = 0 if node.op_type == "ConvInteger" else -1
    qparams = QuantizationParams(find_weight_scale(node), _get_zero_point(node, 3), axis)
    yield _get_input(node, 1), qparams


def _read_integer_to_float_qparams(node: ir.Node) -> DeclaredQparams:
    """The inputs are: data, weight, the two scales, the two zero points."""
    qparams = QuantizationParams(_get_input(node, 3), _get_zero_point(node, 5), axis=-1)
    yield _get_input(node, 1), qparams


def _read_packed_matmul_qparams(node: ir.Node) -> DeclaredQparams:
    """The inputs are: data, packed weight, scales, zero points."""
    bit_width = node.attributes.get_int("bits", 4)
    if bit_width not in _PACKED_BIT_WIDTHS:
        return
    block_size = node.attributes.get_int("block_size")
    if not block_size:
        return
    qparams = QuantizationParams(
        scale=_get_input(node, 2),
        zero_point=_get_zero_point(node, 3, default=2 ** (bit_width - 1)),
        axis=1,
        block_size=block_size,
        packing=(bit_width, node.attributes.get_int("K", 0)),
    )
    yield _get_input(node, 1), qparams


def _read_qlinear_qparams(node: ir.Node) -> DeclaredQparams:
    return _read_operand_qparams(node, _OPERAND_LAYOUTS[node.op_type])


def _read_concat_qparams(node: ir.Node) -> DeclaredQparams:
    """The output's scale and zero point come first, and then three inputs for each operand."""
    return _read_operand_qparams(node, _OperandLayout(range(2, len(node.inputs), 3), 0))


def _read_operand_qparams(node: ir.Node, layout: _OperandLayout) -> DeclaredQparams:
    has_channels_first = node.op_type == "QLinearConv" or node.attributes.get_int("transB")
    axis = 0 if has_channels_first else -1
    for index in layout.operand_indices:
        yield _get_input(node, index), _read_qparams_at(node, index + 1, axis)
    if layout.output_scale_index is not None:
        yield node.outputs[0], _read_qparams_at(node, layout.output_scale_index)


_QPARAMS_READERS: dict[str, Callable[[ir.Node], DeclaredQparams]] = {
    "QuantizeLinear": _read_quantize_qparams,
    "DequantizeLinear": _read_dequantize_qparams,
    "DynamicQuantizeLinear": _read_dynamic_quantize_qparams,
    "MatMulInteger": _read_integer_layer_qparams,
    "ConvInteger": _read_integer_layer_qparams,
    "MatMulIntegerToFloat": _read_integer_to_float_qparams,
    "MatMulNBits": _read_packed_matmul_qparams,
    "QLinearConcat": _read_concat_qparams,
    **dict.fromkeys(_OPERAND_LAYOUTS, _read_qlinear_qparams),
}


def find_weight_scale(layer: ir.Node) -> ir.Value | None:
    """The stored scale in `Cast(layer) * (input_scale * weight_scale)`.

    Dynamic quantization writes this pattern after MatMulInteger and ConvInteger.
    """
    for cast in layer.successors():
        for rescaling in _select_multiplications(cast.successors()):
            for scale_product in _select_multiplications(rescaling.predecessors()):
                for value in scale_product.inputs:
                    if value is not None and get_stored_tensor(value) is not None:
                        return value
    return None


def _select_multiplications(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if node.op_type == "Mul"]
