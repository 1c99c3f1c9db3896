"""Opsets and IR versions that ONNX Runtime does not read, against ONNX's reference evaluator."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import graphlab as gl
from graphlab.formats.onnx import op_versions
from graphlab.formats.onnx.runtime_opsets import downgrade_for_runtime
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

GEMM_WEIGHTS = {"w": make_random_array(4, 300, seed=1), "c": make_random_array(300, seed=2)}
DENSE_FUNCTION = """<domain: "local", opset_import: ["": 29]>
    Dense <gain> (a, b) => (r) { r = Gemm<alpha: float = @gain>(a, b) }"""

RUNNABLE_CASES = {
    "unchanged": ("(float[3,4] x) => (float[3,4] y) { y = Relu(x) }", {}),
    "gemm_rank_2": (
        "(float[3,4] x) => (float[3,300] y) { a = Relu(x)  y = Gemm(a, w, c) }",
        GEMM_WEIGHTS,
    ),
    "gemm_rank_1": (
        "(float[4] x) => (float[300] y) { a = Relu(x)  y = Gemm<transA=1>(a, w, c) }",
        GEMM_WEIGHTS,
    ),
    "gemm_rank_3": (
        """(float[2,4,3] x) => (float[2,3,300] y) {
            a = Relu(x)  y = Gemm<transA=1, alpha=0.5, beta=2.0>(a, w, c) }""",
        GEMM_WEIGHTS,
    ),
    "gemm_in_branch": (
        """(float[2,3,4] x) => (float[2,3,300] y) { y = If(flag) <
            then_branch = t () => (float[2,3,300] a) { a = Gemm(x, w, c) },
            else_branch = e () => (float[2,3,300] b) { b = MatMul(x, w) }> }""",
        {"flag": np.array(True), **GEMM_WEIGHTS},
    ),
    "gemm_in_function": (
        "(float[2,3,4] x) => (float[2,3,300] y) { y = local.Dense<gain=3.0>(x, w) }"
        + DENSE_FUNCTION,
        {"w": GEMM_WEIGHTS["w"]},
    ),
    "int32_indices": (
        "(float[3,4] x) => (float[2,4] y) { y = GatherND(x, i) }",
        {"i": np.int32([[2], [-3]])},
    ),
    "scatter_add": (
        '(float[3] x) => (float[3] y) { y = ScatterElements<reduction="add">(x, i, x) }',
        {"i": np.int64([1, 1, 0])},
    ),
    "hamming_window": (
        "(float[8] x) => (float[8] y) { w = HammingWindow(n)  y = Mul(x, w) }",
        {"n": np.int64(8)},
    ),
    "epsilon": (
        """(float[2,3,2,2] x) => (float[2,3,2,2] y) {
            y = MeanVarianceNormalization<epsilon=0.5>(x) }""",
        {},
    ),
    "new_op_with_function": ("(float[3,4] x) => (float[3,4] y) { y = GeGLU(x, x) }", {}),
    "swish": ("(float[3,4] x) => (float[3,4] y) { a = Swish<alpha=2.0>(x)  y = SwiGLU(a, x) }", {}),
    "no_kernel_in_opset_28": (
        """(float[3,4] x) => (float[3,4] y) {
            q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""",
        {"s": np.float32(0.1), "z": np.int8(0)},
    ),
    "ml_domain": (
        "(float[3,4] x) => (float[3,4] y) { y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x) }",
        {},
    ),
}


def make_feeds(proto, seed=0):
    feeds = {}
    for info in proto.graph.input:
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        feeds[info.name] = make_random_array(*shape, seed=seed)
    return feeds


def run_reference(proto, feeds):
    evaluator = ReferenceEvaluator(proto)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


@pytest.mark.parametrize("case", RUNNABLE_CASES)
def test_opset_29_runs_op_by_op_and_as_a_full_graph(case):
    text, weights = RUNNABLE_CASES[case]
    proto = parse_model(text, 29, **weights)
    feeds = make_feeds(proto)
    expected = run_reference(proto, feeds)
    model = gl.load(proto)
    assert_outputs_close(dict(gl.run(model, feeds)), expected)
    assert gl.profile(model, feeds, runs=1, warmup=0).total_ms > 0
    original_proto = ir.to_proto(model.ir)
    assert_outputs_close(
        run_onnxruntime(ir.to_proto(downgrade_for_runtime(model.ir)), feeds), expected
    )
    assert ir.to_proto(model.ir) == original_proto


def test_newer_function_opset_does_not_change_graph_ops():
    text = """(float[8] x) => (float[8] y) { w = HammingWindow(n)  y = local.Scale(x, w) }
        <domain: "local", opset_import: ["": OPSET]> Scale (a, b) => (r) { r = Mul(a, b) }"""
    older_proto = parse_model(text.replace("OPSET", "18"), 18, n=np.int64(8))
    newer_proto = parse_model(text.replace("OPSET", "29"), 18, n=np.int64(8))
    feeds = make_feeds(older_proto)
    restated_proto = ir.to_proto(downgrade_for_runtime(gl.load(newer_proto).ir))
    assert_outputs_close(
        run_onnxruntime(restated_proto, feeds), run_onnxruntime(older_proto, feeds)
    )
    assert_outputs_close(dict(gl.run(newer_proto, feeds)), run_onnxruntime(older_proto, feeds))


def test_readable_model_is_not_copied():
    model = gl.load(parse_model(RUNNABLE_CASES["unchanged"][0], 28)).ir
    assert downgrade_for_runtime(model) is model


def test_newer_ir_version_and_unused_domain_are_lowered():
    proto = parse_model(RUNNABLE_CASES["unchanged"][0], 20)
    proto.ir_version = onnx.IR_VERSION + 1
    next(entry for entry in proto.opset_import if entry.domain == "ai.onnx.ml").version = 9
    feeds = make_feeds(proto)
    restated_proto = ir.to_proto(downgrade_for_runtime(gl.load(proto).ir))
    assert_outputs_close(run_onnxruntime(restated_proto, feeds), {"y": np.maximum(feeds["x"], 0)})


@pytest.mark.parametrize(
    ("op", "opset", "message"),
    [
        ("Log1p(x)", 29, "Log1p is new in opset 29"),
        ('ScatterElements<reduction="mean">(x, i, x)', 29, "reduction='mean' is new"),
        ("Relu(x)", 99, "does not define opset 99"),
    ],
)
def test_error_names_op_that_cannot_be_restated(op, opset, message):
    proto = parse_model(
        f"(float[3] x) => (float[3] y) {{ y = {op} }}", opset, i=np.int64([1, 1, 0])
    )
    model = gl.load(proto)
    with expect_graphlab_error(f"y_op.*{message}"):
        downgrade_for_runtime(model.ir)
    with expect_graphlab_error(f"y_op.*{message}"):
        gl.run(model, make_feeds(proto))


@pytest.mark.parametrize("case", RUNNABLE_CASES)
def test_opset_29_is_verified_and_fixed_for_onnxruntime(case):
    text, weights = RUNNABLE_CASES[case]
    proto = parse_model(text, 29, **weights)
    feeds = make_feeds(proto, seed=1)
    assert gl.rewrite(proto).verified
    finding = gl.check(proto, "onnxruntime").findings[0]
    assert finding.code == "opset"
    assert_outputs_close(
        run_onnxruntime(ir.to_proto(finding.fix().model.ir), feeds), run_reference(proto, feeds)
    )


def test_check_reports_op_unsupported_by_onnxruntime():
    report = gl.check(
        parse_model("(float[3] x) => (float[3] y) { a = Relu(x)  y = Log1p(a) }", 29), "onnxruntime"
    )
    assert [(finding.code, finding.ops) for finding in report.findings] == [
        ("opset", []),
        ("unsupported-op", ["y_op"]),
    ]


@pytest.mark.parametrize(
    ("shape", "attributes", "expected_shape"),
    [((4,), "", (300,)), ((2, 3, 4), "", (2, 3, 300)), ((2, 4, 3), "<transA=1>", (2, 3, 300))],
)
def test_gemm_of_any_rank_has_its_shape_and_flops(shape, attributes, expected_shape):
    text = f"(float{list(shape)} x) => (float[] y) {{ y = Gemm{attributes}(x, w, c) }}"
    model = gl.load(parse_model(text, 29, **GEMM_WEIGHTS))
    assert model.outputs["y"].shape == expected_shape
    assert model.ops["flops"].iloc[0] == 2 * np.prod(expected_shape) * 4


@pytest.mark.parametrize("shape", [(4,), (4, 4), (2, 4, 4), (2, 4, 4, 4)])
@pytest.mark.parametrize("attributes", ["", "<transA=1>", "<beta=0.0, alpha=2.0>"])
@pytest.mark.parametrize(
    "consumer", ["BatchNormalization(a, c, c, c, v)", "Add(a, row)", "Mul(a, row)", "Relu(a)"]
)
def test_rules_and_lowerings_handle_gemm_of_any_rank(shape, attributes, consumer):
    if len(shape) == 1 and consumer.startswith("Batch"):
        consumer = "Sub(a, c)"
    weights = {
        "w": make_random_array(4, 4, seed=1),
        "c": make_random_array(4, seed=2),
        "v": make_random_array(4) ** 2 + 1,
        "row": make_random_array(1, 4, seed=3),
    }
    text = (
        f"(float{list(shape)} x) => (float[] y) {{ a = Gemm{attributes}(x, w, c)  y = {consumer} }}"
    )
    proto = parse_model(text, 29, **weights)
    feeds = make_feeds(proto, seed=4)
    expected = run_reference(proto, feeds)
    assert_outputs_close(
        run_reference(ir.to_proto(gl.rewrite(proto, verify=False).model.ir), feeds), expected
    )
    actual = gl.run(gl.convert(proto, "ncnn", verify=False).model, feeds)["y"]
    np.testing.assert_allclose(actual.ravel(), expected["y"].ravel(), atol=1e-5)


def test_quantized_model_loads_directly_in_onnxruntime():
    proto = parse_model(RUNNABLE_CASES["gemm_rank_2"][0], 29, **GEMM_WEIGHTS)
    feeds = make_feeds(proto)
    quantized = gl.rewrite(proto, gl.passes.quantize([feeds]), verify=False).model
    assert "QuantizeLinear" in set(quantized.ops["op"])
    assert_outputs_close(
        run_onnxruntime(ir.to_proto(quantized.ir), feeds),
        run_reference(proto, feeds),
        tolerance=0.03,
    )


UNKNOWN_VERSION_MODEL = """(float[4,4] x) => (float[4,4] y) {
    a = Gemm(x, w)  b = Mul(a, c)  y = Identity(b)  unused = Gemm(x, x) }"""


def test_built_in_rules_decline_an_unknown_version_of_the_op_or_its_producer(monkeypatch):
    proto = parse_model(
        UNKNOWN_VERSION_MODEL, 29, w=make_random_array(4, 4), c=make_random_array(4)
    )
    assert gl.rewrite(proto, [], verify=False).matches("fold_scale") == ["b_op"]
    monkeypatch.setitem(op_versions.REVIEWED_OPSETS, "", 28)
    history = gl.rewrite(proto, [], verify=False)
    assert "Gemm changed in opset 29" in history.why_not("fold_scale", "b_op")
    assert list(history.apply("simplify").model.ops["op"]) == ["Gemm", "Mul"]


def test_user_rule_applies_in_an_opset_that_built_in_rules_decline():
    @gl.rule("Mul")
    def swap_for_division(node, context):
        product = context.producer(node.inputs[0], "Gemm").outputs[0]
        return context.op("Div", product, 1 / context.array(node.inputs[1]))

    history = gl.rewrite(
        parse_model(UNKNOWN_VERSION_MODEL, 99, w=make_random_array(4, 4), c=make_random_array(4)),
        [],
        verify=False,
    )
    assert "does not define opset 99" in history.why_not("remove_identity", "y_op")
    assert history.matches(swap_for_division) == ["b_op"]
    assert history.matches("remove_dead_code") == ["unused_op"]


def test_reviewed_opsets_cover_the_installed_onnx():
    """On failure, review the new opset's changes against the rules, and extend `op_versions`."""
    for domain, opset in op_versions.REVIEWED_OPSETS.items():
        assert op_versions.get_installed_opset(domain) <= opset


LOWERING_CASES = {
    "swish": "y = Swish<alpha=2.0>(x)",
    "gated": "y = GeGLU(x, x)",
    "space_to_depth": 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)',
    "epsilon": "y = MeanVarianceNormalization<epsilon=0.5>(x)",
    "attention_window": "y = Attention<left_window_size=1, right_window_size=0>(x, x, x)",
    "attention_window_and_mod": "a = Attention<left_window_size=1>(x, x, x)  y = Mod(a, two)",
    "mod": "y = Mod(x, two)",
}


@pytest.mark.parametrize("target", ["ncnn", "c"])
@pytest.mark.parametrize("case", LOWERING_CASES)
def test_new_op_versions_convert_or_are_reported_as_unsupported(case, target):
    proto = parse_model(
        f"(float[1,2,4,4] x) => (float[] y) {{ {LOWERING_CASES[case]} }}", 29, two=np.float32(2)
    )
    if "attention" in case:
        with expect_graphlab_error("'[ay]_op'"):
            gl.convert(proto, target, verify=False)
        return
    feeds = make_feeds(proto)
    actual = gl.run(gl.convert(proto, target, verify=False).model, feeds)["y"]
    np.testing.assert_allclose(actual.ravel(), run_reference(proto, feeds)["y"].ravel(), atol=1e-5)
