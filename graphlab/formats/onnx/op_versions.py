"""How the standard ops changed between opsets, and whether a node depends on the change."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

REVIEWED_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The changes from opset 24 up to these have been reviewed. `_CHECKS` has the special cases."""


class InputType(NamedTuple):
    """What is known about one input of a node."""

    dtype: ir.DataType | None = None
    rank: int | None = None


def get_installed_opset(domain: str) -> int | None:
    """The newest opset of `domain` that `onnx` defines, or None for a custom domain."""
    opset_range = onnx.defs.C.schema_version_map().get(domain)
    return None if opset_range is None else int(opset_range[1])


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError, TypeError:  # TypeError: the opset exceeds a C int
        return None


@functools.lru_cache(maxsize=4096)
def has_changed(domain: str, op_type: str, opset: int, old_opset: int) -> bool:
    """Whether the op may have another version in `opset` than in `old_opset`."""
    installed_opset = get_installed_opset(domain)
    if opset <= old_opset or installed_opset is None:
        return False
    if opset > installed_opset:
        return True
    schema = find_schema(domain, op_type, opset)
    return schema is not None and schema.since_version > old_opset


def find_incompatibility(
    node: ir.Node, opset: int, old_opset: int, input_types: Sequence[InputType]
) -> str | None:
    """Why `node` may compute something else in `old_opset` than in `opset`. None if it cannot."""
    if not has_changed(node.domain, node.op_type, opset, old_opset):
        return None
    if opset > (get_installed_opset(node.domain) or 0):
        return (
            f"onnx {onnx.__version__} does not define opset {opset}, "
            f"so {node.op_type} may have changed"
        )
    schema = find_schema(node.domain, node.op_type, opset)
    while schema is not None and schema.since_version > old_opset:
        previous_schema = find_schema(node.domain, node.op_type, schema.since_version - 1)
        if previous_schema is None:
            return f"{node.op_type} is new in opset {schema.since_version}"
        if reason := _check_version_change(node, schema, previous_schema, input_types):
            return f"{node.op_type} changed in opset {schema.since_version}: {reason}"
        schema = previous_schema
    return None


def _check_version_change(
    node: ir.Node, schema: OpSchema, previous_schema: OpSchema, input_types: Sequence[InputType]
) -> str | None:
    """Why `node` depends on a difference between two consecutive versions of its op."""
    is_reviewed = schema.since_version <= REVIEWED_OPSETS.get(node.domain, 0)
    if not is_reviewed and not _has_same_definition(schema, previous_schema):
        return "graphlab does not know this version"
    for name, attribute in node.attributes.items():
        is_new = name in schema.attributes and name not in previous_schema.attributes
        if is_new and (attribute.is_ref() or attribute.value != _get_default_value(schema, name)):
            return f"the attribute {name} is new"
    if any(value is not None for value in node.inputs[previous_schema.max_input :]):
        return f"the input {schema.inputs[-1].name} is new"
    if any(value.name != "" for value in node.outputs[previous_schema.max_output :]):
        return f"the output {schema.outputs[-1].name} is new"
    for parameter, (dtype, _) in zip(previous_schema.inputs, input_types, strict=False):
        if dtype is not None and f"tensor({dtype.name.lower()})" not in parameter.types:
            return f"the type {dtype.name.lower()} is new for the input {parameter.name}"
    check = _CHECKS.get((node.op_type, schema.since_version))
    return check(node, input_types) if check and input_types else None


def _has_same_definition(schema: OpSchema, previous_schema: OpSchema) -> bool:
    """Whether two versions of an op differ only in the types that they accept."""
    return _describe_without_types(schema) == _describe_without_types(previous_schema)


def _describe_without_types(schema: OpSchema) -> tuple[Any, ...]:
    parameters = []
    for parameter in (*schema.inputs, *schema.outputs):
        parameters.append((parameter.name, parameter.option, parameter.description))
    attributes = {}
    for name, attribute in schema.attributes.items():
        attributes[name] = (attribute.description, attribute.default_value)
    return schema.doc, schema.deprecated, parameters, attributes


def _get_default_value(schema: OpSchema, name: str) -> Any:
    default = schema.attributes[name].default_value
    return ir.serde.deserialize_attribute(default).value if default.name else None


def _get_attribute(node: ir.Node, name: str, default: Any) -> Any:
    """The attribute's value, or None if it refers to an attribute of the enclosing function."""
    return node.attributes[name].value if name in node.attributes else default


def _check_gemm(node: ir.Node, input_types: Sequence[InputType]) -> str | None:
    return None if input_types[0].rank == 2 else "the input A may have a rank other than 2"


def _check_mod(node: ir.Node, input_types: Sequence[InputType]) -> str | None:
    is_integer = any(dtype is not None and dtype.is_integer() for dtype, _ in input_types)
    if is_integer or _get_attribute(node, "fmod", 0) == 1:
        return None
    return "fmod=0 is new for floats"


def _check_scatter(node: ir.Node, input_types: Sequence[InputType]) -> str | None:
    may_be_mean = _get_attribute(node, "reduction", "none") in ("mean", None)
    return "reduction='mean' is new" if may_be_mean else None


def _check_hamming_window(node: ir.Node, input_types: Sequence[InputType]) -> str:
    return "its coefficients differ"


def _check_mean_variance_norm(node: ir.Node, input_types: Sequence[InputType]) -> str:
    return "its variance and epsilon are defined differently"


def _check_cast(node: ir.Node, input_types: Sequence[InputType]) -> str | None:
    target_type = _get_attribute(node, "to", input_types[-1].dtype)
    if target_type in (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ):
        return "an infinity now saturates in the FNUZ types"
    return None


_CHECKS: dict[tuple[str, int], Callable[[ir.Node, Sequence[InputType]], str | None]] = {
    ("Cast", 24): _check_cast,
    ("CastLike", 24): _check_cast,
    ("Mod", 28): _check_mod,
    ("Gemm", 29): _check_gemm,
    ("HammingWindow", 29): _check_hamming_window,
    ("MeanVarianceNormalization", 29): _check_mean_variance_norm,
    ("ScatterElements", 29): _check_scatter,
    ("ScatterND", 29): _check_scatter,
}
"""The changes that a comparison of attributes, inputs, outputs and types does not reveal."""
