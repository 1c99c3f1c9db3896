"""The traits of pnnx's ops, which are named after PyTorch's modules and functions.

Namespaces, case and underscores are ignored in op types, so aten's table covers most of them:
`nn.LayerNorm` and `F.layer_norm` are both `layer_norm`.
"""

import dataclasses

import onnx_ir as ir

from graphlab.formats.ncnn import expressions
from graphlab.formats.torch import dialect as torch_dialect
from graphlab.model import flops
from graphlab.model.dialect import Dialect, TraitRefiner, declare_ops, derive_traits
from graphlab.model.flops import OpShapes
from graphlab.model.functions import FUNCTIONS
from graphlab.model.traits import OpTraits

_MASK_KEYWORDS = ("attn_mask", "key_padding_mask")
# In an expression, max and min are elementwise.
_EXPRESSION_OP_TYPES = {"max": "maximum", "min": "minimum", "int": "cast"}


def _count_multihead_attention_flops(op: OpShapes) -> int:
    keywords = op.node.meta["roles"].operands
    operands = [
        shape
        for keyword, shape in zip(keywords, op.inputs, strict=False)
        if keyword not in _MASK_KEYWORDS
    ]
    sequence_axis = -2 if op.attributes.get("batch_first") else 0
    return flops.count_projected_attention_flops(op, operands, sequence_axis)


def _refine_module(node: ir.Node, traits: OpTraits) -> OpTraits:
    """A module's inputs are its operands, then its tensors in the order of their names."""
    roles = node.meta["roles"]
    operand_count = len(roles.operands)
    weight_inputs = []
    for index, name in enumerate(roles.weights, start=operand_count):
        if "weight" in name:
            weight_inputs.append(index)
    if not weight_inputs:
        return traits
    # Past the data, the operands are initial states and masks, or indices for an embedding.
    setting_inputs = range(0 if traits.function == "embedding" else 1, operand_count)
    return dataclasses.replace(
        traits, weight_inputs=tuple(weight_inputs), setting_inputs=setting_inputs
    )


def _list_expression_functions(call: expressions.CallExpression | str) -> list[str]:
    """Return the canonical functions of an expression, innermost first."""
    if isinstance(call, str):
        return []
    functions = []
    for argument in call.arguments:
        functions += _list_expression_functions(argument)
    op_type = _EXPRESSION_OP_TYPES.get(call.function, call.function)
    return [*functions, DIALECT.get_traits_by_op_type(op_type).function]


def _refine_expression(node: ir.Node, traits: OpTraits) -> OpTraits:
    """An expression such as `add(mul(@0,2),@1)` is its first function, fused with the others."""
    attribute = node.attributes.get("expr")
    try:
        (tree,) = expressions.parse_expressions(str(attribute.value) if attribute else "")
    except ValueError:  # running the op reports the invalid expression
        return traits
    functions = _list_expression_functions(tree)
    if not node.inputs:
        return derive_traits("constant")
    if "shape" in functions and functions[-1] == expressions.LIST_FUNCTION:
        return derive_traits("shape")
    if not functions or functions[0] not in FUNCTIONS:
        return traits
    return derive_traits(functions[0], fused_functions=tuple(functions[1:]))


_OPS = {
    **torch_dialect.OPS,
    **declare_ops(
        {
            "identity": "pnnx.Attribute",
            "tuple": "TupleConstruct TupleUnpack ListConstruct ListUnpack",
            "resize": "nn.Upsample F.interpolate nn.UpsamplingBilinear2d nn.UpsamplingNearest2d",
            "lp_normalize": "F.normalize",
            "softmax": "F.softmin",
            "pad": "nn.ZeroPad2d nn.ConstantPad2d nn.CircularPad2d",
            "slice_scatter": "Tensor.slice_copy",
        }
    ),
    **declare_ops({"embedding": "F.embedding"}, weight_inputs=(1,), setting_inputs=(0,)),
    **declare_ops(
        {"projected_attention": "nn.MultiheadAttention"},
        flop_formula=_count_multihead_attention_flops,
    ),
}


class PnnxDialect(Dialect):
    """pnnx's ops. Each module has its own order of weights."""

    def resolve_refiner(self, op_type: str) -> TraitRefiner | None:
        if op_type.startswith("nn."):
            return _refine_module
        return super().resolve_refiner(op_type)


DIALECT = PnnxDialect(_OPS, {"pnnx.Expression": _refine_expression})
