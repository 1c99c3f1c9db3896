"""The diff names the quantization ranges that cause a loss."""

import numpy as np
import onnxruntime
import pytest

import graphlab as gl
from tests.support.builders import make_random_array, parse_model

WEIGHT = make_random_array(32, 32, seed=1) / 6
INPUT = make_random_array(16, 32)


def diff_with_range(template, bounds, inputs, **weights):
    """Compare `template` with a copy in which `b` is `a`, quantized to `bounds`."""
    lower, upper = bounds
    scale = np.float32((upper - lower) / 255)
    qparams = {"s": scale, "z": np.uint8(round(-lower / scale))}
    rounding = "q = QuantizeLinear(a, s, z)  b = DequantizeLinear(q, s, z)"
    model = parse_model(template.replace("ROUND", rounding), **weights, **qparams)
    reference = parse_model(template.replace("ROUND", "b = Identity(a)"), **weights)
    return gl.diff(model, reference, **inputs)


def assert_range_fault(diff, text):
    (fault,) = diff.faults
    assert (fault.kind, fault.ops[-1], diff.ok) == ("quantisation", "q_op", False)
    assert text in fault.cause
    assert "zero point" not in fault.cause


DENSE = "(float[16, 32] x) => (y) { a = Neg(x)  ROUND  y = MatMul(b, w) }"
ATTENTION = """(float[16, 32] x, float[32] mask) => (y) {
    a = Add(x, mask)  ROUND  p = Softmax(b)  y = MatMul(p, w) }"""


@pytest.mark.parametrize("inputs", [{"inputs": INPUT}, {"samples": [INPUT], "max_drop": 0.001}])
def test_narrow_range(inputs):
    assert_range_fault(diff_with_range(DENSE, (-1, 1), inputs, w=WEIGHT), "too narrow")


def test_score_within_budget_tolerates_a_narrow_range():
    diff = diff_with_range(DENSE, (-2, 2), {"samples": [INPUT], "max_drop": 0.5}, w=WEIGHT)
    assert (diff.ok, diff.faults) == (True, [])
    assert "too narrow" in repr(diff)


def test_coarse_range_is_named_but_is_no_fault():
    diff = diff_with_range(DENSE, (-310, 10), {"inputs": INPUT}, w=WEIGHT)
    assert not diff.faults
    assert "outliers that this input does not have" in repr(diff)


def test_range_that_is_wasted_on_outliers():
    inputs = INPUT.copy()
    inputs[:, 0] += 300
    weight = WEIGHT * (np.arange(32) > 0)[:, None]
    diff = diff_with_range(DENSE, (-310, 10), {"inputs": inputs}, w=weight)
    assert_range_fault(diff, "wasted on outliers")
    assert diff.status == "lossy"


def test_outliers_that_dominate_the_output_are_no_fault():
    inputs = INPUT.copy()
    inputs[:, 0] += 300
    diff = diff_with_range(DENSE, (-310, 10), {"inputs": inputs}, w=WEIGHT)
    assert diff.ok
    assert not diff.faults


@pytest.mark.parametrize(
    ("fill_value", "lower_bound"), [(-1e4, -1e4), (0, -1e4), (-3e38, -3e38), (-1e4, -3.5)]
)
def test_quantized_mask(fill_value, lower_bound):
    inputs = {"x": INPUT, "mask": np.where(np.arange(32) < 3, 0, fill_value).astype("f")}
    diff = diff_with_range(ATTENTION, (lower_bound, 4), {"inputs": inputs}, w=WEIGHT)
    assert_range_fault(diff, "additive mask")


@pytest.mark.parametrize(
    "joining_ops",
    [
        "boxes = Mul(x, gain)  scores = Sigmoid(x)  a = Concat<axis=1>(boxes, scores)",
        "scores = Sigmoid(x)  a = Mul(scores, gains)",
    ],
)
def test_scale_that_unlike_values_share(joining_ops, tmp_path):
    template = f"(float[16, 32] x) => (y) {{ {joining_ops}  ROUND  y = Identity(b) }}"
    weights = {"gain": np.float32(150), "gains": np.repeat(np.float32([600, 1]), 16)}
    diff = diff_with_range(template, (-600, 600), {"inputs": INPUT}, **weights)
    assert_range_fault(diff, "shared by unlike values")
    assert diff.faults[0].save(tmp_path).exists()


@pytest.mark.parametrize("zero_point", [np.int8(0), np.int16(0), np.uint16(2**15)])
def test_slight_clipping_of_a_centered_range_is_no_fault(zero_point):
    text = "(float[16, 32] x) => (y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    inputs = np.abs(INPUT)
    scale = np.float32(0.98 * inputs.max() / 2 ** (8 * zero_point.itemsize - 1))
    reference = parse_model("(float[16, 32] x) => (y) { y = Identity(x) }")
    assert gl.diff(parse_model(text, opset=21, s=scale, z=zero_point), reference, inputs).ok


def test_mask_that_was_calibrated_without_padding_fails_despite_the_score():
    template = """(float[16, 32] x, int64[1, 32] attention_mask) => (y) {
        m = Cast<to=1>(attention_mask)  n = Sub(m, one)  a = Mul(n, fill)  ROUND
        t = Add(x, b)  p = Softmax(t)  y = MatMul(p, w) }"""
    samples = [{"x": INPUT, "attention_mask": np.ones((1, 32), np.int64)}]
    weights = {"w": WEIGHT, "one": np.float32(1), "fill": np.float32(1e4)}
    diff = diff_with_range(template, (0, 255), {"samples": samples, "max_drop": 0.01}, **weights)
    assert diff.score.is_within_budget
    assert_range_fault(diff, "additive mask")
    assert "padding" in diff.faults[0].test_case


@pytest.mark.parametrize(
    "product",
    [
        "p = MatMulInteger(q, k, z, kz)  f = Cast<to=1>(p)  g = Mul(s, s)  y = Mul(f, g)",
        "b = DequantizeLinear(q, s, z)  v = DequantizeLinear(k, s, kz)  y = MatMul(b, v)",
    ],
)
def test_saturation_is_named_on_a_processor_that_has_it(product):
    generator = np.random.default_rng(0)
    scale = np.float32(1 / 255)
    integers = generator.integers(100, 128, (32, 32), np.int8)
    inputs = generator.uniform(0.7, 1, (16, 32)).astype("f")
    text = f"(float[16, 32] x) => (float[16, 32] y) {{ q = QuantizeLinear(x, s, z)  {product} }}"
    model = parse_model(text, s=scale, z=np.uint8(0), k=integers, kz=np.int8(0))
    reference = parse_model("(float[16, 32] x) => (y) { y = MatMul(x, w) }", w=scale * integers)
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": inputs})
    is_saturated = not np.allclose(actual, inputs @ (scale * integers), rtol=0.1)
    diff = gl.diff(model, reference, inputs)
    assert diff.ok != is_saturated
    assert ("saturate at 16 bits" in repr(diff)) == is_saturated


@pytest.mark.parametrize("calibration", ["minmax", "percentile", "entropy"])
def test_own_calibration_is_never_a_wrong_zero_point(calibration, tmp_path):
    reference = parse_model("(float[16, 32] x) => (y) { y = MatMul(x, w) }", w=WEIGHT)
    passes = gl.passes.quantize([1.5 * INPUT + 3], calibration=calibration)
    gl.rewrite(reference, passes).model.save(tmp_path / "int8.onnx")
    diff = gl.diff(tmp_path / "int8.onnx", reference, INPUT - 1)
    assert "too narrow" in diff.faults[0].cause
    assert "zero point" not in repr(diff)
