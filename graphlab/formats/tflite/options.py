"""Convert between an op's table of options and its attributes.

An attribute has the field's name in the schema, as in `stride_w`. An enum is its member's name, and
the index of a subgraph is that subgraph.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir

from graphlab.formats.tflite.schema import (
    decode_text,
    get_enum_names,
    get_enum_numbers,
    load_schema,
)

_OPTION_UNIONS = {"builtinOptions": "BuiltinOptions", "builtinOptions2": "BuiltinOptions2"}
"""The two fields of an `Operator` that may hold its options, and their union types."""

_TENSOR_TYPE_ATTRIBUTES = """idx_out_type in_data_type key_dtype out_data_type out_type output_type
    quantized_bias_type value_dtype""".split()
_ENUM_BY_ATTRIBUTE = dict.fromkeys(_TENSOR_TYPE_ATTRIBUTES, "TensorType") | {
    "algorithm": "RngAlgorithm",
    "combiner": "CombinerType",
    "compare_type": "StablehloComparisonType",
    "comparison_direction": "StablehloComparisonDirection",
    "fused_activation_function": "ActivationFunctionType",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "padding": "Padding",
    "reduce_function": "ReduceWindowFunction",
    "type": "LSHProjectionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
}
_SUBGRAPH_FIELD = re.compile(r"subgraph|calledComputations|\w+Subgraph(Index|Indices)")

_OP_TYPES_BY_TABLE = {
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "RandomOptions": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "ReducerOptions": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
"""The tables that are not named after their ops."""


def find_options_table(op_type: str) -> str:
    """The table of a built-in op, or an empty string if it has none."""
    for table, op_types in _OP_TYPES_BY_TABLE.items():
        if op_type in op_types.split():
            return table
    lower_case_name = f"{op_type.replace('_', '').lower()}options"
    for union in _OPTION_UNIONS.values():
        for table in get_enum_numbers(union):
            if table.lower() == lower_case_name:
                return table
    return ""


@functools.cache
def get_field_names(table: str) -> dict[str, str]:
    """The generated class's name for each attribute of `table`."""
    fields = vars(_create_options(table)) if table else {}
    return {_to_attribute_name(field): field for field in fields}


def get_default_value(table: str, attribute_name: str) -> Any:
    """None for a vector or a string."""
    return getattr(_create_options(table), get_field_names(table)[attribute_name])


def get_enum_choices(table: str, attribute_name: str) -> Mapping[str, int]:
    """The members of the attribute's enum. It is empty for any other attribute."""
    enum_name = _ENUM_BY_ATTRIBUTE.get(attribute_name)
    # StableHLO's `padding` is a vector.
    if enum_name is None or get_default_value(table, attribute_name) is None:
        return {}
    return get_enum_numbers(enum_name)


def read_options(
    operator: Any, read_subgraph: Callable[[int], ir.Graph]
) -> tuple[str, list[ir.Attr]]:
    """The name of the operator's table, and its fields as attributes."""
    for union_field, union in _OPTION_UNIONS.items():
        options = getattr(operator, union_field)
        if options is None:
            continue
        table = get_enum_names(union)[getattr(operator, f"{union_field}Type")]
        attributes = []
        for name, field in get_field_names(table).items():
            value = getattr(options, field)
            # A bias type of 0 is FLOAT32 by its name, but means that the type is not stated.
            if value is None or (name == "quantized_bias_type" and not value):
                continue
            if not _SUBGRAPH_FIELD.fullmatch(field):
                attributes.append(_create_attribute(name, value))
            elif isinstance(value, np.ndarray):
                attributes.append(ir.AttrGraphs(name, list(map(read_subgraph, value.tolist()))))
            else:
                attributes.append(ir.AttrGraph(name, read_subgraph(value)))
        return table, attributes
    return "", []


def write_options(
    operator: Any,
    table: str,
    attributes: Mapping[str, Any],
    add_subgraph: Callable[[ir.Graph], int],
) -> None:
    """Set the options of `operator`. `attributes` are as `get_attributes` returns them."""
    if not table:
        return
    options = _fill_options(table, attributes, add_subgraph)
    for union_field, union in _OPTION_UNIONS.items():
        if table in get_enum_numbers(union):
            setattr(operator, union_field, options)
            setattr(operator, f"{union_field}Type", get_enum_numbers(union)[table])


def check_options(table: str, attributes: Mapping[str, Any]) -> None:
    """Raise the error that a save would, for an attribute that its field cannot hold."""
    if table:
        _fill_options(table, attributes, lambda graph: 0).Pack(flatbuffers.Builder())


def _fill_options(
    table: str, attributes: Mapping[str, Any], add_subgraph: Callable[[ir.Graph], int]
) -> Any:
    options = _create_options(table)
    for name, value in attributes.items():
        if isinstance(value, ir.Graph):
            value = add_subgraph(value)
        elif isinstance(value, list):
            value = [add_subgraph(item) if isinstance(item, ir.Graph) else item for item in value]
        elif isinstance(value, str):
            value = get_enum_choices(table, name).get(value, value)
        setattr(options, get_field_names(table)[name], value)
    return options


def _create_options(table: str) -> Any:
    return getattr(load_schema(), f"{table}T")()


def _to_attribute_name(field: str) -> str:
    """'dilationWFactor' gives 'dilation_w_factor', and 'bodySubgraphIndex' 'body_subgraph'."""
    name = re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", field)
    return re.sub("(?<=_subgraph)_(index|indices)", "", name)


def _create_attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, bytes):
        return ir.AttrString(name, decode_text(value))
    if isinstance(value, float):
        return ir.AttrFloat32(name, value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            return ir.AttrFloat32s(name, value.tolist())
        return ir.AttrInt64s(name, value.astype(np.int64).tolist())
    if name in _ENUM_BY_ATTRIBUTE and value in get_enum_names(_ENUM_BY_ATTRIBUTE[name]):
        return ir.AttrString(name, get_enum_names(_ENUM_BY_ATTRIBUTE[name])[value])
    return ir.AttrInt64(name, int(value))
