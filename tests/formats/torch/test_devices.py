"""A module stays on its device, and runs at the precision that the process has set."""

import copy

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab.formats.torch import precision
from graphlab.ui.tensor_panel import summarize_tensor
from graphlab.ui.tensor_view import compute_statistics
from graphlab.ui.workspace import Workspace
from tests.support.torch_helpers import assert_trees_close

WIDTH = 96
"""Each weight and activation then has more than `MAX_HOST_SIZE` elements."""

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA GPU")


def create_module(device):
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.LayerNorm(WIDTH)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WIDTH)).to(device).eval()


def create_inputs(device):
    """Feeds are host arrays, so they are small."""
    return torch.randint(WIDTH, (WIDTH,), device=device)


def create_embedded_module(device):
    return torch.nn.Sequential(torch.nn.Embedding(WIDTH, WIDTH), *create_module(device)).to(device)


def compute_rel_l2(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


@pytest.fixture
def enable_tf32(device, monkeypatch):
    """On a CPU without TF32 the results stay exact, but graphlab treats the setting alike."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if device.type == "cpu":
        monkeypatch.setattr(precision, "is_supported", lambda device, name: True)
    previous_name = backend.matmul.fp32_precision
    yield lambda: setattr(backend.matmul, "fp32_precision", "tf32")
    backend.matmul.fp32_precision = previous_name


def test_no_large_tensor_reaches_the_host_without_a_fault(device, host_copies):
    reference = create_embedded_module(device).eval()
    narrow_module = copy.deepcopy(reference).bfloat16()
    inputs = create_inputs(device)
    diff = gl.diff(narrow_module, reference, inputs, vary_inputs=False)
    assert not host_copies
    assert diff.status == "lossy"
    expected_error = compute_rel_l2(narrow_module(inputs), reference(inputs))
    assert diff.output_error == pytest.approx(expected_error)


def test_a_fault_is_localized_and_has_host_arrays(device):
    reference = create_embedded_module(device).eval()
    module = copy.deepcopy(reference)
    module[2] = torch.nn.SiLU().eval()
    inputs = create_inputs(device)
    diff = gl.diff(module, reference, inputs)
    [fault] = diff.faults
    assert fault.ops == ["silu"]
    assert type(fault.actual) is type(fault.expected) is np.ndarray
    assert diff.output_error == pytest.approx(compute_rel_l2(module(inputs), reference(inputs)))


def test_a_model_runs_steps_and_saves_from_its_device(device, tmp_path):
    module = create_embedded_module(device).eval()
    module[4].weight = module[0].weight
    inputs = create_inputs(device)
    expected = module(inputs).cpu()
    model = gl.load(module, inputs)
    module[1].weight.data.zero_()  # the model has a copy
    assert model.runtime.device.type == device.type
    [output] = gl.run(model).values()
    assert type(output) is type(gl.step(model).finish().real("gelu")) is np.ndarray
    assert_trees_close(output, expected)
    model.save(tmp_path / "model.pt2")
    saved_model = gl.load(tmp_path / "model.pt2", inputs)
    assert gl.diff(saved_model, model, vary_inputs=False).status == "match"


def test_a_metric_gets_host_arrays(device):
    output_types = set()

    def record_types(outputs, label):
        output_types.update(map(type, outputs.values()))
        return 1.0

    model = gl.load(create_embedded_module(device).eval(), create_inputs(device))
    samples = [create_inputs(device)]
    gl.diff(model, model, samples=samples, labels=[0], metric=record_types, vary_inputs=False)
    assert output_types == {np.ndarray}


def test_the_tensor_tab_reads_statistics_and_one_slice(device, host_copies):
    module = torch.nn.Conv2d(32, 32, 3).to(device)
    inputs = torch.randn(1, 32, 20, 20, device=device)
    analysis = Workspace(gl.load(module, inputs)).analysis
    host_copies.clear()  # the inputs
    weight_summary = summarize_tensor(analysis, "weight", {}, as_integers=False).result
    analysis.stepper.finish()
    summary = summarize_tensor(analysis, "conv2d", {}, as_integers=False).result
    assert not host_copies
    assert weight_summary["range"] == [module.weight.min().item(), module.weight.max().item()]
    expected = compute_statistics(analysis.stepper["conv2d"])
    assert summary["histogram"] == expected["histogram"]
    assert summary["statistics"] == expected["statistics"]


def test_autocast_applies_to_the_model_and_not_to_the_reference(device):
    module = create_module(device)
    inputs = torch.randn(WIDTH, WIDTH, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = module(inputs)
        model = gl.load(module, inputs)
        diff = gl.diff(module, module, inputs, vary_inputs=False)
    assert (diff.status, diff.ok) == ("lossy", True)
    assert diff.output_error == pytest.approx(compute_rel_l2(actual, module(inputs)))
    [output] = gl.run(model).values()
    assert_trees_close(output.astype(np.float32), actual.float().cpu())


def test_tf32_applies_to_the_products_of_the_model_alone(device, enable_tf32):
    reference = create_module(device)
    inputs = torch.randn(WIDTH, WIDTH, device=device)
    expected = reference(inputs)
    enable_tf32()
    model = gl.load(reference, inputs)
    epsilons = [model.runtime.get_op_epsilon(node) for node in model.graph]
    assert epsilons == [2**-10, 0, 0, 2**-10]
    assert "float32 matmul at tf32" in model.runtime.describe_precision()
    assert model.runtime.get_reference_model(model).runtime.machine_epsilon == 0
    expected_error = compute_rel_l2(reference(inputs), expected)
    for side in (model, reference):
        diff = gl.diff(side, side, inputs, vary_inputs=False)
        assert diff.status == ("lossy" if expected_error else "match")
        assert diff.output_error == pytest.approx(expected_error)


def test_tf32_does_not_hide_a_small_fault_in_another_op(device, enable_tf32):
    reference = create_module(device)
    module = copy.deepcopy(reference)
    module[1].approximate = "tanh"
    enable_tf32()
    diff = gl.diff(module, reference, torch.randn(WIDTH, WIDTH, device=device))
    assert [fault.ops for fault in diff.faults] == [["gelu"]]


@requires_cuda
def test_cuda_convolutions_are_lossy_by_default_and_convert_exactly():
    layers = [torch.nn.Conv2d(64, 64, 3), torch.nn.ReLU(), torch.nn.Conv2d(64, 64, 3)]
    module = torch.nn.Sequential(*layers).eval()
    inputs = torch.randn(4, 64, 32, 32)
    gpu_module = copy.deepcopy(module).cuda()
    diff = gl.diff(gpu_module, module, inputs)
    assert (diff.status, diff.ok) == ("lossy", True)
    model = gl.load(gpu_module, inputs)
    assert gl.diff(model.on("torch", tf32=False), module).status == "match"
    assert gl.diff(gl.convert(model, "onnx").model, gpu_module).status == "match"


@requires_cuda
def test_latency_comes_from_cuda_events():
    module = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Flatten(0)).cuda()
    profile = gl.profile(module, torch.randn(1024, 4096))
    assert "CUDA events" in profile.method
    assert profile.table.loc["linear", "share"] > 0.9
