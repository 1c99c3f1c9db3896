"""Rules that write the ops of `ai.onnx.ml` in standard ops, which most compilers require.

Where the standard leaves a case open, they follow ONNX Runtime's kernels.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import MatchFailure, RuleResult, require, rule

ML_DOMAIN = "ai.onnx.ml"
MIN_EXPANSION_OPSET = 13
"""The standard opset that these rules write."""

_REDUCTION_AXES_INPUT_OPSET = 18
_NORM_REDUCTIONS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}


@rule(f"{ML_DOMAIN}.Scaler")
def expand_scaler(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Scaler(x) = (x - offset) * scale"""
    x = get_feature_matrix(node, context)
    centered = context.op("Sub", x, read_floats(node, "offset"))
    return context.op("Mul", centered, read_floats(node, "scale"))


@rule(f"{ML_DOMAIN}.Normalizer")
def expand_normalizer(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Normalizer(x) = x / the norm of each row. A row whose norm is 0 is unchanged."""
    x = get_feature_matrix(node, context)
    op_type = _NORM_REDUCTIONS.get(node.attributes.get_string("norm", "MAX"))
    if op_type is None:
        raise MatchFailure("its norm is unknown")
    if context.opset < _REDUCTION_AXES_INPUT_OPSET:
        norm = context.op(op_type, x, axes=[1])
    else:
        norm = context.op(op_type, x, np.array([1], np.int64))
    is_zero = context.op("Equal", norm, np.float32(0))
    return context.op("Div", x, context.op("Where", is_zero, np.float32(1), norm))


@rule(f"{ML_DOMAIN}.Imputer")
def expand_imputer(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Imputer(x) = Where(x is the missing value, the imputed values, x)"""
    x = get_feature_matrix(node, context)
    imputed_values = read_floats(node, "imputed_value_floats")
    require(imputed_values.size in (1, context.shape(x)[1]), "it has no value for each feature")
    missing_value = np.float32(node.attributes.get_float("replaced_value_float", 0.0))
    if np.isnan(missing_value):
        is_missing = context.op("IsNaN", x)
    else:
        is_missing = context.op("Equal", x, missing_value)
    return context.op("Where", is_missing, imputed_values, x)


@rule(f"{ML_DOMAIN}.Binarizer")
def expand_binarizer(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Binarizer(x) = 1 where x > threshold, and 0 elsewhere."""
    x = get_feature_matrix(node, context)
    require("threshold" in node.attributes, "runtimes differ on its default threshold")
    is_above = context.op("Greater", x, np.float32(node.attributes.get_float("threshold", 0.0)))
    return context.op("Cast", is_above, to=ir.DataType.FLOAT)


@rule(f"{ML_DOMAIN}.ArrayFeatureExtractor")
def expand_feature_extractor(node: ir.Node, context: OnnxContext) -> RuleResult:
    """ArrayFeatureExtractor(x, indices) = x[..., indices.ravel()], and a vector becomes one row."""
    x, indices = node.inputs
    require(context.opset >= MIN_EXPANSION_OPSET, f"it needs opset {MIN_EXPANSION_OPSET}")
    is_vector = context.rank(x) == 1
    flat_indices = context.op("Reshape", indices, np.array([-1], np.int64))
    selected = context.op("Gather", x, flat_indices, axis=-1)
    return context.create_unsqueeze(selected, [0]) if is_vector else selected


@rule(f"{ML_DOMAIN}.LinearRegressor")
def expand_linear_regressor(node: ir.Node, context: OnnxContext) -> RuleResult:
    """LinearRegressor(x) = x @ coefficients.T + intercepts"""
    target_count = node.attributes.get_int("targets", 1)
    scores = _create_linear_layer(node, target_count, context)
    return apply_post_transform(node, scores, target_count, context)


@rule(f"{ML_DOMAIN}.LinearClassifier")
def expand_linear_classifier(node: ir.Node, context: OnnxContext) -> RuleResult:
    """The scores are x @ coefficients.T + intercepts, and the label is that of the highest."""
    labels = read_class_labels(node, "classlabels_ints")
    class_count = read_floats(node, "intercepts").size
    require(class_count == labels.size > 1, "it does not have a score for each class")
    scores = _create_linear_layer(node, class_count, context)
    class_indices = context.op("ArgMax", scores, axis=1, keepdims=0)
    probabilities = apply_post_transform(node, scores, class_count, context)
    return [context.op("Gather", labels, class_indices), probabilities]


def _create_linear_layer(node: ir.Node, column_count: int, context: OnnxContext) -> ir.Value:
    x = get_feature_matrix(node, context)
    coefficients = read_floats(node, "coefficients")
    is_matrix = column_count > 0 and coefficients.size % column_count == 0
    require(is_matrix, "its coefficients do not form a matrix")
    weight = coefficients.reshape(column_count, -1)
    intercepts = read_floats(node, "intercepts")
    if intercepts.size != column_count:
        intercepts = np.zeros(column_count, np.float32)
    return context.op("Gemm", x, weight, intercepts, transB=1)


def get_feature_matrix(node: ir.Node, context: OnnxContext) -> ir.Value | None:
    """The first input of `node`. Declines unless it is float32, with a row for each sample."""
    require(context.opset >= MIN_EXPANSION_OPSET, f"it needs opset {MIN_EXPANSION_OPSET}")
    x = node.inputs[0]
    require(context.dtype(x) == np.float32, "its input is not float32")
    require(context.rank(x) == 2, "its input is not a matrix")
    return x


def read_floats(node: ir.Node, name: str) -> np.ndarray:
    """The attribute `name`, which is empty if `node` omits it."""
    require(f"{name}_as_tensor" not in node.attributes, f"its {name} are not float32")
    return np.array(node.attributes.get_floats(name, ()), np.float32)


def read_class_labels(node: ir.Node, integer_attribute_name: str) -> np.ndarray:
    texts: Sequence[str] = node.attributes.get_strings("classlabels_strings", ())
    if texts:
        return np.array(texts, object)
    return np.array(node.attributes.get_ints(integer_attribute_name, ()), np.int64)


def apply_post_transform(
    node: ir.Node, scores: ir.Value, column_count: int, context: OnnxContext
) -> ir.Value:
    transform = node.attributes.get_string("post_transform", "NONE")
    if transform == "NONE":
        return scores
    require(column_count > 1, "runtimes differ on the post_transform of a single score")
    if transform == "LOGISTIC":
        return context.op("Sigmoid", scores)
    require(transform == "SOFTMAX", f"no standard op computes its post_transform {transform}")
    return context.op("Softmax", scores, axis=1)
