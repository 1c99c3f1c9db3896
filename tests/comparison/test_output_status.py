"""The status that end-to-end outputs give. ONNX Runtime, called directly, confirms the errors."""

import json
import re
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch

import graphlab as gl
from graphlab import cli
from graphlab.comparison.perturbation import RoundingPerturbation
from graphlab.comparison.tolerances import MIN_NOISE_RUNS
from tests.comparison.output_models import (
    INPUT,
    WEIGHT,
    build_model,
    compute_rel_l2,
    export_module,
    make_module,
)
from tests.support.builders import (
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


@pytest.mark.parametrize("epsilon", [0, 1e-12])
def test_amplified_error_is_a_mismatch_at_the_amplifying_op(epsilon):
    body = "a = MatMul(x, w)  r = Relu(a)  s = Add(r, e)  y = Log(s)"
    model = build_model(body, e=np.float32(epsilon))
    reference = build_model(body, e=np.float32(1e-6))
    result = gl.diff(model, reference, INPUT)
    (fault,) = result.faults
    assert result.status == "mismatch"
    assert fault.ops == ["y_op"]
    assert "grows here" in fault.cause
    actual = run_onnxruntime(model, {"x": INPUT})["y"]
    expected = run_onnxruntime(reference, {"x": INPUT})["y"]
    assert result.output_error == pytest.approx(compute_rel_l2(actual, expected), rel=1e-4)


def test_huge_channel_hides_no_error_in_other_channels():
    offset = np.float32([3e7] + [0] * 15)
    gain = np.float32([1] + [1.05] * 15)
    body = "a = Add(x, offset)  y = Mul(a, gain)"
    model = build_model(body, offset=offset, gain=gain)
    reference = build_model(body, offset=offset, gain=np.ones_like(gain))
    result = gl.diff(model, reference, INPUT)
    row = result.output_metrics.loc["y"]
    assert result.status == "mismatch"
    assert row["rel_l2"] < 1e-7
    assert row["max_slice_rel_l2"] == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_one_wrong_element_is_a_mismatch_at_any_channel_scale(seed):
    rng = np.random.default_rng(seed)
    scales = np.float32(10.0 ** rng.uniform(-2, 4, 16))
    gain = np.ones((4, 16), np.float32)
    reference = build_model("a = Mul(x, s)  y = Mul(a, gain)", s=scales, gain=gain.copy())
    body = "g = Mul(s, gain)  y = Mul(g, x)"
    assert gl.diff(build_model(body, s=scales, gain=gain), reference).status == "match"
    gain[rng.integers(4), rng.integers(16)] = 1.1
    assert gl.diff(build_model(body, s=scales, gain=gain), reference).status == "mismatch"


def test_output_tolerance_decides_whether_a_quantized_model_is_ok():
    body = "a = MatMul(x, w)  q = QuantizeLinear(a, s, z)  y = DequantizeLinear(q, s, z)"
    model = build_model(body, s=np.float32(2), z=np.int8(0))
    reference = build_model("y = MatMul(x, w)")
    result = gl.diff(model, reference, INPUT)
    assert result.status == "lossy"
    assert not result.ok
    assert not result.faults
    actual = run_onnxruntime(model, {"x": INPUT})["y"]
    assert result.output_error == pytest.approx(compute_rel_l2(actual, INPUT @ WEIGHT), rel=1e-4)
    assert gl.diff(model, reference, INPUT, output_tolerance=0.2).ok
    with expect_graphlab_error("output_tolerance=-1"):
        gl.diff(model, reference, output_tolerance=-1)


def test_scores_quantized_with_the_scale_of_box_coordinates_are_a_mismatch():
    template = "(float[64, 5] x) => (y) {{ p = Sigmoid(x)  b = Mul(p, size)  {} }}"
    weights = {"size": np.float32([640] * 4 + [1]), "s": np.float32(640 / 255), "z": np.uint8(0)}
    quantization = "q = QuantizeLinear(b, s, z)  y = DequantizeLinear(q, s, z)"
    model = parse_model(template.format(quantization), **weights)
    reference = parse_model(template.format("y = Identity(b)"), **weights)
    result = gl.diff(model, reference, make_random_array(64, 5))
    assert result.status == "mismatch"
    assert result.output_error < 0.01
    assert "index 4 of axis 1" in result.reason


def test_narrower_dtype_is_lossy():
    reference = build_model("a = MatMul(x, w)  y = Tanh(a)")
    result = gl.diff(gl.rewrite(reference, "float16", verify=False).model, reference)
    assert result.status == "lossy"
    assert result.ok
    assert 1e-5 < result.output_error < 1e-2


CORRECT_FUNCTIONS = {
    "top-k of ties": lambda x: torch.topk((50 * x).sigmoid(), 5),
    "sort of ties": lambda x: torch.sort(x.relu(), descending=True),
    "gather by tied indices": lambda x: x.gather(1, torch.topk(x.relu(), 12).indices),
    "saturated sigmoid": lambda x: (x - 18).sigmoid(),
    "cancellation": lambda x: x.softmax(1).sum(1) - 1,
    "complex": lambda x: torch.fft.rfft(x),
    "NaN on both sides": lambda x: x.log(),
}


@pytest.mark.parametrize("name", CORRECT_FUNCTIONS)
def test_correct_export_matches(name):
    module = make_module(CORRECT_FUNCTIONS[name])
    result = gl.diff(export_module(module, INPUT), module, INPUT)
    assert result.status == "match", result
    assert not result.faults, result


def test_ties_hide_no_wrong_selection():
    wrong_module = make_module(lambda x: torch.topk(x.relu(), 5, largest=False).indices)
    reference = make_module(lambda x: torch.topk(x.relu(), 5).indices)
    assert gl.diff(export_module(wrong_module, INPUT), reference, INPUT).status == "mismatch"


def test_ties_among_integers_match_in_any_order():
    integers = np.random.default_rng(0).integers(0, 4, (2, 64))
    model = parse_model("(int64[2, 64] x) => (i) { v, i = TopK(x, k) }", k=[20])
    reference = make_module(lambda x: x.topk(20).indices)
    assert gl.diff(model, reference, integers).status == "match"


def test_output_that_only_ties_decide_is_inconclusive():
    template = "(float[4, 16] x) => (y) {{ y = ArgMax<axis = 1, select_last_index = {}>(x) }}"
    model = parse_model(template.format(1))
    reference = parse_model(template.format(0))
    result = gl.diff(model, reference, np.full((4, 16), 0.3, np.float32), vary_inputs=False)
    assert result.status == "inconclusive"
    assert "ties" in result.reason
    assert "is_tie_dependent" not in result.output_metrics
    assert "is_tie_dependent" not in result.to_dict()["outputs"][0]


def test_outputs_that_are_never_finite_are_inconclusive():
    body = "a = Abs(x)  n = Sub(minus_one, a)  y = Sqrt(n)"
    model = build_model(body, minus_one=np.float32(-1))
    assert gl.diff(model, model).status == "inconclusive"


def test_argmax_does_not_hide_a_faulty_op():
    body = "a = Mul(x, k)  b = MatMul(a, w)  y = ArgMax<axis = 1>(b)"
    result = gl.diff(build_model(body, k=np.float32(1.005)), build_model(body, k=np.float32(1)))
    assert result.status == "inconclusive"
    assert [fault.ops for fault in result.faults] == [["a_op"]]


QDQ = "q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)  "
CONSTANTS = {
    "step": np.float32(0.04),
    "zero": np.int8(0),
    "ratio": np.float32(0.3),
    "other": np.float32(0.1),
    "true": np.True_,
    "big": np.float64(1e6),
    "three": np.float32(3),
    "offset": np.int64(2**26),
    "right": np.float32([640] * 4 + [0.01]),
    "wrong": np.float32([640] * 4 + [0.0105]),
    "next": np.int64(1),
    "near": np.float32(3.006),
}


class GraphPair(NamedTuple):
    input_type: str
    model_body: str
    reference_body: str
    expected_status: str
    outputs: str = "y"


GRAPH_PAIRS = {
    "a score among coordinates": GraphPair(
        "float[1, 5]", "y = Mul(x, wrong)", "y = Mul(x, right)", "mismatch"
    ),
    "dropout ratio": GraphPair(
        "float[4, 8]", "y = Dropout(x, ratio, true)", "y = Dropout(x, other, true)", "mismatch"
    ),
    "a small random tensor": GraphPair(
        "float[4]", "y = RandomUniformLike(x)", "y = RandomNormalLike(x)", "mismatch"
    ),
    "float64 through float32": GraphPair(
        "double[4, 8]",
        "a = Add(x, big)  c = Cast<to = 1>(a)  d = Cast<to = 11>(c)  y = Sub(d, big)",
        "a = Add(x, big)  y = Sub(a, big)",
        "lossy",
    ),
    "float16 in another output": GraphPair(
        "float[4, 8]",
        "z = Cast<to = 10>(x)  y = Mul(x, near)",
        "z = Cast<to = 10>(x)  y = Mul(x, three)",
        "mismatch",
        outputs="y, z",
    ),
    "integers through a float": GraphPair(
        "int64[8]", "a = Add(x, offset)  y = Cast<to = 1>(a)", "y = Add(x, offset)", "mismatch"
    ),
    "quantized ArgMin": GraphPair(
        "float[64, 8]", QDQ + "y = ArgMin<axis = 1>(d)", "y = ArgMax<axis = 1>(x)", "mismatch"
    ),
    "cancellation in the model": GraphPair(
        "float[4, 8]",
        "a = Mul(x, three)  b = Div(a, three)  y = Sub(b, x)",
        "y = Sub(x, x)",
        "match",
    ),
}


def build_pair_member(pair, body):
    weights = {name: data for name, data in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    return parse_model(f"({pair.input_type} x) => ({pair.outputs}) {{ {body} }}", **weights)


@pytest.mark.parametrize("name", GRAPH_PAIRS)
def test_graph_pair_has_expected_status(name):
    pair = GRAPH_PAIRS[name]
    model = build_pair_member(pair, pair.model_body)
    reference = build_pair_member(pair, pair.reference_body)
    assert gl.diff(model, reference).status == pair.expected_status


def test_label_error_is_the_fraction_of_wrong_labels():
    template = "(float[64, 8] x) => (y) {{ {}  y = Add(a, offset) }}"
    off_by_one = QDQ + "b = ArgMax<axis = 1>(d)  a = Add(b, next)"
    model = parse_model(template.format(off_by_one), **CONSTANTS)
    reference = parse_model(template.format("a = ArgMax<axis = 1>(x)"), **CONSTANTS)
    result = gl.diff(model, reference, make_random_array(64, 8))
    assert not result.ok
    assert result.output_error > 0.9


def test_every_summary_starts_with_status_and_error(tmp_path, capsys):
    model = build_model("y = Mul(x, k)", k=np.float32(1.5))
    reference = build_model("y = Identity(x)")
    result = gl.diff(model, reference)
    assert str(result).startswith("mismatch: output error 0.5 ")
    assert result.headline == "mismatch: output error 0.5"
    assert result.subtitle.endswith(" · 1 fault")
    assert "<b>mismatch: output error 0.5 " in result._repr_html_()
    model_path = str(tmp_path / "model.onnx")
    reference_path = str(tmp_path / "reference.onnx")
    onnx.save(model, model_path)
    onnx.save(reference, reference_path)
    assert cli.main(["diff", model_path, reference_path, "--json"]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert list(summary)[:2] == ["status", "output_error"]
    assert summary["status"] == "mismatch"
    assert summary["output_error"] == pytest.approx(0.5)


def test_noise_includes_errors_that_are_equal_in_every_pixel():
    blank_image = np.full((1, 3, 64, 64), 0.3, np.float32)
    independent_image, correlated_image = (
        RoundingPerturbation(2.0**-20, seed).perturb_array(blank_image)
        for seed in range(MIN_NOISE_RUNS)
    )
    assert len(np.unique(independent_image)) > 1
    assert len(np.unique(correlated_image)) == 1
    assert not np.array_equal(correlated_image, blank_image)


def test_a_wrong_op_within_float16_rounding_is_no_match():
    def build_model(activation):
        body = f"a = {activation}(x)  b = Mul(a, small)  y = Add(x, b)"
        return parse_model(f"(float16[8, 64] x) => (y) {{ {body} }}", small=np.float16(1e-3))

    diff = gl.diff(build_model("Softsign"), build_model("Tanh"))
    assert not diff.ok
    assert diff.faults[0].ops == ["a_op"]
