"""Tensor matching and fault localization, through `gl.diff`."""

import json
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab import cli
from tests.comparison.faulty_models import CNN, CONV_NAME, inject_fault, list_faulty_ops
from tests.support.builders import (
    assert_outputs_close,
    make_dense_model,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


def test_equivalent_models_match_in_both_directions():
    model = gl.load(CNN)
    for reference in (CNN, gl.rewrite(CNN).model, model.on("onnxruntime", optimization="all")):
        for diff in (gl.diff(model, reference), gl.diff(reference, model)):
            diff.assert_ok()
            assert "fault" not in set(diff.table["status"])
            assert diff.agreement == 1


def test_two_faults_are_separate_and_local_error_excludes_accumulated_error():
    model = inject_fault(transform_weight=lambda weight: 2 * weight)
    model = inject_fault("/stem/Conv", np.negative, model=model)
    diff = gl.diff(model, CNN)
    assert list_faulty_ops(diff) == [["/stem/Conv"], [CONV_NAME]]

    faulty_row = diff.table.loc[f"{CONV_NAME}_output"]
    errors = (faulty_row["rel_l2"], faulty_row["cosine"], faulty_row["sqnr_db"])
    assert errors == pytest.approx((1, 1, 0), abs=1e-5)
    later_row = diff.table.loc["/block.2/Relu_output"]
    assert later_row["status"] == "ok"
    assert later_row["rel_l2"] == 0
    assert later_row["total_rel_l2"] > 0
    assert len(diff.plot().data[2].x) == 2


def test_attention_mask_does_not_hide_a_fault():
    def build_masked_scores(scale):
        text = "(float[8, 8] x) => (y) { s = Mul(x, scale)  y = Add(s, mask) }"
        mask = np.triu(np.full((8, 8), -3e38, np.float32), 1)
        return parse_model(text, scale=np.float32(scale), mask=mask)

    diff = gl.diff(build_masked_scores(1.01), build_masked_scores(1))
    assert list_faulty_ops(diff) == [["s_op"]]


def test_random_empty_and_non_finite_tensors_are_not_faults():
    def build_model(random_name):
        text = f"""(float[6] x) => (y, z, e) {{
            {random_name} = RandomNormalLike(x)  y = Add(x, {random_name})
            z = Log(x)  big = Greater(x, limit)  e = Compress(x, big) }}"""
        return parse_model(text, limit=np.float32(99))

    diff = gl.diff(build_model("noise"), build_model("other"))
    assert diff.ok
    assert diff.table.loc["noise", "status"] == "random"


def test_output_that_the_reference_lacks_is_uncompared():
    model = parse_model("(float[4] x) => (y, z) { y = Neg(x)  z = Exp(x) }")
    reference = parse_model("(float[4] x) => (y) { y = Neg(x)  z = Abs(x) }")
    diff = gl.diff(model, reference)
    assert (diff.ok, diff.faults, diff.uncompared) == (False, [], ["z"])
    assert diff.table.loc["z", "status"] == "no counterpart"


def test_missing_last_op_and_swapped_outputs_are_faults():
    def build_model(body):
        return parse_model(f"(float[4] x) => (y, z) {{ {body} }}")

    model = build_model("y = Neg(x)  z = Exp(x)")
    assert gl.diff(model, build_model("y = Neg(x)  e = Exp(x)  z = Softmax(e)")).faults
    assert len(gl.diff(model, build_model("z = Neg(x)  y = Exp(x)")).faults) == 2


def test_reference_with_channels_last_and_other_names_matches():
    model = parse_model("(float[1, 3, 5, 7] x) => (y) { a = Tanh(x)  y = Softmax<axis = 1>(a) }")
    reference = parse_model("(float[5, 7, 3] p) => (r) { q = Tanh(p)  r = Softmax<axis = 2>(q) }")
    diff = gl.diff(model, reference, make_random_array(1, 3, 5, 7))
    assert diff.ok
    assert "another layout" in diff.table.loc["a", "evidence"]


@pytest.mark.parametrize(
    ("model_body", "reference_body"),
    [
        ("n = ReduceL2(x)  y = Div(x, n)", "n = ReduceL2(x)  e = Add(n, eps)  y = Div(x, e)"),
        ("r = Max(x, zero)  y = ReduceMax(r)", "y = ReduceMax(x)"),
    ],
)
def test_input_variants_include_zeros_and_negatives(model_body, reference_body):
    def build_model(body):
        text = f"(float[1, 1, 4, 32] x) => (y) {{ {body} }}"
        return parse_model(text, eps=np.float32(1e-12), zero=np.float32(0))

    model = build_model(model_body)
    reference = build_model(reference_body)
    inputs = make_random_array(1, 1, 4, 32)
    assert gl.diff(model, reference, inputs, vary_inputs=False).ok
    assert not gl.diff(model, reference, inputs).ok
    assert not gl.diff(model, reference).ok


def test_tolerance_argument_overrides_the_derived_tolerance():
    assert gl.diff(gl.samples.cnn(broken=True), CNN, tolerance=0.01).ok
    assert not gl.diff(gl.rewrite(CNN).model, CNN, tolerance=0).ok


def test_fault_saves_a_minimal_model(tmp_path):
    (fault,) = gl.diff(inject_fault(transform_weight=lambda weight: 2 * weight), CNN).faults
    model_path = fault.save(tmp_path / "report")
    onnx.checker.check_model(model_path, full_check=True)
    assert [node.op_type for node in onnx.load(model_path).graph.node] == ["Conv"]

    inputs = dict(np.load(model_path.with_name("inputs.npz")))
    reference_outputs = np.load(model_path.with_name("expected.npz"))
    doubled_outputs = {name: 2 * array for name, array in reference_outputs.items()}
    assert_outputs_close(run_onnxruntime(model_path, inputs), doubled_outputs)


@pytest.fixture(name="executor", params=["serial", "threads", "processes", "dask"])
def create_executor(request):
    if request.param == "serial":
        yield None
    elif request.param == "dask":
        distributed = pytest.importorskip("distributed")
        cluster = distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        with cluster, distributed.Client(cluster) as client:
            yield client.get_executor()
    else:
        pool_class = ProcessPoolExecutor if request.param == "processes" else ThreadPoolExecutor
        with pool_class(max_workers=2) as pool:
            yield pool


def test_many_samples_report_the_worst_one(executor, tmp_path):
    text = "(float[1, 8] x) => (y) { a = Clip(x, , top)  y = Neg(a) }"
    onnx.save(parse_model(text, top=np.float32(6)), tmp_path / "model.onnx")
    reference = parse_model("(float[1, 8] x) => (y) { a = Identity(x)  y = Neg(a) }")
    samples = [make_random_array(1, 8, seed=seed) for seed in range(20)]
    samples[13] += 10

    diff = gl.diff(tmp_path / "model.onnx", reference, samples=iter(samples), executor=executor)
    assert [(fault.ops, fault.sample) for fault in diff.faults] == [(["a_op"], 13)]
    assert (diff.samples, diff.agreement) == (20, 19 / 20)
    assert diff.table.loc["a", "max_abs"] > 4


def test_diff_command_sets_the_exit_status(tmp_path, capsys):
    onnx.save(make_dense_model(), tmp_path / "valid.onnx")
    onnx.save(
        inject_fault("c_op", np.transpose, model=make_dense_model()), tmp_path / "faulty.onnx"
    )
    np.save(tmp_path / "x.npy", make_random_array(3, 64))

    def run_diff_command(file_name, *options):
        arguments = ["diff", str(tmp_path / file_name), str(tmp_path / "valid.onnx"), *options]
        exit_status = cli.main(arguments)
        return exit_status, capsys.readouterr()

    exit_status, _ = run_diff_command("valid.onnx", "--inputs", str(tmp_path / "x.npy"))
    assert exit_status == 0
    exit_status, output = run_diff_command("faulty.onnx", "--json")
    assert exit_status == 1
    assert json.loads(output.out)["faults"][0]["ops"] == ["c_op"]
    exit_status, output = run_diff_command("missing.onnx")
    assert exit_status == 2
    assert "no file" in output.err


def test_long_sum_of_equal_terms_is_within_tolerance():
    signature = "(float[1, 1, 56, 56] x) => (float[1, 1, 1, 1] y)"
    pooling_model = parse_model(f"{signature} {{ y = GlobalAveragePool(x) }}")
    body = "f = Reshape(x, row)  s = CumSum(f, last)  t = Gather<axis = 3>(s, end)  y = Div(t, n)"
    running_sum_model = parse_model(
        f"{signature} {{ {body} }}", row=[1, 1, 1, -1], last=3, end=[-1], n=np.float32(56 * 56)
    )
    for fill_value in np.linspace(0.1, 0.9, 9):
        image = np.full((1, 1, 56, 56), fill_value, np.float32)
        gl.diff(pooling_model, running_sum_model, image).assert_ok()


def test_fault_names_the_input_variant_that_exposes_it():
    text = "(float[64] x) => (float[64] y) { a = Abs(x)  d = Add(a, e)  y = Div(x, d) }"
    diff = gl.diff(parse_model(text, e=np.float32(0)), parse_model(text, e=np.float32(1e-20)))
    assert [fault.ops[-1] for fault in diff.faults] in (["d_op"], ["y_op"])
    assert diff.samples == 1
    assert "Seen with all-zero inputs" in str(diff)
