"""Each option of `quantize` on a transformer and in subgraphs, judged by plain ONNX Runtime."""

import json

import numpy as np
import onnx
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

SENTENCES = [make_sentence(length) for length in (6, 12, 20, 35)]
PADDED_SENTENCE = make_sentence(24, padding_length=12)
OPTIONS = [
    {"weights": "uint8"},
    {"weights": "uint8", "calibration": "percentile"},
    {"weights": "int7", "activations": "int8"},
    {"activations": "uint16"},
    {"weights": "uint8", "form": "operator"},
    {"weights": "uint8", "op_types": ["MatMul"], "per_channel": False},
    {"form": "dynamic"},
    {"form": "weights"},
]
ENTROPY_OPTIONS = pytest.param(
    {"weights": "uint8", "calibration": "entropy"}, marks=pytest.mark.extended
)


def quantize(model, samples, **options):
    return gl.rewrite(model, gl.passes.quantize(samples, **options), verify=False).model


def has_float_weight(model, op):
    return model.get_node(op).inputs[1].dtype == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("options", [*OPTIONS, ENTROPY_OPTIONS], ids=str)
def test_transformer_keeps_its_mask_although_no_sample_is_padded(options, tmp_path):
    model = quantize(make_transformer(), SENTENCES, smoothing=0.5, **options)
    max_error = 0.35 if "entropy" in options.values() else 0.12
    assert measure_saved_error(model, make_transformer(), PADDED_SENTENCE, tmp_path) < max_error
    record = json.loads(gl.load(tmp_path / "saved.onnx").ir.metadata_props["graphlab.quantization"])
    assert record["options"] | options == record["options"]


@pytest.mark.parametrize("fill_value", [-1e4, -np.inf])
def test_padded_samples_do_not_widen_the_range_of_the_scores(fill_value, tmp_path):
    original = make_transformer(fill_value)
    if fill_value == -np.inf:  # 0 * inf is NaN, so exporters select the fill value with Where
        mul = next(node for node in original.graph.node if node.op_type == "Mul")
        sub = next(node for node in original.graph.node if node.op_type == "Sub")
        sub.op_type = "Greater"
        mul.op_type = "Where"
        mul.input.append("one")
    samples = [*SENTENCES, PADDED_SENTENCE]
    model = quantize(original, samples, weights="uint8", smoothing=0.5, calibration="percentile")
    assert measure_saved_error(model, original, PADDED_SENTENCE, tmp_path) < 0.12


def test_smoothing_lowers_the_error_of_outlier_channels(tmp_path):
    original = make_transformer(outlier_scale=32)
    plain, smoothed = (
        quantize(original, SENTENCES, form="dynamic", smoothing=value) for value in (None, 0.5)
    )
    plain_error = measure_saved_error(plain, original, PADDED_SENTENCE, tmp_path)
    assert measure_saved_error(smoothed, original, PADDED_SENTENCE, tmp_path) < plain_error / 2
    assert gl.sensitivity(smoothed, original, PADDED_SENTENCE).explained_share > 0.999
    assert gl.diff(smoothed, original, samples=SENTENCES[:1], vary_inputs=False).status == "lossy"


@pytest.mark.parametrize("form", ["dynamic", "weights"])
def test_smoothing_gives_each_row_of_an_embedding_its_own_scale(form, tmp_path):
    table = make_weight(20, 16, seed=0)
    table[0] *= 100
    table[1] = 0
    text = "(int64[1, n] ids) => (float[1, n, 16] y) { y = Gather(table, ids) }"
    original = parse_model(text, table=table)
    feeds = {"ids": np.arange(1, 20)[None]}
    model = quantize(original, [feeds], form=form, smoothing=0.5)
    assert measure_saved_error(model, original, feeds, tmp_path) < 0.01
    assert gl.sensitivity(model, original, feeds).explained_share > 0.999
    assert gl.diff(model, original, feeds, vary_inputs=False).status == "lossy"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_layers_in_nested_subgraphs_are_quantized(options, tmp_path):
    original = make_control_flow_model()
    samples = [make_branch_inputs(condition) for condition in (True, False)]
    model = quantize(original, samples, **options)
    for feeds in samples:
        assert measure_saved_error(model, original, feeds, tmp_path) < 0.1
    onnx.checker.check_model(tmp_path / "saved.onnx")
    graphs = [model.graph, *model.graph.subgraphs()]
    weights = [value.const_value for graph in graphs for value in graph.initializers.values()]
    assert [weight.dtype.itemsize for weight in weights if len(weight.shape) == 2] == [1, 1]


def test_a_branch_that_no_sample_takes_stays_float_and_is_reported(tmp_path):
    original = make_control_flow_model()
    history = gl.rewrite(original, gl.passes.quantize([make_branch_inputs(True)], weights="uint8"))
    assert "No sample reaches 3 ops" in repr(history)
    assert measure_saved_error(history.model, original, make_branch_inputs(False), tmp_path) < 0.1


@pytest.mark.parametrize(
    ("form", "keep"),
    [
        ("qdq", "*/ffn/lin2"),
        ("operator", "block/ffn/lin2"),
        ("dynamic", "/block/ffn/lin2/MatMul"),
        ("weights", "*lin2"),
    ],
)
def test_keep_takes_names_scopes_and_patterns(form, keep):
    model = quantize(make_transformer(), SENTENCES[:1], form=form, keep=keep)
    x, weight = model.get_node("/block/ffn/lin2/MatMul").inputs
    assert weight.is_initializer()
    assert x.producer().op_type == "Relu"
    assert "w1" not in model.graph.initializers


def test_float16_takes_patterns_and_each_pass_rejects_an_unmatched_one():
    model = gl.rewrite(make_transformer(), gl.passes.float16(["*/lin?", "Erf"]), verify=False).model
    assert has_float_weight(model, "/block/ffn/lin1/MatMul")
    assert not has_float_weight(model, "query_op")
    for passes in (gl.passes.float16("*/lin3"), gl.passes.quantize(SENTENCES, keep="*/lin3")):
        with expect_graphlab_error("no op whose name, op type or scope matches"):
            gl.rewrite(make_transformer(), passes)


def test_size_arithmetic_is_not_rounded(tmp_path):
    text = """(float[n, 8] x) => (float[m, 8] y) {
        h = MatMul(x, w)  size = Shape<end = 1>(h)  real = Cast<to = 1>(size)
        half = Mul(real, ratio)  end = Cast<to = 7>(half)  y = Slice(h, start, end) }"""
    original = parse_model(
        text, w=make_weight(8, 8, seed=0), ratio=np.float32(0.5), start=np.int64([0])
    )
    model = quantize(original, [make_random_array(20, 8)], weights="uint8")
    assert measure_saved_error(model, original, {"x": make_random_array(40, 8)}, tmp_path) < 0.2


def test_operator_form_keeps_a_relu_whose_input_has_another_consumer(tmp_path):
    text = "(float[9, 8] x) => (float[9, 8] y) { h = MatMul(x, w)  r = Relu(h)  y = Add(r, h) }"
    original = parse_model(text, w=make_weight(8, 8, seed=0))
    feeds = {"x": make_random_array(9, 8)}
    model = quantize(original, [feeds], form="operator", weights="uint8")
    assert measure_saved_error(model, original, feeds, tmp_path) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["MatMul", "Gather"], "form": "dynamic"}, "has no float op that"),
        ({"op_types": ["Matmul"]}, "Did you mean 'MatMul'"),
        ({"smoothing": 2}, "smoothing=2 must be"),
        ({"form": "operator", "activations": "int16"}, "no integer ops"),
        ({"keep": [3]}, "3 cannot select ops"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with expect_graphlab_error(message):
        quantize(make_transformer(), SENTENCES, **options)
