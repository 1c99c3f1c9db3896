"""Diffs of graphs that have random ops."""

import numpy as np

import graphlab as gl
from tests.comparison.output_models import build_model
from tests.support.builders import parse_model


def build_dropout_model(gain):
    body = "a = Mul(x, k)  y = Dropout(a, ratio, training)"
    return build_model(body, k=np.float32(gain), ratio=np.float32(0.5), training=np.True_)


def build_noise_model(op):
    return parse_model(f"(float[32, 32] x) => (y) {{ n = {op}(x)  y = Add(x, n) }}")


def test_active_dropout_is_reported_and_hides_no_fault():
    result = gl.diff(build_dropout_model(gain=2), build_dropout_model(gain=1))
    assert [fault.ops for fault in result.faults] == [["a_op"]]
    assert "active Dropout" in str(result)


def test_active_dropout_that_the_reference_lacks_is_the_fault():
    (fault,) = gl.diff(build_dropout_model(gain=1), build_model("y = Identity(x)")).faults
    assert fault.ops == ["y_op"]
    assert "Dropout is active" in fault.cause


def test_random_ops_match_only_with_the_same_distribution():
    reference = build_noise_model("RandomNormalLike")
    assert gl.diff(build_noise_model("RandomNormalLike<seed = 1.0>"), reference).status == "match"
    result = gl.diff(build_noise_model("RandomUniformLike"), reference)
    assert "another distribution" in result.reason
