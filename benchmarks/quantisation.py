"""The diff of quantised models: false positives, injected faults, and time.

The baseline for the time is ONNX Runtime's qdq_loss_debug.
"""

import random
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import zoo
from measurement import Row, measure_interleaved_ms
from ncnn_models import generate_text_image
from onnx import numpy_helper

import graphlab as gl

ModelSource = gl.Model | onnx.ModelProto | Path
Initializers = dict[str, onnx.TensorProto]


class FaultSpec(NamedTuple):
    # The quantisation parameter to corrupt: "scale", "zero point" or "axis".
    parameter: str
    # Text that the cause of the reported fault must contain.
    expected_cause: str
    # The candidate factors for a scale, or offsets for a zero point.
    amounts: tuple[float, ...] = ()
    # Otherwise the parameter belongs to an activation.
    targets_weight: bool = False
    # Only the producer gets the wrong value, so it disagrees with the consumers.
    is_producer_only: bool = False


FAULT_SPECS = {
    "clipping scale": FaultSpec("scale", "clip", (0.1, 0.25)),
    "zero point": FaultSpec("zero point", "zero point", (64, 100)),
    "producer scale": FaultSpec("scale", "scale", (0.5, 2), is_producer_only=True),
    "producer zero point": FaultSpec("zero point", "zero point", (64, 100), is_producer_only=True),
    "weight scale": FaultSpec("scale", "scale", (0.5, 2), targets_weight=True),
    "weight zero point": FaultSpec("zero point", "zero point", (8, 16), targets_weight=True),
    "weight axis": FaultSpec("axis", "axis", targets_weight=True),
}
# Input indices by op type. A scale follows its weight, and a zero point follows its scale.
OUTPUT_SCALE_INDICES = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearAdd": 6}
WEIGHT_INDICES = {"DequantizeLinear": 0, "QLinearConv": 3}
QUANTIZER_OPTIONS = [
    {},
    {"per_channel": False, "activations": "int8"},
    # With uint8 activations, this form saturates on some processors, so it would not be valid.
    {"form": "operator", "activations": "int8"},
]


class TrialResult(NamedTuple):
    """Whether the first fault in `diff` names the faulty op, and also its cause."""

    has_correct_op: bool
    has_correct_cause: bool
    faulty_op: str
    diff: gl.Diff


class QuantizationCase(NamedTuple):
    name: str
    source: ModelSource
    reference: ModelSource
    samples: list[np.ndarray]
    trials_per_fault_type: int


def generate_images(shape: tuple[int, ...], count: int = 4) -> list[np.ndarray]:
    """Return noise with the 1/f spectrum of a photograph."""
    rng = np.random.default_rng(0)
    height, width = shape[-2:]
    y, x = np.meshgrid(np.fft.fftfreq(height), np.fft.fftfreq(width), indexing="ij")
    attenuation = np.hypot(x, y) + 0.02  # The offset avoids a division by zero at frequency 0.
    images = []
    for _ in range(count):
        spectrum = np.fft.fft2(rng.standard_normal(shape)) / attenuation
        image = np.fft.ifft2(spectrum).real
        images.append((image / image.std()).astype(np.float32))
    return images


def quantize_model(
    source: ModelSource, samples: list[np.ndarray], **options: Any
) -> onnx.ModelProto:
    history = gl.rewrite(source, gl.passes.quantize(samples, **options), verify=False)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "m.onnx")
        history.model.save(path)
        return onnx.load(path)


def find_scale_index(
    node: onnx.NodeProto, spec: FaultSpec, initializers: Initializers
) -> int | None:
    """Return the input index of the scale that `spec` applies to, or None if `node` has none."""
    if not spec.targets_weight:
        return OUTPUT_SCALE_INDICES.get(node.op_type)
    weight_index = WEIGHT_INDICES.get(node.op_type)
    if weight_index is None:
        return None
    weight = initializers.get(node.input[weight_index])
    if weight is None or len(weight.dims) < 2:
        return None
    scale_index = weight_index + 1
    if spec.parameter == "axis":
        # The model remains loadable only if per-channel scales fit both axes.
        if node.op_type != "DequantizeLinear" or weight.dims[0] != weight.dims[1]:
            return None
        if not initializers[node.input[scale_index]].dims:
            return None
    return scale_index


def shift_zero_point(zero_point: np.ndarray, offset: int) -> np.ndarray:
    """Add `offset`, or subtract it if the sum would overflow."""
    widened = zero_point.astype(int)
    if widened.max() + offset <= np.iinfo(zero_point.dtype).max:
        return widened + offset
    return widened - offset


def inject_fault(
    valid_model: onnx.ModelProto, fault_type: str, rng: random.Random
) -> tuple[onnx.ModelProto, str] | None:
    """Return a copy with one fault and the faulty op's name, or None if no op can have it."""
    spec = FAULT_SPECS[fault_type]
    proto = onnx.ModelProto.FromString(valid_model.SerializeToString())
    initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
    candidates = []
    for node in proto.graph.node:
        scale_index = find_scale_index(node, spec, initializers)
        if scale_index is not None:
            candidates.append((node, scale_index))
    if not candidates:
        return None
    node, scale_index = rng.choice(candidates)

    if spec.parameter == "axis":
        axis = next(attribute for attribute in node.attribute if attribute.name == "axis")
        axis.i = 1 - axis.i
        return proto, node.name

    input_index = scale_index if spec.parameter == "scale" else scale_index + 1
    tensor = initializers[node.input[input_index]]
    valid_value = numpy_helper.to_array(tensor)
    amount = rng.choice(spec.amounts)
    if spec.parameter == "scale":
        faulty_value = valid_value * amount
    else:
        faulty_value = shift_zero_point(valid_value, amount)
    if spec.is_producer_only:
        node.input[input_index] += " injected"
        tensor = proto.graph.initializer.add()
    faulty_array = np.asarray(faulty_value, valid_value.dtype)
    tensor.CopyFrom(numpy_helper.from_array(faulty_array, node.input[input_index]))
    return proto, node.name


def run_fault_trials(
    valid_model: onnx.ModelProto,
    reference: ModelSource,
    x: np.ndarray,
    trial_count: int,
    seed: int = 0,
) -> dict[str, list[TrialResult]]:
    """Inject `trial_count` faults of each type, one at a time, and score the diff of each."""
    rng = random.Random(seed)
    results: dict[str, list[TrialResult]] = {}
    for fault_type, spec in FAULT_SPECS.items():
        for _ in range(trial_count):
            injection = inject_fault(valid_model, fault_type, rng)
            if injection is None:
                continue
            faulty_model, faulty_op = injection
            diff = gl.diff(faulty_model, reference, x)
            has_correct_op = bool(diff.faults) and faulty_op in diff.faults[0].ops
            has_correct_cause = has_correct_op and spec.expected_cause in diff.faults[0].cause
            result = TrialResult(has_correct_op, has_correct_cause, faulty_op, diff)
            results.setdefault(fault_type, []).append(result)
    return results


def run_qdq_loss_debug(
    float_path: Path, quantized_path: Path, feeds: dict[str, np.ndarray]
) -> None:
    from onnxruntime.quantization import qdq_loss_debug

    activations = []
    for path in (quantized_path, float_path):
        instrumented_path = path.with_suffix(".all.onnx")
        qdq_loss_debug.modify_model_output_intermediate_tensors(path, instrumented_path)
        collected = qdq_loss_debug.collect_activations(str(instrumented_path), iter([feeds]))
        activations.append(collected)
    activation_matches = qdq_loss_debug.create_activation_matching(*activations)
    qdq_loss_debug.compute_activation_error(activation_matches)
    weight_matches = qdq_loss_debug.create_weight_matching(str(float_path), str(quantized_path))
    qdq_loss_debug.compute_weight_error(weight_matches)


def generate_cases(directory: Path) -> Iterator[QuantizationCase]:
    import torch

    images = generate_images((1, 3, 64, 64))
    yield QuantizationCase("sample CNN", gl.samples.cnn(), gl.samples.cnn(), images, 8)

    classifier = zoo.MODELS["ocr-cls"]()
    images = [generate_text_image(48, 192), *generate_images((1, 3, 48, 192), count=3)]
    yield QuantizationCase("PP-OCR classifier", classifier, classifier, images, 4)

    images = generate_images((1, 3, 224, 224))
    archive_path = directory / "resnet50.pt2"
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(zoo.load_module("resnet50"), (torch.tensor(images[0]),))
        torch.export.save(program, archive_path)
    onnx_path = zoo.MODELS["resnet50"]()
    yield QuantizationCase("ResNet-50 against .pt2", onnx_path, archive_path, images, 2)


def score_valid_models(
    protos: list[onnx.ModelProto], reference: gl.Model, samples: list[np.ndarray]
) -> Row:
    false_positive_count = 0
    high_loss_count = 0
    for proto in protos:
        for x in samples:
            diff = gl.diff(proto, reference, x)
            if diff.status != "lossy":
                false_positive_count += 1
            elif not diff.ok:
                high_loss_count += 1
    return {
        "false alarms": f"{false_positive_count} of {len(protos) * len(samples)}",
        "loss over 0.1": high_loss_count,
    }


def score_faulty_models(
    protos: list[onnx.ModelProto], reference: gl.Model, x: np.ndarray, trial_count: int
) -> Row:
    trials = []
    for proto in protos:
        for results in run_fault_trials(proto, reference, x, trial_count, seed=1).values():
            trials += results
    localized_trials = [trial for trial in trials if trial.has_correct_op]
    return {
        "planted": len(trials),
        "right op": len(localized_trials),
        "right cause": sum(trial.has_correct_cause for trial in trials),
        "only that fault": sum(len(trial.diff.faults) == 1 for trial in localized_trials),
    }


def measure_diff_time(
    source: ModelSource, proto: onnx.ModelProto, x: np.ndarray, directory: Path
) -> Row:
    """Time both tools, including the loading of the two files."""
    float_path = directory / "float.onnx"
    quantized_path = directory / "int8.onnx"
    # qdq_loss_debug matches tensors by name, so it needs the simplified model that was quantised.
    gl.rewrite(source, verify=False).model.save(float_path)
    onnx.save(proto, quantized_path)
    feeds = {proto.graph.input[0].name: x}
    graphlab_ms, baseline_ms = measure_interleaved_ms(
        lambda: gl.diff(quantized_path, float_path, x).table,
        lambda: run_qdq_loss_debug(float_path, quantized_path, feeds),
        round_count=5,
    )
    speedup = baseline_ms / graphlab_ms
    return {"ms": graphlab_ms, "qdq_loss_debug ms": baseline_ms, "faster": speedup}


def measure_case(case: QuantizationCase, directory: Path) -> Row:
    reference = gl.load(case.reference)
    protos = [quantize_model(case.source, case.samples, **options) for options in QUANTIZER_OPTIONS]
    x = case.samples[0]
    row: Row = {"model": case.name}
    row |= score_valid_models(protos, reference, case.samples)
    row |= score_faulty_models(protos, reference, x, case.trials_per_fault_type)
    row |= measure_diff_time(case.source, protos[0], x, directory)
    return row


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for case in generate_cases(Path(directory)):
            yield measure_case(case, Path(directory))
