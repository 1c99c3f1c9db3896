"""Rules for activations and other elementwise functions of one tensor."""

import contextlib
from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.ncnn.layers import UNARY_OPERATIONS
from graphlab.formats.ncnn.lowering import numerics
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.ncnn.lowering.sign_analysis import is_positive
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import MatchFailure, require, rule


class _ActivationLayer(NamedTuple):
    layer_type: str
    attributes_by_parameter: dict[str, tuple[str, float]]
    """For each parameter of the layer, the op's attribute and that attribute's default."""


_ACTIVATION_LAYERS = {
    "Sigmoid": _ActivationLayer("Sigmoid", {}),
    "Erf": _ActivationLayer("Erf", {}),
    "Mish": _ActivationLayer("Mish", {}),
    "Relu": _ActivationLayer("ReLU", {}),
    "Tanh": _ActivationLayer("TanH", {}),
    "Softplus": _ActivationLayer("BNLL", {}),  # ncnn's own Softplus overflows
    "LeakyRelu": _ActivationLayer("ReLU", {"slope": ("alpha", op_params.LEAKY_RELU_ALPHA)}),
    "Elu": _ActivationLayer("ELU", {"alpha": ("alpha", 1.0)}),
    "Celu": _ActivationLayer("CELU", {"alpha": ("alpha", 1.0)}),
    "Selu": _ActivationLayer(
        "SELU",
        {"alpha": ("alpha", op_params.SELU_ALPHA), "lambda": ("gamma", op_params.SELU_GAMMA)},
    ),
    "HardSigmoid": _ActivationLayer(
        "HardSigmoid",
        {
            "alpha": ("alpha", op_params.HARD_SIGMOID_ALPHA),
            "beta": ("beta", op_params.HARD_SIGMOID_BETA),
        },
    ),
    "HardSwish": _ActivationLayer(
        "HardSwish",
        {
            "alpha": ("alpha", op_params.HARD_SWISH_ALPHA),
            "beta": ("beta", op_params.HARD_SIGMOID_BETA),
        },
    ),
    "Shrink": _ActivationLayer("Shrink", {"bias": ("bias", 0.0), "lambd": ("lambd", 0.5)}),
}
_UNARY_OPS = """Abs Neg Floor Ceil Sqrt Exp Log Reciprocal Round Sign
    Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh""".split()
_DOMAIN_CORRECTED_FUNCTIONS = {"Acosh": numerics.emit_acosh, "Atanh": numerics.emit_atanh}
_GATED_LAYER_BY_GATE = {"Sigmoid": "Swish", "HardSigmoid": "HardSwish", "Tanh": "Mish"}


@rule(*_ACTIVATION_LAYERS, *_UNARY_OPS, "Clip", "Gelu")
def lower_activation(node: ir.Node, net: NetBuilder) -> Blob:
    """Each activation has a layer of its own. The elementary functions share UnaryOp."""
    x = node.inputs[0]
    if node.op_type in _UNARY_OPS:
        return _lower_unary_op(node, net)
    if node.op_type == "Clip":
        minimum, maximum = op_params.parse_clip_range(node, net)
        return net.emit_elementwise_layer("Clip", x, min=minimum, max=maximum)
    if node.op_type == "Gelu":
        is_approximate = node.attributes.get_string("approximate") == "tanh"
        return net.emit_elementwise_layer("GELU", x, fast_gelu=int(is_approximate))
    if node.op_type == "HardSigmoid":
        require(_has_positive_slope(node), "its slope must be positive")
    layer_type = _ACTIVATION_LAYERS[node.op_type].layer_type
    return net.emit_elementwise_layer(layer_type, x, **_convert_attributes(node))


def _lower_unary_op(node: ir.Node, net: NetBuilder) -> Blob:
    x = node.inputs[0]
    # UnaryOp does not return infinities for these three functions.
    if node.op_type == "Exp":
        return net.emit_elementwise_layer("Exp", x)
    if node.op_type == "Log" and not is_positive(x, net):
        return net.emit_elementwise_layer("Log", x)
    if node.op_type == "Reciprocal" and not is_positive(x, net):
        return net.emit_elementwise_layer("Power", x, power=-1.0)

    if node.op_type in _DOMAIN_CORRECTED_FUNCTIONS:
        emit_function = _DOMAIN_CORRECTED_FUNCTIONS[node.op_type]
        blob = net.materialize_blob(x)
        return Blob(emit_function(blob.value, net), blob.shape)
    return net.emit_elementwise_layer(
        "UnaryOp", x, op_type=UNARY_OPERATIONS.index(node.op_type.lower())
    )


def _convert_attributes(node: ir.Node) -> Params:
    layer = _ACTIVATION_LAYERS[node.op_type]
    params = {}
    for parameter, (attribute, default) in layer.attributes_by_parameter.items():
        params[parameter] = node.attributes.get_float(attribute, default)
    return params


def _has_positive_slope(node: ir.Node) -> bool:
    """ncnn's HardSigmoid and HardSwish divide by `alpha` to find their linear range."""
    return node.attributes.get_float("alpha", 1.0) > 0


@rule("Mul")
def lower_gate(node: ir.Node, net: NetBuilder) -> Blob:
    """A tensor that is multiplied by a gate computed from itself is one layer.

    Swish(x) = x * Sigmoid(x)
    HardSwish(x) = x * HardSigmoid(x)
    Mish(x) = x * Tanh(Softplus(x))
    """
    for x, gate_output in (node.inputs, node.inputs[::-1]):
        with contextlib.suppress(MatchFailure):
            gate = _match_gate(x, gate_output, net)
            layer_type = _GATED_LAYER_BY_GATE[gate.op_type]
            return net.emit_elementwise_layer(layer_type, x, **_convert_attributes(gate))
    raise MatchFailure("neither factor is a gate on the other")


def _match_gate(x: ir.Value | None, gate_output: ir.Value | None, net: NetBuilder) -> ir.Node:
    """The producer of `gate_output`, if that is a gate function of `x`."""
    gate = net.producer(gate_output, *_GATED_LAYER_BY_GATE)
    gate_input = gate.inputs[0]
    if gate.op_type == "Tanh":
        gate_input = net.producer(gate_input, "Softplus").inputs[0]
    require(gate_input is x, "it gates another tensor")
    require(_has_positive_slope(gate), "its slope must be positive")
    return gate


@rule("PRelu")
def lower_prelu(node: ir.Node, net: NetBuilder) -> Blob:
    """PReLU has one slope for each channel. A single slope is a parameter of ReLU."""
    x, slope_value = node.inputs
    slopes = net.array(slope_value)
    if slopes.size == 1:
        return net.emit_elementwise_layer("ReLU", x, slope=float(slopes.item()))
    axes = net.choose_channels_first_axes(x)
    slope_channel_count = net.get_view_shape(slope_value, axes)[0]
    require(
        slope_channel_count == net.shape(x)[1] == slopes.size,
        "it must have one slope for each channel",
    )
    return net.emit_op_layer("PReLU", node, axes, weights=[slopes], num_slope=slopes.size)
