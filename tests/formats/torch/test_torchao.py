"""torchao's outputs: pt2e programs, and modules whose weights are tensor subclasses."""

import contextlib
import copy
import io
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab.formats.torch.pickled_tensors import find_inner_tensors
from tests.support.builders import expect_graphlab_error
from tests.support.fuzzing import corrupt_bytes

quantization = pytest.importorskip("torchao.quantization", reason="torchao is not installed")
from torchao.quantization.pt2e import quantize_pt2e  # noqa: E402
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer  # noqa: E402

INPUTS = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0))
GRANULARITY = quantization.PerGroup(32)
CONFIGS = {
    "int8 weights": quantization.Int8WeightOnlyConfig(),
    "int8 dynamic": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": quantization.IntxWeightOnlyConfig(torch.int4, GRANULARITY),
    "int4 dynamic": quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, GRANULARITY),
    "float8 weights": quantization.Float8WeightOnlyConfig(),
}


def build_module():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32)
    ).eval()


def quantize_module(scheme, module=None):
    module = build_module() if module is None else copy.deepcopy(module)
    if scheme != "pt2e":
        quantization.quantize_(module, CONFIGS[scheme])
        return module
    quantizer = x86_inductor_quantizer.X86InductorQuantizer()
    quantizer.set_global(x86_inductor_quantizer.get_default_x86_inductor_quantization_config())
    prepared = quantize_pt2e.prepare_pt2e(
        torch.export.export(module, (INPUTS,)).module(), quantizer
    )
    prepared(INPUTS)
    return quantize_pt2e.convert_pt2e(prepared)


def save_archive(module, path):
    torch.export.save(torch.export.export(module, (INPUTS,)), path)
    return path


def run_model(source, inputs=INPUTS):
    (output,) = gl.run(source, inputs).values()
    return output


@pytest.mark.parametrize("scheme", ["pt2e", *CONFIGS])
def test_every_execution_path_equals_eager_mode(scheme, tmp_path):
    module = quantize_module(scheme)
    expected = module(INPUTS).detach().numpy()
    model = gl.load(save_archive(module, tmp_path / "m.pt2"), INPUTS)
    model.save(tmp_path / "resaved.pt2")
    for source in (module, model, tmp_path / "resaved.pt2"):
        np.testing.assert_array_equal(run_model(source), expected)
    np.testing.assert_array_equal(
        torch.export.load(tmp_path / "resaved.pt2").module()(INPUTS), expected
    )
    assert gl.diff(model, module, INPUTS).ok
    assert not gl.diff(model, build_module(), INPUTS).faults


@pytest.mark.parametrize("scheme", ["int8 weights", "int8 dynamic", "int4 weights"])
def test_a_wrong_scale_is_localized_to_its_weight(scheme):
    module = quantize_module(scheme)
    module[2].weight.scale.mul_(1.5)
    (fault,) = gl.diff(module, build_module(), INPUTS).faults
    assert "'2.weight.qdata' has a wrong scale" in fault.cause


@pytest.mark.parametrize("scheme", ["int8 weights", "int4 weights"])
def test_an_integer_weight_is_dequantized_with_its_scale(scheme):
    module = quantize_module(scheme)
    dequantized_weight = gl.step(module, INPUTS).finish().real("0.weight.qdata")
    np.testing.assert_allclose(
        dequantized_weight, module[0].weight.dequantize().detach(), rtol=1e-6
    )


@pytest.mark.parametrize("scheme", ["pt2e", "int4 dynamic"])
@pytest.mark.extended
def test_files_run_in_a_fresh_process(scheme, tmp_path):
    module = quantize_module(scheme)
    gl.load(save_archive(module, tmp_path / "m.pt2")).save(tmp_path / "m.py")
    np.savez(tmp_path / "data.npz", x=INPUTS, y=module(INPUTS).detach())
    setup = "import sys, numpy as np; data = np.load('data.npz')\n"
    programs = [
        """import graphlab as gl
model = gl.load("m.pt2")
assert "torch" not in sys.modules
(y,) = gl.run(model, data["x"]).values()""",
        """import m, torch
y = m.Model()(torch.tensor(data["x"]))""",
    ]
    for program in programs:
        code = f"{setup}{program}\nnp.testing.assert_array_equal(y, data['y'])"
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(x) if x.abs().sum() > 0 else x


def test_a_module_that_cannot_be_exported_is_recorded():
    module = quantize_module("int8 weights", Branching())
    model = gl.load(module, INPUTS)
    assert "linear.weight.qdata" in model.tensors.index
    np.testing.assert_array_equal(run_model(model), module(INPUTS).detach())


def test_an_opaque_subclass_needs_decompositions(tmp_path):
    module = torch.nn.Sequential(torch.nn.Embedding(10, 64))
    quantization.quantize_(
        module, CONFIGS["int8 weights"], lambda layer, _: isinstance(layer, torch.nn.Embedding)
    )
    indices = torch.tensor([[1, 7]])
    program = torch.export.export(module, (indices,))
    torch.export.save(program, tmp_path / "m.pt2")
    with expect_graphlab_error(r"'0.weight' is a tensor subclass.*run_decompositions"):
        gl.load(tmp_path / "m.pt2")
    torch.export.save(program.run_decompositions({}), tmp_path / "m.pt2")
    for source in (module, tmp_path / "m.pt2"):
        np.testing.assert_array_equal(run_model(source, indices), module(indices).detach())


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_pickled_weight_never_runs(tmp_path):
    module = quantize_module("int8 weights")
    expected = module(INPUTS).detach().numpy()
    marker_path = tmp_path / "ran"
    module[0].weight.payload = FileCreatingPayload(marker_path)
    original_path = save_archive(quantize_module("int8 weights"), tmp_path / "m.pt2")
    with zipfile.ZipFile(original_path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}

    def write_archive_with_weight(weight):
        buffer = io.BytesIO()
        torch.save(weight, buffer)
        assert str(marker_path).encode() in buffer.getvalue()
        with zipfile.ZipFile(tmp_path / "changed.pt2", "w") as archive:
            for name, data in (entries | {"m/data/weights/weight_0": buffer.getvalue()}).items():
                archive.writestr(name, data)
        return tmp_path / "changed.pt2"

    np.testing.assert_array_equal(run_model(write_archive_with_weight(module[0].weight)), expected)
    with expect_graphlab_error("keeps weight '0.weight' pickled"):
        gl.load(write_archive_with_weight(FileCreatingPayload(marker_path)))
    assert not marker_path.exists()


def test_a_corrupt_pickle_gives_tensors_or_a_value_error():
    buffer = io.BytesIO()
    torch.save(quantize_module("int8 dynamic")[0].weight, buffer)
    with zipfile.ZipFile(buffer) as archive:
        valid_pickle = archive.read("archive/data.pkl")
    assert find_inner_tensors(valid_pickle)["qdata"].sizes == [64, 64]
    generator = random.Random(0)
    parsed_count = 0
    for _ in range(3000):
        with contextlib.suppress(ValueError):
            if find_inner_tensors(corrupt_bytes(valid_pickle, generator)):
                parsed_count += 1
    assert 0 < parsed_count < 3000
    with pytest.raises(ValueError, match="not a tensor subclass"):
        find_inner_tensors(pickle.dumps({"a": 1}, 2))


@pytest.mark.parametrize("bias_std", [1e-4, 1e-3, 1e-2])
@pytest.mark.parametrize("scheme", ["int8 weights", "int8 dynamic"])
def test_a_bias_below_the_quantization_tolerance_is_no_fault(scheme, bias_std):
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(64, 64),
        torch.nn.LayerNorm(64),
        torch.nn.Linear(64, 64),
        torch.nn.Softmax(-1),
    ]
    reference = torch.nn.Sequential(*layers).eval()
    for layer in (reference[0], reference[2]):
        torch.nn.init.normal_(layer.bias, std=bias_std)
    diff = gl.diff(quantize_module(scheme, reference), reference, INPUTS)
    assert diff.status == "lossy"
    assert diff.faults == []


@pytest.mark.parametrize("layer_index", [0, 2])
def test_a_wrong_float8_scale_is_a_fault_of_its_layer(layer_index):
    module = quantize_module("float8 weights")
    module[layer_index].weight.scale.mul_(1.5)
    diff = gl.diff(module, build_module(), INPUTS)
    assert diff.status == "mismatch"
    (fault,) = diff.faults
    assert fault.reference == ("linear" if layer_index == 0 else "linear_1")


@pytest.mark.parametrize("attribute", ["qdata", "scale"])
@pytest.mark.parametrize("scheme", ["int8 weights", "int8 dynamic", "int4 weights"])
def test_a_zeroed_channel_is_a_fault_at_a_batch_of_one(scheme, attribute):
    module = quantize_module(scheme)
    getattr(module[0].weight, attribute)[7] = 0
    diff = gl.diff(module, build_module(), INPUTS[:1, 0], vary_inputs=False)
    assert diff.status == "mismatch"
    (fault,) = diff.faults
    assert "'0.weight.qdata' is zero in channel 7" in fault.cause
