"""Find the scale and the zero point of each quantized tensor in a PyTorch graph."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from graphlab.formats.torch.calls import InputReference, get_call
from graphlab.formats.torch.dialect import DIALECT
from graphlab.model import TensorType
from graphlab.model.quantization_params import QuantizationParams, QuantizationTable

_DEFAULT_GROUP_SIZE = 128
"""That of `quantized_decomposed.quantize_per_channel_group`."""
_MIN_ARGUMENT_COUNT = 4
"""Each supported op takes the tensor, the scale, the zero point and at least one more argument."""
_SUBCLASS_PARAMETER_NAMES = {
    "qdata": ("scale", "zero_point"),
    "original0": ("original1", "original2"),  # after `run_decompositions`
}
"""For the attribute with a torchao weight's integers, those with its scale and zero point."""


def get_recorded_qparams(value: ir.Value) -> QuantizationParams | None:
    """The parameters of `value`, if it was one of PyTorch's quantized tensors when recorded."""
    return value.meta.get("qparams")


def set_recorded_qparams(value: ir.Value, qparams: QuantizationParams) -> None:
    value.meta["qparams"] = qparams


def find_quantization_params(graph: ir.Graph, values: Iterable[ir.Value]) -> QuantizationTable:
    """Collect parameters from the recorded `values`, from ops, and from torchao's weights."""
    table = QuantizationTable()
    for value in values:
        if qparams := get_recorded_qparams(value):
            table.qparams_by_value[value] = qparams
    for node in graph:
        _add_op_params(table, node)
    for weight in graph.initializers.values():
        if weight in table.qparams_by_value or not weight.uses():
            continue
        if qparams := _find_subclass_params(weight, graph):
            table.qparams_by_value[weight] = qparams
    return table


def _add_op_params(table: QuantizationTable, node: ir.Node) -> None:
    """Add `node` and the parameters in its arguments to `table`, if it quantizes or dequantizes."""
    function = DIALECT.get_traits(node).function
    if function not in ("quantize", "dequantize") or not node.inputs or not node.outputs:
        return
    is_quantizer = function == "quantize"
    integers = node.outputs[0] if is_quantizer else node.inputs[0]
    if integers is None:
        return
    if qparams := _parse_op_params(node, integers):
        table.qparams_by_value.setdefault(integers, qparams)
        if not is_quantizer:
            table.qparams_by_use[node, integers] = qparams
    if integers in table.qparams_by_value:
        conversion_ops = table.quantizers if is_quantizer else table.dequantizers
        conversion_ops.add(node)


def _find_subclass_params(weight: ir.Value, graph: ir.Graph) -> QuantizationParams | None:
    """torchao's int8 layers scale the product of the integers, so no op names the parameters."""
    prefix, _, attribute = str(weight.name).rpartition(".")
    if attribute not in _SUBCLASS_PARAMETER_NAMES or weight.dtype != ir.DataType.INT8:
        return None
    scale_attribute, zero_point_attribute = _SUBCLASS_PARAMETER_NAMES[attribute]
    scale = graph.initializers.get(f"{prefix}.{scale_attribute}")
    zero_point = graph.initializers.get(f"{prefix}.{zero_point_attribute}")
    if scale is None or scale.shape is None or weight.shape is None:
        return None
    if zero_point is not None and (zero_point.shape != scale.shape or not zero_point.uses()):
        zero_point = None

    shape = weight.shape.numpy()
    scale_shape = scale.shape.numpy()
    if len(scale_shape) > len(shape) or 0 in scale_shape:
        return None
    scale_shape += (1,) * (len(shape) - len(scale_shape))
    block_shape = [size // count for size, count in zip(shape, scale_shape, strict=True)]
    return _parse_block_params(weight, block_shape, scale, zero_point)


def _parse_op_params(node: ir.Node, integers: ir.Value) -> QuantizationParams | None:
    arguments: list[Any] = [
        node.inputs[tree.index] if isinstance(tree, InputReference) else tree
        for _, tree in get_call(node).positional
    ]
    if len(arguments) < _MIN_ARGUMENT_COUNT:
        return None
    if node.domain == "torchao":
        _, block_shape, scale, zero_point, *_ = arguments
        return _parse_block_params(integers, block_shape, scale, zero_point)
    if node.domain == "quantized_decomposed":
        return _parse_decomposed_params(node, integers, arguments)
    return None


def _parse_decomposed_params(
    node: ir.Node, integers: ir.Value, arguments: list[Any]
) -> QuantizationParams | None:
    """An op such as `quantize_per_channel` has the granularity in its name."""
    _, scale, zero_point, axis, *_ = arguments
    if zero_point is None:
        zero_point = 0
    match node.op_type.partition("_per_")[2]:
        case "tensor":
            return QuantizationParams(scale, zero_point)
        case "channel":
            return QuantizationParams(scale, zero_point, axis)
        case "token":  # one scale for each vector along the last axis
            shape = TensorType.from_value(integers).shape
            if shape and isinstance(shape[-1], int):
                block_shape = [1] * (len(shape) - 1) + [shape[-1]]
                return _parse_block_params(integers, block_shape, scale, zero_point)
        case "channel_group":
            group_size = dict(get_call(node).arguments).get("group_size", _DEFAULT_GROUP_SIZE)
            return _parse_block_params(integers, [1, group_size], scale, zero_point)
    return None


def _parse_block_params(
    integers: ir.Value, block_shape: Any, scale: Any, zero_point: Any
) -> QuantizationParams | None:
    """`block_shape` is the number of elements along each axis that share a scale.

    Returns None for blocks that `QuantizationParams` cannot represent.
    """
    shape = TensorType.from_value(integers).shape
    if shape is None or not isinstance(block_shape, list) or len(block_shape) != len(shape):
        return None
    if zero_point is None:
        zero_point = 0

    # A block size that is computed at run time is the full size of a dynamic axis.
    varying_axes = [
        axis
        for axis, size in enumerate(block_shape)
        if isinstance(size, int) and size != shape[axis]
    ]
    if not varying_axes:
        return QuantizationParams(scale, zero_point)
    if len(varying_axes) == 1 and block_shape[varying_axes[0]] == 1:
        return QuantizationParams(scale, zero_point, varying_axes[0])

    blocked_axes = [axis for axis, size in enumerate(block_shape) if size != 1]
    scale_shape = TensorType.from_value(scale).shape if isinstance(scale, ir.Value) else None
    if len(blocked_axes) != 1 or scale_shape is None or len(scale_shape) != len(shape):
        return None
    [axis] = blocked_axes
    if not isinstance(block_shape[axis], int):
        return None
    return QuantizationParams(scale, zero_point, axis, block_shape[axis])
