"""Converting whole models to ncnn."""

import os
import sys

import numpy as np
import pytest
import torch
import zoo
from ncnn_models import make_ncnn_runner
from random_layers import generate_random_network

import graphlab as gl
from graphlab.cli import main
from graphlab.errors import UnsupportedConversionError
from tests.formats.ncnn.assertions import assert_close, convert_and_save
from tests.support.builders import (
    download_or_skip,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)
from tests.support.networks import make_network_cases


def test_history_has_an_explained_step_for_each_rule():
    text = """(double[n, 2, h, w] x) => (double[n, 2, h, w] y) {
        a = Conv(x, k)  b = Relu(a)  y = Add(b, x) }"""
    history = gl.convert(parse_model(text, k=make_random_array(2, 2, 1, 1).astype(float)), "ncnn")
    assert [step.rule for step in history.steps if step.rule != "set_opset"] == [
        "narrow_float64",
        "drop_batch_axis",
        "lower_convolution",
        "lower_activation",
        "lower_arithmetic",
        "fuse_activation",
        "insert_split",
    ]
    for index, step in enumerate(history.steps):
        assert step.source_pass.explanation
        assert all(history.around(index)) or step.rule == "set_opset"
    assert list(history.model.ops["op"]) == ["Split", "Convolution", "BinaryOp"]
    assert list(history.undo(2).model.ops["op"]) == ["Convolution", "ReLU", "BinaryOp"]


@pytest.mark.extended
def test_random_networks_match_onnxruntime_or_are_rejected(tmp_path):
    converted_count = 0
    for seed in range(250):
        proto, test_cases = generate_random_network(seed)
        try:
            path = convert_and_save(proto, tmp_path)
        except UnsupportedConversionError:
            assert not gl.check(proto, "ncnn").ok
            continue
        converted_count += 1
        model = gl.load(path)
        for feeds in test_cases:
            for name, expected in run_onnxruntime(proto, feeds).items():
                assert_close(gl.run(model, feeds)[name], expected)
    assert converted_count > 215


@pytest.mark.parametrize("name", list(make_network_cases()))
def test_converted_pytorch_network_matches_on_another_input(name, tmp_path):
    module, example, dynamic_dims, x = make_network_cases()[name]
    dynamic_shapes = [dynamic_dims] if dynamic_dims else None
    history = gl.convert(gl.load(module, example, dynamic_shapes=dynamic_shapes), "ncnn")
    assert history.verified
    assert not any("only for the example's sizes" in note for note in history.model.notes)
    has_fused_attention = "MultiHeadAttention" in set(history.model.ops["op"])
    assert has_fused_attention == (name == "transformer")

    path = tmp_path / "m.param"
    history.model.save(path)
    with torch.no_grad():
        expected_outputs = module(x) if name == "detector" else [module(x)]
    sample = x[0] if x.is_floating_point() else x[0].int()
    actual_outputs = make_ncnn_runner(path)(sample.numpy())
    for expected in expected_outputs:
        # A .param file does not order its outputs, so they are paired by size.
        actual = next(array for array in actual_outputs if array.size == expected.numel())
        assert_close(actual, expected.numpy())
    gl.diff(path, module, x).assert_ok()


@pytest.mark.parametrize(
    ("name", "pnnx_layer_count"), [("ocr-cls", 144), ("ocr-det", 217), ("ocr-rec", 158)]
)
@pytest.mark.extended
def test_published_model_has_fewer_layers_than_with_pnnx(name, pnnx_layer_count):
    history = gl.convert(download_or_skip(zoo.MODELS[name]), "ncnn")
    assert history.verified
    assert len(history.model.graph) < pnnx_layer_count


def test_diff_localizes_a_corrupt_weight_to_its_layer(tmp_path):
    path = tmp_path / "m.param"
    gl.convert(gl.samples.cnn(), "ncnn").model.save(path)
    model = gl.load(path)
    valid_bytes = path.with_suffix(".bin").read_bytes()
    gl.diff(path, gl.samples.cnn()).assert_ok()

    weights = [item for name, item in model.graph.initializers.items() if name.endswith(".weight")]
    wrong_element = np.float32(2).tobytes()
    for weight in weights:
        offset = weight.const_value.extent.offset + 13 * len(wrong_element)
        corrupt_bytes = bytearray(valid_bytes)
        corrupt_bytes[offset : offset + len(wrong_element)] = wrong_element
        path.with_suffix(".bin").write_bytes(corrupt_bytes)
        faults = gl.diff(path, gl.samples.cnn()).faults
        assert [fault.ops for fault in faults] == [[weight.consumers()[0].name]]


def test_one_error_lists_all_unsupported_ops_and_no_file_is_written(tmp_path):
    text = """(float[1, 4, 6, 6] x) => (int64[1, 4, 6, 6] i) {
        a = Hardmax(x)  b = Relu(a)  c = Softsign(b)
        y, i = MaxPool<kernel_shape = [1, 1]>(c) }"""
    path = tmp_path / "m.onnx"
    gl.load(parse_model(text)).save(path)
    pattern = "(?s)no Hardmax: 'a_op'.*no Softsign: 'c_op'.*not int64: 'y_op'"
    with expect_graphlab_error(pattern):
        gl.convert(path, "ncnn")
    findings = gl.check(path, "ncnn").findings
    assert [finding.ops for finding in findings if finding.stage] == [["a_op"], ["c_op"], ["y_op"]]
    assert main(["convert", str(path), "--to", "ncnn"]) == 2
    assert os.listdir(tmp_path) == ["m.onnx"]


def test_example_inputs_fix_the_dimensions_that_a_layer_needs_static():
    text = """(float[n, 2, h, w] x) => (float[n, 2, a, b] y) {
        y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x) }"""
    with expect_graphlab_error("cannot dilate"):
        gl.convert(parse_model(text), "ncnn")
    history = gl.convert(parse_model(text), "ncnn", inputs=make_random_array(3, 2, 6, 5))
    assert history.verified
    assert "x is float32[1, 2, 6, 5]" in repr(history)


def test_conversion_without_ncnn_installed_reports_that_it_is_unverified(monkeypatch):
    monkeypatch.setitem(sys.modules, "ncnn", None)
    assert "Unverified: ncnn is not installed" in str(gl.convert(gl.samples.cnn(), "ncnn"))
