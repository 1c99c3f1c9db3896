"""Preparing a model to ship: quantization, layer sensitivity, backend benchmarks, memory plans."""

EXTENSIONS = {
    "passes": {"quantize": f"{__name__}.quantization.passes:QUANTIZE_PASSES"},
    "layer_rankers": {"onnx": f"{__name__}.mixed_precision.layer_sensitivity:sensitivity"},
    "quantization_tuners": {"onnx": f"{__name__}.tuning.tune:tune_quantization"},
}
