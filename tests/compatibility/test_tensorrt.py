"""TensorRT's restrictions. Each rejected form has an accepted neighbour."""

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import make_random_array, parse_model
from tests.support.graph_builder import assert_same_outputs

WEIGHTS = {
    "spatial": np.float32([1, 1, 2, 2]),
    "batch": np.float32([2, 1, 1, 1]),
    "two": np.int64([2]),
    "first": np.int64([0]),
    "count": np.int64(2),
    "yes": np.True_,
    "no": np.False_,
    "half": np.float32(0.5),
    "gamma": np.ones(4, np.float32),
    "gates": np.ones((1, 4, 1), np.float32),
    "steps": np.ones((2, 1, 1), np.float32),
    "kernel": np.ones((2, 2, 1, 1), np.float32),
    "grid": np.ones((1, 2, 2, 2, 3), np.float32),
}
IF = "y = If({}) <then_branch = t () => (p) {{ p = Neg(x) }}, else_branch = e () => (q) {{ {} }}>"
LOOP = """{} = Loop({}, yes, x) <body = b (int64 i, bool go, a) => (more, next{}) {{
    more = Less(i, count)  next = {}  row = Neg(a) }}>"""
CONV = 'y = Conv<auto_pad = "SAME_UPPER"{}>(x, kernel)'
INTEGERS = "n = Cast<to = 6>(x)"


def check_text(text):
    weights = {name: data for name, data in WEIGHTS.items() if name in text}
    proto = parse_model(f"(float[1, 2, 4, 4] x, bool flag) => (y) {{ {text} }}", 20, **weights)
    return proto, gl.check(proto, "tensorrt")


@pytest.mark.parametrize(
    ("template", "accepted", "rejected", "reason"),
    [
        ('y = Resize<mode = "linear"{}>(x, , spatial)', "", ", antialias = 1", "antialias"),
        ('y = Resize<mode = "linear">(x, , {})', "spatial", "batch", "last 3 axes"),
        (
            'y = Resize<coordinate_transformation_mode = "{}">(x, , spatial)',
            "half_pixel",
            "half_pixel_symmetric",
            "coordinate_transformation_mode",
        ),
        ("{} = MaxPool<kernel_shape = [2, 2]>(x)", "y", "m, y", "first output"),
        ("{} = LayerNormalization(x, gamma)", "y", "m, y", "first output"),
        (
            "y = LSTM<hidden_size = 1, input_forget = {}>(steps, gates, gates)",
            0,
            1,
            "input_forget",
        ),
        ("y = LSTM<hidden_size = 1, layout = {}>(steps, gates, gates)", 0, 1, "layout"),
        ("y, i = TopK<sorted = {}>(x, two)", 1, 0, "sorted"),
        ('y = Einsum<equation = "{}">(x)', "bchw->bhwc", "BCHW->BHWC", "capitals"),
        ("y = LpNormalization<p = {}>(x)", 2, 3, "its p"),
        ("y = Dropout(x, half, {})", "no", "yes", "training_mode"),
        (CONV, "", ", pads = [0, 0, 0, 0]", "auto_pad"),
        (INTEGERS + "  y = {}(n, n)", "Add", "MatMul", "not for int32"),
        ("n = Cast<to = {}>(x)  y = Cast<to = 1>(n)", 6, 5, "int16"),
        ("n = Cast<to = {}>(x)  y = Cast<to = 1>(n)", 6, 2, "uint8"),
    ],
)
def test_a_form_is_rejected_with_its_reason(template, accepted, rejected, reason):
    assert check_text(template.format(accepted))[1].ok
    _, report = check_text(template.format(rejected))
    assert any(finding.stage and reason in finding.message for finding in report.findings), report


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (IF.format("flag", "q = Abs(x)"), None),
        (IF.format("flag", "q = Squeeze(x, first)"), "same shape"),
        (IF.format("flag", "q = Concat<axis = 1>(x, x)"), "same shape"),
        (IF.format("yes", "q = Concat<axis = 1>(x, x)"), None),
        (LOOP.format("y", "", "", "Neg(a)"), None),
        (LOOP.format("y", "count", "", "Concat<axis = 0>(a, x)"), "each iteration"),
        (LOOP.format("last, y", "", ", row", "Neg(a)"), "trip count"),
        ("a = Unsqueeze(x, first)  y = GridSample(a, grid)", None),
    ],
)
def test_subgraphs_must_have_static_shapes(text, reason):
    _, report = check_text(text)
    messages = [finding.message for finding in report.findings if finding.stage]
    assert any(reason in message for message in messages) if reason else not messages, report


@pytest.mark.parametrize(
    "text",
    [
        "y, unused = MaxPool<kernel_shape = [2, 2]>(x)",
        "y, unused = LayerNormalization(x, gamma)",
        "v, i = TopK<sorted = 0>(x, two)  y = ReduceSum(v)",
        'y = Einsum<equation = "BCHW->BHWC">(x)',
        f"{INTEGERS}  y = MatMul(n, n)",
        LOOP.format("y", "count", "", "Concat<axis = 0>(a, x)"),
    ],
)
def test_a_fix_restates_the_op_with_the_same_results(text, tmp_path):
    proto, report = check_text(text)
    assert not report.ok
    path = tmp_path / "fixed.onnx"
    report.fix(verify=False).model.save(path)
    assert gl.check(path, "tensorrt").ok
    feeds = {"x": 3 * make_random_array(1, 2, 4, 4), "flag": np.array(True)}
    assert_same_outputs(str(path), proto, feeds)


def test_a_dynamically_quantized_model_reaches_tensorrt_by_following_the_advice():
    text = """(float[1, 4] x) => (float[1, 4] y) {
        q, s, z = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, s, z)
        m = MatMul(d, w)  y = Relu(m) }"""
    model = gl.load(parse_model(text, w=make_random_array(4, 4)), make_random_array(1, 4))
    float_model = gl.check(model, "tensorrt").fix(verify=False).model
    quantized_model = gl.rewrite(float_model, "quantize", verify=False).model
    fixed_model = gl.check(quantized_model, "tensorrt").fix(verify=False).model
    assert gl.check(fixed_model, "tensorrt").ok
    assert "QuantizeLinear" in list(fixed_model.ops["op"])
