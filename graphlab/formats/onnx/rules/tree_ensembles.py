"""Rules that write the tree ensembles of `ai.onnx.ml` in standard ops."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.ml_ops import (
    ML_DOMAIN,
    apply_post_transform,
    get_feature_matrix,
    read_class_labels,
    read_floats,
)
from graphlab.rewriting.context import Operand
from graphlab.rewriting.pass_types import RuleResult, require, rule

_COMPARISON_OPS = {
    "BRANCH_LEQ": "LessOrEqual",
    "BRANCH_LT": "Less",
    "BRANCH_GTE": "GreaterOrEqual",
    "BRANCH_GT": "Greater",
    "BRANCH_EQ": "Equal",
}
_MAX_TREE_DEPTH = 256
"""A deeper tree probably has a cycle."""
_MAX_LEAF_TABLE_SIZE = 2**26


class _Forest(NamedTuple):
    """The nodes of all trees in one table. A leaf is its own child."""

    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    true_children: np.ndarray
    false_children: np.ndarray
    missing_is_true: np.ndarray
    comparison_op_type: str
    row_by_id: dict[tuple[int, int], int]
    """The row of each node, by its tree id and its node id."""


@rule(f"{ML_DOMAIN}.TreeEnsembleRegressor")
def expand_tree_regressor(node: ir.Node, context: OnnxContext) -> RuleResult:
    """All trees descend one level at a time, by Gathers from tables of their nodes.

    The prediction is the sum, or the mean, of the leaves that they reach.
    """
    aggregate = node.attributes.get_string("aggregate_function", "SUM")
    require(aggregate in ("SUM", "AVERAGE"), f"it aggregates by {aggregate}")
    target_count = node.attributes.get_int("n_targets", 1)
    forest = _parse_forest(node)
    leaf_weights = _build_leaf_table(node, "target", target_count, forest)
    if aggregate == "AVERAGE":
        leaf_weights /= len(forest.roots)
    scores = _create_scores(node, forest, leaf_weights, context)
    return apply_post_transform(node, scores, target_count, context)


@rule(f"{ML_DOMAIN}.TreeEnsembleClassifier")
def expand_tree_classifier(node: ir.Node, context: OnnxContext) -> RuleResult:
    """All trees descend one level at a time, by Gathers from tables of their nodes.

    The scores are the sum of the leaves that they reach, and the label is that of the highest.
    """
    labels = read_class_labels(node, "classlabels_int64s")
    forest = _parse_forest(node)
    class_ids = set(node.attributes.get_ints("class_ids", ()))
    if labels.size == 2:
        require(class_ids == {0}, "runtimes differ on two classes that both have weights")
        return _expand_binary_classifier(node, forest, labels, context)
    require(len(class_ids) == labels.size > 2, "a class has no weights")
    leaf_weights = _build_leaf_table(node, "class", labels.size, forest)
    scores = _create_scores(node, forest, leaf_weights, context)
    class_indices = context.op("ArgMax", scores, axis=1, keepdims=0)
    probabilities = apply_post_transform(node, scores, labels.size, context)
    return [context.op("Gather", labels, class_indices), probabilities]


def _expand_binary_classifier(
    node: ir.Node, forest: _Forest, labels: np.ndarray, context: OnnxContext
) -> RuleResult:
    """The one score is the second class's probability, or its logit if a weight is negative."""
    transform = node.attributes.get_string("post_transform", "NONE")
    require(transform in ("NONE", "LOGISTIC"), f"its post_transform is {transform}")
    is_probability = bool((read_floats(node, "class_weights") >= 0).all())
    require(transform == "NONE" or not is_probability, "runtimes differ on its probabilities")
    score = _create_scores(node, forest, _build_leaf_table(node, "class", 1, forest), context)
    if is_probability:
        first_score = context.op("Sub", np.float32(1), score)
    else:
        first_score = context.op("Neg", score)
    scores = context.op("Concat", first_score, score, axis=1)
    class_indices = context.op("ArgMax", scores, axis=1, keepdims=0)
    probabilities = apply_post_transform(node, scores, labels.size, context)
    return [context.op("Gather", labels, class_indices), probabilities]


def _parse_forest(node: ir.Node) -> _Forest:
    tree_ids = node.attributes.get_ints("nodes_treeids", ())
    node_ids = node.attributes.get_ints("nodes_nodeids", ())
    modes = node.attributes.get_strings("nodes_modes", ())
    branch_modes = set(modes) - {"LEAF"} or {"BRANCH_LEQ"}
    is_uniform = len(branch_modes) == 1 and branch_modes <= _COMPARISON_OPS.keys()
    require(tree_ids and is_uniform, "its nodes do not all use one comparison")
    row_by_id = {ids: row for row, ids in enumerate(zip(tree_ids, node_ids, strict=True))}
    is_leaf = np.array(modes) == "LEAF"

    def find_child_rows(attribute_name: str) -> np.ndarray:
        child_ids = zip(tree_ids, node.attributes.get_ints(attribute_name, ()), strict=True)
        rows = np.array([row_by_id.get(ids, -1) for ids in child_ids], np.int64)
        require((rows[~is_leaf] >= 0).all(), "a node has no child")
        return np.where(is_leaf, np.arange(len(rows)), rows)

    _, roots = np.unique(tree_ids, return_index=True)  # each tree lists its root first
    features = np.array(node.attributes.get_ints("nodes_featureids", ()), np.int64)
    missing_is_true = node.attributes.get_ints("nodes_missing_value_tracks_true", ())
    return _Forest(
        roots.astype(np.int64),
        np.where(is_leaf, 0, features),
        read_floats(node, "nodes_values"),
        find_child_rows("nodes_truenodeids"),
        find_child_rows("nodes_falsenodeids"),
        np.array(missing_is_true, bool),
        _COMPARISON_OPS[branch_modes.pop()],
        row_by_id,
    )


def _build_leaf_table(node: ir.Node, prefix: str, column_count: int, forest: _Forest) -> np.ndarray:
    """The weight of each node for each target or class. `prefix` starts the attributes' names."""
    row_count = len(forest.features)
    require(row_count * column_count <= _MAX_LEAF_TABLE_SIZE, "its table of leaves would be huge")
    tree_ids = node.attributes.get_ints(f"{prefix}_treeids", ())
    node_ids = node.attributes.get_ints(f"{prefix}_nodeids", ())
    rows = [forest.row_by_id[ids] for ids in zip(tree_ids, node_ids, strict=True)]
    columns = list(node.attributes.get_ints(f"{prefix}_ids", ()))
    table = np.zeros((row_count, column_count), np.float32)
    np.add.at(table, (rows, columns), read_floats(node, f"{prefix}_weights"))
    return table


def _measure_depth(forest: _Forest) -> int:
    rows = forest.roots
    depth = 0
    while (rows := rows[forest.true_children[rows] != rows]).size:
        rows = np.union1d(forest.true_children[rows], forest.false_children[rows])
        depth += 1
        require(depth <= _MAX_TREE_DEPTH, f"a tree has over {_MAX_TREE_DEPTH} levels")
    return depth


def _create_scores(
    node: ir.Node, forest: _Forest, leaf_weights: np.ndarray, context: OnnxContext
) -> ir.Value:
    """The base values plus the `leaf_weights` of the leaves that each sample reaches."""
    leaves = _create_traversal(get_feature_matrix(node, context), forest, context)
    weights = context.op("Gather", leaf_weights, leaves)
    scores = context.op("ReduceSum", weights, np.array([1], np.int64), keepdims=0)
    base_values = read_floats(node, "base_values")
    require(base_values.size in (0, leaf_weights.shape[1]), "it has no base value for each score")
    return context.op("Add", scores, base_values) if base_values.size else scores


def _create_traversal(x: ir.Value | None, forest: _Forest, context: OnnxContext) -> ir.Value:
    """The row of the leaf that each sample reaches in each tree, of shape [sample, tree]."""
    features = context.create_weight(forest.features)
    thresholds = context.create_weight(forest.thresholds)
    true_children = context.create_weight(forest.true_children)
    false_children = context.create_weight(forest.false_children)
    missing_is_true = context.create_weight(forest.missing_is_true)

    def descend_level(rows: Operand, feature_values: ir.Value) -> ir.Value:
        threshold = context.op("Gather", thresholds, rows)
        is_true = context.op(forest.comparison_op_type, feature_values, threshold)
        if forest.missing_is_true.any():
            is_missing = context.op("IsNaN", feature_values)
            follows_true = context.op("Gather", missing_is_true, rows)
            is_true = context.op("Or", is_true, context.op("And", is_missing, follows_true))
        true_rows = context.op("Gather", true_children, rows)
        return context.op("Where", is_true, true_rows, context.op("Gather", false_children, rows))

    root_values = context.op("Gather", x, forest.features[forest.roots], axis=1)
    rows = descend_level(forest.roots, root_values)
    for _ in range(1, _measure_depth(forest)):
        feature_indices = context.op("Gather", features, rows)
        rows = descend_level(rows, context.op("GatherElements", x, feature_indices, axis=1))
    return rows
