"""FLOPs, bytes and parameter counts, which must not depend on the dialect."""

import functools
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from ncnn_models import convert_with_pnnx
from torch import nn
from torch.jit import _trace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import graphlab as gl
from graphlab.model import costs
from graphlab.model.traits import Category
from tests.support.builders import make_random_array, parse_model

PRODUCT_CATEGORIES = (
    Category.CONVOLUTION,
    Category.MATRIX_PRODUCT,
    Category.ATTENTION,
    Category.RECURRENT,
)


class SequenceLayer(nn.Module):
    """A recurrent or attention layer, with only its first output."""

    def __init__(self, layer, operand_count=1):
        super().__init__()
        self.layer = layer
        self.operand_count = operand_count

    def forward(self, x):
        return self.layer(*[x] * self.operand_count)[0]


def build_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 6, 3, groups=6, bias=False),
        nn.Hardswish(),
        nn.ConvTranspose2d(6, 4, 3, stride=2, groups=2),
        nn.SiLU(),
        nn.AvgPool2d(3, 2),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 5, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(5, 7),
        nn.Softmax(1),
    )


NETWORKS = {
    "cnn": (build_cnn, (1, 3, 16, 16)),
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12), nn.Linear(12, 4)), (5, 8)),
    "lstm": (lambda: SequenceLayer(nn.LSTM(8, 6, bidirectional=True)), (5, 1, 8)),
    "gru": (lambda: SequenceLayer(nn.GRU(8, 6)), (5, 1, 8)),
    "attention": (
        lambda: SequenceLayer(nn.MultiheadAttention(8, 2, batch_first=True), 3),
        (1, 5, 8),
    ),
}


def build_network(name):
    """Return a module and its input. Its weights are random, so that no exporter merges them."""
    build_module, shape = NETWORKS[name]
    torch.manual_seed(0)
    module = build_module().eval()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return module, torch.randn(shape)


@pytest.fixture(scope="module")
def load_network(tmp_path_factory):
    """A function that loads a network in a dialect. It converts each network only once."""

    @functools.cache
    def convert_network(name):
        module, x = build_network(name)
        path = tmp_path_factory.mktemp(name) / "net.pt"
        with warnings.catch_warnings(action="ignore"):
            _trace.trace(module, x, check_trace=False).save(path)
        return convert_with_pnnx(path, tuple(x.shape))

    @functools.cache
    def load(name, dialect):
        module, x = build_network(name)
        match dialect:
            case "module":
                return gl.load(module, x)
            case "pt2":
                path = tmp_path_factory.mktemp(name) / "net.pt2"
                load(name, "module").save(path)
                return gl.load(path)
            case "onnx":
                return gl.convert(load(name, "module"), "onnx").model
            case "pnnx":
                return gl.load(convert_network(name).with_name("net.pnnx.param"))
            case "ncnn from pnnx":
                blob = x.squeeze(x.shape.index(1)) if 1 in x.shape else x
                return gl.load(convert_network(name), blob.numpy())
            case _:
                return gl.convert(load(name, "onnx"), dialect, inputs=x.numpy()).model

    return load


def count_flops_by_category(model):
    counts = Counter()
    for node in model.graph:
        counts[model.dialect.get_traits(node).category] += costs.count_flops(model, node)
    return counts


def count_product_flops(model):
    """Return the FLOPs that PyTorch's counter covers, which exclude fused activations."""
    flop_count = 0
    for node in model.graph:
        traits = model.dialect.get_traits(node)
        if traits.category in PRODUCT_CATEGORIES:
            fused_count = len(traits.fused_functions) * model.types[node.outputs[0]].size
            flop_count += costs.count_flops(model, node) - fused_count
    return flop_count


def count_model_parameters(model):
    return sum(costs.count_parameters(model).values())


def count_pytorch_flops(module, x):
    # The counter has no formula for the fused CPU kernels.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        module(x)
    return counter.get_total_flops()


def count_pytorch_parameters(module):
    statistics = [tensor for name, tensor in module.named_buffers() if "running_" in name]
    return sum(tensor.numel() for tensor in [*module.parameters(), *statistics])


DIALECTS = ["module", "pt2", "onnx", "pnnx", "ncnn from pnnx", "ncnn", "c"]
CASES = [
    (name, dialect)
    for name in NETWORKS
    for dialect in DIALECTS
    if not (dialect == "c" and name in ("lstm", "gru"))  # C has no recurrent kernels
]
PARAMETER_COUNT_CHANGES = {
    ("cnn", "ncnn"): 6,  # the ONNX exporter computes a zero bias for the depthwise convolution
    ("cnn", "c"): -2 * 4,  # the batch norm's four vectors fold into two
}


@pytest.mark.parametrize(("name", "dialect"), CASES)
def test_product_flops_match_pytorch(load_network, name, dialect):
    expected = count_pytorch_flops(*build_network(name))
    assert count_product_flops(load_network(name, dialect)) == expected


@pytest.mark.parametrize(("name", "dialect"), CASES)
def test_parameter_count_matches_pytorch(load_network, name, dialect):
    expected = count_pytorch_parameters(build_network(name)[0])
    expected += PARAMETER_COUNT_CHANGES.get((name, dialect), 0)
    assert count_model_parameters(load_network(name, dialect)) == expected


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["cnn", "mlp"])
def test_total_flops_are_the_same_in_every_dialect(load_network, name, dialect):
    expected = count_flops_by_category(load_network(name, "module"))
    assert count_flops_by_category(load_network(name, dialect)).total() == expected.total()


@pytest.mark.parametrize("dialect", ["pt2", "pnnx"])
def test_categories_are_the_same_in_dialects_without_fusion(load_network, dialect):
    expected = count_flops_by_category(load_network("cnn", "module"))
    assert count_flops_by_category(load_network("cnn", dialect)) == expected


def test_paddle_sample_has_the_costs_of_its_pytorch_form(tmp_path):
    x = make_random_array(1, 3, 16, 16)
    paddle_model = gl.load(gl.samples.paddle_detector(tmp_path), x)
    torch_model = gl.convert(paddle_model, "torch").model
    paddle_flops = count_flops_by_category(paddle_model)
    torch_flops = count_flops_by_category(torch_model)
    for category in (Category.CONVOLUTION, Category.NORMALIZATION, Category.POOLING):
        assert paddle_flops[category] == torch_flops[category] > 0
    assert count_model_parameters(paddle_model) == count_model_parameters(torch_model) > 0


def test_tied_pytorch_weights_count_once(tmp_path):
    module = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)).eval()
    module[1].weight = module[0].weight
    model = gl.load(module, torch.tensor([[1, 2]]))
    model.save(tmp_path / "net.pt2")
    for loaded_model in (model, gl.load(tmp_path / "net.pt2")):
        assert list(costs.count_parameters(loaded_model).values()) == [40, 0]


def count_parameters_by_name(text, **weights):
    counts = costs.count_parameters(gl.load(parse_model(text, **weights)))
    return {node.name: count for node, count in counts.items() if count}


def test_settings_masks_scalars_and_unread_tensors_are_not_parameters():
    text = """(float[1, 1, 2, 2] x) => (float[4, 4] y) {
        scales = Identity(stored_scales)
        resized = Resize(x, , scales)
        clipped = Clip(resized, bound)
        rows = Reshape(clipped, shape)
        scaled = Mul(rows, scalar)
        picked = Gather(scaled, indices)
        scores = MatMul(picked, weight)
        masked = Add(scores, mask)
        y = Softmax(masked) }"""
    weights = {
        "stored_scales": np.float32([1, 1, 2, 2]),
        "bound": np.float32([0]),
        "shape": [4, 4],
        "scalar": np.float32(2),
        "indices": [3, 2, 1, 0],
        "weight": make_random_array(4, 4),
        "mask": np.triu(np.full((4, 4), -np.inf, np.float32), 1),
        "unread": make_random_array(3),
    }
    assert count_parameters_by_name(text, **weights) == {"scores_op": 16}
    stored_count = sum(np.size(array) for array in weights.values())
    model = gl.load(parse_model(text, **weights))
    assert costs.count_stored_elements(model) == stored_count


def test_weights_of_subgraphs_and_functions_are_charged_once_to_their_op():
    text = """(float[2] x, bool flag) => (float[2] y) {
        first = local.Shift(x)
        second = local.Shift(first)
        branch = If(flag) <
            then_branch = one () => (float[2] a) { a = Mul(second, shared) },
            else_branch = two () => (float[2] b) <float[1] own = {2}> { b = Mul(second, own) }>
        y = Add(branch, shared)
    }
    <domain: "local", opset_import: ["": 18]> Shift (x) => (y) {
        offset = Constant<value_floats = [1.0, 2.0]>()
        y = Add(x, offset)
    }"""
    assert count_parameters_by_name(text, shared=make_random_array(2)) == {
        "first_op": 2,
        "branch_op": 3,
    }


def test_quantized_weights_count_without_their_scales_and_packing():
    text = """(float[1, 32] x) => (float[1, 3] y) {
        weight = DequantizeLinear(integers, scales, zero_points)
        bias = DequantizeLinear<axis = 0>(bias_integers, scales)
        hidden = Gemm(x, weight, bias)
        y = com.microsoft.MatMulNBits<K = 16, N = 3, bits = 4, block_size = 16>(
            hidden, packed, block_scales) }"""
    counts = count_parameters_by_name(
        text,
        integers=np.ones((32, 16), np.int8),
        bias_integers=np.ones(16, np.int32),
        scales=np.ones(16, np.float32),
        zero_points=np.zeros(16, np.int8),
        packed=np.ones((3, 1, 8), np.uint8),
        block_scales=np.ones(3, np.float32),
    )
    assert counts == {"weight_op": 32 * 16, "bias_op": 16, "y_op": 16 * 3}


def test_bytes_depend_on_the_memory_access_and_need_static_shapes():
    text = """(float[4, 8] x, float[n] dynamic) => (float[2, 8] y, float[n] z) {
        view = Identity(x)  activation = Relu(view)  y = Gather(activation, indices)
        z = Relu(dynamic) }"""
    model = gl.load(parse_model(text, indices=[0, 1]))
    assert [costs.count_bytes(model, node) for node in model.graph] == [0, 256, 128, None]
    assert [costs.count_flops(model, node) for node in model.graph] == [0, 32, 0, None]
