"""Reading, running and converting Paddle programs."""

import json
import runpy
import subprocess
import sys

import numpy as np
import paddle_weights
import pytest

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    needs_shared,
)
from tests.support.paddle_programs import (
    needs_paddle,
    run_network,
    save_expressions,
    save_network,
    save_npz_weights,
)

torch = pytest.importorskip("torch")
IMAGE = make_random_array(1, 3, 16, 24)


@pytest.fixture
def detector(tmp_path):
    return gl.samples.paddle_detector(tmp_path / "detector")


def load_with_edit(directory, edit_ops):
    document = json.loads((directory / "inference.json").read_bytes())
    edit_ops(document["program"]["regions"][0]["blocks"][0]["ops"])
    (directory / "inference.json").write_text(json.dumps(document))
    return gl.load(directory)


def assert_all_tensors_match_paddle(model, inputs):
    actual = gl.step(model, inputs).finish()
    expected = gl.step(model.on("paddle"), inputs).finish()
    names = list(model.ops["outputs"].explode())
    assert_outputs_close(
        {name: actual[name] for name in names}, {name: expected[name] for name in names}
    )


def test_viewing_shows_paddle_ops_and_imports_no_framework(detector):
    code = f"""import sys, graphlab as gl
model = gl.load({str(detector)!r})
gl.explore(model)
graph = model.to_networkx()
print(graph.nodes['concat_30']['scope'], graph.in_degree('concat_30'))
print({{'torch', 'paddle'}} & set(sys.modules))"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["Neck", "3", "set()"]
    assert gl.load(detector, IMAGE).outputs["text"].shape == (1, 1, 16, 24)


@needs_paddle
def test_the_sample_matches_paddle_and_a_wrong_user_op_is_localized(detector, monkeypatch):
    model = gl.load(detector, IMAGE)
    assert_all_tensors_match_paddle(model, IMAGE)
    monkeypatch.setattr("graphlab.formats.paddle.registry._USER_OPS", {})

    @gl.paddle_op
    def scale(x, factor: float, *, bias, bias_after_scale):
        return x * factor + bias

    result = gl.diff(model, model.on("paddle"))
    assert [fault.ops for fault in result.faults] == [["scale_27"]]
    assert "on paddle" in str(result)


@needs_paddle
@needs_shared
@pytest.mark.parametrize(
    "name", ["PP-OCRv5_mobile_det", "korean_PP-OCRv5_mobile_rec", "PP-OCRv5_server_det"]
)
@pytest.mark.extended
def test_pp_ocr_equals_paddle_on_every_tensor(name, tmp_path):
    model = gl.load(paddle_weights.create_model_directory(name, tmp_path))
    height = 48 if "rec" in name else 64
    assert_all_tensors_match_paddle(model, make_random_array(1, 3, height, 96))


@needs_paddle
@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_25", "encoder"]
)
def test_networks_saved_by_paddle_match_eager_paddle(name, tmp_path):
    x = make_random_array(2, 5, 16) if name == "encoder" else make_random_array(2, 3, 32, 32)
    directory = save_network(name, tmp_path, [None, *x.shape[1:]])
    assert_outputs_close(gl.run(directory, x), run_network(name, x))


@needs_paddle
@pytest.mark.parametrize(("name", "target"), [("branch_and_loop", "torch"), ("branch", "onnx")])
def test_control_flow_matches_eager_paddle(name, target, tmp_path):
    model = gl.load(save_network(name, tmp_path, [None, 3]))
    for subject in (model, model.on("paddle"), gl.convert(model, target).model):
        for x in (np.abs(make_random_array(2, 3)), -np.abs(make_random_array(4, 3))):
            assert_outputs_close(gl.run(subject, x), run_network(name, x))


@pytest.mark.extended
def test_conversion_preserves_dynamic_dimensions_scopes_and_names(detector, tmp_path):
    model = gl.load(detector, IMAGE)
    other = make_random_array(3, 3, 32, 12)
    history = gl.convert(model, "onnx")
    assert history.verified
    assert history.steps[0].removed == ["conv2d_17"]
    assert history.after(len(model.graph)).format.name == "PyTorch"
    simplified = history.apply("simplify").model
    assert set(simplified.ops["scope"]) <= set(model.ops["scope"])
    assert_outputs_close(gl.run(simplified, other), gl.run(model, other))
    assert gl.check(model, ["Conv"]).findings[1].ops[0] in model.nodes
    model.save(tmp_path / "port.py")
    source = (tmp_path / "port.py").read_text()
    assert "paddle" not in source.lower()
    assert "import graphlab" not in source
    ported = runpy.run_path(str(tmp_path / "port.py"))["Model"]()
    assert_outputs_close({"text": ported(torch.from_numpy(other)).numpy()}, gl.run(model, other))


@needs_paddle
def test_missing_ops_are_listed_together_and_can_be_added(detector, monkeypatch):
    def rename_ops(ops):
        new_types = {"1.nearest_interp": "1.save_combine", "1.sigmoid": "1.squash"}
        for op in ops:
            op["#"] = new_types.get(op["#"], op["#"])

    model = load_with_edit(detector, rename_ops)
    stepper = gl.step(model, IMAGE)
    for subject in (stepper, gl.step(model.on("paddle"), IMAGE)):
        with expect_graphlab_error("save_combine ×1 .* squash ×1"):
            subject.finish()
    assert stepper.next_op.startswith("save_combine")
    assert stepper[stepper.op].shape == (1, 16, 4, 6)
    assert len(gl.check(model).findings[0].ops) == 2
    monkeypatch.setattr("graphlab.formats.paddle.registry._USER_OPS", {})
    gl.paddle_op(lambda x: x.sigmoid(), "squash")
    gl.paddle_op(
        lambda x, *sizes, **settings: torch.nn.functional.interpolate(x, scale_factor=2),
        "save_combine",
    )
    assert stepper.finish().outputs["text"].shape == (1, 1, 16, 24)


@needs_paddle
def test_an_unsupported_attribute_is_rejected_by_name(detector, tmp_path):
    def add_attribute(ops):
        ops[-2]["A"].append({"N": "temperature", "AT": {"#": "0.a_f32", "D": 2.0}})

    with expect_graphlab_error("sigmoid_.*attribute 'temperature' is not supported"):
        gl.run(load_with_edit(detector, add_attribute))
    with expect_graphlab_error("Attribute ceil_mode is True"):
        gl.run(save_expressions(["F.max_pool2d(x, 2, None, 0, True, True)"], tmp_path))


@needs_paddle
def test_weights_load_from_each_file_format(tmp_path):
    x = make_random_array(2, 3)
    # linear_10 sorts before linear_2.
    directory = save_network("twelve_linears", tmp_path / "net", [None, 3])
    expected = gl.run(directory / "inference.pdiparams", x)
    assert_outputs_close(expected, run_network("twelve_linears", x))
    moved_path = (directory / "inference.pdiparams").rename(tmp_path / "elsewhere.bin")
    assert "no weights" in repr(gl.load(directory))
    assert len(gl.load(directory).ops) == 24
    with expect_graphlab_error("has no weights"):
        gl.run(directory, x)
    assert_outputs_close(gl.run(gl.load(directory, weights=moved_path), x), expected)
    save_npz_weights("twelve_linears", directory / "inference.npz")
    (directory / "config.json").write_text("{}")
    (directory / "inference.json").write_bytes(
        b"\xef\xbb\xbf" + (directory / "inference.json").read_bytes()
    )
    assert_outputs_close(gl.run(directory, x), expected)


@needs_paddle
def test_invalid_files_are_reported_with_their_cause(tmp_path, detector):
    directory = save_network("linear_3x2", tmp_path / "2", [None, 3])
    other = save_network("linear_3x4", tmp_path / "4", [None, 3])
    weight_bytes = (directory / "inference.pdiparams").read_bytes()
    with expect_graphlab_error(r"another model .* is float32\[2\], but the file has float32\[4\]"):
        gl.load(directory, weights=other / "inference.pdiparams")
    with expect_graphlab_error("another model .* holds 2 tensors, not 16"):
        gl.load(detector, weights=other / "inference.pdiparams")
    with expect_graphlab_error("another model .* lacks 'linear"):
        gl.load(directory, weights=detector / "inference.npz")
    for length in range(len(weight_bytes)):
        (directory / "inference.pdiparams").write_bytes(weight_bytes[:length])
        with expect_graphlab_error("truncated"):
            gl.load(directory)
    legacy_directory = tmp_path / "old"
    legacy_directory.mkdir()
    (legacy_directory / "inference.pdmodel").write_bytes(b"\x0a\x10")
    with expect_graphlab_error("old format of Paddle 2"):
        gl.load(legacy_directory)
    (tmp_path / "notes.json").write_text('{"model": "PP-OCR"}')
    with expect_graphlab_error("JSON, but not a Paddle program"):
        gl.load(tmp_path / "notes.json")


def test_a_corrupt_program_raises_only_graphlab_error(detector):
    path = detector / "inference.json"
    text = path.read_text()
    rng = np.random.default_rng(0)
    offsets = [offset for offset, character in enumerate(text) if character.isalnum()]
    loaded_count = 0
    for offset in rng.choice(offsets, 300):
        path.write_text(text[:offset] + rng.choice(["", "7", "x"]) + text[offset + 1 :])
        try:
            model = gl.load(detector)
            loaded_count += len(model.ops) > 0
            gl.run(model, IMAGE)
        except gl.GraphlabError:
            pass
    assert 50 < loaded_count < 300
