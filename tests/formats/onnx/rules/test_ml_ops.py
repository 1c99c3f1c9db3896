"""The ops of `ai.onnx.ml` expand to standard ops with ONNX Runtime's results."""

from collections import defaultdict

import numpy as np

from tests.support.graph_builder import (
    GraphBuilder,
    assert_same_outputs,
    parametrize_seeds,
    save_rewritten_model,
)

FEATURE_COUNT = 4


def add_ml_op(builder, op_type, *inputs, **attributes):
    return builder.add_op(op_type, *inputs, domain="ai.onnx.ml", **attributes)


def draw_floats(rng, count):
    return rng.standard_normal(count, np.float32).tolist()


def draw_labels(rng, count, integer_attribute_name):
    labels = rng.permutation(20)[:count].tolist()
    if rng.integers(2):
        return {integer_attribute_name: labels}
    return {"classlabels_strings": [f"class {label}" for label in labels]}


def assert_expansion_is_exact(builder, outputs, x, directory):
    proto = builder.build_model(*outputs)
    rewritten = save_rewritten_model(proto, "expand_ml_ops", directory)
    assert {node.domain for node in rewritten.graph.node} == {""}
    assert_same_outputs(rewritten, proto, {"x": x})


@parametrize_seeds(6, 60)
def test_a_linear_pipeline_expands(seed, tmp_path):
    rng = np.random.default_rng(seed)
    builder = GraphBuilder(int(rng.choice([9, 13, 18])))
    x = builder.add_input(np.float32, ["n", FEATURE_COUNT], "x")
    imputed_values = draw_floats(rng, rng.choice([1, FEATURE_COUNT]))
    x = add_ml_op(
        builder, "Imputer", x, imputed_value_floats=imputed_values, replaced_value_float=np.nan
    )
    x = add_ml_op(builder, "Normalizer", x, norm=str(rng.choice(["MAX", "L1", "L2"])))
    x = add_ml_op(builder, "Scaler", x, offset=draw_floats(rng, 4), scale=draw_floats(rng, 4))
    binary = add_ml_op(builder, "Binarizer", x, threshold=0.25)
    selected = add_ml_op(builder, "ArrayFeatureExtractor", x, rng.integers(4, size=(3, 1)))
    count = int(rng.integers(2, 5))
    layer = {
        "coefficients": draw_floats(rng, count * FEATURE_COUNT),
        "intercepts": draw_floats(rng, count),
        "post_transform": str(rng.choice(["NONE", "LOGISTIC", "SOFTMAX"])),
    }
    labels = draw_labels(rng, count, "classlabels_ints")
    classified = add_ml_op(builder, "LinearClassifier", x, output_count=2, **layer, **labels)
    regressed = add_ml_op(builder, "LinearRegressor", x, targets=count, **layer)
    data = rng.standard_normal((20, FEATURE_COUNT), np.float32)
    data[0] = 0
    data[1, 2] = np.nan
    assert_expansion_is_exact(builder, [binary, selected, regressed, *classified], data, tmp_path)


def draw_forest(rng, prefix, column_count, is_positive):
    """Return the attributes of three random trees, whose thresholds are whole numbers."""
    attributes = defaultdict(list)
    mode = str(rng.choice(["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ"]))
    for tree_id in range(3):
        node_ids = [0]
        for node_id in node_ids:
            is_leaf = len(node_ids) > 12 or rng.random() < 0.3
            children = [0, 0] if is_leaf else [len(node_ids), len(node_ids) + 1]
            node = {
                "treeids": tree_id,
                "nodeids": node_id,
                "modes": "LEAF" if is_leaf else mode,
                "featureids": int(rng.integers(FEATURE_COUNT)),
                "values": float(rng.integers(-1, 2)),
                "truenodeids": children[0],
                "falsenodeids": children[1],
                "missing_value_tracks_true": int(rng.integers(2)),
            }
            for name, value in node.items():
                attributes[f"nodes_{name}"].append(value)
            if not is_leaf:
                node_ids += children
                continue
            for column in range(column_count):
                weight = rng.random() / 3 if is_positive else rng.standard_normal()
                leaf = {"treeids": tree_id, "nodeids": node_id, "ids": column, "weights": weight}
                for name, value in leaf.items():
                    attributes[f"{prefix}_{name}"].append(value)
    if rng.integers(2):
        attributes["base_values"] = draw_floats(rng, column_count)
    return attributes


@parametrize_seeds(8, 120)
def test_tree_ensembles_expand(seed, tmp_path):
    rng = np.random.default_rng(seed)
    builder = GraphBuilder(int(rng.choice([13, 18])))
    x = builder.add_input(np.float32, ["n", FEATURE_COUNT], "x")
    target_count = int(rng.integers(1, 4))
    regressed = add_ml_op(
        builder,
        "TreeEnsembleRegressor",
        x,
        n_targets=target_count,
        aggregate_function=str(rng.choice(["SUM", "AVERAGE"])),
        **draw_forest(rng, "target", target_count, is_positive=False),
    )
    class_count = int(rng.choice([2, 2, 3, 5]))
    forest = draw_forest(rng, "class", class_count if class_count > 2 else 1, rng.integers(2))
    transform = "NONE" if min(forest["class_weights"]) >= 0 else rng.choice(["NONE", "LOGISTIC"])
    classified = add_ml_op(
        builder,
        "TreeEnsembleClassifier",
        x,
        output_count=2,
        post_transform=str(transform),
        **forest,
        **draw_labels(rng, class_count, "classlabels_int64s"),
    )
    data = rng.choice(np.float32([-1, -0.5, 0, 0.5, 1, np.nan]), (50, FEATURE_COUNT))
    assert_expansion_is_exact(builder, [regressed, *classified], data, tmp_path)
