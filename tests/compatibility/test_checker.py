"""The format-neutral parts of `gl.check`: the registry, the driver and a target's own hooks."""

import graphlab as gl
from graphlab.compatibility.checker import Check, CheckContext, Checker, list_target_names
from graphlab.compatibility.driver import CheckDriver
from graphlab.compatibility.targets import TargetAnalysis
from tests.support.builders import expect_graphlab_error, parse_model


def load_identity_model():
    return gl.load(parse_model("(float[2] x) => (float[2] y) { a = Identity(x)  y = Relu(a) }"))


def create_op_type_check(code, op_type, **options):
    """A check that rejects `op_type`, and proposes "simplify"."""

    def check_op_type(context):
        op_names = [node.name for node in context.model.graph if node.op_type == op_type]
        if op_names:
            finding = gl.Finding(code, "parse", op_names, f"Found {op_type}.")
            yield finding, [context.create_fix("simplify", "simplify")]

    return Check(code, check_op_type, **options)


def run_checks(checks, target=None):
    checker = Checker("onnx", checks, CheckContext)
    return CheckDriver(checker, load_identity_model(), target).collect_findings()


def test_targets_are_listed_in_pipeline_order():
    assert list_target_names()[:4] == ["onnxruntime", "tensorrt", "ncnn", "c"]


def test_a_fix_is_offered_only_if_it_removes_the_finding():
    first, second, third = run_checks(
        [
            create_op_type_check("first", "Identity"),
            create_op_type_check("second", "Identity"),
            create_op_type_check("third", "Relu"),
        ]
    )
    assert (first.fix.label, first.follows) == ("simplify", None)
    assert (second.fix.label, second.follows) == ("simplify", "first")
    assert third.fix is None


def test_a_failure_that_the_lowering_accepts_is_advice():
    target = gl.Target(try_lowering=lambda model: {"y_op": "has no Relu"})
    checks = [
        create_op_type_check("accepted", "Identity"),
        create_op_type_check("rejected", "Relu"),
        create_op_type_check("overriding", "Identity", overrides_lowering=True),
    ]
    assert [finding.stage for finding in run_checks(checks, target)] == [None, "parse", "parse"]


def test_the_check_of_a_target_replaces_those_of_the_format():
    finding = gl.Finding("custom", None, [], "A message.")
    analysis = TargetAnalysis([finding], summary="a summary")
    report = gl.check(load_identity_model(), gl.Target("npu", analyze_model=lambda model: analysis))
    assert report.findings == [finding]
    assert report.title.endswith(" for npu: a summary")


def test_a_format_without_a_path_to_a_checker_is_rejected():
    converted = gl.convert(load_identity_model(), "ncnn", verify=False).model
    with expect_graphlab_error("converted already"):
        gl.check(converted, "qnnpack")
