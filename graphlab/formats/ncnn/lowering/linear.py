"""Rules for matrix products."""

import string

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import GemmBiasType
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.ncnn.lowering.numerics import emit_binary
from graphlab.formats.ncnn.lowering.views import (
    list_non_unit_axes,
    multiply_dims,
    require_blob_rank,
)
from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_MATRIX_AXES = (-2, -1)
_EINSUM_LABELS = string.ascii_lowercase[string.ascii_lowercase.index("i") :]


def make_weight_params(weight: np.ndarray, bias: np.ndarray | None, output_count: int) -> Params:
    """The parameters that describe the buffers of a convolution or an InnerProduct."""
    return {
        "num_output": output_count,
        "bias_term": int(bias is not None),
        "weight_data_size": weight.size,
    }


def emit_inner_product(
    x: ir.Value | None, weight: np.ndarray, bias: np.ndarray | None, net: NetBuilder
) -> Blob:
    """Multiply `x`, flattened to a vector, by a `weight` that has one row for each output."""
    output_count = len(weight)
    vector = net.materialize_shape(x, (weight.size // output_count,))
    params = make_weight_params(weight, bias, output_count)
    output = net.emit_layer("InnerProduct", vector, weights=[weight, bias], **params)
    return Blob(output, (output_count,))


@rule("Gemm", "MatMul", "Add")
def lower_linear(node: ir.Node, net: NetBuilder) -> Blob:
    """x @ W + b is an InnerProduct for one row, and a Gemm with a constant B and C for many."""
    x, weight, bias = op_params.match_linear(node.outputs[0], net)
    row_count = multiply_dims(net.shape(x)[:-1])
    if row_count == 1:
        return emit_inner_product(x, weight.T, bias, net)
    feature_count, output_count = weight.shape
    output = net.emit_layer(
        "Gemm",
        net.materialize_shape(x, (row_count, feature_count)),
        weights=[weight, bias],
        constantB=1,
        constantC=1,
        constantN=output_count,
        constantK=feature_count,
        constant_broadcast_type_C=GemmBiasType.NONE if bias is None else GemmBiasType.VECTOR_N,
    )
    return Blob(output, (row_count, output_count))


@rule("MatMul")
def lower_mat_mul(node: ir.Node, net: NetBuilder) -> Blob:
    """The product of two computed tensors. It broadcasts as NumPy's does."""
    require(min(map(net.rank, node.inputs)) >= 2, "it must multiply matrices")
    axes = sorted({*list_non_unit_axes(net.shape(node.outputs[0])), *_MATRIX_AXES})
    require_blob_rank(axes)
    blobs = [net.materialize_view(value, axes) for value in node.inputs]
    return net.wrap_output(node, net.emit_layer("MatMul", *blobs), axes)


@rule("Gemm")
def lower_gemm(node: ir.Node, net: NetBuilder) -> Blob:
    """alpha A B + beta C, where B and C are not the weight and the bias of a linear layer."""
    left, right = node.inputs[:2]
    addend = get_optional_input(node, 2)
    require(
        net.rank(left) == 2,
        "only for matrices, unless its weight and bias are those of a linear layer",
    )
    output = net.emit_layer(
        "Gemm",
        net.materialize_view(left, _MATRIX_AXES),
        net.materialize_view(right, _MATRIX_AXES),
        alpha=node.attributes.get_float("alpha", 1.0),
        transA=node.attributes.get_int("transA", 0),
        transB=node.attributes.get_int("transB", 0),
    )
    beta = node.attributes.get_float("beta", 1.0)
    if addend is not None and beta != 0:
        # In inference, Dropout multiplies its input by `scale`.
        addend_blob = net.materialize_view(addend, _MATRIX_AXES)
        scaled_addend = net.emit_layer("Dropout", addend_blob, scale=beta)
        output = emit_binary("add", output, scaled_addend, net)
    return net.wrap_output(node, output, _MATRIX_AXES)


@rule("Einsum")
def lower_einsum(node: ir.Node, net: NetBuilder) -> Blob:
    """ncnn requires the output's labels to be i, j, k and l, in that order.

    Axes of size 1 are omitted.
    """
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    input_text, arrow, output_term = equation.partition("->")
    require(arrow and "." not in input_text, "its equation must name every axis and the result's")
    terms = [*input_text.split(","), output_term]
    unit_labels = _find_unit_labels(terms, [*node.inputs, node.outputs[0]], net)

    views = []
    for term in terms:
        axes = [axis for axis in range(-len(term), 0) if term[axis] not in unit_labels]
        require(0 < len(axes) <= MAX_RANK, f"each blob must have 1 to {MAX_RANK} axes")
        views.append(axes)
    *input_views, output_view = views

    blobs = list(map(net.materialize_view, node.inputs, input_views, strict=True))
    ncnn_equation = _relabel_equation(input_text, output_term, unit_labels)
    output = net.emit_layer("Einsum", *blobs, equation_mat=list(ncnn_equation.encode()))
    return net.wrap_output(node, output, output_view)


def _find_unit_labels(terms: list[str], values: list[ir.Value | None], net: NetBuilder) -> set[str]:
    """The labels of the axes that have size 1. They must have that size in every tensor."""
    unit_labels = set()
    other_labels = set()
    for term, value in zip(terms, values, strict=True):
        for label, size in zip(term, net.shape(value), strict=True):
            if size == 1:
                unit_labels.add(label)
            else:
                other_labels.add(label)
    require(unit_labels.isdisjoint(other_labels), "it cannot broadcast")
    return unit_labels


def _relabel_equation(input_text: str, output_term: str, unit_labels: set[str]) -> str:
    """Remove `unit_labels`, and rename the other labels from "i" on, the output's first."""
    labels = [label for label in output_term + input_text if label.isalpha()]
    remaining_labels = [label for label in dict.fromkeys(labels) if label not in unit_labels]
    replacements = dict(zip(remaining_labels, _EINSUM_LABELS, strict=False))
    replacements |= dict.fromkeys(unit_labels, "")
    return f"{input_text}->{output_term}".translate(str.maketrans(replacements))
