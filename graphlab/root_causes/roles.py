"""What an op is for, as far as the ops after it show. That names a cause in the user's terms."""

from collections.abc import Container

import onnx_ir as ir

from graphlab.model.traits import Category
from graphlab.root_causes.sides import Side

EPSILON_ROLE = "the epsilon of a normalisation"

_MAX_ATTENTION_DISTANCE = 6
_MAX_ROTARY_DISTANCE = 12
_MAX_MASK_FILL = -10
_TRANSPARENT_CATEGORIES = (Category.VIEW, Category.COPY, Category.LOOKUP, Category.SELECTION)


def describe_constant_role(side: Side, node: ir.Node, index: int) -> str | None:
    """Return the meaning of the scalar that is input `index` of `node`, if it has a known one."""
    function = side.get_traits(node).function
    value = side.get_inputs(node)[index]
    if side[value].size != 1:
        return None
    if function == "add" and reaches_function(side, node, {"sqrt", "rsqrt", "pow"}, 1):
        return EPSILON_ROLE
    is_base = function == "pow" and index == 0
    if is_base and reaches_function(side, node, {"sin", "cos"}, _MAX_ROTARY_DISTANCE):
        return "the rotary base"
    if precedes_softmax(side, node):
        if side[value].item() <= _MAX_MASK_FILL:
            return "the fill value of an attention mask"
        if function in ("mul", "div"):
            return "the attention scale"
    return None


def precedes_softmax(side: Side, node: ir.Node) -> bool:
    """Whether the output of `node` becomes the scores of an attention."""
    return reaches_function(side, node, {"softmax"}, _MAX_ATTENTION_DISTANCE)


def reaches_function(side: Side, node: ir.Node, functions: Container[str], distance: int) -> bool:
    """Whether one of `functions` follows `node` within `distance` ops that have no weight."""
    frontier = {node}
    for _ in range(distance):
        successors = {successor for item in frontier for successor in item.successors()}
        if any(side.get_traits(item).function in functions for item in successors):
            return True
        frontier = {item for item in successors if _is_transparent(side, item)}
    return False


def _is_transparent(side: Side, node: ir.Node) -> bool:
    traits = side.get_traits(node)
    if traits.category is Category.MATRIX_PRODUCT:
        constants = [value is not None and side.is_constant(value) for value in node.inputs]
        return all(constants) or not any(constants) or constants[0]
    return traits.category in (Category.ELEMENTWISE, *_TRANSPARENT_CATEGORIES)
