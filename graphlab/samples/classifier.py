"""Image classifiers as ONNX and as a PyTorch module, and images for them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphlab.errors import import_optional_dependency

if TYPE_CHECKING:
    import torch

_IMAGE_SIZE = 64
_CHANNEL_COUNT = 24
_CLASS_COUNT = 10
_BLOCK_COUNT = 3
_PYTORCH_EPSILON = 1e-5
_TENSORFLOW_EPSILON = 1e-3
_BATCH_NORM_RANGES = {
    "gamma": (0.5, 1),
    "beta": (-0.2, 0.2),
    "mean": (-0.2, 0.2),
    "variance": (0.5, 1.5),
}
_MAX_SHIFT_PIXELS = 12
_NOISE_DEVIATION = 0.1


class _GraphBuilder:
    """Names each op by its scope, as PyTorch's exporter does."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def add_op(self, scope: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{scope}/{op_type}"
        output = f"{name}_output"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def add_weight(self, path: str, array: np.ndarray) -> str:
        name = path.strip("/").replace("/", ".")
        self.weights.append(numpy_helper.from_array(array.astype(np.float32), name))
        return name

    def add_conv_norm(
        self,
        scope: str,
        x: str,
        in_channels: int = _CHANNEL_COUNT,
        stride: int = 1,
        epsilon: float = _PYTORCH_EPSILON,
    ) -> str:
        """A 3×3 convolution with He's initialization, and a batch norm."""
        fan_in = 3 * 3 * in_channels
        filters = self.rng.standard_normal((_CHANNEL_COUNT, in_channels, 3, 3))
        weight = self.add_weight(f"{scope}/weight", filters / np.sqrt(fan_in / 2))
        x = self.add_op(scope, "Conv", x, weight, pads=[1, 1, 1, 1], strides=[stride, stride])
        statistics = []
        for name, (low, high) in _BATCH_NORM_RANGES.items():
            values = self.rng.uniform(low, high, _CHANNEL_COUNT)
            statistics.append(self.add_weight(f"{scope}/{name}", values))
        return self.add_op(scope, "BatchNormalization", x, *statistics, epsilon=epsilon)

    def add_stem(self, x: str) -> str:
        variance = self.add_weight("/normalise/variance", np.full((3, 1, 1), 0.9))
        deviation = self.add_op("/normalise", "Sqrt", variance)
        x = self.add_op("/normalise", "Div", x, deviation)
        x = self.add_conv_norm("/stem", x, in_channels=3, stride=2)
        return self.add_op("/stem", "Relu", x)

    def add_residual_block(self, scope: str, x: str, second_epsilon: float) -> str:
        y = self.add_conv_norm(f"{scope}/first", x)
        y = self.add_op(f"{scope}/first", "Relu", y)
        y = self.add_conv_norm(f"{scope}/second", y, epsilon=second_epsilon)
        y = self.add_op(scope, "Add", x, y)
        return self.add_op(scope, "Relu", y)

    def add_head(self, x: str, output_name: str) -> None:
        for op_type in ("GlobalAveragePool", "Flatten", "Identity"):
            x = self.add_op("/head", op_type, x)
        self.add_op("/head", "Sigmoid", x)  # dead code, as training leaves it
        matrix = self.rng.standard_normal((_CHANNEL_COUNT, _CLASS_COUNT)) / 5
        x = self.add_op("/head", "Gemm", x, self.add_weight("/head/weight", matrix))
        self.add_op("/head", "Softmax", x)
        self.nodes[-1].output[0] = output_name


def cnn(broken: bool = False) -> onnx.ModelProto:
    """Build a residual image classifier, with the redundant ops that exporters leave.

    Args:
        broken: Give one batch norm TensorFlow's default epsilon, as a faulty conversion would.

    Returns:
        A model from "image" [batch, 3, 64, 64] to "scores" [batch, 10].
    """
    builder = _GraphBuilder()
    x = builder.add_stem("image")
    for index in range(_BLOCK_COUNT):
        epsilon = _TENSORFLOW_EPSILON if broken and index == 1 else _PYTORCH_EPSILON
        x = builder.add_residual_block(f"/block.{index}", x, epsilon)
    builder.add_head(x, "scores")
    float_type = onnx.TensorProto.FLOAT
    image_shape: list[int | str] = ["batch", 3, _IMAGE_SIZE, _IMAGE_SIZE]
    inputs = [helper.make_tensor_value_info("image", float_type, image_shape)]
    outputs = [helper.make_tensor_value_info("scores", float_type, ["batch", _CLASS_COUNT])]
    name = "broken cnn" if broken else "cnn"
    graph = helper.make_graph(builder.nodes, name, inputs, outputs, builder.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def image() -> np.ndarray:
    """Draw an input for `cnn`, [1, 3, 64, 64]: a red ring, a green square and blue stripes."""
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    ring = abs(np.hypot(x, y) - 0.6) < 0.12
    square = np.maximum(abs(x - 0.1), abs(y + 0.1)) < 0.3
    stripes = np.sin(9 * (x + y)) > 0.5
    return np.array([[ring, square, stripes]], np.float32)


def images(count: int = 8) -> list[np.ndarray]:
    """Return `count` shifted, recolored and noisy copies of `image()`, as calibration samples."""
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(count):
        shifts = rng.integers(-_MAX_SHIFT_PIXELS, _MAX_SHIFT_PIXELS + 1, 2)
        sample = np.roll(image(), tuple(shifts), (2, 3))
        sample = sample[:, rng.permutation(3)]
        noise = rng.normal(0, _NOISE_DEVIATION, sample.shape)
        samples.append((sample + noise).astype(np.float32))
    return samples


def torch_cnn() -> "torch.nn.Module":
    """Build a mobile network for the same images, in evaluation mode. It needs PyTorch."""
    torch = import_optional_dependency("torch", extra="torch")
    from graphlab.samples.mobile import MobileNet

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return MobileNet().eval()
