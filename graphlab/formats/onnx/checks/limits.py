"""Building blocks for a target's `limits`. Each constraint declines only what is proven wrong."""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from graphlab.compatibility.targets import OpConstraint
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.model.graph import get_output_values, get_stored_tensor
from graphlab.model.types import Shape
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require


def combine_constraints(*constraints: OpConstraint) -> OpConstraint:
    def require_all(node: ir.Node, context: OnnxContext) -> None:
        for constraint in constraints:
            constraint(node, context)

    return require_all


def restrict_attributes(**choices_by_name: Collection[object]) -> OpConstraint:
    """Each of these attributes must be omitted, or have one of its choices."""

    def require_allowed_attributes(node: ir.Node, context: OnnxContext) -> None:
        for name, choices in choices_by_name.items():
            value = get_attribute(node, name)
            description = " or ".join(map(repr, choices)) or "omitted"
            require(value is None or value in choices, f"its {name} must be {description}")

    return require_allowed_attributes


def restrict_to_constants(**indices_by_input_name: int) -> OpConstraint:
    """Each of these inputs must be omitted, stored in the file, or given by static shapes."""

    def require_constant_inputs(node: ir.Node, context: OnnxContext) -> None:
        for input_name, index in indices_by_input_name.items():
            value = get_optional_input(node, index)
            require(
                value is None or is_known_at_build_time(value, context),
                f"its {input_name} must be constant",
            )

    return require_constant_inputs


def restrict_rank(*ranks: int, index: int = 0) -> OpConstraint:
    def require_rank(node: ir.Node, context: OnnxContext) -> None:
        shape = get_input_shape(node, index, context)
        description = " or ".join(map(str, ranks))
        require(shape is None or len(shape) in ranks, f"its input must have {description} axes")

    return require_rank


def require_single_output(node: ir.Node, context: OnnxContext) -> None:
    require(len(get_output_values(node)) <= 1, "it must have only its first output")


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute that a function's caller provides counts as omitted."""
    attribute = node.attributes.get(name)
    return default if attribute is None or attribute.is_ref() else attribute.value


def get_input_shape(node: ir.Node, index: int, context: OnnxContext) -> Shape | None:
    return context.get_shape(get_optional_input(node, index))


def is_known_at_build_time(value: ir.Value, context: OnnxContext) -> bool:
    """A weight counts even if it is also an input, and so does the input of a function."""
    if get_stored_tensor(value) is not None:
        return True
    if any(value.graph is function.graph for function in context.model.ir.functions.values()):
        return True  # that depends on the call
    return is_static(context.shape_analysis[value].symbolic_data)


def read_input(node: ir.Node, index: int, context: OnnxContext) -> list[Any] | None:
    """The elements of a stored input, or None if it is omitted or computed."""
    value = get_optional_input(node, index)
    tensor = None if value is None else get_stored_tensor(value)
    return None if tensor is None else context.load_array(tensor).ravel().tolist()
