"""Small networks, their ONNX exports, and seeded faults to inject into the exports."""

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

Rng = np.random.Generator
# Modifies the node and returns True, or returns False if the fault does not apply to that node.
Injector = Callable[[onnx.GraphProto, onnx.NodeProto, Rng], bool]
# Returns the faulty weight, or None if the fault does not apply to that weight.
WeightMutation = Callable[[np.ndarray, Rng], np.ndarray | None]

HEAD_COUNT = 4
UNROLLED_STEP_COUNT = 3
ACTIVATIONS = ("Relu", "LeakyRelu", "Gelu", "HardSwish", "Sigmoid", "Erf")
# A constant that contains this value or a lower one is an attention mask.
MASK_THRESHOLD = -1e30
# A scalar of at most this magnitude is an epsilon, on which a change of 10% has no effect.
MAX_EPSILON = 1e-4


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class Attention(nn.Module):
    def __init__(self, width: int, is_fused: bool) -> None:
        super().__init__()
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(width, width)
        self.v = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.is_fused = is_fused

    def project_heads(self, projection: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        return projection(x).view(*x.shape[:2], HEAD_COUNT, -1).transpose(1, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query = self.project_heads(self.q, x)
        key = self.project_heads(self.k, x)
        value = self.project_heads(self.v, x)
        if self.is_fused:
            heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            scores = query @ key.transpose(2, 3) / query.shape[-1] ** 0.5
            heads = scores.softmax(-1) @ value
        return self.out(heads.transpose(1, 2).reshape(x.shape))


class RotaryAttention(nn.Module):
    """Causal attention as in Llama, with rotary positions and two query heads per key head."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.head_size = width // HEAD_COUNT
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, width // 2, bias=False)
        self.v = nn.Linear(width, width // 2, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        frequencies = 100 ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def project_heads(self, projection: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        return projection(x).view(*x.shape[:2], -1, self.head_size).transpose(1, 2)

    def rotate_heads(self, heads: torch.Tensor) -> torch.Tensor:
        first_half, second_half = heads.chunk(2, -1)
        return heads * self.cos + torch.cat([-second_half, first_half], -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query = self.rotate_heads(self.project_heads(self.q, x))
        key = self.rotate_heads(self.project_heads(self.k, x)).repeat_interleave(2, 1)
        value = self.project_heads(self.v, x).repeat_interleave(2, 1)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(heads.transpose(1, 2).reshape(x.shape))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


class GatedMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 2 * width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Recurrent(nn.Module):
    """Fused LSTM and GRU layers, then a cell that the export unrolls."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width // 2, 2, batch_first=True, bidirectional=True)
        self.norm = nn.LayerNorm(width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.cell = nn.LSTMCell(width, width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sequence, _ = self.lstm(x)
        sequence, _ = self.gru(self.norm(sequence))
        state = None
        for step in range(UNROLLED_STEP_COUNT):
            state = self.cell(sequence[:, -1 - step], state)
        return self.head(state[0])


def make_decoder() -> nn.Module:
    layers = []
    for _ in range(2):
        layers.append(Residual(RMSNorm(32), RotaryAttention(32, length=8)))
        layers.append(Residual(RMSNorm(32), GatedMLP(32)))
    return nn.Sequential(*layers, RMSNorm(32))


def make_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int = 3, **options: int
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, **options)
    return [conv, nn.BatchNorm2d(out_channels)]


def make_mobile_block() -> nn.Module:
    gate = Gate(
        nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 8, 1), nn.ReLU(), nn.Conv2d(8, 32, 1), nn.Sigmoid()
    )
    expansion = make_conv_norm(16, 32, 1)
    depthwise = make_conv_norm(32, 32, groups=32)
    projection = make_conv_norm(32, 16, 1)
    return Residual(*expansion, nn.SiLU(), *depthwise, nn.Hardswish(), gate, *projection)


def make_transformer(is_fused: bool) -> nn.Module:
    layers = []
    for _ in range(3):
        mlp = Residual(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        attention = Residual(nn.LayerNorm(32), Attention(32, is_fused))
        layers += [attention, mlp]
    return nn.Sequential(*layers, nn.LayerNorm(32))


def perturb_vectors(network: nn.Module) -> None:
    """Add noise to 1-D tensors: unlike a trained norm, a new one has only ones and zeros."""
    for name, tensor in network.state_dict().items():
        if tensor.ndim != 1:
            continue
        noise = torch.rand(tensor.shape) * 0.5
        if "var" not in name:
            noise -= 0.2
        tensor += noise


def generate_networks() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """Yield each network's name, module and example. The weights depend on construction order."""
    torch.manual_seed(0)
    basic_blocks = []
    for _ in range(4):
        block = Residual(*make_conv_norm(16, 16), nn.ReLU(), *make_conv_norm(16, 16))
        basic_blocks += [block, nn.ReLU()]
    head = [nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    image = torch.randn(1, 3, 32, 32)
    tokens = torch.randn(2, 8, 32)
    residual_stem = [*make_conv_norm(3, 16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    mobile_stem = [*make_conv_norm(3, 16, stride=2), nn.LeakyReLU(0.1)]
    mobile_blocks = [make_mobile_block() for _ in range(3)]
    cases = [
        ("residual CNN", nn.Sequential(*residual_stem, *basic_blocks, *head), image),
        ("mobile CNN", nn.Sequential(*mobile_stem, *mobile_blocks, *head), image),
        ("transformer", make_transformer(is_fused=False), tokens),
        ("fused attention", make_transformer(is_fused=True), tokens),
        ("rotary decoder", make_decoder(), tokens),
        ("recurrent", Recurrent(32), tokens),
    ]
    for name, network, example in cases:
        perturb_vectors(network)
        yield name, network.eval(), example


def export_network(network: nn.Module, example: torch.Tensor, dynamo: bool) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(network, (example,), verbose=False).model_proto
        buffer = io.BytesIO()
        torch.onnx.export(network, (example,), buffer, dynamo=False, opset_version=16)
        return onnx.load_from_string(buffer.getvalue())


def anonymize_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy without the names, metadata and shapes that could identify a tensor."""
    model = copy.deepcopy(model)
    graph = model.graph
    new_names = {"": ""}  # The empty name marks an omitted input.

    def anonymize_name(name: str) -> str:
        return new_names.setdefault(name, f"t{len(new_names)}")

    del graph.value_info[:]
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = anonymize_name(value.name)
        value.ClearField("metadata_props")
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
        node.input[:] = [anonymize_name(name) for name in node.input]
        node.output[:] = [anonymize_name(name) for name in node.output]
    return model


def inject_weight_fault(
    mutate_weight: WeightMutation, graph: onnx.GraphProto, node: onnx.NodeProto, rng: Rng
) -> bool:
    """Give `node` a mutated copy of a float constant. Other consumers keep the original."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for producer in graph.node:
        if producer.op_type == "Constant":
            constants[producer.output[0]] = producer.attribute[0].t
    for index in rng.permutation(len(node.input)):
        tensor = constants.get(node.input[index])
        if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT:
            continue
        weight = mutate_weight(numpy_helper.to_array(tensor).copy(), rng)
        if weight is None:
            continue
        name = f"{node.input[index]}_{node.name}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(weight, np.float32), name))
        node.input[index] = name
        return True
    return False


def inject_attribute_fault(
    name: str,
    mutate_value: Callable[[Any], Any],
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    rng: Rng,
) -> bool:
    for attribute in node.attribute:
        if attribute.name == name:
            value = mutate_value(helper.get_attribute_value(attribute))
            attribute.CopyFrom(helper.make_attribute(name, value))
            return True
    return False


def inject_op_type_fault(
    replacements: dict[str, str], graph: onnx.GraphProto, node: onnx.NodeProto, rng: Rng
) -> bool:
    if node.op_type not in replacements:
        return False
    node.op_type = replacements[node.op_type]
    del node.attribute[:]
    return True


def swap_inputs(graph: onnx.GraphProto, node: onnx.NodeProto, rng: Rng) -> bool:
    if node.op_type not in ("Sub", "Div", "Concat") or len(node.input) != 2:
        return False
    node.input[:] = node.input[::-1]
    return True


def swap_halves(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    """In a recurrent layer this changes the order of the gates."""
    if weight.ndim > 1 and weight.shape[1] >= 8:
        return np.roll(weight, weight.shape[1] // 2, axis=1)
    return None


def scale_weight(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    if weight.size > 1 and weight.min() > MASK_THRESHOLD:
        return weight * 1.02
    return None


def transpose_weight(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    if weight.ndim > 1 and weight.shape[0] == weight.shape[1]:
        return weight.swapaxes(0, 1)
    return None


def offset_channel(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    if weight.size < 8:
        return None
    weight[rng.integers(len(weight))] += 0.1
    return weight


def swap_channels(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    if weight.ndim > 1 and len(weight) > 2:
        return weight[[1, 0, *range(2, len(weight))]]
    return None


def zero_bias(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    if weight.ndim == 1 and weight.size > 1:
        return 0 * weight
    return None


def scale_scalar(weight: np.ndarray, rng: Rng) -> np.ndarray | None:
    # 2 is the exponent of a variance, where a fractional value would give NaN.
    if weight.size != 1 or weight == 2:
        return None
    if abs(weight) > MAX_EPSILON:
        return weight * 1.1
    return weight * 100


def move_padding_to_end(pads: list[int]) -> list[int]:
    return [0, 0, pads[0] + pads[2], pads[1] + pads[3]]


INJECTORS: dict[str, Injector] = {
    "weight scaled": partial(inject_weight_fault, scale_weight),
    "weight transposed": partial(inject_weight_fault, transpose_weight),
    "one channel": partial(inject_weight_fault, offset_channel),
    "channels swapped": partial(inject_weight_fault, swap_channels),
    "halves swapped": partial(inject_weight_fault, swap_halves),
    "inputs swapped": swap_inputs,
    "bias dropped": partial(inject_weight_fault, zero_bias),
    "constant": partial(inject_weight_fault, scale_scalar),
    "epsilon": partial(inject_attribute_fault, "epsilon", lambda epsilon: epsilon * 100),
    "padding moved": partial(inject_attribute_fault, "pads", move_padding_to_end),
    "padding counted": partial(inject_attribute_fault, "count_include_pad", lambda flag: 1 - flag),
    "axis": partial(inject_attribute_fault, "axis", lambda axis: -2),
    "slope": partial(inject_attribute_fault, "alpha", lambda alpha: alpha * 2),
    "another activation": partial(inject_op_type_fault, dict.fromkeys(ACTIVATIONS, "Tanh")),
    "activation dropped": partial(
        inject_op_type_fault, dict.fromkeys((*ACTIVATIONS, "Softmax"), "Identity")
    ),
    "another operator": partial(inject_op_type_fault, {"Add": "Sub", "Mul": "Add", "Div": "Mul"}),
}


def inject_fault(model: onnx.ModelProto, rng: Rng) -> tuple[onnx.ModelProto, str, str]:
    """Return a copy of `model` with one more fault, the fault type, and the faulty node's name."""
    model = copy.deepcopy(model)
    while True:
        fault_type = str(rng.choice(list(INJECTORS)))
        for index in rng.permutation(len(model.graph.node)):
            node = model.graph.node[index]
            if INJECTORS[fault_type](model.graph, node, rng):
                return model, fault_type, node.name
