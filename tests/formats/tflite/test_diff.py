"""Comparing channels-last .tflite files with channels-first ONNX models."""

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model
from tests.support.tflite_files import (
    CONV_ONNX_TEXT,
    CONV_WEIGHTS,
    build_conv_file,
    build_loop_file,
    schema,
)

IMAGE = make_random_array(1, 3, 10, 12)


@pytest.fixture(scope="module")
def onnx_model():
    return gl.load(parse_model(CONV_ONNX_TEXT, **CONV_WEIGHTS))


def test_channels_last_matches_in_both_roles(onnx_model, tmp_path):
    path = build_conv_file().write_file(tmp_path)
    assert gl.diff(path, onnx_model).status == "match"
    channels_last = IMAGE.transpose(0, 2, 3, 1)
    assert gl.diff(onnx_model, path, channels_last, vary_inputs=False).status == "match"


def test_weight_error_is_localized_in_both_roles(onnx_model, tmp_path):
    path = build_conv_file(w1=CONV_WEIGHTS["w1"] * 1.02).write_file(tmp_path)
    (fault,) = gl.diff(path, onnx_model, IMAGE).faults
    assert fault.ops == ["net/conv1/Relu"]
    reproducer = fault.save(tmp_path / "fault")
    assert gl.run(reproducer, reproducer.with_name("inputs.npz")).keys() == {"net/conv1/Relu"}
    (fault,) = gl.diff(onnx_model, path, IMAGE).faults
    assert onnx_model.graph[0].name in fault.ops


def test_wrong_fused_activation_is_localized(onnx_model, tmp_path):
    activation = schema.ActivationFunctionType.RELU_N1_TO_1
    diff = gl.diff(build_conv_file(activation=activation).write_file(tmp_path), onnx_model, IMAGE)
    assert [fault.ops for fault in diff.faults] == [["net/conv1/Relu"]]


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [("float32", "float16"), ("float32", "int8"), ("uint8", "uint8"), ("int16", "int8")],
)
def test_low_precision_is_no_fault(dtype, weight_dtype, onnx_model, tmp_path):
    path = build_conv_file(dtype, weight_dtype).write_file(tmp_path)
    diff = gl.diff(path, onnx_model, IMAGE, vary_inputs=False)
    assert (diff.status, diff.faults) == ("lossy", [])
    assert diff.output_error < 0.05


def test_quantized_input_is_converted_in_both_directions(onnx_model, tmp_path):
    model = gl.load(build_conv_file("int8").write_file(tmp_path))
    integers = np.rint(IMAGE.transpose(0, 2, 3, 1) * 16).astype(np.int8)
    for inputs in (IMAGE, integers):
        for pair in [(model, onnx_model), (onnx_model, model)]:
            diff = gl.diff(*pair, inputs, vary_inputs=False)
            assert diff.status == "lossy"
            assert diff.output_error < 0.05


def test_floats_for_a_quantized_input_are_rejected_with_its_scale(tmp_path):
    with expect_graphlab_error(r"is quantized \(scale 0.0625, zero 0\).*as int8"):
        gl.run(build_conv_file("int8").write_file(tmp_path), IMAGE.transpose(0, 2, 3, 1))


def test_filters_with_one_integer_per_scale_are_no_fault(tmp_path):
    """Each integer of a 1×1 depthwise filter is 127, so it cannot identify the float filter."""

    def write_file(weight_dtype):
        builder = build_conv_file(weight_dtype=weight_dtype, b2=np.zeros(4, np.float32))
        (x,) = builder.subgraph.outputs
        for seed in range(3):
            gains = np.abs(make_random_array(1, 1, 1, 4, seed=seed)) + 3 * seed + 0.5
            if weight_dtype == "int8":
                integers = np.full(gains.shape, 127, np.int8)
                weight = builder.add_weight("gains", integers, scale=gains.ravel() / 127, axis=3)
            else:
                weight = builder.add_weight("gains", gains)
            operands = [x, weight, builder.add_weight("bias", np.zeros(4, np.float32))]
            x = builder.add_tensor("y", [-1, 8, 10, 4])
            options = {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
            builder.add_op("DEPTHWISE_CONV_2D", operands, x, "DepthwiseConv2D", **options)
        builder.set_outputs(x)
        builder.table.signatureDefs = []
        return builder.write_file(tmp_path, f"{weight_dtype}.tflite")

    diff = gl.diff(write_file("int8"), write_file("float32"), vary_inputs=False)
    assert (diff.status, diff.faults) == ("lossy", [])


@pytest.mark.extended
def test_module_gets_channels_first_inputs(tmp_path):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3)
    module = torch.nn.Sequential(*layers).eval()
    for parameter, array in zip(module.parameters(), CONV_WEIGHTS.values(), strict=True):
        parameter.data = torch.tensor(array)
    path = build_conv_file().write_file(tmp_path)
    for inputs in (None, IMAGE, IMAGE.transpose(0, 2, 3, 1)):
        assert gl.diff(path, module, inputs).status == "match"
    assert gl.diff(module, path).status == "match"


@pytest.mark.extended
def test_fault_in_quantized_model_is_localized(onnx_model, tmp_path):
    path = build_conv_file("int8", w2=CONV_WEIGHTS["w2"][:, :, ::-1]).write_file(tmp_path)
    diff = gl.diff(path, onnx_model, IMAGE)
    assert diff.status == "mismatch"
    assert [fault.ops for fault in diff.faults] == [["features"]]


@pytest.mark.extended
def test_fault_in_loop_body_is_localized(tmp_path):
    reference = build_loop_file().write_file(tmp_path, "reference.tflite")
    inputs = (np.array(3, np.int32), make_random_array(8))
    diff = gl.diff(build_loop_file(factor=1.53).write_file(tmp_path), reference, inputs)
    assert diff.faults[0].ops == ["product"]
