"""`gl.sensitivity` and `keep_float` cover every quantizer, judged by plain ONNX Runtime."""

import numpy as np
import pytest

import graphlab as gl
from tests.deployment.models import (
    make_branch_inputs,
    make_control_flow_model,
    make_sentence,
    make_transformer,
    make_weight,
    measure_saved_error,
)
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model

FORMS = ["qdq", "operator", "dynamic", "weights"]


def make_cnn():
    """Quantizers drop its Relu and its Clip, and move its pooled integers without rescaling."""
    text = """(float[1, 3, 8, 8] x) => (float[1, 5] y) {
        a = Conv(x, w1, b1)  clipped = Clip(a, low, high)
        pooled = MaxPool<kernel_shape = [2, 2]>(clipped)
        b = Conv(pooled, w2)  active = Relu(b)  gate = Sigmoid(pooled)
        joined = Concat<axis = 1>(active, gate)  mean = GlobalAveragePool(joined)
        flat = Flatten(mean)  y = Gemm<transB = 1>(flat, w3, b3) }"""
    return parse_model(
        text,
        w1=make_weight(4, 3, 3, 3, seed=1),
        b1=make_weight(4, seed=2),
        w2=make_weight(4, 4, 1, 1, seed=3),
        w3=make_weight(5, 8, seed=4),
        b3=make_weight(5, seed=5),
        low=np.float32(-1),
        high=np.float32(1.5),
    )


CASES = {
    "cnn": (make_cnn, [{"x": make_random_array(1, 3, 8, 8)}]),
    "transformer": (make_transformer, [make_sentence(12, padding_length=3)]),
    "subgraphs": (make_control_flow_model, [make_branch_inputs(False), make_branch_inputs(True)]),
}


def quantize(model, samples, **options):
    passes = gl.passes.quantize(samples, weights="uint8", **options)
    return gl.rewrite(model, passes, verify=False).model


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "case", ["cnn", *(pytest.param(case, marks=pytest.mark.extended) for case in list(CASES)[1:])]
)
def test_all_rows_in_float_give_the_float_model(case, form, tmp_path):
    make_model, samples = CASES[case]
    original = make_model()
    ranking = gl.sensitivity(quantize(original, samples, form=form), original, samples=samples)
    assert ranking.table["error"].max() < 2 * ranking.error
    restored = ranking.keep(len(ranking.table)).model
    assert measure_saved_error(restored, original, samples[0], tmp_path) < 1e-5
    assert not [node for node in restored.nodes.values() if "Linear" in node.op_type]
    assert "explain 100%" in repr(ranking)


@pytest.mark.parametrize("form", ["qdq", "operator"])
def test_an_activation_with_outliers_ranks_first(form, tmp_path):
    text = """(float[16, 8] x) => (float[8, 16] y) {
        wide = MatMul(x, w)  moved = Transpose(wide)  y = Mul(moved, gain) }"""
    column_scales = np.float32([100, *[1] * 7])
    weights = {"w": make_weight(8, 8, seed=0) * column_scales, "gain": 1 / column_scales[:, None]}
    weights["gain"][0] = 0
    original = parse_model(text, **weights)
    feeds = {"x": make_random_array(16, 8)}
    ranking = gl.sensitivity(quantize(original, [feeds], form=form), original, feeds)
    worst = ranking.table.iloc[0]
    assert worst["kind"] == "activation"
    assert worst["share"] > 0.9
    assert measure_saved_error(ranking.keep(1).model, original, feeds, tmp_path) < ranking.error / 5


def test_keep_float_takes_op_types_and_scope_patterns():
    original = make_transformer()
    model = quantize(original, CASES["transformer"][1])
    passes = gl.passes.keep_float(["*/ffn/lin2", "Softmax"], original)
    result = gl.rewrite(model, passes, verify=False).model
    assert result.get_node("/block/ffn/lin2/MatMul").inputs[1].is_initializer()
    assert result.graph.outputs[0].producer().op_type != "DequantizeLinear"
    assert result.get_node("attention_op").successors()[0].op_type == "MatMul"
    assert "3 tensors in float" in result.ir.metadata_props["graphlab.quantization"]


def test_an_error_that_no_quantizer_causes_is_left_unexplained():
    samples = CASES["cnn"][1]
    faulty = make_cnn()
    next(node for node in faulty.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    ranking = gl.sensitivity(quantize(faulty, samples), make_cnn(), samples=samples)
    assert ranking.explained_share < 0.2
    assert "The rest comes from other ops" in repr(ranking)


def test_another_model_is_rejected_as_the_original():
    model = quantize(make_cnn(), CASES["cnn"][1])
    with expect_graphlab_error("has no weight like"):
        gl.rewrite(model, gl.passes.keep_float("Conv", make_transformer()))
