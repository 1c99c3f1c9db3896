"""What "verified" means for a history, and for the file that it saves."""

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab import passes
from graphlab.rewriting.bisection import find_wrong_step
from graphlab.rewriting.stage import Stage
from tests.support.builders import (
    expect_graphlab_error,
    make_dense_model,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


@gl.rule("Mul")
def perturb_factor(node, context):
    x, factor = node.inputs
    gl.require(context.scalar(factor) == 2, "it is perturbed already")
    return context.op("Mul", x, np.float32(2.01))


def test_error_is_measured_from_the_original_to_the_final_model(tmp_path):
    history = gl.rewrite(make_dense_model(), "simplify")
    history.apply("float16").apply(passes.set_opset(20))
    verification = history.verification
    assert verification.verified
    assert verification.diff.status == "lossy"
    assert "n=3" in set(verification.test_cases["variation"])

    history.model.save(tmp_path / "m.onnx")
    feeds = dict(verification.inputs)
    actual = run_onnxruntime(tmp_path / "m.onnx", feeds)["y"]
    expected = run_onnxruntime(make_dense_model(), feeds)["y"]
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert verification.error == pytest.approx(relative_error, rel=0.5)
    assert history.undo(len(history.steps)).verification.diff.status == "match"


def test_copy_is_verified_on_its_new_inputs():
    history = gl.rewrite(make_dense_model(), "float16")
    assert history.verified
    assert not history.copy(1e6 * make_random_array(2, 64)).verified


def test_history_is_unverified_without_a_run():
    history = gl.rewrite(make_dense_model(), [], verify=False)
    assert not history.verified
    assert history.verification.diff is None


def test_unrunnable_model_is_rewritten_but_unverified():
    text = "(float[2] x) => (float[2] y) { a = Identity(x)  y = acme.Mystery(a) }"
    history = gl.rewrite(parse_model(text))
    assert len(history.steps) == 1
    assert not history.verified
    assert "Mystery" in str(history)


def test_error_names_the_first_wrong_step(cnn):
    @gl.rule("Relu")
    def drop_relu(node, context):
        return node.inputs[0]

    history = gl.rewrite(cnn, "remove_identity")
    with expect_graphlab_error(r"step 3 \(drop_relu on '/stem/Relu'\) changes the result"):
        history.apply(["fold_constants", "fold_batch_norm", drop_relu])
    assert len(history.steps) == 1


@pytest.mark.parametrize(("first_wrong_index", "expected_step"), [(0, 0), (3, 1), (4, 4)])
def test_bisection_never_runs_a_partial_stage(cnn, first_wrong_index, expected_step):
    partial_indices = (1, 2)
    models = [cnn.replace_graph(cnn.ir) for _ in range(5)]
    stages = []
    for index, end in enumerate(models):
        steps = [gl.Step("edit", [], [], {})]
        stages.append(Stage(cnn, end, steps, [perturb_factor], is_partial=index in partial_indices))

    def verify_model(model):
        index = models.index(model)
        assert index not in partial_indices
        failure_message = "wrong" if index >= first_wrong_index else None
        return gl.Verification("original", "result", failure_message=failure_message)

    step_label, verification = find_wrong_step(stages, 0, verify_model)
    assert step_label == f"step {expected_step} (edit)"
    assert verification.is_wrong


@pytest.mark.parametrize(
    ("ops", "removed_op_type"),
    [
        ("m = ReduceMax(x, zero)  y = Add(x, m)", "ReduceMax"),  # correct for a batch of one
        ("a = Abs(x)  s = Add(a, tiny)  y = Div(x, s)", "Add"),  # correct except at zero
    ],
)
def test_verification_tries_other_sizes_and_zeros(ops, removed_op_type):
    text = f"(float[n, 3] x) => (float[n, 3] y) {{ {ops} }}"
    proto = parse_model(text, zero=[0], tiny=np.float32(1e-12))
    with expect_graphlab_error("changes the result"):
        gl.rewrite(proto, gl.rule(removed_op_type)(lambda node, context: node.inputs[0]))


def test_pass_after_an_edit_must_preserve_the_edited_results():
    text = "(float[4] x) => (float[4] y) { r = Relu(x)  y = Mul(r, two) }"
    history = gl.rewrite(parse_model(text, two=np.float32(2)), passes.bypass("r_op"))
    with expect_graphlab_error(r"\(perturb_factor on 'y_op'\) changes the result"):
        history.apply(perturb_factor)
    assert "on purpose" in history.unverified


@pytest.mark.parametrize(
    ("target", "file_name", "options"),
    [
        ("onnx", "m.onnx", {}),
        ("ncnn", "m.param", {"fp16": True}),
        ("c", "m.c", {"side_file": True}),
        ("c", "m.c", {}),
        ("torch", "m.py", {}),
        ("torch", "m.pt2", {}),
    ],
)
def test_saved_file_is_read_back(target, file_name, options, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh()).eval()
    history = gl.convert(module, target, inputs=make_random_array(1, 16), verify=False)
    verification = history.save(tmp_path / file_name, verify=True, **options)
    assert verification.verified
    assert verification.artifact == str(tmp_path / file_name)
    assert verification.diff.status == ("lossy" if "fp16" in options else "match")


def test_conversion_is_verified_at_other_sizes():
    @torch.library.custom_op("verification_test::divide_by_length", mutates_args=())
    def divide_by_length(x: torch.Tensor) -> torch.Tensor:
        return x / x.shape[1]

    class DividingModule(torch.nn.Module):
        def forward(self, x):
            return divide_by_length(x)

    divide_by_length.register_fake(torch.empty_like)
    gl.torch_decomposition(divide_by_length)(lambda x: x / 8)  # right only for the example
    dynamic_shapes = ({1: torch.export.Dim.DYNAMIC},)
    model = gl.load(DividingModule(), torch.randn(2, 8), dynamic_shapes=dynamic_shapes)
    with expect_graphlab_error("divide_by_length.* changes the result"):
        gl.convert(model, "onnx")


def test_adaptive_pooling_converts_for_other_sizes(tmp_path):
    dynamic_shapes = (dict.fromkeys([2, 3], torch.export.Dim.DYNAMIC),)
    module = torch.nn.AdaptiveAvgPool2d(2)
    model = gl.load(module, torch.randn(1, 3, 8, 8), dynamic_shapes=dynamic_shapes)
    gl.convert(model, "onnx").save(tmp_path / "m.onnx")
    image = make_random_array(1, 3, 11, 5)
    (actual,) = run_onnxruntime(tmp_path / "m.onnx", dict.fromkeys(model.inputs, image)).values()
    np.testing.assert_allclose(actual, module(torch.from_numpy(image)), atol=1e-6)


def test_conversion_is_verified_against_the_live_module():
    class ExportDependentModule(torch.nn.Module):
        def forward(self, x):
            return x.relu() if torch.compiler.is_exporting() else x.tanh()

    with expect_graphlab_error("changes the result"):
        gl.convert(ExportDependentModule(), "onnx", inputs=make_random_array(4, 4))


def test_recorded_path_is_unverified_if_a_variant_takes_another(tmp_path):
    class BranchingModule(torch.nn.Module):
        def forward(self, x):
            return x.relu() if x.sum() > 0 else x.tanh()

    model = gl.load(BranchingModule().eval(), np.abs(make_random_array(4, 4)))
    model.save(tmp_path / "m.pt2")
    for source in (model, tmp_path / "m.pt2"):
        history = gl.convert(source, "onnx", inputs=model.example_inputs)
        assert "one recorded path" in history.unverified


def test_explorer_gives_the_same_result_as_the_diff():
    text = "(float[n, 4] x) => (y) { m = ReduceMean(x, axes)  y = Sub(x, m) }"
    model = parse_model(text, axes=[0, 1])
    reference = parse_model(text, axes=[1])
    assert str(gl.explore(model, reference=reference).diff) == str(gl.diff(model, reference))
