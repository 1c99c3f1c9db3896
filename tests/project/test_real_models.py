"""Published models, downloaded on first use."""

import numpy as np
import onnxruntime
import pytest
import zoo

import graphlab as gl
from tests.support.builders import assert_outputs_close, download_or_skip, run_onnxruntime

LARGER_MODELS = [
    pytest.param(name, marks=pytest.mark.extended)
    for name in ("minilm-int8", "piper", "ocr-det", "ocr-rec")
]


@pytest.mark.parametrize("name", ["minilm", "ocr-cls", *LARGER_MODELS])
def test_a_published_model_runs_steps_profiles_simplifies_and_draws(name, tmp_path):
    path = download_or_skip(zoo.MODELS[name])
    feeds = zoo.generate_feeds(name)
    model = gl.load(path, feeds)
    expected = run_onnxruntime(path, feeds)
    assert_outputs_close(gl.run(model), expected, 1e-4)
    stepper = gl.step(model).finish()
    inferred_shapes = gl.load(path).tensors["shape"]
    for tensor, value in model.values.items():
        shape = stepper.peek_value(value).shape
        assert model.types[value].shape == shape, tensor
        assert all(
            isinstance(size, str) or size == actual_size
            for size, actual_size in zip(inferred_shapes[tensor], shape, strict=True)
        )
    profile = gl.profile(model.on("onnxruntime", optimization="all"), runs=1, warmup=0)
    heavy_ops = profile.table[profile.table["op"].isin(["Conv", "MatMul", "MatMulInteger"])]
    assert heavy_ops["kernel"].notna().all()
    assert (heavy_ops["median_ms"] > 0).mean() > 0.95
    history = gl.rewrite(model)
    history.model.save(tmp_path / "m.onnx")
    assert history.verified
    assert len(history.model.ops) < len(model.ops)
    assert_outputs_close(run_onnxruntime(tmp_path / "m.onnx", feeds), expected, 1e-4)
    (document, *_) = gl.explore(path).graph_views
    assert document.parent.count(len(document.parent) - 1) <= 24


@pytest.mark.extended
def test_minilm_matches_its_pytorch_original_and_int8_is_lossy():
    path = download_or_skip(zoo.MODELS["minilm"])
    module = download_or_skip(lambda: zoo.load_module("minilm"))
    assert gl.diff(path, module).status == "match"
    int8_path = download_or_skip(zoo.MODELS["minilm-int8"])
    feeds = zoo.generate_feeds("minilm")
    result = gl.diff(int8_path, path, feeds)
    (actual,), (expected,) = (
        onnxruntime.InferenceSession(file).run(None, feeds) for file in (int8_path, path)
    )
    assert result.status == "lossy"
    assert result.output_error == pytest.approx(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected), rel=1e-3
    )


@pytest.mark.parametrize("name", ["ocr-cls", "ocr-det", "ocr-rec"])
@pytest.mark.extended
def test_a_model_matches_itself_on_generated_inputs_and_blank_images(name):
    path = download_or_skip(zoo.MODELS[name])
    result = gl.diff(path, path)
    assert result.status == "match"
    assert "all-zero inputs" in set(result.test_cases["variation"])
