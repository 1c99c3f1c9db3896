"""The parameter domains and canonical functions of ncnn's layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.parameter_types import get_parameter_type
from graphlab.rewriting.op_catalog import AttributeDomain, OpCatalog

_FLAGS = frozenset(
    """align_corner avgpool_count_include_pad fast_gelu keepdims output_transpose transA
    transB""".split()
)
_SKIPPED_PARAMETERS = frozenset("featmask fixbug0 int8_scale_term dynamic_weight".split())
_GATE_NAMES = {
    "LSTM": ("input", "forget", "output", "cell"),
    "GRU": ("reset", "update", "new"),
}
_ACTIVATION_LAYERS = {
    "erf": "Erf",
    "gelu": "GELU",
    "mish": "Mish",
    "relu": "ReLU",
    "selu": "SELU",
    "sigmoid": "Sigmoid",
    "silu": "Swish",
    "softplus": "Softplus",
    "tanh": "TanH",
}
_BINARY_OPERATIONS = {"maximum": "max", "minimum": "min"}
"""The functions that BinaryOp knows under another name."""


class NcnnCatalog(OpCatalog):
    def get_attribute_domains(self, node: ir.Node) -> dict[str, AttributeDomain]:
        params = layers.LayerParams(node)
        domains = {}
        for name in layers.get_parameter_specs(node.op_type):
            if name in _SKIPPED_PARAMETERS:
                continue
            value = params[name]
            if labels := dict(enumerate(layers.list_enum_labels(node.op_type, name))):
                domains[name] = AttributeDomain(value, int, list(labels), labels)
            elif name in _FLAGS:
                domains[name] = AttributeDomain(value, int, (0, 1))
            elif get_parameter_type(node.op_type, name) is ir.AttributeType.FLOAT:
                domains[name] = AttributeDomain(float(value), float)
            elif domain := AttributeDomain.from_value(value):
                domains[name] = domain
        return domains

    def get_gate_names(self, node: ir.Node) -> Sequence[str]:
        return _GATE_NAMES.get(node.op_type, ())

    def create_function(
        self,
        function: str,
        operands: Sequence[ir.Value],
        dtype: np.dtype[Any],
        settings: Mapping[str, Any],
    ) -> ir.Value:
        context = self.context
        x = operands[0]
        if function in _ACTIVATION_LAYERS:
            return context.op(_ACTIVATION_LAYERS[function], x)
        if function == "leaky_relu":
            return context.op("ReLU", x, slope=settings["alpha"])
        if function == "clip":
            return context.op("Clip", x, **settings)
        if function == "softmax":
            return context.op("Softmax", x, axis=settings["axis"], fixbug0=1)
        if function in layers.UNARY_OPERATIONS:
            return context.op("UnaryOp", x, op_type=layers.UNARY_OPERATIONS.index(function))
        operation = _BINARY_OPERATIONS.get(function, function)
        if operation in layers.BINARY_OPERATIONS and x.const_value is None:
            op_type = layers.BINARY_OPERATIONS.index(operation)
            tensor = operands[1].const_value
            if tensor is None:
                return context.op("BinaryOp", *operands, op_type=op_type)
            if tensor.size == 1:
                scalar = float(tensor.numpy().item())
                return context.op("BinaryOp", x, op_type=op_type, with_scalar=1, b=scalar)
        return super().create_function(function, operands, dtype, settings)
