"""Chains of convolutions that run a few rows at a time, against ONNX Runtime."""

import random

import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.c import bands
from tests.formats.c.test_c import SANITIZER_FLAGS, compile_and_run
from tests.support.builders import make_random_array, parse_model, run_onnxruntime

CHANNEL_COUNT = 4


@pytest.fixture(autouse=True)
def chain_small_tensors(monkeypatch):
    monkeypatch.setattr(bands, "_MIN_INNER_BYTES", 0)
    monkeypatch.setattr(bands, "_MAX_BAND_BYTES", 1024)


def build_random_chains(chain_count):
    """Return a model with an output for each chain of three convolutions, and its feeds."""
    rng = random.Random(0)
    feeds = {"x": make_random_array(1, CHANNEL_COUNT, 61, 5)}
    weights = {}
    statements = []
    for chain in range(chain_count):
        source = "x"
        for target in (f"a{chain}", f"b{chain}", f"y{chain}"):
            size, stride, dilation = (
                rng.choice([1, 2, 3]),
                rng.choice([1, 2, 3]),
                rng.choice([1, 2]),
            )
            top, bottom = (rng.randint(0, (size - 1) * dilation) for _ in range(2))
            groups = rng.choice([1, CHANNEL_COUNT])
            shape = (CHANNEL_COUNT, CHANNEL_COUNT // groups, size, 1)
            weights[f"w_{target}"] = make_random_array(*shape, seed=len(weights))
            statements.append(
                f"""{target} = Conv<group = {groups}, strides = [{stride}, 1],
                dilations = [{dilation}, 1],
                pads = [{top}, 0, {bottom}, 0]>({source}, w_{target})"""
            )
            source = target
    outputs = ", ".join(f"float[?, ?, ?, ?] y{chain}" for chain in range(chain_count))
    text = f"(float[1, {CHANNEL_COUNT}, 61, 5] x) => ({outputs}) {{ {' '.join(statements)} }}"
    return parse_model(text, **weights), feeds


@pytest.mark.parametrize(
    ("chain_count", "flags"),
    [(6, "-O0"), pytest.param(40, SANITIZER_FLAGS, marks=pytest.mark.extended)],
)
def test_random_chains_match_onnxruntime(chain_count, flags, tmp_path):
    proto, feeds = build_random_chains(chain_count)
    model = gl.convert(proto, "c", verify=False).model
    assert sum(len(chain.nodes) for chain in gl.plan_memory(model).chains) > 2 * chain_count
    expected = run_onnxruntime(proto, feeds)
    model.save(tmp_path / "net.c")
    outputs = compile_and_run(tmp_path, feeds.values(), expected.values(), ["gcc", *flags.split()])
    for actual, (name, array) in zip(outputs, expected.items(), strict=True):
        np.testing.assert_allclose(actual, array.ravel(), 1e-4, 1e-4, err_msg=name)


def test_inverted_residual_keeps_few_rows_and_profiles_each_layer():
    text = """(float[1, 4, 40, 3] x) => (float[1, 4, 40, 3] y) {
        expanded = Conv(x, expansion)  rectified = Relu(expanded)
        filtered = Conv<group = 32, pads = [1, 1, 1, 1]>(rectified, depthwise)
        projected = Conv(filtered, projection)  y = Add(projected, x) }"""
    shapes = {"expansion": (32, 4, 1, 1), "depthwise": (32, 1, 3, 3), "projection": (4, 32, 1, 1)}
    proto = parse_model(text, **{name: make_random_array(*shape) for name, shape in shapes.items()})
    feeds = {"x": make_random_array(1, 4, 40, 3)}
    model = gl.convert(proto, "c", verify=False).model
    inner_tensor_bytes = 32 * 40 * 3 * 4
    assert gl.plan_memory(model).arena_bytes < inner_tensor_bytes
    expected = run_onnxruntime(proto, feeds)["y"]
    timings = model.runtime.profile_model(model, feeds, warmup=0, runs=1)
    assert len(timings.kernels) == len(model.graph)
    np.testing.assert_allclose(*model.runtime.run_full_graph(feeds), expected, 1e-4, 1e-4)


def test_tensor_with_two_readers_is_stored_whole():
    text = """(float[1, 4, 9, 3] x) => (float[1, 4, 9, 3] y) {
        a = Conv(x, w)  b = Relu(a)  c = Conv(b, w)  y = Mul(b, c) }"""
    proto = parse_model(text, w=make_random_array(4, 4, 1, 1))
    assert gl.plan_memory(gl.convert(proto, "c", verify=False).model).chains == []
