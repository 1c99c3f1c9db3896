"""Diffs in which ONNX Runtime's optimizer causes a fault, hides one or amplifies rounding."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import graphlab as gl
from graphlab.rewriting.verification import verify_model
from tests.comparison.output_models import INPUT, WEIGHT, build_model, compute_rel_l2, make_module
from tests.support.builders import (
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


def run_default_session(model, feeds):
    (output,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    return output


def test_optimizer_fault_names_the_fused_ops():
    """ONNX Runtime turns (1 / x) * k into k / x, for integers too."""
    text = "(int64[4] x, int64[4] k) => (y) { p = Div(one, x)  y = Mul(p, k) }"
    model = parse_model(text, one=1)
    feeds = {"x": np.arange(2, 6), "k": np.full(4, 60)}
    if np.array_equal(run_default_session(model, feeds), run_onnxruntime(model, feeds)["y"]):
        pytest.skip("this ONNX Runtime does not fuse an integer Div with a Mul")
    (fault,) = gl.diff(model, model, feeds).faults
    assert fault.ops == ["p_op", "y_op"]
    assert "only the optimised run is wrong" in fault.cause
    assert fault.is_deployment_only
    unoptimized_model = gl.load(model).on("onnxruntime", optimization="none")
    assert gl.diff(unoptimized_model, model, feeds).status == "match"


def test_optimizer_crash_raises_and_leaves_the_runtime_usable():
    text = "(int64[1] x) => (int64[1] y) { c = Div(a, b)  y = Add(x, c) }"
    model = parse_model(text, a=[-(2**63)], b=[-1])
    with expect_graphlab_error("crashed|overflow"):
        gl.run(gl.load(model).on("onnxruntime", optimization="all"))
    assert gl.diff(build_model("y = Neg(x)"), build_model("y = Neg(x)")).ok


@pytest.mark.parametrize("seed", range(8))
def test_unstable_model_matches_itself(seed):
    """The optimizer folds the factor into the weight, and the sine amplifies the rounding."""
    text = "(float[1, 1, 8, 8] x) => (y) { c = Conv(x, w)  a = Mul(c, k)  y = Sin(a) }"
    model = parse_model(text, w=make_random_array(1, 1, 3, 3, seed=seed), k=np.float32(1.2345e7))
    result = gl.diff(model, model)
    assert result.status == "match"
    assert "Rounding alone" in str(result)


GAIN = make_random_array(16, seed=1)
BIAS = make_random_array(16, seed=2)


def build_skip_layer_norm(axis):
    text = f"""(float[1, 4, 16] x) => (float[1, 4, 16] y) {{
        a = MatMul(x, w)  s = Add(a, x)  y = LayerNormalization<axis = {axis}>(s, gain, bias) }}"""
    return parse_model(text, w=WEIGHT, gain=GAIN, bias=BIAS)


def compute_skip_layer_norm(x):
    weight, gain, bias = map(torch.from_numpy, (WEIGHT, GAIN, BIAS))
    return nn.functional.layer_norm(x @ weight + x, [16], gain, bias)


@pytest.mark.parametrize("reference_type", ["ONNX", "module", "PyTorch graph", "dumps"])
def test_fault_hidden_by_the_optimizer_is_a_mismatch(reference_type):
    """The SkipLayerNormalization fusion ignores `axis`, so only the default session is right."""
    model = build_skip_layer_norm(axis=-2)
    reference = build_skip_layer_norm(axis=-1)
    batch = INPUT[None]
    feeds = {"x": batch}
    expected = run_onnxruntime(reference, feeds)["y"]
    assert compute_rel_l2(run_default_session(model, feeds), expected) < 1e-5
    module = make_module(compute_skip_layer_norm)
    references = {
        "ONNX": reference,
        "module": module,
        "PyTorch graph": gl.load(module, batch),
        "dumps": {"s": batch @ WEIGHT + batch, "y": expected},
    }
    result = gl.diff(model, references[reference_type], feeds)
    assert result.status == "mismatch"
    assert result.faults[0].ops == ["y_op"]
    actual = run_onnxruntime(model, feeds)["y"]
    assert result.output_error == pytest.approx(compute_rel_l2(actual, expected), rel=1e-4)
    assert "optimiser hides" in repr(result)
    assert verify_model(gl.load(model), gl.load(reference), feeds).is_wrong
