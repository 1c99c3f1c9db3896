"""ONNX Runtime overwrites the statistics of a BatchNormalization in training mode on each run."""

import numpy as np
import onnx_ir as ir
import pytest

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    create_session,
    make_random_array,
    parse_model,
)

WEIGHTS = {
    "scale": np.ones(4, "f"),
    "bias": np.zeros(4, "f"),
    "mean": np.zeros(4, "f"),
    "variance": np.ones(4, "f"),
    "other_mean": np.zeros(4, "f"),
    "other_variance": np.ones(4, "f"),
    "length": np.int64([4]),
}
NORM = "BatchNormalization<training_mode=1>"
FUNCTION = f"""<domain: "local", opset_import: ["": 18]>
    Norm (a, s, b, m, v) => (r) {{ r, new_m, new_v = {NORM}(a, s, b, m, v) }}"""
BODIES = {
    "equal_weights": f"{{ y, m, v = {NORM}(x, scale, bias, mean, variance) }}",
    "in_function": "{ y = local.Norm(x, scale, bias, mean, variance) }" + FUNCTION,
    "computed_statistics": f"""{{ zeros = ConstantOfShape(length)  fresh = ConstantOfShape(length)
        n, m, v = {NORM}(x, scale, zeros, fresh, variance)  y = Add(n, m) }}""",
    "duplicates": f"""{{ a, m, v = {NORM}(x, scale, bias, mean, variance)
        b, m2, v2 = {NORM}(x, scale, bias, other_mean, other_variance)
        c = Add(a, m)  y = Add(c, m2) }}""",
    "constant_input": f"""{{ table = Constant<value = float[2,4] {{1, 2, 3, 4, 9, 8, 7, 6}}>()
        n, m, v = {NORM}(table, scale, bias, mean, variance)  y = Add(x, m) }}""",
    "statistics_read_again": f"""{{ n, m, v = {NORM}(x, scale, bias, mean, variance)
        y = Add(n, mean) }}""",
}


def build_model(case):
    return parse_model(f"(float[3,4] x) => (float[3,4] y) {BODIES[case]}", **WEIGHTS)


@pytest.mark.parametrize("case", BODIES)
def test_simplified_model_matches_on_every_run(case):
    proto = build_model(case)
    original = create_session(proto)
    simplified = create_session(ir.to_proto(gl.rewrite(proto, verify=False).model.ir))
    for seed in range(3):
        feeds = {"x": make_random_array(3, 4, seed=seed) + 5}
        assert_outputs_close(
            {"y": simplified.run(None, feeds)[0]}, {"y": original.run(None, feeds)[0]}
        )


@pytest.mark.parametrize("case", ["duplicates", "in_function"])
def test_running_op_by_op_leaves_the_weights_unchanged(case):
    proto = build_model(case)
    model = gl.load(proto)
    feeds = {"x": make_random_array(3, 4) + 5}
    expected = {"y": create_session(proto).run(None, feeds)[0]}
    for _ in range(4):
        assert_outputs_close(dict(gl.run(model, feeds)), expected)
    assert not model.graph.initializers["mean"].const_value.numpy().any()
