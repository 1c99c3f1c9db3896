"""Conversions to ONNX, judged by ONNX Runtime on the saved file with other inputs."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.nn.utils import rnn

import graphlab as gl
from graphlab.errors import UnsupportedConversionError
from graphlab.formats.torch.user_decompositions import USER_DECOMPOSITIONS


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class PackedEncoder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, states = self.layer(packed)
        return rnn.pad_packed_sequence(output, batch_first=True, padding_value=-1), states


@torch.library.custom_op("graphlab_tests::shift_rows", mutates_args=())
def shift_rows(x: torch.Tensor, fill: float = 2.0) -> torch.Tensor:
    return torch.from_numpy(np.pad(x.numpy()[:-1], [(1, 0), (0, 0)], constant_values=fill))


shift_rows.register_fake(lambda x, fill=2.0: torch.empty_like(x))


@pytest.fixture(autouse=True)
def reset_global_state():
    torch.manual_seed(0)
    yield
    USER_DECOMPOSITIONS.clear()


@pytest.fixture
def open_converted(tmp_path):
    def convert_and_open(model):
        gl.convert(model, "onnx", verify=False).model.save(tmp_path / "m.onnx")
        return onnxruntime.InferenceSession(tmp_path / "m.onnx")

    return convert_and_open


def flatten_tensors(tree):
    if isinstance(tree, torch.Tensor):
        return [torch.view_as_real(tree) if tree.is_complex() else tree]
    return [tensor for item in tree for tensor in flatten_tensors(item)]


def assert_session_matches(session, module, *inputs):
    pairs = zip(session.get_inputs(), inputs, strict=True)
    outputs = session.run(None, {declared.name: tensor.numpy() for declared, tensor in pairs})
    for index, pair in enumerate(zip(outputs, flatten_tensors(module(*inputs)), strict=True)):
        actual, expected = pair
        np.testing.assert_allclose(
            actual, expected.detach().numpy(), 1e-4, 1e-4, err_msg=f"output {index}", strict=True
        )


def apply_pooling_variants(x):
    return (
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2),
        functional.adaptive_avg_pool2d(x, (3, 4)),
        functional.adaptive_max_pool2d(x, (4, 3), return_indices=True),
        functional.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True),
    )


def apply_layer_variants(x):
    is_visible = x[..., :1] > 0  # the other rows are fully masked
    return (
        functional.scaled_dot_product_attention(x, x, x, is_visible),
        functional.scaled_dot_product_attention(x[0], x[0], x[1], is_causal=True),
        functional.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
        functional.embedding_bag(x[0].argmin(0), x[1, 0], mode="mean", padding_idx=1),
        functional.conv3d(x[None], x[None, :, :2, :2, :2]),
        torch.linalg.inv(x[..., :3, :3] + 4 * torch.eye(3).flip(0)),
    )


def apply_reduction_variants(x):
    index = (x[:1] > 0).long()
    return (
        x.scatter_reduce(1, index, x * 2, "mean", include_self=False),
        x.cumprod(-1).squeeze(0),
        x[..., index[0, 0, 0].int()],
        x.cummax(2),
        x.median(-1),
        torch.linalg.vector_norm(x, keepdim=True),
        (x > 0).max(1),
    )


def apply_elementwise_variants(x):
    integers = (x * 1000).long() * 100_003
    return (
        integers.div(-7, rounding_mode="floor"),
        integers.div(7, rounding_mode="trunc"),
        integers.relu().floor(),
        functional.logsigmoid(x * 100),
        torch.logaddexp(x * 100, x.flip(0) * 100),
        torch.atan2(x, x.flip(0).relu()),
        torch.where(x > 0, x > 1, x < -1),
    )


def apply_edge_case_variants(x):
    with_nan = x.masked_fill(x > 1, math.nan)
    hidden_rows = x[..., :1].masked_fill(x[..., :1] > 0, -math.inf)
    return (
        functional.scaled_dot_product_attention(x, x, x, hidden_rows),
        functional.interpolate(x, scale_factor=(1.05, 2.05)),
        x.mT[1:].as_strided((2, 3), (1, 2)),
        with_nan.max(-1),
        with_nan.sign(),
        torch.special.log_ndtr(x * 5),
        (x * 9).long() % 0.7,
        (x * 9).long().mean(-1, dtype=torch.float32),
        (x > 0)[:, :0].any(1),
    )


def apply_signal_variants(x):
    window = torch.hamming_window(16, periodic=False)
    spectrum = torch.stft(x.flatten(1), 16, 4, window=window, return_complex=True)
    filtered = spectrum * torch.exp(1j * spectrum.abs())[:, :1]
    return torch.einsum("bft,bgt->bfg", filtered / 50, filtered / 50), torch.istft(
        filtered, 16, 4, window=window
    )


@pytest.mark.parametrize(
    "function",
    [
        apply_pooling_variants,
        apply_layer_variants,
        apply_reduction_variants,
        apply_elementwise_variants,
        apply_edge_case_variants,
        apply_signal_variants,
    ],
)
def test_decompositions_match_eager_mode(function, open_converted):
    module = FunctionModule(function)
    session = open_converted(gl.load(module, torch.randn(2, 3, 7, 10)))
    assert_session_matches(session, module, torch.randn(2, 3, 7, 10))


def test_dim_names_reach_the_file(open_converted):
    module = FunctionModule(lambda x: torch.cat([x, x], 1))
    dims = ({0: Dim("batch"), 1: 2 * Dim("half")},)
    session = open_converted(gl.load(module, torch.randn(3, 6), dynamic_shapes=dims))
    assert session.get_inputs()[0].shape == ["batch", "2*half"]
    assert session.get_outputs()[0].shape == ["batch", "4*half"]


def test_sizes_are_rounded_at_run_time(open_converted):
    def pad_signal(x):
        fraction = x.shape[1] / 3
        return functional.pad(x, [math.floor(fraction), math.ceil(fraction) + round(fraction)])

    module = FunctionModule(pad_signal)
    model = gl.load(module, torch.randn(2, 4), dynamic_shapes=({1: Dim.AUTO},))
    x = torch.randn(2, 11)
    np.testing.assert_array_equal(*gl.run(model, x).values(), module(x))
    assert_session_matches(open_converted(model), module, x)


def test_size_arithmetic_follows_python(open_converted):
    def pad_signal(x):
        padded = functional.pad(x, [-(-x.shape[0] // 7), math.floor(x.shape[0] * 0.7)])
        return padded, functional.interpolate(x[None, None], scale_factor=0.7, mode="linear")

    module = FunctionModule(pad_signal)
    model = gl.load(module, torch.randn(20), dynamic_shapes=({0: Dim.AUTO},))
    assert_session_matches(open_converted(model), module, torch.randn(90))


def test_guards_make_a_dimension_static_or_become_a_note():
    module = FunctionModule(lambda x: x[: int(x.shape[0] * 0.7)] + (2 if x.shape[1] % 2 else 1))
    model = gl.load(module, torch.randn(20, 4), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    with pytest.raises(gl.GraphlabError, match="== 14"):
        gl.run(model, torch.randn(90, 4))
    converted = gl.convert(model, "onnx", verify=False).model
    row_count, column_count = converted.graph.inputs[0].shape
    assert row_count == 20
    assert f"{column_count} % 2 == 0" in converted.notes[0]


def test_program_with_effect_tokens_runs_and_converts(open_converted):
    module = FunctionModule(torch.linalg.inv)
    program = torch.export.export(module, (torch.eye(3),)).run_decompositions()
    x = torch.randn(3, 3)
    np.testing.assert_array_equal(*gl.run(program, x).values(), module(x))
    with pytest.raises(gl.GraphlabError, match="singular"):
        gl.run(program, torch.zeros(3, 3))
    assert_session_matches(open_converted(program), module, x)


@pytest.mark.parametrize(
    "layer_class", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.extended), nn.RNN]
)
def test_sequence_length_stays_dynamic(layer_class, open_converted):
    layer = layer_class(4, 3, num_layers=2, batch_first=True, bidirectional=True).eval()
    model = gl.load(layer, torch.randn(2, 5, 4), dynamic_shapes=({1: Dim("length")},))
    assert_session_matches(open_converted(model), layer, torch.randn(2, 9, 4))


@pytest.mark.parametrize("layer_class", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.extended)])
def test_packed_sequence_takes_other_lengths(layer_class, open_converted):
    module = PackedEncoder(layer_class(4, 3, num_layers=2, bidirectional=True)).eval()
    example = (torch.randn(3, 5, 4), torch.tensor([5, 2, 4]))
    dims = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    model = gl.load(module, example, dynamic_shapes=dims)
    probe = (torch.randn(4, 8, 4), torch.tensor([1, 6, 3, 6]))
    padded, *_ = gl.run(model, probe).values()
    np.testing.assert_allclose(padded, module(*probe)[0][0].detach(), atol=1e-6)
    assert_session_matches(open_converted(model), module, *probe)


@pytest.mark.extended
def test_projected_lstm_is_unrolled(open_converted):
    layer = nn.LSTM(4, 5, proj_size=3).eval()
    session = open_converted(gl.load(layer, torch.randn(3, 2, 4)))
    assert_session_matches(session, layer, torch.randn(3, 2, 4))


def test_custom_op_converts_with_a_user_decomposition(open_converted):
    module = FunctionModule(lambda x: shift_rows(x))
    model = gl.load(module, torch.randn(3, 4))
    with pytest.raises(UnsupportedConversionError, match="torch_decomposition") as caught:
        gl.convert(model, "onnx")
    assert list(caught.value.op_names) == ["shift_rows"]

    @gl.torch_decomposition(shift_rows)
    def decompose_in_place(x, fill):
        result = torch.full_like(x, fill)
        result[1:] = x[:-1]
        return result

    assert_session_matches(open_converted(model), module, torch.randn(3, 4))


def test_wrong_user_decomposition_fails_verification():
    gl.torch_decomposition("graphlab_tests::shift_rows")(lambda x, fill: x + fill)
    with pytest.raises(gl.GraphlabError, match="changes the result"):
        gl.convert(FunctionModule(lambda x: shift_rows(x)), "onnx", inputs=torch.randn(3, 4))


@pytest.mark.parametrize("op", ["shift_rows", torch.relu])
def test_decomposition_requires_an_op(op):
    with pytest.raises(gl.GraphlabError, match="not a PyTorch op"):
        gl.torch_decomposition(op)


def test_branch_on_a_data_dependent_size_keeps_the_size_dynamic(open_converted):
    def double_positives(x):
        positives = x[x > 0]
        return x if positives.numel() == 0 else positives * 2

    module = FunctionModule(double_positives)
    model = gl.load(module, torch.tensor([1.0, 2, -1, -2]))
    assert_session_matches(open_converted(model), module, torch.tensor([1.0, -2, 3, 4]))
    with pytest.raises(gl.GraphlabError, match="another path"):
        gl.run(model, -torch.ones(4))


def test_length_of_a_data_dependent_tensor_stays_dynamic(open_converted):
    def number_positives(x):
        positives = x[x > 0]
        return x if positives.numel() == 0 else positives + torch.arange(len(positives))

    module = FunctionModule(number_positives)
    model = gl.load(module, torch.tensor([1.0, 2, -1, -2]))
    assert "len" not in globals()
    assert_session_matches(open_converted(model), module, torch.tensor([1.0, -2, 3, 4]))


def test_loop_over_a_data_dependent_tensor_becomes_a_note():
    module = FunctionModule(lambda x: sum(x[x > 0].unbind()))
    converted = gl.convert(module, "onnx", inputs=torch.tensor([1.0, 2, -1]), verify=False).model
    assert "assumes the example's sizes" in converted.notes[-1]
