"""`gl.check` on the built-in targets."""

import json

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.cli import main
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    parse_model,
)


def make_detector():
    """A dynamic batch, and a quantisation scale that is computed at run time."""
    text = """(float[batch, 3, 8, 8] image) => (float[batch, 64, 6] boxes) {
        size = Abs(image)  peak = ReduceMax<keepdims = 0>(size)  scale = Div(peak, levels)
        q = QuantizeLinear(image, scale, zero)  d = DequantizeLinear(q, scale, zero)
        c = Conv<pads = [1, 1, 1, 1]>(d, w)  r = Relu(c)  t = Transpose<perm = [0, 2, 3, 1]>(r)
        s = Shape(t)  n = Gather(s, first)  target = Concat<axis = 0>(n, rest)
        boxes = Reshape(t, target) }"""
    return parse_model(
        text,
        levels=np.float32(127),
        zero=np.int8(0),
        w=make_random_array(6, 3, 3, 3),
        first=[0],
        rest=[-1, 6],
    )


def get_codes(report):
    return [finding.code for finding in report.findings]


def test_fixes_make_a_detector_compatible_with_ncnn():
    report = gl.check(make_detector(), "ncnn")
    shape_finding, scale_finding = report.findings[:2]
    assert not report.ok
    assert get_codes(report) == ["dynamic-shape", "dynamic-quant-scale", "redundant-ops"]
    assert shape_finding.stage is None
    assert (scale_finding.stage, scale_finding.ops) == ("compile", ["q_op", "d_op"])
    assert repr(shape_finding.fix) == "fix_shapes({'batch': 1}), simplify"
    report = gl.check(shape_finding.fix().model, "ncnn")
    assert get_codes(report) == ["dynamic-quant-scale"]
    fixed_model = gl.rewrite(report.model, report.findings[0].fix).model
    assert gl.check(fixed_model, "ncnn").findings == []
    assert list(fixed_model.ops["op"]) == ["Conv", "Relu", "Transpose", "Reshape"]
    assert_outputs_close(gl.run(fixed_model), gl.run(make_detector()), tolerance=0.02)
    assert gl.check(gl.check(make_detector(), "ncnn").fix().model, "ncnn").ok


BRANCH = """y = If({}) <
    then_branch = t () => (p) {{ p = Relu(x) }}, else_branch = e () => (q) {{ q = Abs(x) }}>"""
WEIGHTS = {
    "yes": np.array(True),
    "scales": np.float32([1, 2]),
    "zeros": np.int8([0, 0]),
    "first": np.int64(0),
    "odd": make_random_array(3),
    "one": np.float32(1),
    "shifted": np.int8(3),
}


@pytest.mark.parametrize(
    ("text", "target", "code", "stage", "ops", "has_fix"),
    [
        ("y = Add(x, odd)", None, "invalid", "parse", "y", False),
        ("y = Relu(x, x)", "onnxruntime", "invalid", "parse", "y", False),
        ("y = Relu(ghost)", "ncnn", "invalid", "parse", "y", False),
        ("y = Gelu(x)", "onnxruntime", "invalid", "parse", "y", False),
        ("y = Relu(x)", {"opsets": (11, 13)}, "opset", "parse", "", True),
        ("y = Relu(x)", gl.Target(max_ir_version=8), "ir-version", "parse", "", True),
        ("y = acme.Mystery(x)", "onnxruntime", "custom-domain", "parse", "y", False),
        ("y = com.microsoft.FastGelu(x)", "tensorrt", "custom-domain", "parse", "y", False),
        ("a = Relu(x)  y = Softsign(a)", ["Relu"], "unsupported-op", "parse", "y", False),
        ("a = Identity(x)  y = Relu(a)", ["Relu"], "unsupported-op", "parse", "a", True),
        (
            "d = Cast<to = 16>(x)  e = Erf(d)  y = Cast<to = 1>(e)",
            "onnxruntime",
            "unsupported-op",
            "compile",
            "e",
            True,
        ),
        ("d = Det(x)  y = Add(x, d)", "tensorrt", "unsupported-op", "parse", "d", False),
        (
            "q = QuantizeLinear(x, one, shifted)  y = Cast<to = 1>(q)",
            "tensorrt",
            "unsupported-op",
            "parse",
            "q",
            False,
        ),
        (BRANCH.format("yes"), "ncnn", "control-flow", None, "y", True),
        (BRANCH.format("yes"), ["Relu", "Abs"], "control-flow", "parse", "y", True),
        (
            f"m = ReduceMax(x)  b = Greater(m, one)  {BRANCH.format('b')}",
            "c",
            "control-flow",
            "parse",
            "y",
            False,
        ),
        (
            "s = SequenceConstruct(x, x)  y = SequenceAt(s, first)",
            "tensorrt",
            "container-type",
            "parse",
            "s y",
            True,
        ),
        (
            "q = QuantizeLinear(x, scales, zeros)  y = DequantizeLinear(q, scales, zeros)",
            "tensorrt",
            "per-channel-quant",
            "compile",
            "q y",
            True,
        ),
        (
            "n = NonZero(x)  t = Transpose(n)  y = Cast<to = 1>(t)",
            None,
            "shape-inference",
            None,
            "n",
            False,
        ),
        ("a = Identity(x)  y = Relu(a)", "onnxruntime", "redundant-ops", None, "a", True),
    ],
)
def test_each_finding_has_its_code_stage_ops_and_fix(text, target, code, stage, ops, has_fix):
    proto = parse_model(f"(float[2, 2] x) => (float[?, 2] y) {{ {text} }}", **WEIGHTS)
    report = gl.check(proto, target)
    finding = report.findings[0]
    assert (finding.code, finding.stage) == (code, stage)
    assert finding.ops == [f"{op}_op" for op in ops.split()]
    assert report.ok == (stage is None)
    assert (finding.fix is not None) == has_fix
    if has_fix:
        assert code not in get_codes(gl.check(finding.fix().model, target))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("y = com.microsoft.FastGelu(x)", "onnxruntime"),
        ("y = acme.Mystery(x)", ["acme.Mystery"]),
        ("s = Shape(x)  y = Reshape(x, s)", "ncnn"),
        (BRANCH.format("yes"), "tensorrt"),
    ],
)
def test_supported_ops_cause_no_failure(text, target):
    proto = parse_model(f"(float[2, 2] x) => (float[2, 2] y) {{ {text} }}", **WEIGHTS)
    assert gl.check(proto, target).ok


def test_the_max_ir_version_comes_from_the_installed_runtime():
    proto = parse_model("(float[2] x) => (float[2] y) { y = Relu(x) }")
    proto.ir_version = 99
    (finding,) = gl.check(proto, "onnxruntime").findings
    assert finding.code == "ir-version"
    assert gl.check(finding.fix().model, "onnxruntime").findings == []


def test_findings_on_a_pytorch_model_name_its_own_ops():
    torch = pytest.importorskip("torch")

    class DeterminantOfRelu(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.det(torch.relu(x))

    model = gl.load(DeterminantOfRelu(), torch.ones(1, 3, 3))
    failing_ops = set()
    for finding in gl.check(model, "ncnn").findings:
        if finding.stage:
            failing_ops.update(finding.ops)
    assert [model.get_node(op).op_type for op in failing_ops] == ["linalg_det"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("tensort", "Did you mean 'tensorrt'"),
        ({"opset": 9}, "'opsets'"),
        ({"ops": "Conv"}, "a list"),
        (3, "not a"),
    ],
)
def test_an_invalid_target_raises_an_error(target, message):
    with expect_graphlab_error(message):
        gl.check(gl.samples.cnn(), target)


def test_the_check_command_reports_and_fixes(tmp_path, capsys):
    path = str(tmp_path / "detector.onnx")
    fixed_path = str(tmp_path / "fixed.onnx")
    onnx.save(make_detector(), path)
    assert main(["check", path, "--target", "ncnn", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][1]["fix"] == "strip_quantization"
    assert main(["check", path, "ncnn", "--fix", fixed_path]) == 1
    assert "Unverified: strip_quantization" in capsys.readouterr().err
    assert main(["check", path, "ncnn", "--fix", fixed_path, "--no-verify"]) == 0
    assert main(["check", fixed_path, "--ops", "Conv,Relu,Transpose,Reshape"]) == 0
    assert main(["check", fixed_path, "--ops", "Conv"]) == 1
    assert main(["check", str(tmp_path / "absent.onnx")]) == 2


@pytest.mark.parametrize(
    ("op", "opset", "expected_codes"),
    [
        ("Attention(x, x, x)", 25, []),
        ("Attention<softcap=30.0>(x, x, x)", 25, ["unsupported-op"]),
        ("Swish(x)", 24, []),
        ("Relu(x)", 26, ["opset"]),
    ],
)
def test_tensorrt_reads_recent_opsets(op, opset, expected_codes):
    proto = parse_model(f"(float[1,2,3,4] x) => (float[1,2,3,4] y) {{ y = {op} }}", opset)
    assert get_codes(gl.check(proto, "tensorrt")) == expected_codes
