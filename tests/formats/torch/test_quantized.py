"""PyTorch's quantized models, on each engine."""

import copy
import functools
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

import graphlab as gl
from graphlab.formats.torch.quantized import use_quantized_engine
from tests.support.builders import expect_graphlab_error
from tests.support.torch_models import freeze_module, trace_module

IMAGES = torch.randn(8, 1, 3, 24, 24, generator=torch.Generator().manual_seed(0))


class ImageClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.pointwise = nn.Conv2d(16, 16, 1)
        self.head = nn.Linear(32, 10)
        self.stem[1].running_var.uniform_(0.2, 2)

    def forward(self, x):
        x = self.stem(x)
        x = torch.relu(x + self.pointwise(F.hardswish(self.depthwise(x))))
        x = torch.cat([F.max_pool2d(x, 3, 2, ceil_mode=True), torch.sin(F.avg_pool2d(x, 2))], 1)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class StubbedNetwork(nn.Sequential):
    """Has the stubs that eager mode quantization needs."""

    def __init__(self):
        super().__init__(
            quantization.QuantStub(),
            nn.Conv2d(3, 8, 3),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(8, 4, 2),
            nn.Flatten(),
            nn.ReLU6(),  # after Flatten: its quantized kernel is wrong on a channels-last input
            quantization.DeQuantStub(),
        )


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.lstm = nn.LSTM(16, 12)
        self.head = nn.Linear(12, 5)

    def forward(self, token_ids):
        return self.head(self.lstm(self.embedding(token_ids))[0])


class QuantizationCase(NamedTuple):
    float_module: nn.Module
    quantized_module: nn.Module
    inputs: torch.Tensor


def quantize_with_fx(module, engine="qnnpack"):
    with use_quantized_engine(engine):
        qconfig_mapping = quantization.get_default_qconfig_mapping(engine)
        prepared = prepare_fx(copy.deepcopy(module), qconfig_mapping, (IMAGES[0],))
        for image in IMAGES:
            prepared(image)
        return convert_fx(prepared)


def build_fx_case():
    torch.manual_seed(1)
    module = ImageClassifier().eval()
    return QuantizationCase(module, quantize_with_fx(module), IMAGES[0])


def build_eager_case():
    torch.manual_seed(1)
    module = StubbedNetwork().eval()
    prepared = copy.deepcopy(module)
    prepared.qconfig = quantization.get_default_qconfig("qnnpack")
    with use_quantized_engine("qnnpack"):
        quantization.prepare(prepared, inplace=True)
        prepared(IMAGES[:, 0])
        return QuantizationCase(module, quantization.convert(prepared), IMAGES[0])


def build_dynamic_case():
    torch.manual_seed(1)
    module = TextClassifier().eval()
    qconfigs = {
        nn.LSTM: quantization.default_dynamic_qconfig,
        nn.Linear: quantization.default_dynamic_qconfig,
        nn.Embedding: quantization.float_qparams_weight_only_qconfig,
    }
    with use_quantized_engine("qnnpack"):
        quantized_module = quantization.quantize_dynamic(module, qconfigs)
    return QuantizationCase(module, quantized_module, torch.randint(20, (7, 2)))


def build_torchscript_case(is_frozen):
    case = build_fx_case()
    with use_quantized_engine("qnnpack"):
        script = trace_module(case.quantized_module, case.inputs)
        return case._replace(quantized_module=freeze_module(script) if is_frozen else script)


CASE_BUILDERS = {
    "fx": build_fx_case,
    "eager": build_eager_case,
    "dynamic": build_dynamic_case,
    "traced": functools.partial(build_torchscript_case, is_frozen=False),
    "frozen": functools.partial(build_torchscript_case, is_frozen=True),
}


@pytest.mark.parametrize("case_name", CASE_BUILDERS)
def test_stepping_on_qnnpack_is_bit_identical_and_has_no_faults(case_name, tmp_path):
    float_module, quantized_module, inputs = CASE_BUILDERS[case_name]()
    with use_quantized_engine("qnnpack"):
        expected = quantized_module(inputs).numpy()
    source = quantized_module
    if case_name in ("traced", "frozen"):
        source = tmp_path / "m.pt"
        quantized_module.save(source)
    default_engine = torch.backends.quantized.engine
    model = gl.load(source, inputs, trusted=True).on("torch", engine="qnnpack")
    for model_copy in (model, pickle.loads(pickle.dumps(model))):
        [actual] = gl.step(model_copy, budget=0).finish().outputs.values()
        np.testing.assert_array_equal(actual, expected)
    assert torch.backends.quantized.engine == default_engine != "qnnpack"
    gl.diff(model, float_module, inputs).assert_ok()


def run_first_layer(quantized_module, image, engine):
    scale = quantized_module.stem_0_input_scale_0
    zero_point = quantized_module.stem_0_input_zero_point_0
    with use_quantized_engine(engine):
        layer = copy.deepcopy(quantized_module).stem.get_submodule("0")  # a copy packs again
        return layer(torch.quantize_per_tensor(image, scale, zero_point, torch.quint8))


def test_each_engine_packs_the_weights_again():
    # fbgemm's configuration uses 7 bits, so that its 16-bit sums cannot saturate.
    quantized_module = quantize_with_fx(ImageClassifier().eval(), "fbgemm")
    model = gl.load(quantized_module, IMAGES[0])
    outputs_by_engine = {}
    for engine in ("qnnpack", "fbgemm"):
        expected = run_first_layer(quantized_module, IMAGES[0], engine)
        stepper = gl.step(model.on("torch", engine=engine)).finish()
        np.testing.assert_array_equal(stepper["conv2d_relu"], expected.int_repr())
        np.testing.assert_array_equal(stepper.real("conv2d_relu"), expected.dequantize())
        outputs_by_engine[engine] = stepper["conv2d_relu"]
    assert not np.array_equal(outputs_by_engine["qnnpack"], outputs_by_engine["fbgemm"])
    diff = gl.diff(model.on("torch", engine="qnnpack"), model.on("torch", engine="fbgemm"))
    assert diff.ok
    assert diff.table["rel_l2"].max() > 0
    with expect_graphlab_error("no engine 'qnpack'. Did you mean 'qnnpack'"):
        model.on("torch", engine="qnpack")


def test_the_views_show_quantization_params_and_export_is_rejected():
    model = gl.load(quantize_with_fx(ImageClassifier().eval(), "fbgemm"), IMAGES[0])
    assert model.tensors.loc["stem.0.weight", ["dtype", "axis"]].tolist() == ["int8", 0]
    [edge] = model.to_networkx()["conv2d_relu"]["max_pool2d"].values()
    assert edge["dtype"] == "uint8"
    assert edge["scale"] > 0
    assert edge["zero_point"] == 0
    with expect_graphlab_error("cannot be exported"):
        gl.convert(model, "onnx")


@pytest.mark.parametrize(
    ("attribute", "factor", "expected_cause"),
    [("scale", 0.2, "clips"), ("zero_point", 0, "zero point")],
)
def test_an_injected_fault_is_localized_to_its_layer(attribute, factor, expected_cause):
    float_module, quantized_module, inputs = build_fx_case()
    layer = quantized_module.depthwise
    setattr(layer, attribute, factor * getattr(layer, attribute))
    reference = torch.export.export(float_module, (inputs,))
    # The default engine's 16-bit sums saturate on a processor without VNNI.
    with use_quantized_engine("qnnpack"):
        [fault] = gl.diff(quantized_module, reference, inputs).faults
    assert fault.ops == ["conv2d"]
    assert expected_cause in fault.cause


def test_the_coverage_table_lists_the_ops_that_qnnpack_does_not_run():
    float_module, quantized_module, inputs = build_fx_case()
    report = gl.check(quantized_module, "qnnpack", inputs=inputs)
    backends = report.coverage["runs_on"]
    supported_ops = ["conv2d_relu", "max_pool2d", "hardswish", "add_relu", "avg_pool2d", "linear"]
    assert set(backends[supported_ops]) == {"qnnpack"}
    assert backends["max_pool2d_1"] == "other integer kernel"
    assert backends["sin"] == "float"
    fallback = report.findings[0]
    assert fallback.code == "float-fallback"
    assert "sin" in fallback.ops
    assert "ms" in fallback.message
    assert gl.check(float_module, "qnnpack", inputs=inputs).findings[0].ops == ["max_pool2d_1"]
