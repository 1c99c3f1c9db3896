"""The cause of a fault in a .tflite file is named, and its fix holds on the plain interpreter."""

import re

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import make_random_array, parse_model, run_onnxruntime
from tests.support.tflite_files import RELU, FileBuilder, run_interpreter, schema

FILTER = make_random_array(4, 1, 3, 3, seed=1)
ONNX_TEXT = """(float[1, 4, 8, 10] x) => (float[1, 4, 8, 10] y) {
    c = Conv<group=4, pads=[2, 2, 2, 2], dilations=[2, 2]>(x, w)  r = Relu(c)
    m = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(r)  y = Tanh(m) }"""
SHAPE = [1, 8, 10, 4]


def build_file(activation=RELU, dilation=2, weight=FILTER, pool="MAX_POOL_2D", last="TANH"):
    builder = FileBuilder()
    operands = [
        builder.add_input("x", SHAPE),
        builder.add_weight("w", weight.transpose(1, 2, 3, 0)),
        builder.add_weight("b", np.zeros(4, np.float32)),
    ]
    strides = {"strideW": 1, "strideH": 1}
    options = {"dilationWFactor": dilation, "dilationHFactor": dilation, "depthMultiplier": 1}
    options |= strides | {"fusedActivationFunction": activation}
    x = builder.add_tensor("conv", SHAPE)
    builder.add_op("DEPTHWISE_CONV_2D", operands, x, "DepthwiseConv2D", **options)
    window = strides | {"filterWidth": 3, "filterHeight": 3}
    x = builder.add_op(pool, [x], builder.add_tensor("pool", SHAPE), "Pool2D", **window)
    builder.set_outputs(builder.add_op(last, [x], builder.add_tensor("y", SHAPE)))
    return builder


def perturb_filter():
    return FILTER + 0.1 * make_random_array(*FILTER.shape, seed=5)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"activation": schema.ActivationFunctionType.RELU6}, "RELU6"),
        pytest.param({"dilation": 1}, "dilation_w_factor", marks=pytest.mark.extended),
        pytest.param({"weight": perturb_filter()}, "'w'", marks=pytest.mark.extended),
        ({"pool": "AVERAGE_POOL_2D"}, "AVERAGE_POOL_2D"),
        pytest.param({"last": "LOGISTIC"}, "LOGISTIC", marks=pytest.mark.extended),
        pytest.param({"last": "ABS"}, "(?i)tanh", marks=pytest.mark.extended),
    ],
)
def test_cause_is_named_and_fixed(fault, cause, tmp_path):
    proto = parse_model(ONNX_TEXT, w=FILTER)
    scale = 4 if "activation" in fault else 0.3  # RELU6 differs from RELU only above 6
    image = make_random_array(1, 4, 8, 10) * scale
    diff = gl.diff(build_file(**fault).write_file(tmp_path), proto, image, vary_inputs=False)
    assert re.search(cause, diff.faults[0].cause)
    diff.apply_fixes().model.save(tmp_path / "fixed.tflite")
    other_image = make_random_array(1, 4, 8, 10, seed=9)
    (actual,) = run_interpreter(tmp_path / "fixed.tflite", [other_image.transpose(0, 2, 3, 1)])
    expected = run_onnxruntime(proto, {"x": other_image})["y"]
    np.testing.assert_allclose(actual.transpose(0, 3, 1, 2), expected, atol=1e-5)
