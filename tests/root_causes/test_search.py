"""Each mistake gets its cause, and a fix that plain ONNX Runtime confirms on other inputs."""

import re

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

SHAPE = (2, 4, 6, 8)
WEIGHTS = {
    "w": make_random_array(8, 8, seed=1),
    "filters": make_random_array(4, 4, 3, 3, seed=2),
    "bias": make_random_array(4, seed=3),
    "gain": make_random_array(8, seed=4),
    "offset": make_random_array(8, seed=5),
    "scales": np.float32([1, 1, 2, 2]),
    "half": np.float32(0.5),
    "third": np.float32(0.3),
    "last": np.array([-1]),
    "second": np.array([1]),
}
CONV = "Conv<pads = [1, 1, 1, 1]>"
ALIGNED_CORNERS = 'coordinate_transformation_mode = "align_corners"'
MISTAKES = {
    "axis": ("y = Softmax<axis = 1>(x)", "y = Softmax<axis = 2>(x)", "axis is 1.* 2"),
    "unstated attribute": ("y = Elu(x)", "y = Elu<alpha = 0.37>(x)", "alpha is 1.* 0.37"),
    "constant": ("y = Mul(x, half)", "y = Mul(x, third)", "'half' is 0.5.* 0.3"),
    "axes input": ("y = ReduceSum(x, last)", "y = ReduceSum(x, second)", r"axes.*\[-1\].*\[1\]"),
    "window": (
        f"y = {CONV}(x, filters)",
        "y = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, filters)",
        r"dilations is \[1, 1\].*\[2, 2\]",
    ),
    "resize": (
        "y = Resize(x, , scales)",
        f'y = Resize<mode = "linear", {ALIGNED_CORNERS}>(x, , scales)',
        "align_corners",
    ),
    "activation": ("s = Sigmoid(x)  y = Mul(x, s)", "y = Relu(x)", "SiLU.*ReLU"),
    "reduction": ("y = ReduceSum(x, last)", "y = ReduceMax(x, last)", "ReduceSum.*ReduceMax"),
    "swapped inputs": (
        "y = LayerNormalization(x, offset, gain)",
        "y = LayerNormalization(x, gain, offset)",
        "'offset' and weight 'gain' are swapped",
    ),
    "wrong tensor": (
        "a = MatMul(x, w)  b = Tanh(a)  y = Add(b, a)",
        "a = MatMul(x, w)  b = Tanh(a)  y = Add(b, x)",
        "reads tensor 'a', and 'x' gives",
    ),
    "extra op": ("a = MatMul(x, w)  y = Tanh(a)", "y = MatMul(x, w)", "model applies Tanh"),
    "missing op": ("y = MatMul(x, w)", "a = Tanh(x)  y = MatMul(a, w)", "applies Tanh|lacks tanh"),
    "missing bias": (
        f"y = {CONV}(x, filters)",
        f"y = {CONV}(x, filters, bias)",
        "takes B='bias', which is missing|offset by",
    ),
}


def build_model(body, **weights):
    weights = WEIGHTS | weights
    used_weights = {name: weights[name] for name in weights if re.search(rf"\b{name}\b[,)]", body)}
    return parse_model(f"(float{list(SHAPE)} x) => (y) {{ {body} }}", **used_weights)


def assert_fixed(diff, reference, directory):
    history = diff.apply_fixes()
    assert history.verified, history
    history.model.save(directory / "fixed.onnx")
    feeds = {"x": make_random_array(*SHAPE, seed=99)}
    actual = run_onnxruntime(directory / "fixed.onnx", feeds)
    assert_outputs_close(actual, run_onnxruntime(reference, feeds))


@pytest.mark.parametrize("uses_dumps", [False, True], ids=["graph", "dumps"])
@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_named_and_fixed(name, uses_dumps, tmp_path):
    body, reference_body, cause_pattern = MISTAKES[name]
    reference = build_model(reference_body)
    feeds = {"x": make_random_array(*SHAPE)}
    source = feeds | run_onnxruntime(reference, feeds) if uses_dumps else reference
    diff = gl.diff(build_model(body), source, feeds, vary_inputs=False)
    (fault,) = diff.faults
    assert re.search(cause_pattern, fault.cause), fault.cause
    assert_fixed(diff, reference, tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_random_weight_mistake_is_named_and_fixed(seed, tmp_path):
    rng = np.random.default_rng(seed)
    weight = WEIGHTS["w"]
    factor = round(rng.uniform(1.1, 3), 2)
    wrong_weight, predicate = [
        (weight * factor, f"is scaled by {factor}"),
        (weight + factor, f"is offset by {factor}"),
        (weight.T, "is transposed"),
        (weight[:, rng.permutation(8)], "channels permuted along axis 1"),
        (weight.astype(np.float16), "is rounded to float16"),
        (weight * 0, "is all zeros"),
    ][seed]
    body = "a = MatMul(x, w)  y = Tanh(a)"
    reference = build_model(body)
    diff = gl.diff(build_model(body, w=np.float32(wrong_weight)), reference, vary_inputs=False)
    (fault,) = diff.faults
    assert fault.cause.startswith("weight 'w' ") and predicate in fault.cause
    assert_fixed(diff, reference, tmp_path)


def test_an_op_with_weights_is_copied_from_the_reference(tmp_path):
    reference = build_model("a = LayerNormalization(x, gain, offset)  y = MatMul(a, w)")
    diff = gl.diff(build_model("y = MatMul(x, w)"), reference, vary_inputs=False)
    assert diff.faults[0].cause == "the reference applies LayerNormalization, which the model lacks"
    assert_fixed(diff, reference, tmp_path)


@pytest.mark.parametrize(
    ("body", "reference_body", "cause"),
    [
        ("y = Tanh(x)", "y = Atan(x)", "another function: Tanh, where the reference has Atan"),
        (
            "a = Reshape(x, pairs)  y = Transpose<perm = [1, 0, 2]>(a)",
            "a = Reshape(x, halves)  y = Transpose<perm = [2, 0, 1]>(a)",
            "rearranged as [8, 2, 24], Transpose to [2, 8, 24], where the reference has [8, 24, 2]",
        ),
    ],
)
def test_the_ops_of_the_reference_replace_simple_ops(body, reference_body, cause, tmp_path):
    shapes = {"pairs": np.array([8, 2, 24]), "halves": np.array([8, 24, 2])}
    reference = build_model(reference_body, **shapes)
    diff = gl.diff(build_model(body, **shapes), reference, vary_inputs=False)
    assert cause in diff.faults[0].cause
    assert_fixed(diff, reference, tmp_path)


def test_swapped_branches_are_one_fault_in_each_layer(tmp_path):
    def build_layers(first, second):
        layer = """g{i} = MatMul({x}, w)  u{i} = MatMul({x}, v)  a{i} = Tanh({first}{i})
            {y} = Mul(a{i}, {second}{i})"""
        layers = [
            layer.format(i=i, x=x, y=y, first=first, second=second)
            for i, (x, y) in enumerate([("x", "h"), ("h", "y")])
        ]
        return build_model(" ".join(layers), v=make_random_array(8, 8, seed=7) / 3)

    reference = build_layers("g", "u")
    diff = gl.diff(build_layers("u", "g"), reference, vary_inputs=False)
    (finding,) = diff.findings
    assert "are swapped" in finding.cause
    assert finding.locations == [["a0_op", "h_op"], ["a1_op", "y_op"]]
    assert_fixed(diff, reference, tmp_path)


def test_one_right_half_does_not_clear_the_product_before_a_split():
    weight = WEIGHTS["w"] * np.where(np.arange(8) < 4, 1, 2)
    reference = build_model(
        "a = MatMul(x, left)  b = MatMul(x, right)  c = Tanh(a)  d = Tanh(b)  y = Mul(c, d)",
        left=WEIGHTS["w"][:, :4],
        right=WEIGHTS["w"][:, 4:],
    )
    body = """p = MatMul(x, w)  a, b = Split<axis = -1, num_outputs = 2>(p)
        c = Tanh(a)  d = Tanh(b)  y = Mul(c, d)"""
    (fault,) = gl.diff(build_model(body, w=np.float32(weight)), reference, vary_inputs=False).faults
    assert "p_op" in fault.ops


def test_a_fit_to_two_elements_is_no_cause():
    model = parse_model("(float[2] x) => (y) { y = Sigmoid(x) }")
    x = np.float32([-1, 2])
    (fault,) = gl.diff(model, {"x": x, "y": np.float32([0.3, 0.6])}, x).faults
    assert "unknown" in fault.cause


def test_an_edit_that_holds_only_on_the_first_input_is_no_cause():
    """On one input, its maximum is just another constant."""
    x = make_random_array(*SHAPE)
    reference = build_model("m = ReduceMax(x)  y = Sub(x, m)")
    (fault,) = gl.diff(build_model("y = Sub(x, half)"), reference, x).faults
    assert fault.cause.startswith("unknown")
    assert fault.fix is None


def test_an_unknown_cause_lists_what_was_ruled_out():
    reference = build_model("a = Cos(x)  b = Exp(a)  y = Mul(a, b)")
    diff = gl.diff(build_model("y = Sin(x)"), reference)
    (fault,) = diff.faults
    assert fault.cause == "unknown"
    assert "another function" in fault.ruled_out
    assert "Ruled out" in repr(diff)
    assert not diff.apply_fixes().verified


def test_a_correct_pair_starts_no_search(monkeypatch):
    monkeypatch.delattr("graphlab.root_causes.search.CauseSearch.find_root_causes")
    model = build_model("a = MatMul(x, w)  y = Tanh(a)")
    assert gl.diff(model, model).status == "match"


@pytest.mark.parametrize(
    ("preprocess", "description"),
    [
        (lambda image: image[:, ::-1].copy(), "RGB against BGR"),
        (lambda image: image / 255, "from the range 0..255 to 0..1"),
        (lambda image: (image - 0.4) / 0.25, "mean 0.4 and standard deviation 0.25"),
    ],
)
@pytest.mark.parametrize("dumps_input", [True, False])
def test_another_preprocessing_is_no_fault_of_the_model(preprocess, description, dumps_input):
    model = parse_model(
        "(float[1, 3, 8, 8] x) => (y) { a = Conv(x, w, b)  y = Tanh(a) }",
        w=make_random_array(4, 3, 3, 3) / 10,
        b=WEIGHTS["bias"],
    )
    image = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    feeds = {"x": preprocess(image)}
    dumps = run_onnxruntime(model, feeds) | (feeds if dumps_input else {})
    (fault,) = gl.diff(model, dumps, image).faults
    assert "the model is correct" in fault.cause
    assert description in fault.cause
    assert fault.fix is None


def test_a_model_that_stops_before_the_last_dump_is_no_match():
    x = make_random_array(*SHAPE)
    dumps = {"input": x, "hidden": np.tanh(x), "final": np.exp(np.tanh(x))}
    diff = gl.diff(build_model("y = Tanh(x)"), dumps, x)
    assert diff.status == "inconclusive"
    assert "'final'" in diff.reason
