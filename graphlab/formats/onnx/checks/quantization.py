"""Checks of the quantisation scales."""

import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes
from graphlab.formats.onnx.checks.fixes import create_strip_quantization_fix

_SCALE_INPUT_INDICES = {
    "QuantizeLinear": [1],
    "DequantizeLinear": [1],
    # The scales of the input, the weight and the output.
    "QLinearConv": [1, 4, 6],
    "QLinearMatMul": [1, 4, 6],
}
_DYNAMICALLY_QUANTIZED_LAYERS = ("MatMulInteger", "ConvInteger")


def check_dynamic_quant_scales(context: OnnxCheckContext) -> FindingsWithFixes:
    if context.target is not None and context.target.dynamic_quant_scale:
        return
    nodes = [node for node in context.nodes if _has_dynamic_scale(node, context)]
    if not nodes:
        return
    for node in nodes:
        for consumer in node.successors():
            if consumer.op_type in _DYNAMICALLY_QUANTIZED_LAYERS:  # the same fix removes it
                context.reported_nodes.add(consumer)
    message = (
        f"A quantisation scale is computed at run time, at {format_nodes(nodes)}, and compilers "
        "need it beforehand. Go back to floats, then quantise statically with calibration data."
    )
    stage = context.get_failure_stage("compile")
    finding = context.report_nodes(nodes, "dynamic-quant-scale", stage, message)
    yield finding, [create_strip_quantization_fix(context)]


def check_per_channel_quant(context: OnnxCheckContext) -> FindingsWithFixes:
    target = context.target
    support = "weights" if target is None else target.per_channel_quant
    if support == "any":
        return
    nodes = []
    for node in context.nodes:
        scales = (
            _get_activation_scales(node, context) if support == "weights" else _get_scales(node)
        )
        if any(_is_per_channel(scale, context) for scale in scales):
            nodes.append(node)
    if not nodes:
        return
    restriction = "only for weights" if support == "weights" else "nowhere"
    message = (
        f"There is a scale for each channel at {format_nodes(nodes)}, "
        f"which {target or 'a compiler'} takes {restriction}."
    )
    stage = context.get_failure_stage("compile")
    finding = context.report_nodes(nodes, "per-channel-quant", stage, message)
    yield finding, [create_strip_quantization_fix(context)]


def _has_dynamic_scale(node: ir.Node, context: OnnxCheckContext) -> bool:
    if node.op_type == "DynamicQuantizeLinear":
        return True
    return not all(context.is_compile_time_constant(scale) for scale in _get_scales(node))


def _is_per_channel(scale: ir.Value, context: OnnxCheckContext) -> bool:
    element_count = context.rule_context.shape_analysis[scale].element_count
    return element_count is not None and element_count > 1


def _get_scales(node: ir.Node) -> list[ir.Value]:
    scale_indices = _SCALE_INPUT_INDICES.get(node.op_type, [])
    scales = []
    for index, value in enumerate(node.inputs):
        if index in scale_indices and value is not None:
            scales.append(value)
    return scales


def _get_activation_scales(node: ir.Node, context: OnnxCheckContext) -> list[ir.Value]:
    if not node.inputs or context.is_compile_time_constant(node.inputs[0]):
        return []
    return _get_scales(node)[::2]  # of three scales, the second is the weight's
