"""Running layers in ncnn's worker process."""

import struct

import numpy as np
from ncnn_models import make_ncnn_runner

import graphlab as gl
from graphlab.formats.ncnn import runtime
from graphlab.formats.ncnn.param_file import format_param_file
from tests.formats.ncnn.small_model import (
    IMAGE,
    KERNEL,
    MATRIX,
    PARAM_TEXT,
    assert_small_model_output,
    write_small_model,
)
from tests.support.builders import expect_graphlab_error

INT8_TAG = struct.pack("<I", 0x000D4B38)
WEIGHT_SCALE = 30


def encode_int8_layer(weight, activation_scales):
    """The quantized weight, its scale for each output, and the activation scales."""
    data = np.int8(WEIGHT_SCALE * weight).tobytes()
    padding = bytes(-len(data) % 4)
    scales = np.float32([WEIGHT_SCALE] * len(weight) + activation_scales)
    return INT8_TAG + data + padding + scales.tobytes()


def test_int8_blobs_pass_between_layers_unconverted(tmp_path):
    path = tmp_path / "q.param"
    lines = [
        "Input x 0 1 x 0=8 1=6 2=3",
        "Convolution a 1 1 x a 0=5 1=3 6=135 8=102",
        "ReLU r 1 1 a r",
        "Convolution b 1 1 r y 0=2 1=1 6=10 8=2",
    ]
    path.write_text(format_param_file(lines, blob_count=4))
    weights = encode_int8_layer(KERNEL, [40, 9]) + encode_int8_layer(MATRIX, [9])
    path.with_suffix(".bin").write_bytes(weights)

    stepper = gl.step(path, IMAGE).finish()
    assert stepper["r"].dtype == np.int8
    assert gl.load(path).tensors["dtype"]["r"] == "int8"
    np.testing.assert_allclose(stepper["y"], make_ncnn_runner(path)(IMAGE)[0], rtol=1e-6)


def test_custom_layer_loads_and_fails_with_its_name_when_run(tmp_path):
    model = gl.load(write_small_model(tmp_path, PARAM_TEXT.replace("Pooling", "YoloV5Focus")))
    assert model.to_networkx().nodes["pool"]["attributes"] == {"0": 1, "4": 1}
    assert gl.step(model).run_to("conv")["a"].shape == (5, 6, 8)
    with expect_graphlab_error("'pool' .* YoloV5Focus is a custom layer"):
        gl.run(model)


def test_worker_crash_names_the_layer_and_the_worker_restarts(tmp_path):
    # Proposal reads two more inputs, which this file omits.
    crash_path = tmp_path / "crash.param"
    crash_path.write_text("7767517\n2 2\nInput x 0 1 x\nProposal boxes 1 1 x y\n")
    model = gl.load(write_small_model(tmp_path))
    gl.run(model)
    with expect_graphlab_error("'boxes' .* crashed"):
        gl.run(crash_path, IMAGE)
    assert_small_model_output(gl.run(model, IMAGE)["y"])

    runtime._WORKER._process.kill()
    runtime._WORKER._process.wait()
    assert_small_model_output(gl.run(model, IMAGE)["y"])


def test_weight_set_in_the_stepper_reloads_its_layer(tmp_path):
    stepper = gl.step(write_small_model(tmp_path), IMAGE).finish()
    stepper.set("conv.weight", -KERNEL).finish()
    assert_small_model_output(stepper["y"], -KERNEL)


def test_reduced_precision_options_add_error_but_no_fault():
    model = gl.convert(gl.samples.cnn(), "ncnn").model
    for options, min_error, max_error in [
        ({"bf16": True}, 1e-3, 3e-2),
        ({"winograd": True, "packing": True}, 1e-7, 1e-4),
    ]:
        result = gl.diff(model.on("ncnn", **options), model)
        assert result.ok
        assert min_error < result.table["rel_l2"].max() < max_error


def test_profile_attributes_most_time_to_convolutions():
    model = gl.convert(gl.samples.cnn(), "ncnn").model
    assert gl.profile(model).by_type.index[0] == "Convolution"
