"""Rules that restate an op in an equivalent form, which more compilers accept."""

import string

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import get_attributes, get_output_values, is_unused
from graphlab.rewriting.pass_types import RuleResult, require, rule


@rule("Einsum")
def lowercase_einsum(node: ir.Node, context: OnnxContext) -> RuleResult:
    """The letters of an equation are only labels: "BCHW->BHWC" = "abcd->acdb".

    They keep their order, since an equation without "->" sorts its output by them.
    """
    equation = node.attributes.get_string("equation", "")
    require(not equation.islower(), "its equation has no capitals")
    letters = sorted(set(equation).intersection(string.ascii_letters))
    require(0 < len(letters) <= len(string.ascii_lowercase), "its letters do not fit the alphabet")
    has_one_case = equation.isupper()
    require("->" in equation or has_one_case, "the order of its output axes is ambiguous")
    translation = str.maketrans(dict(zip(letters, string.ascii_lowercase, strict=False)))
    return context.like(node, equation=equation.translate(translation))


@rule("TopK", changes_results=True)
def sort_top_k(node: ir.Node, context: OnnxContext) -> RuleResult:
    """With sorted=0, any order of the k elements is right, and so is the sorted one."""
    require(node.attributes.get_int("sorted", 1) == 0, "it is sorted already")
    return context.like(node, sorted=1)


@rule("MaxPool", "LayerNormalization")
def remove_unused_outputs(node: ir.Node, context: OnnxContext) -> RuleResult:
    """The indices of a MaxPool and the statistics of a LayerNormalization are optional."""
    require(len(get_output_values(node)) > 1, "it has one output")
    require(all(map(is_unused, node.outputs[1:])), "its other outputs are used")
    output = context.op(node.op_type, *node.inputs, **get_attributes(node))
    context.pending_nodes[-1].name = node.name
    return output


@rule("Erfc")
def expand_erfc(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Erfc(x) = 1 - Erf(x)

    ONNX has no Erfc, but tf2onnx writes TensorFlow's into the file, as for Keras's gelu.
    """
    (x,) = node.inputs
    return context.op("Sub", np.ones((), context.dtype(x)), context.op("Erf", x))
