"""What ncnn assumes where a .param file states nothing."""

import numpy as np
import onnx_ir as ir
import pytest
from ncnn_models import make_ncnn_runner

import graphlab as gl
from graphlab.formats.ncnn import layers, param_file
from tests.support.builders import make_random_array

# Layers that run on an image without weights, and the parameters that they need for that.
LAYERS_WITHOUT_WEIGHTS = {
    **dict.fromkeys("CELU Clip Dropout ELU Exp HardSigmoid HardSwish Log LRN".split(), ""),
    **dict.fromkeys("Power Reduction Reorg SELU Shrink PixelShuffle Tile".split(), ""),
    "GroupNorm": "1=4 3=0",
    "InstanceNorm": "0=4 2=0",
    "Interp": "0=1",
    "LayerNorm": "0=5 2=0",
    "MVN": "0=1",
    "RMSNorm": "0=5 2=0",
}


def write_net(path, *layer_lines):
    lines = ["Input in0 0 1 b0"]
    for index, line in enumerate(layer_lines):
        layer_type, _, params = line.partition(" ")
        lines.append(f"{layer_type} layer{index} 1 1 b{index} b{index + 1} {params}")
    path.write_text(param_file.format_param_file(lines, len(lines)))
    path.with_suffix(".bin").write_bytes(b"")
    return path


@pytest.mark.parametrize("layer_type", LAYERS_WITHOUT_WEIGHTS)
def test_stating_the_defaults_does_not_change_the_result_of_ncnn(layer_type, tmp_path):
    line = f"{layer_type} {LAYERS_WITHOUT_WEIGHTS[layer_type]}"
    unstated_path = write_net(tmp_path / "unstated.param", line)
    (node,) = gl.load(unstated_path).graph
    specs = layers.get_parameter_specs(layer_type)
    defaults = layers.get_unstated_defaults(node)
    assert defaults
    for name, value in defaults.items():
        line += " " + param_file.format_parameter(specs[name].id, value)

    x = make_random_array(4, 3, 5)
    (expected,) = make_ncnn_runner(unstated_path)(x)
    (actual,) = make_ncnn_runner(write_net(tmp_path / "stated.param", line))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_defaults_that_are_computed_from_other_parameters():
    def read_params(layer_type, **values):
        attributes = ir.convenience.convert_attributes(values)
        return layers.LayerParams(ir.Node(layers.DOMAIN, layer_type, [], attributes))

    assert read_params("Spectrogram", n_fft=64).hoplen == 16
    assert read_params("MultiHeadAttention", embed_dim=32, num_heads=2).scale == 0.25


def test_yolo_layer_has_20_classes_by_default(tmp_path):
    line = "Yolov3DetectionOutput 1=1 -23304=2,1.0,1.0 -23305=1,0.0 -23306=1,32.0"
    (detections,) = gl.run(write_net(tmp_path / "m.param", line), np.ones((25, 2, 2), "f")).values()
    assert detections.shape[-1] == 6


@pytest.mark.parametrize(
    "layer_lines",
    [
        ["Interp 0=1 1=2.0 2=2.0"],
        ["Padding 0=1 1=1", "Softmax 0=1 1=1", "Interp 0=2 3=5 4=5"],
        ["LRN"],
    ],
)
def test_one_channel_image_keeps_its_channel_axis(layer_lines, tmp_path):
    path = write_net(tmp_path / "m.param", *layer_lines)
    image = make_random_array(1, 4, 4)
    (expected,) = make_ncnn_runner(path)(image)
    for feed in (image, image[None]):
        (actual,) = gl.run(path, feed).values()
        np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_gemm_takes_a_vector_as_one_row(tmp_path):
    path = write_net(tmp_path / "m.param", "Flatten", "Gemm 5=1 8=2 9=3")
    weight = make_random_array(3, 2)
    path.with_suffix(".bin").write_bytes(bytes(4) + weight.tobytes())
    x = make_random_array(3)
    (actual,) = gl.run(path, x).values()
    np.testing.assert_allclose(actual, x[None] @ weight, rtol=1e-5, strict=True)
