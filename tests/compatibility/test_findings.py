"""The findings about declarations, inputs, loading and float16, and how their fixes end."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import graphlab as gl
from tests.support.builders import make_random_array, parse_model, run_onnxruntime
from tests.support.graph_builder import GraphBuilder, assert_same_outputs, parametrize_seeds

FLOAT16 = onnx.TensorProto.FLOAT16


def find_finding(report, code):
    return next((finding for finding in report.findings if finding.code == code), None)


def save_fixed_model(report, directory, **options):
    report.fix(verify=False, **options).model.save(directory / "fixed.onnx")
    return onnx.load(directory / "fixed.onnx")


@pytest.mark.parametrize(
    ("name", "expected_op"), [("a", "a_op"), ("w", "y_op"), ("y", "y_op"), ("p", "Neg_2")]
)
def test_a_wrong_declared_dtype_is_named_and_corrected(name, expected_op, tmp_path):
    text = """(float[2] x, bool flag) => (float[2] y) { a = Relu(x)
        b = If(flag) <then_branch = t () => (p) { p = Neg(a) }, else_branch = e () => (q) {
            q = Abs(a) }>  y = Add(b, w) }"""
    valid_proto = parse_model(text, w=make_random_array(2))
    proto = parse_model(text, w=make_random_array(2))
    declaration = helper.make_tensor_value_info(name, FLOAT16, [2])
    graphs = {"y": proto.graph, "p": proto.graph.node[1].attribute[0].g}
    if name in graphs:
        graphs[name].output[0].CopyFrom(declaration)
    elif name == "w":
        proto.graph.input.append(declaration)
    else:
        proto.graph.value_info.append(declaration)
    with pytest.raises(Exception, match="float16"):
        ort.InferenceSession(proto.SerializeToString())
    report = gl.check(proto, "onnxruntime")
    assert not report.ok
    assert find_finding(report, "declared-type").ops == [expected_op]
    feeds = {"x": make_random_array(2), "flag": np.array(True)}
    assert_same_outputs(save_fixed_model(report, tmp_path), valid_proto, feeds)


def test_a_cast_that_a_float16_converter_missed_is_retargeted(tmp_path):
    text = """(float16[2] x, int64[2] k) => (float16[2] y) <float16[2] f> {
        f = Cast<to = 1>(k)  y = Mul(x, f) }"""
    fixed = save_fixed_model(gl.check(parse_model(text), "onnxruntime"), tmp_path)
    outputs = run_onnxruntime(fixed, {"x": np.float16([1.5, 2]), "k": np.int64([2, 3])})
    np.testing.assert_equal(outputs["y"], [3, 6])


def test_a_wrong_declared_shape_is_advice():
    text = "(float[2] x) => (float[2] y) <float[5] a> { a = Relu(x)  y = Neg(a) }"
    finding = find_finding(gl.check(parse_model(text)), "declared-type")
    assert (finding.stage, finding.ops) == (None, ["a_op"])
    assert gl.check(finding.fix().model).findings == []


def test_the_report_agrees_with_a_default_session(tmp_path):
    """Some versions of ONNX Runtime's optimizer fail on this valid graph."""
    text = """(float[2, 4] x) => (float[2, 4] y) {
        same = Cast<to = 1>(x)  factor = Div(one, one)  y = Mul(same, factor) }"""
    proto = parse_model(text, one=np.float32(1))
    report = gl.check(proto, "onnxruntime")
    if report.ok:
        ort.InferenceSession(proto.SerializeToString())
    else:
        assert find_finding(report, "session-load").ops == ["same_op"]
        with pytest.raises(Exception, match="same"):
            ort.InferenceSession(proto.SerializeToString())
    ort.InferenceSession(save_fixed_model(report, tmp_path).SerializeToString())


def test_a_missing_kernel_inside_a_function_is_fixed(tmp_path):
    text = """(double[2] x) => (double[2] y) { y = local.Angle(x) }
        <domain: "local", opset_import: ["": 18]> Angle (a) => (z) { z = Atan(a) }"""
    report = gl.check(parse_model(text), "onnxruntime")
    assert not report.ok
    outputs = run_onnxruntime(save_fixed_model(report, tmp_path), {"x": np.float64([1, 2])})
    np.testing.assert_allclose(outputs["y"], np.arctan([1, 2]), rtol=1e-6)


@pytest.mark.parametrize(("target", "is_failure"), [("ncnn", True), ("tensorrt", False)])
def test_weights_that_are_inputs_are_frozen(target, is_failure):
    text = "(float[1, 2, 4, 4] x, float[2, 2, 1, 1] w) => (float[1, 2, 4, 4] y) { y = Conv(x, w) }"
    report = gl.check(parse_model(text, w=make_random_array(2, 2, 1, 1)), target)
    assert (find_finding(report, "weights-as-inputs").stage is not None) == is_failure
    assert gl.check(report.fix(verify=False).model, target).findings == []


@pytest.mark.parametrize(("rate", "expected_op"), [(None, "Relu"), (16000, "Relu"), (8000, "Neg")])
def test_a_branch_input_is_pinned_to_its_example(rate, expected_op):
    text = """(float[1, 2] x, int64 rate) => (float[1, 2] y) { c = Equal(rate, wide)  y = If(c) <
        then_branch = t () => (p) { p = Relu(x) }, else_branch = e () => (q) { q = Neg(x) }> }"""
    inputs = None if rate is None else {"x": make_random_array(1, 2), "rate": np.array(rate)}
    model = gl.load(parse_model(text, wide=np.int64(16000)), inputs)
    history = gl.check(model, ["Relu", "Neg"]).fix()
    assert history.verified
    assert (list(history.model.inputs), list(history.model.ops["op"])) == (["x"], [expected_op])
    assert list(gl.check(model, "tensorrt").fix(verify=False).model.inputs) == ["x", "rate"]


@pytest.mark.parametrize(
    ("text", "expected_ops"),
    [
        ("a = Mul(x, large)  s = Mul(a, a)  y = Sqrt(s)", ["s_op", "y_op"]),
        ("a = Add(x, lowest)  y = Softmax(a)", ["a_op", "y_op"]),
        ("s = Abs(x)  e = Add(s, tiny)  y = Div(x, e)", ["e_op", "y_op"]),
        ("y = Clip(x, lowest)", None),
        ("y = Mul(x, large)", None),
    ],
)
def test_float16_risks_are_seen_in_the_float32_file(text, expected_ops):
    weights = {"large": np.float32(1000), "lowest": np.float32(-3e38), "tiny": np.float32(1e-12)}
    proto = parse_model(f"(float[2, 8] x) => (float[2, 8] y) {{ {text} }}", **weights)
    finding = find_finding(gl.check(proto, "tensorrt"), "float16-range")
    assert (finding and finding.ops) == expected_ops


def add_problem(builder, rng, x):
    """Add ops that some target rejects. They map a float32 [n, 4] tensor to another."""
    choice = rng.integers(10)
    weight = rng.standard_normal((4, 4), np.float32) / 2
    if choice == 0:
        name = builder.add_input(np.float32, [4, 4], builder.add_weight(weight))
        return builder.add_op("MatMul", x, name)
    if choice == 1:
        wide = builder.add_op("Cast", x, to=onnx.TensorProto.DOUBLE)
        return builder.add_op("Cast", builder.add_op("Atan", wide), to=onnx.TensorProto.FLOAT)
    if choice == 2:
        qparams = (np.float32(0.03), np.uint8(100))
        quantized = builder.add_op("QuantizeLinear", x, *qparams)
        return builder.add_op("DequantizeLinear", quantized, *qparams)
    if choice == 3:
        outputs = builder.add_op("DynamicQuantizeLinear", x, output_count=3)
        return builder.add_op("DequantizeLinear", *outputs)
    if choice == 4:
        branches = {}
        for name, op_type in (("then_branch", "Tanh"), ("else_branch", "Neg")):
            branch = GraphBuilder(parent=builder)
            branches[name] = branch.build_graph([branch.add_op(op_type, x)])
        return builder.add_op("If", builder.add_input(bool, []), **branches)
    if choice == 5:
        body = GraphBuilder(parent=builder)
        body.add_input(np.int64, [])
        condition = body.add_op("Identity", body.add_input(bool, []))
        graph = body.build_graph([condition, body.add_op("Tanh", body.add_input(np.float32, None))])
        return builder.add_op("Loop", np.int64(2), np.True_, x, body=graph)
    if choice == 6:
        return builder.add_op("SequenceAt", builder.add_op("SequenceConstruct", x, x), np.int64(1))
    if choice == 7:  # "simplify" would fuse these into a Gemm
        return builder.add_op("Add", builder.add_op("MatMul", x, weight), weight[0])
    if choice == 8:
        return builder.add_op("Einsum", x, weight, equation="NI,IO->NO")
    offsets = {"offset": [0.5] * 4, "scale": [2.0] * 4}
    return builder.add_op("Scaler", builder.add_op("Identity", x), domain="ai.onnx.ml", **offsets)


NPU = gl.Target(
    "npu",
    ops={"MatMul", "Add", "Sub", "Mul", "Tanh", "Neg", "Cast", "Atan", "Einsum"},
    opsets=(13, 17),
    dynamic_shapes=False,
    containers=False,
    dtypes={"Atan": ["float32"]},
)
TARGETS = [NPU, "tensorrt", "onnxruntime", "ncnn", "c", None]


@parametrize_seeds(6, 90)
def test_fixes_form_no_cycle_and_leave_nothing_to_fix(seed, tmp_path):
    rng = np.random.default_rng(seed)
    target = TARGETS[seed % len(TARGETS)]
    builder = GraphBuilder(int(rng.choice([13, 18])))
    x = builder.add_input(np.float32, [rng.choice(["n", None]) or 1, 4], "x")
    for _ in range(rng.integers(2, 5)):
        x = add_problem(builder, rng, x)
    proto = builder.build_model(x)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT

    # Any order of fixes ends, with no state visited twice.
    report = gl.check(proto, target)
    visited_states = []
    while fixes := [finding.fix for finding in report.findings if finding.fix]:
        assert repr(report) not in visited_states
        visited_states.append(repr(report))
        report = gl.check(fixes[rng.integers(len(fixes))](verify=False).model, target)

    is_optional = bool(rng.integers(2))
    fixed = save_fixed_model(gl.check(proto, target), tmp_path, optional=is_optional)
    for finding in gl.check(fixed, target).findings:
        is_left_to_the_user = finding.fix and finding.fix.is_optional and not finding.stage
        assert finding.fix is None or (is_left_to_the_user and not is_optional)

    # The original runs once it has its Casts. A pinned flag has the default, which is false.
    cast_rule = gl.passes.cast_unsupported_types(exact=False)
    outputs = []
    for model in (fixed, proto):
        gl.rewrite(model, cast_rule, verify=False).model.save(tmp_path / "runnable.onnx")
        flags = [item.name for item in model.graph.input if not item.type.tensor_type.shape.dim]
        feeds = {"x": make_random_array(1, 4) / 2} | dict.fromkeys(flags, np.array(False))
        outputs += run_onnxruntime(str(tmp_path / "runnable.onnx"), feeds).values()
    is_quantized = any("Quantize" in node.op_type for node in proto.graph.node)
    np.testing.assert_allclose(*outputs, atol=0.2 if is_quantized else 1e-5)


def test_the_fix_of_a_failure_does_not_claim_the_float16_advice():
    text = """(float[2, 8] x) => (float[2, 8] y) {
        a = Add(x, lowest)  y = Einsum<equation = "AB->AB">(a) }"""
    report = gl.check(parse_model(text, lowest=np.float32(-3e38)), "tensorrt")
    assert find_finding(report, "unsupported-op").fix is not None
    assert find_finding(report, "float16-range").fix is None
