"""Random graphs of the ops that rules match, with dynamic dimensions."""

import numpy as np
import pytest
from random_graphs import expose_all_tensors, generate_feeds, generate_random_graph

import graphlab as gl
from graphlab.formats.onnx.shape_inference.sound import ShapeAnalysis
from tests.support.builders import rewrite_and_verify, run_onnxruntime

SEEDS = range(100)


@pytest.mark.parametrize("opset", [11, 13, 20])
def test_simplify_preserves_the_outputs(opset, tmp_path):
    original_op_count = 0
    simplified_op_count = 0
    for seed in SEEDS:
        proto = generate_random_graph(seed, opset)
        original_op_count += len(proto.graph.node)
        simplified_op_count += len(rewrite_and_verify(proto, generate_feeds(proto), tmp_path))
    assert simplified_op_count < 0.7 * original_op_count


def pair_inferred_with_actual(value_info, array):
    """Each inferred dimension and element, with the one that a run gave."""
    pairs = []
    if value_info.shape is not None:
        pairs += zip(value_info.shape, array.shape, strict=True)
    if value_info.symbolic_data:
        pairs += zip(value_info.symbolic_data, np.ravel(array), strict=True)
    return [(inferred, actual) for inferred, actual in pairs if inferred is not None]


def test_inferred_shapes_hold_at_every_size():
    checked_count = 0
    for seed in SEEDS:
        proto = generate_random_graph(seed, 18)
        model = gl.load(proto)
        analysis = ShapeAnalysis(model)
        for feeds in generate_feeds(proto):
            size_by_symbol = {}
            for name, array in run_onnxruntime(expose_all_tensors(proto), feeds).items():
                value_info = analysis[model.get_value(name)]
                for expected, actual in pair_inferred_with_actual(value_info, array):
                    if isinstance(expected, str):
                        expected = size_by_symbol.setdefault(expected, actual)
                    assert expected == actual, (seed, name)
                    checked_count += 1
    assert checked_count > 40 * len(SEEDS)
