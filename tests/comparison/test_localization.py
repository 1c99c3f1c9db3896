"""Faults that are close together, hidden by coarse weights, or repeated in a deep model."""

import copy

import numpy as np
import pytest
from onnx import helper, numpy_helper

import graphlab as gl
from graphlab.comparison.reference import DumpReference
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.comparison.weight_comparison import compare_weight
from graphlab.model.quantization_params import QuantizationParams
from tests.comparison.faulty_models import list_faulty_ops
from tests.support.builders import make_random_array, parse_model

WIDTH = 64
INPUT = make_random_array(16, WIDTH)
WEIGHTS = {
    name: make_random_array(WIDTH, WIDTH, seed=seed) / 8 for seed, name in enumerate("UVW", 1)
}


def build_model(body, **weights):
    text = f"(float[16, {WIDTH}] x) => (y) {{ {body} }}"
    return parse_model(text, **WEIGHTS | weights)


def rename_tensors(model):
    """Rename the inner tensors, so that only values and structure can pair them."""
    inner_names = {name for node in model.graph.node for name in node.output} - {"y"}
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"other_{name}" if name in inner_names else name for name in names]
    return model


def test_consecutive_faults_are_separate():
    body = "a = MatMul(x, U)  b = {}(a)  y = MatMul(b, V)"
    model = build_model(body.format("Tanh"), U=WEIGHTS["U"].T)
    diff = gl.diff(model, rename_tensors(build_model(body.format("Relu"))), INPUT)
    assert list_faulty_ops(diff) == [["a_op"], ["b_op"]]


def test_parallel_faults_before_a_fused_op_are_separate():
    projections = "q = MatMul(x, U)  k = MatMul(x, V)"
    reference = build_model(f'{projections}  y = Einsum<equation = "ik,jk->ij">(q, k)')
    body = f"{projections}  t = Transpose(k)  y = MatMul(q, t)"
    model = build_model(body, U=WEIGHTS["U"].T, V=WEIGHTS["V"] * 1.1)
    assert list_faulty_ops(gl.diff(model, rename_tensors(reference), INPUT)) == [["q_op"], ["k_op"]]


def test_scale_that_moves_between_layers_is_no_fault():
    body = "a = MatMul(x, U)  b = Relu(a)  y = MatMul(b, V)"
    model = build_model(body, U=WEIGHTS["U"] * 2, V=WEIGHTS["V"] / 2)
    assert gl.diff(model, rename_tensors(build_model(body)), INPUT, vary_inputs=False).ok


def test_missing_normalization_does_not_blame_the_skip_connection():
    body = "h = MatMul(x, U)  {}  a = MatMul({}, V)  r = Add(h, a)  y = MatMul(r, W)"
    reference = build_model(body.format("n = LpNormalization(h)", "n"))
    diff = gl.diff(build_model(body.format("", "h")), rename_tensors(reference), INPUT)
    assert list_faulty_ops(diff) == [["a_op"]]


def test_small_omission_before_two_consumers_is_one_fault():
    body = "h = MatMul(x, U)  c = {}  a = MatMul(c, V)  r = Add(c, a)  y = MatMul(r, W)"
    top = np.float32(np.sort(INPUT @ WEIGHTS["U"], axis=None)[-1] - 0.1)
    reference = rename_tensors(build_model(body.format("Min(h, top)"), top=top))
    diff = gl.diff(build_model(body.format("Identity(h)")), reference, INPUT)
    assert len(diff.faults) == 1
    assert "c_op" in diff.faults[0].ops


def test_zero_weight_is_blamed_and_not_the_next_layer():
    body = (
        "h = MatMul(x, U)  n = Tanh(h)  g = Mul(n, gain)  a = MatMul(g, V)  r = Add(h, a)  "
        "m = Tanh(r)  b = MatMul(m, W)  y = Add(r, b)"
    )
    gain = make_random_array(WIDTH)
    reference = rename_tensors(build_model(body, gain=gain))
    diff = gl.diff(build_model(body, gain=0 * gain), reference, INPUT)
    assert list_faulty_ops(diff) == [["g_op"]]


def test_wrong_last_op_is_found_against_unnamed_dumps():
    hidden = INPUT @ WEIGHTS["U"]
    dumps = {"0": INPUT, "1": hidden, "2": hidden @ WEIGHTS["V"]}
    model = build_model("a = MatMul(x, U)  y = MatMul(a, V)", V=WEIGHTS["V"].T)
    assert list_faulty_ops(gl.diff(model, dumps, INPUT)) == [["y_op"]]


def quantize_weight(model, name, scale_factors=1.0):
    """Round the weight `name` to 4 bits in blocks of 32, and multiply its scales."""
    blocks = WEIGHTS[name].reshape(-1, 32, WIDTH)
    scales = np.abs(blocks).max(axis=1) / 7
    integers = np.rint(blocks / scales[:, np.newaxis]).reshape(WIDTH, WIDTH)
    graph = model.graph
    graph.initializer.remove(next(item for item in graph.initializer if item.name == name))
    graph.initializer.append(numpy_helper.from_array(integers.astype(np.int8), f"{name}_q"))
    wrong_scales = np.float32(scales * scale_factors)
    graph.initializer.append(numpy_helper.from_array(wrong_scales, f"{name}_scales"))
    inputs = [f"{name}_q", f"{name}_scales"]
    graph.node.insert(
        0, helper.make_node("DequantizeLinear", inputs, [name], f"{name}_op", axis=0, block_size=32)
    )


@pytest.mark.parametrize(
    ("slope", "alpha", "scale_factors", "expected_op"),
    [
        (0.1, 1.0, 1.0, None),
        (0.15, 1.0, 1.0, "b_op"),
        (0.1, 1.08, 1.0, "c_op"),
        (0.1, 1.0, 1.06, "c_op"),
        (0.1, 1.0, np.where(np.arange(2 * WIDTH) % 9, 1, 1.5).reshape(2, WIDTH), "c_op"),
    ],
    ids=["correct", "float op", "quantized op", "all scales", "some scales"],
)
def test_faults_smaller_than_four_bit_rounding_are_found(slope, alpha, scale_factors, expected_op):
    body = (
        "a = MatMul(x, U)  b = LeakyRelu<alpha = {}>(a)  c = Gemm<alpha = {}>(b, V)  "
        "d = Tanh(c)  y = MatMul(d, W)"
    )
    model = build_model(body.format(slope, alpha))
    model.opset_import[0].version = 21
    model.ir_version = 10
    for name in WEIGHTS:
        quantize_weight(model, name, scale_factors if name == "V" else 1.0)
    diff = gl.diff(model, build_model(body.format(0.1, 1.0)), INPUT, vary_inputs=False)
    if expected_op is None:
        assert (diff.status, diff.faults) == ("lossy", [])
        return
    (fault,) = diff.faults
    assert fault.ops[-1] == expected_op
    assert ("wrong scale" in fault.cause) == np.any(scale_factors != 1)


@pytest.mark.parametrize(
    ("shape", "axes"), [((8, 4, 3, 3), (0, 2, 3, 1)), ((8, 1, 3, 3), (1, 2, 3, 0))]
)
def test_quantized_filter_is_paired_with_channels_last(shape, axes):
    weight = make_random_array(*shape)
    qparams = QuantizationParams(np.float32(0.05), np.float32(0))
    integers = qparams.quantize_array(weight.transpose(axes), np.dtype(np.int8))
    comparison = compare_weight(integers, qparams, DumpReference({"weight": weight}))
    assert comparison.cause is None
    assert np.array_equal(comparison.load_float_weight(integers.shape), weight.transpose(axes))


def test_ops_that_run_again_after_a_fault_do_not_grow_with_the_depth(monkeypatch):
    def build_chain(first_factor):
        body = " ".join(f"t{i + 1} = Mul(t{i}, w{i})" for i in range(layer_count))
        weights = {f"w{i}": 1 + make_random_array(8, seed=i) / 4 for i in range(layer_count)}
        weights["w0"] *= first_factor
        return parse_model(f"(float[8] t0) => (t{layer_count}) {{ {body} }}", **weights)

    layer_count = 300
    positions = []
    run_instruction = TensorMatcher._run_next_instruction

    def record_position(matcher):
        positions.append(matcher.cache.position)
        run_instruction(matcher)

    monkeypatch.setattr(TensorMatcher, "_run_next_instruction", record_position)
    diff = gl.diff(build_chain(-3), build_chain(1), vary_inputs=False)
    assert list_faulty_ops(diff) == [["t1_op"]]
    assert len(positions) < layer_count + 100


def test_additive_mask_is_no_fault_beside_a_wrong_softmax():
    """The reference's Boolean mask in place of the zeros shifts each row, which softmax ignores."""
    torch = pytest.importorskip("torch")

    class MaskedAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = torch.nn.Linear(16, 48)

        def forward(self, x):
            mask = (torch.arange(x.shape[2])[:, None] >= 0).expand(1, 1, -1, x.shape[2])
            query, key, value = self.projection(x).chunk(3, -1)
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)

    torch.manual_seed(0)
    module = MaskedAttention().eval()
    x = torch.randn(1, 2, 128, 16)
    model = torch.onnx.export(module, (x,), verbose=False).model_proto
    (softmax,) = [node for node in model.graph.node if node.op_type == "Softmax"]
    softmax.attribute[0].i = 2
    diff = gl.diff(model, gl.load(module, x), x.numpy(), vary_inputs=False)
    assert list_faulty_ops(diff) == [[softmax.name]]


def test_search_survives_edits_of_a_fused_recurrent_reference():
    """PyTorch's LSTM kernel crashes the process on weights that do not fit its options."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    reference = torch.nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True).eval()
    module = copy.deepcopy(reference)
    for weight in (module.weight_hh_l1, module.weight_ih_l1, module.bias_ih_l0):
        weight.data.normal_()
    x = torch.randn(2, 7, 32)
    model = gl.convert(gl.load(module, x), "onnx").model
    diff = gl.diff(model, gl.load(reference, x), x.numpy(), vary_inputs=False)
    assert diff.status == "mismatch"
    assert diff.faults
