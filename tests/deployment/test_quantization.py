"""Quantized ONNX: the diff against the float model, and restoring layers to float."""

import copy
import functools
import random

import numpy as np
import pytest
import zoo
from quantisation import generate_images, inject_fault, quantize_model, run_fault_trials

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    download_or_skip,
    expect_graphlab_error,
    make_dense_model,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

SAMPLES = generate_images((1, 3, 64, 64))
FORMS = {
    "qdq": {},
    "signed": {"per_channel": False, "activations": "int8"},
    "operator": {"form": "operator"},
}


@functools.cache
def quantize_cnn(form):
    return quantize_model(gl.samples.cnn(), SAMPLES, **FORMS[form])


def make_four_bit_matmul():
    """Return a MatMul with 4-bit weights in blocks of 32, and its float original."""
    weight = make_random_array(16, 2, 32)
    scales = np.abs(weight).max(2, keepdims=True) / 7
    integers = np.uint8(np.rint(weight / scales) + 8)
    text = "(float[3, 64] x) => (float[3, 16] y) {{ y = {} }}"
    op = "com.microsoft.MatMulNBits<K = 64, N = 16, bits = 4, block_size = 32>(x, w, s)"
    packed = parse_model(
        text.format(op), w=integers[..., ::2] | integers[..., 1::2] << 4, s=scales.ravel()
    )
    return packed, parse_model(text.format("MatMul(x, w)"), w=weight.reshape(16, 64).T)


@pytest.mark.parametrize("form", FORMS)
def test_rounding_is_no_fault_and_injected_faults_are_localized(form):
    assert_outputs_close(
        gl.run(quantize_cnn(form), SAMPLES[0]),
        run_onnxruntime(quantize_cnn(form), {"image": SAMPLES[0]}),
        0,
    )
    result = gl.diff(quantize_cnn(form), gl.samples.cnn(), samples=SAMPLES)
    table = result.table
    assert result.ok
    assert table["clipped"].max() < 0.01
    assert 0.9 < table["range_used"].max() <= 1
    assert 35 < table["weight_sqnr_db"].min() < 55
    assert table["total_sqnr_db"].min() < table["sqnr_db"].min()
    assert gl.diff(gl.samples.cnn(), quantize_cnn(form), SAMPLES[0]).ok
    trials_by_type = run_fault_trials(quantize_cnn(form), gl.samples.cnn(), SAMPLES[0], 6)
    missed = []
    for trials in trials_by_type.values():
        missed += [trial.diff for trial in trials if not trial.has_correct_cause]
    # A shifted range that still holds the values changes nothing that can be seen.
    assert len(missed) <= 2
    assert all(diff.ok and diff.table["rel_l2"].max() < 0.02 for diff in missed)


@pytest.mark.parametrize("form", FORMS)
def test_a_user_tolerance_also_limits_quantized_ops(form):
    model = quantize_cnn(form)
    strict = gl.diff(model, gl.samples.cnn(), SAMPLES[0], tolerance=1e-4)
    assert strict.status == "mismatch"
    assert strict.faults
    assert gl.diff(model, gl.samples.cnn(), SAMPLES[0], tolerance=0.1).status == "lossy"


def test_a_coarse_scale_is_no_fault_but_shows_in_the_table():
    text = """(float[4, 64] x) => (float[4, 64] y) {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    float_model = parse_model("(float[4, 64] x) => (float[4, 64] y) { y = Identity(x) }")
    result = gl.diff(
        parse_model(text, s=np.float32(0.5), z=np.int8(0)), float_model, make_random_array(4, 64)
    )
    row = result.table.loc["q"]
    assert result.status == "lossy"
    assert row["range_used"] < 0.07
    assert row["sqnr_db"] == pytest.approx(10 * np.log10(48), abs=1)


def test_a_wrong_attribute_in_a_quantized_model_is_localized():
    proto = copy.deepcopy(quantize_cnn("qdq"))
    conv = [node for node in proto.graph.node if node.op_type == "Conv"][2]
    (pads,) = [attribute for attribute in conv.attribute if attribute.name == "pads"]
    pads.ints[:] = [0, 0, 2, 2]
    (fault,) = gl.diff(proto, gl.samples.cnn(), SAMPLES[0]).faults
    assert conv.name in fault.ops


def test_stepper_dequantizes_packed_weights():
    packed, float_model = make_four_bit_matmul()
    stepper = gl.step(packed).finish()
    assert stepper["w"].shape == (16, 2, 16)
    assert str(stepper.grid("w")) == "blocks of 32"
    np.testing.assert_allclose(stepper["x"] @ stepper.real("w").T, stepper["y"], atol=1e-4)
    result = gl.diff(packed, float_model)
    assert result.ok
    assert 18 < result.table["weight_sqnr_db"]["y"] < 24


@pytest.mark.parametrize("form", ["qdq", "operator", "dynamic", "four bits"])
def test_keep_float_restores_ranked_layers(form):
    if form == "four bits":
        model, float_model = make_four_bit_matmul()
        x = make_random_array(3, 64)
    else:
        float_model = make_dense_model()
        x = make_random_array(32, 64)
        model = quantize_model(float_model, [x], form=form)
    ranking = gl.sensitivity(model, float_model, x)
    assert (ranking.table["kind"] == "weight").sum() == (1 if form == "four bits" else 3)
    assert ranking.explained_share > 0.999
    errors = ranking.tradeoff["error"]
    assert errors.iloc[-1] < 1e-6
    history = gl.rewrite(
        model, gl.passes.keep_float(ranking.table.index[:1], float_model), inputs=x
    )
    assert [step.rule for step in history.steps] == ["keep_float"]
    assert len(ranking.plot().data[0].x) == len(errors)
    with expect_graphlab_error("no quantised layer 'nothing'"):
        ranking.keep(["nothing"])


def test_the_layer_behind_a_clipping_range_ranks_first():
    proto, op = inject_fault(quantize_cnn("qdq"), "weight zero point", random.Random(0))
    layer = gl.load(proto).get_node(op).successors()[0].name
    original = gl.rewrite(gl.samples.cnn()).model
    assert gl.sensitivity(proto, original, samples=SAMPLES).table.index[0] == layer


def test_float16_gets_the_same_columns_and_ranking():
    half = gl.rewrite(make_dense_model(), "float16").model
    table = gl.diff(half, make_dense_model()).table
    assert 65 < table["weight_sqnr_db"].min() < 80
    assert table["clipped"].max() == 0
    assert table["range_used"].max() < 0.01
    assert len(gl.sensitivity(half, make_dense_model()).table) == 3


def test_quantize_needs_real_inputs():
    with expect_graphlab_error("needs real inputs"):
        gl.rewrite(gl.samples.cnn(), "quantize")
    history = gl.rewrite(gl.samples.cnn(), gl.passes.quantize(SAMPLES[0], keep="/stem/Conv"))
    assert "on purpose" in history.unverified
    assert history.model.get_node("/stem/Conv").inputs[1].is_initializer()


@pytest.mark.extended
def test_ranked_layers_of_minilm_beat_a_random_choice():
    int8_path = download_or_skip(zoo.MODELS["minilm-int8"])
    float_path = download_or_skip(zoo.MODELS["minilm"])
    ranking = gl.sensitivity(int8_path, float_path, zoo.generate_feeds("minilm"))
    layers = list(ranking.table.index)

    def measure_error(float_layers):
        return ranking._measure_error(ranking.keep(float_layers).model)

    random_errors = [measure_error(random.Random(seed).sample(layers, 3)) for seed in range(5)]
    assert (ranking.table["kind"] == "weight").sum() == 39
    assert ranking.explained_share > 0.99
    assert measure_error(3) < min(*random_errors, ranking.error)


def test_copies_of_a_shared_bias_get_unique_names():
    text = """(float[1, 2, 9] x) => (float[1, 2, 9] y) {
        b1 = Conv(x, w, b)  b2 = Conv(b1, v, b)  y = Conv(b2, w, b) }"""
    weight = make_random_array(2, 2, 1)
    model = parse_model(text, w=weight, v=weight + 1, b=make_random_array(2))
    x = make_random_array(1, 2, 9)
    result = gl.rewrite(model, gl.passes.quantize([x])).model
    expected = gl.run(model, x)["y"]
    assert np.abs(gl.run(result, x)["y"] - expected).max() < 0.05 * np.abs(expected).max()


def test_rounding_inside_a_fused_reference_op_is_no_fault():
    """One attention weight near 1 leaves the others about one quantization step each."""
    import torch

    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x.sin() + 2, scale=0.1)

    x = make_random_array(1, 1, 400, 8)
    x[0, 0, 0] *= 6
    original = gl.load(Attention(), x)
    result = gl.diff(gl.convert(original, "onnx").apply(gl.passes.quantize([x])).model, original)
    assert result.status == "lossy"
    assert result.table["rel_l2"].max() > 0.1


@pytest.mark.parametrize("options", [*FORMS.values(), {"form": "dynamic"}], ids=[*FORMS, "dynamic"])
def test_a_zeroed_output_channel_is_a_fault_at_a_batch_of_one(options):
    text = "(float[1, 32] x) => (float[1, 2048] y) { y = MatMul(x, w) }"
    x = make_random_array(1, 32)
    weight = make_random_array(32, 2048) / 10
    zeroed_weight = weight.copy()
    zeroed_weight[:, 7] = 0
    model = quantize_model(parse_model(text, w=zeroed_weight), [x], **options)
    diff = gl.diff(model, parse_model(text, w=weight), x)
    (fault,) = diff.faults
    assert diff.status == "mismatch"
    assert "is zero in channel 7 of axis 1" in fault.cause
    assert gl.diff(model, parse_model(text, w=zeroed_weight), x).status == "lossy"


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("small_gamma", [0, 1e-4])
def test_a_channel_that_a_folded_batch_norm_zeroes_is_no_fault(small_gamma, per_channel):
    text = """(float[1, 8, 6, 6] x) => (float[1, 16, 4, 4] y) {
        c = Conv(x, w)  y = BatchNormalization(c, gamma, zeros, zeros, variance) }"""
    x = make_random_array(1, 8, 6, 6)
    weight = make_random_array(16, 8, 3, 3)
    gamma = np.linspace(0.5, 2, 16, dtype=np.float32)
    gamma[3] = small_gamma
    parameters = {
        "gamma": gamma,
        "zeros": np.zeros(16, np.float32),
        "variance": np.full(16, 4, np.float32),
    }
    reference = parse_model(text, w=weight, **parameters)
    assert (
        gl.diff(quantize_model(reference, [x], per_channel=per_channel), reference, x).status
        == "lossy"
    )

    zeroed_weight = weight.copy()
    zeroed_weight[7] = 0
    model = quantize_model(
        parse_model(text, w=zeroed_weight, **parameters), [x], per_channel=per_channel
    )
    (fault,) = gl.diff(model, reference, x).faults
    assert "is zero in channel 7 of axis 0" in fault.cause


def test_saturated_sums_are_a_fault_only_on_a_processor_that_has_them():
    x = np.random.default_rng(0).uniform(0.5, 1, (1, 16, 8, 8)).astype(np.float32)
    weight = np.random.default_rng(1).uniform(0.5, 1, (16, 16, 1, 1)).astype(np.float32)
    original = parse_model(
        "(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) { y = Conv(x, w) }", w=weight
    )
    model = gl.rewrite(original, gl.passes.quantize([x], form="operator")).model
    actual = gl.run(model, x)["y"]
    expected = run_onnxruntime(original, {"x": x})["y"]
    is_saturated = np.abs(actual - expected).max() > 0.1 * expected.max()
    result = gl.diff(model, original, x)
    if is_saturated:
        (fault,) = result.faults
        assert result.status == "mismatch"
        assert "saturate at 16 bits" in fault.cause
    else:
        assert result.status == "lossy"
        assert not result.faults
