"""`Diff.findings`, `fault.fix` and `Diff.apply_fixes`."""

import pickle

import numpy as np
import pytest

import graphlab as gl
from graphlab import passes
from tests.comparison.faulty_models import CNN, IMAGE, inject_fault
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

LAYER_COUNT = 5
FEEDS = {"h0": make_random_array(3, 8)}


def build_layers(slope, last_ops="y = Tanh(h5)"):
    layers = [
        f"a{i} = MatMul(h{i}, w{i})  h{i + 1} = LeakyRelu<alpha = {slope}>(a{i})"
        for i in range(LAYER_COUNT)
    ]
    weights = {f"w{i}": make_random_array(8, 8, seed=i + 1) / 2 for i in range(LAYER_COUNT)}
    return parse_model(f"(float[n, 8] h0) => (y) {{ {' '.join(layers)} {last_ops} }}", **weights)


@pytest.fixture(scope="module")
def diff():
    return gl.diff(build_layers(0.3), build_layers(0.1), FEEDS)


def test_one_mistake_in_every_layer_is_one_finding(diff):
    (finding,) = diff.findings
    assert finding.locations == [[f"h{i + 1}_op"] for i in range(LAYER_COUNT)]
    assert repr(diff).count("alpha is 0.3") == 1
    assert f"In {LAYER_COUNT} locations" in repr(diff)


def test_saved_fixes_are_verified_against_the_reference(diff, tmp_path):
    history = diff.apply_fixes()
    assert "Verified against the reference" in repr(history)
    assert history.apply("simplify").save(tmp_path / "fixed.onnx").verified
    feeds = {"h0": make_random_array(7, 8, seed=9)}
    expected = run_onnxruntime(build_layers(0.1), feeds)
    assert_outputs_close(run_onnxruntime(tmp_path / "fixed.onnx", feeds), expected)


def test_a_partial_fix_and_an_undo_are_not_verified(diff):
    history = diff.apply_fixes(diff.faults[:3])
    assert not history.verified
    assert [fault.ops for fault in history.remaining_faults] == [["h4_op"], ["h5_op"]]
    assert "2 faults remain" in repr(history)
    assert len(history.undo().remaining_faults) == 3


def test_a_fix_is_a_pass_that_survives_pickling(diff):
    fix = pickle.loads(pickle.dumps(diff.faults[0].fix))
    model = gl.rewrite(build_layers(0.3), fix).model
    assert model.get_node("h1_op").attributes["alpha"].value == pytest.approx(0.1)
    assert "alpha is 0.3" in fix.explanation


def test_a_fault_without_a_fix_remains():
    reference = build_layers(0.1, "a = Atan(h5)  c = Cos(a)  y = Mul(a, c)")
    history = gl.diff(build_layers(0.3), reference, FEEDS).apply_fixes()
    assert [fault.ops for fault in history.remaining_faults] == [["y_op"]]
    assert not history.verified


def test_a_fault_in_a_loop_is_fixed_in_its_body():
    def build_loop(slope):
        body = f"(int64 i, bool c, float[3, 8] a) => (c, b) {{ b = LeakyRelu<alpha = {slope}>(a) }}"
        text = f"(float[3, 8] h0) => (float[3, 8] y) {{ y = Loop<body = g {body}>(n, go, h0) }}"
        return parse_model(text, n=np.array(2), go=np.array(True))

    assert gl.diff(build_loop(0.5), build_loop(0.9), FEEDS).apply_fixes().verified


def test_an_ncnn_model_is_fixed_against_its_onnx_original():
    pytest.importorskip("ncnn")
    faulty_model = gl.convert(inject_fault("/block.1/Add", op_type="Sub"), "ncnn").model
    diff = gl.diff(faulty_model, CNN, IMAGE, vary_inputs=False)
    assert "sub" in diff.faults[0].cause and "add" in diff.faults[0].cause
    assert diff.apply_fixes().verified


def test_a_live_module_gets_a_remedy_and_its_graph_a_fix(tmp_path):
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def __init__(self, has_softmax):
            super().__init__()
            self.has_softmax = has_softmax

        def forward(self, x):
            x = torch.nn.functional.elu(x) * 3
            return (x - 0.25).softmax(-1) if self.has_softmax else x - 0.25

    x = torch.from_numpy(FEEDS["h0"])
    reference = gl.load(Block(True).eval(), x)
    diff = gl.diff(Block(False).eval(), reference, x, vary_inputs=False)
    (fault,) = diff.faults
    assert (fault.fix, fault.remedy) == (None, "add softmax")
    assert ".softmax(-1)" in fault.source
    with expect_graphlab_error("live module"):
        diff.apply_fixes()

    model = gl.rewrite(gl.load(Block(False).eval(), x), passes.set_attribute("elu", "alpha", 2.0))
    history = gl.diff(model.model, reference, x, vary_inputs=False).apply_fixes()
    history.save(tmp_path / "fixed.pt2")
    other_x = torch.from_numpy(make_random_array(3, 8, seed=9))
    torch.testing.assert_close(
        torch.export.load(tmp_path / "fixed.pt2").module()(other_x), Block(True)(other_x)
    )
