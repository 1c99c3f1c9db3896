"""ONNX models on OpenVINO. No test imports it, since that would send its telemetry."""

import importlib.util
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.openvino import profiling, session
from graphlab.system.worker_process import WorkerProcess
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("openvino") is None, reason="the extra 'openvino' is not installed"
)

FEEDS = {"x": make_random_array(1, 16, 8, 8)}


@pytest.fixture(scope="module")
def proto():
    """The filters of 'difference' cancel a large offset, which loses most of its precision."""
    text = """(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
        [first] a = Conv(x, w1)  [offset] b = Add(a, bias)  [relu] c = Relu(b)
        [difference] d = Conv(c, w2)  [last] y = Conv(d, w3) }"""
    identity = np.eye(16, dtype=np.float32)[:, :, None, None]
    return parse_model(
        text,
        w1=make_random_array(16, 16, 1, 1, seed=1) / 4,
        bias=np.full((1, 16, 1, 1), 8, np.float32),
        w2=identity - np.roll(identity, 1, axis=0),
        w3=make_random_array(16, 16, 1, 1, seed=2) / 4,
    )


def require_bfloat16(model):
    if model.runtime.precision != "bf16":
        pytest.skip("OpenVINO cannot compute in bfloat16 on this processor")


def test_float32_matches_and_states_its_precision(proto):
    model = gl.load(proto).on("openvino", precision="float32")
    assert_outputs_close(gl.run(model, FEEDS), run_onnxruntime(proto, FEEDS))
    diff = gl.diff(model, proto, FEEDS, vary_inputs=False)
    assert diff.status == "match"
    assert "OpenVINO computed in float32 on the CPU" in repr(diff)
    assert "openvino" not in sys.modules


def test_bfloat16_is_lossy_and_names_the_layer_that_suffers(proto):
    model = gl.load(proto).on("openvino", precision="bf16")
    require_bfloat16(model)
    diff = gl.diff(model, proto, FEEDS, vary_inputs=False)
    assert (diff.status, diff.faults) == ("lossy", [])
    assert "OpenVINO computed in bfloat16" in repr(diff)
    assert re.search(r"layers that lose most[^:]*: 'difference'", repr(diff))


def test_precision_is_the_one_that_the_device_uses(proto):
    default_model = gl.load(proto).on("openvino")
    is_chosen = "chose by itself" in default_model.runtime.describe_precision()
    assert is_chosen == (default_model.runtime.precision != "f32")
    half_model = gl.load(proto).on("openvino", precision="f16")
    expected = run_onnxruntime(proto, FEEDS)["y"]
    is_exact = np.allclose(gl.run(half_model, FEEDS)["y"], expected, atol=1e-4)
    is_replaced = "does not have the requested float16" in half_model.runtime.describe_precision()
    assert is_replaced == is_exact


def test_own_choice_of_bfloat16_is_stated_with_its_remedy(proto, monkeypatch):
    """Only a processor with bfloat16 instructions makes that choice, so the answer is replaced."""
    monkeypatch.setattr(session, "resolve_precision", lambda settings: "bf16")
    description = gl.load(proto).on("openvino").runtime.describe_precision()
    assert re.search('bfloat16.*chose by itself.*precision="f32"', description)


def test_profile_attributes_fused_kernels_to_their_ops(proto):
    profile = gl.profile(gl.load(proto).on("openvino", precision="f32"), FEEDS, runs=2)
    assert ["first", "offset", "relu"] in profile.kernels["ops"].tolist()
    assert profile.table["kernel"].notna().all()
    assert "float32" in profile.method


def test_durations_are_recovered_from_running_means():
    assert profiling._recover_durations([9.0, 5.0, 4.0]) == [9.0, 1.0, 2.0]


def test_unusual_inputs_and_outputs_keep_their_types():
    text = """(bfloat16[2] half, bool flag, float unused) => (bfloat16[2] y, bool z) {
        y = Neg(half)  z = Not(flag) }"""
    inputs = (np.array([1.5, -2], ml_dtypes.bfloat16), np.array(True), np.float32(0))
    outputs = gl.run(gl.load(parse_model(text)).on("openvino"), inputs)
    np.testing.assert_array_equal(outputs["y"], -inputs[0], strict=True)
    np.testing.assert_array_equal(outputs["z"], np.array(False), strict=True)


def test_wrong_result_of_the_runtime_is_localized():
    """OpenVINO computes 64-bit integers in 32 bits."""
    text = """(int64[4] x) => (float[4] y) {
        [negate] a = Neg(x)  [square] b = Mul(a, a)  [cast] y = Cast<to=1>(b) }"""
    proto = parse_model(text)
    model = gl.load(proto).on("openvino", precision="f32")
    diff = gl.diff(model, proto, np.array([1, 2, 100_000, 200_000]))
    assert diff.status == "mismatch"
    assert "square" in diff.faults[0].ops


def test_check_names_the_ops_that_do_not_compile(proto):
    assert gl.check(proto, "openvino").ok
    text = """(float[1, 2, 2] x) => (float[1] y, float[1, 2, 4] z) {
        [det] y = Det(x)
        [resize] z = Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, , s) }"""
    unsupported = parse_model(text, 19, s=np.array([1, 1, 2], np.float32))
    report = gl.check(unsupported, "openvino")
    messages = {tuple(finding.ops): finding.message for finding in report.findings if finding.stage}
    assert "has no Det" in messages["det",]
    assert "half_pixel_symmetric" in messages["resize",]
    with expect_graphlab_error("OpenVINO cannot compile it: .*Det"):
        gl.run(gl.load(unsupported).on("openvino"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "Unknown precision='fp16'. Did you mean 'f16'"),
        ({"device": "ABACUS"}, "cannot use device='ABACUS'"),
        ({"config": {"NO_SUCH_PROPERTY": 1}}, "NO_SUCH_PROPERTY"),
        ({"config": ["a"]}, "must map property names"),
    ],
)
def test_invalid_option_is_rejected(options, message, proto):
    with expect_graphlab_error(message):
        gl.load(proto).on("openvino", **options)


def test_missing_extra_is_named(proto, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with expect_graphlab_error(r"jupyter-graphlab\[openvino\]"):
        gl.load(proto).on("openvino")
    with expect_graphlab_error(r"jupyter-graphlab\[openvino\]"):
        gl.check(proto, "openvino")


def test_telemetry_package_is_never_imported(proto, tmp_path, monkeypatch):
    """A stand-in for the package records its import, and then fails, so it can send nothing."""
    marker_path = tmp_path / "imported"
    source = f"open({str(marker_path)!r}, 'w').close()\nraise ImportError"
    (tmp_path / "openvino_telemetry.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    worker = WorkerProcess(Path(session.__file__).with_name("worker.py"), "OpenVINO")
    monkeypatch.setattr(session, "_WORKER", worker)
    model = gl.load(proto, FEEDS).on("openvino", threads=1)
    gl.run(model)
    gl.profile(model, runs=1, warmup=0)
    gl.check(model, "openvino")
    worker.close()
    assert not marker_path.exists()

    # The control: a plain import of OpenVINO does reach the stand-in.
    control_path = tmp_path / "control.py"
    control_path.write_text("def import_openvino():\n    import openvino")
    control = WorkerProcess(control_path, "the control")
    control.call_function("import_openvino")
    control.close()
    assert marker_path.exists()
