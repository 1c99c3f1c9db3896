"""The attribute domains and canonical functions of TFLite's ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.tflite import options
from graphlab.formats.tflite.dialect import FUSED_ACTIVATION
from graphlab.formats.tflite.operand_names import INPUT_NAMES
from graphlab.formats.tflite.records import get_op_record, is_quantized_value
from graphlab.model.graph import get_attributes
from graphlab.rewriting.op_catalog import AttributeDomain, OpCatalog
from graphlab.rewriting.pass_types import require

_SEARCHED_ENUMS = (FUSED_ACTIVATION, "mode", "padding")
"""The other enums select a type or a storage format."""
_WINDOW_ATTRIBUTE_PREFIXES = ("dilation_", "filter_", "stride_")
_WINDOW_SIZES = (1, 2, 3, 4, 5, 7)
"""Each axis has an attribute of its own. As choices, the search tries them in pairs."""

_ALTERNATIVE_GROUPS = [
    group.split()
    for group in (
        "ELU GELU HARD_SWISH LOGISTIC RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 TANH",
        "ADD DIV MAXIMUM MINIMUM MUL SUB",
        "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
        "ARG_MAX ARG_MIN",
        "CEIL FLOOR ROUND",
        "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL",
        "LOG_SOFTMAX SOFTMAX",
        "MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
        "RSQRT SQRT SQUARE",
    )
]
"""The ops of one group take the same inputs."""

_SAME_NAME_FUNCTIONS = """abs add ceil cos div elu equal exp floor greater greater_equal leaky_relu
    less less_equal log logical_not maximum minimum mul neg pow relu round sign sin sqrt sub
    tanh""".split()
_OP_TYPE_BY_FUNCTION = {function: function.upper() for function in _SAME_NAME_FUNCTIONS} | {
    "gelu": "GELU",
    "hard_swish": "HARD_SWISH",
    "mod": "FLOOR_MOD",
    "sigmoid": "LOGISTIC",
}


class TfliteCatalog(OpCatalog):
    def get_attribute_domains(self, node: ir.Node) -> dict[str, AttributeDomain]:
        table = get_op_record(node).options_table
        domains = {}
        for name, value in get_attributes(node).items():
            if choices := options.get_enum_choices(table, name):
                if name in _SEARCHED_ENUMS:
                    domains[name] = AttributeDomain(value, str, list(choices))
            elif isinstance(options.get_default_value(table, name), bool):
                domains[name] = AttributeDomain(value, int, (0, 1))
            elif name.startswith(_WINDOW_ATTRIBUTE_PREFIXES):
                domains[name] = AttributeDomain(value, int, _WINDOW_SIZES)
            elif domain := AttributeDomain.from_value(value):
                domains[name] = domain
        return domains

    def get_input_name(self, node: ir.Node, index: int) -> str | None:
        names = INPUT_NAMES.get(node.op_type, [])
        return names[index] if index < len(names) else None

    def list_alternative_op_types(self, node: ir.Node) -> list[str]:
        group = next((group for group in _ALTERNATIVE_GROUPS if node.op_type in group), [])
        return [op_type for op_type in group if op_type != node.op_type]

    def create_alternative(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None]
    ) -> ir.Value:
        field_names = options.get_field_names(options.find_options_table(op_type))
        attributes = {name: item for name, item in node.attributes.items() if name in field_names}
        if op_type == "SOFTMAX":
            attributes["beta"] = ir.AttrFloat32("beta", 1.0)  # the schema's default is 0
        output = self.context.op(op_type, *inputs, **attributes)
        self.context.transfer_type(node.outputs[0], output)
        return output

    def create_function(
        self,
        function: str,
        operands: Sequence[ir.Value],
        dtype: np.dtype[Any],
        settings: Mapping[str, Any],
    ) -> ir.Value:
        context = self.context
        x = operands[0]
        require(not any(map(is_quantized_value, operands)), "a new op would need its own scale")
        if function in _OP_TYPE_BY_FUNCTION:
            return context.op(_OP_TYPE_BY_FUNCTION[function], *operands, **settings)
        if function == "clip":
            lower_clipped = context.op("MAXIMUM", x, np.array(settings["min"], dtype))
            return context.op("MINIMUM", lower_clipped, np.array(settings["max"], dtype))
        if function == "softmax" and settings["axis"] == -1:
            return context.op("SOFTMAX", x, beta=1.0)
        if function == "transpose":
            return context.op("TRANSPOSE", x, np.array(settings["perm"], np.int32))
        if function == "flip":
            return context.op("REVERSE_V2", x, np.array(settings["axis"], np.int32, ndmin=1))
        return super().create_function(function, operands, dtype, settings)
