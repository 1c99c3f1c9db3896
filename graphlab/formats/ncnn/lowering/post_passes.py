"""The passes that run on ncnn's own graph, after the lowering."""

import functools

import onnx_ir as ir

from graphlab.formats.ncnn.layers import ACTIVATIONS, CONVOLUTION_LAYERS, DECONVOLUTION_LAYERS
from graphlab.formats.ncnn.splits import insert_splits
from graphlab.model import Model
from graphlab.rewriting.context import Context
from graphlab.rewriting.pass_types import FunctionalPass, Step, require, rule

_LAYERS_WITH_ACTIVATION = [
    f"ncnn.{layer_type}"
    for layer_type in ("InnerProduct", *CONVOLUTION_LAYERS, *DECONVOLUTION_LAYERS)
]
_FUSED_ACTIVATIONS = {
    "ReLU": ("leaky_relu", ["slope"]),
    "Clip": ("clip", ["min", "max"]),
    "Sigmoid": ("sigmoid", []),
    "Mish": ("mish", []),
    "HardSwish": ("hard_swish", ["alpha", "beta"]),
}
"""For each layer, its fused activation and the parameters that become `activation_params`."""


@rule(*(f"ncnn.{layer_type}" for layer_type in _FUSED_ACTIVATIONS), format="ncnn")
def fuse_activation(node: ir.Node, context: Context) -> ir.Value:
    """A convolution can apply its activation to each element as it computes it.

    The blob between them is then never written, so a diff finds no counterpart for that tensor.
    """
    layer = context.producer(node.inputs[0], *_LAYERS_WITH_ACTIVATION)
    require(not layer.attributes.get_int("activation_type"), "the layer has an activation already")
    activation, parameter_names = _FUSED_ACTIVATIONS[node.op_type]
    if node.op_type == "ReLU" and not node.attributes:  # it has no slope
        activation = "relu"
        parameter_names = []
    activation_params = [node.attributes[name].value for name in parameter_names]
    return context.like(
        layer,
        activation_type=ACTIVATIONS.index(activation),
        activation_params=activation_params or None,
    )


@functools.partial(FunctionalPass, format="ncnn")
def insert_split(model: Model) -> tuple[Model, list[Step]]:
    """In ncnn a blob has one consumer, which may overwrite it.

    A Split layer gives each consumer of a shared blob its own copy.
    """
    result = model.replace_graph(model.ir.clone())
    steps = []
    for split in insert_splits(result.graph):
        consumer_names = [str(consumer.name) for consumer in split.successors()]
        steps.append(Step("insert_split", consumer_names, [str(split.name), *consumer_names], {}))
    return result, steps
