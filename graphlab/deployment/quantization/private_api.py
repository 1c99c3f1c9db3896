"""The classes behind ONNX Runtime's `quantize_static` and `quantize_dynamic`.

Those functions take one main graph, calibrate on each call and copy the weights through several
files. The classes take any graph in memory, with ranges that were measured once.
"""

import contextlib
import io
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from graphlab.deployment.quantization.recipe import Recipe

_DYNAMIC_OP_TYPES = ("MatMul", "Gather", "LSTM")
"""Without Conv, whose dynamically quantized form is slower than the float one."""
_ENTROPY_LEVEL_COUNT = 128
_TYPE_NAMES = {
    "uint8": "QUInt8",
    "int8": "QInt8",
    "int7": "QInt8",
    "uint16": "QUInt16",
    "int16": "QInt16",
}


def list_default_op_types(form: str) -> list[str]:
    from onnxruntime.quantization import registry

    if form == "dynamic":
        return list(_DYNAMIC_OP_TYPES)
    return sorted({*registry.QLinearOpsRegistry, *registry.QDQRegistry})


def run_quantizer(
    proto: onnx.ModelProto,
    recipe: Recipe,
    op_types: Collection[str],
    excluded_ops: Collection[str],
    ranges: Mapping[str, tuple[Any, Any]],
) -> onnx.ModelProto:
    """Quantize the main graph of `proto`, which is consumed. It must declare all dtypes."""
    from onnxruntime import quantization as ort
    from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
    from onnxruntime.quantization.quant_utils import add_infer_metadata

    add_infer_metadata(proto)
    is_dynamic = recipe.form == "dynamic"
    activations = recipe.activations if recipe.is_static else "uint8"
    arguments: dict[str, Any] = {
        "model": proto,
        "per_channel": recipe.per_channel,
        "reduce_range": recipe.weights == "int7",
        "weight_qType": ort.QuantType[_TYPE_NAMES[recipe.weights]],
        "activation_qType": ort.QuantType[_TYPE_NAMES[activations]],
        "tensors_range": ort.TensorsData(ort.CalibrationMethod.MinMax, dict(ranges)),
        "nodes_to_quantize": [],
        "nodes_to_exclude": set(excluded_ops),
        "op_types_to_quantize": list(op_types),
        "extra_options": _build_extra_options(recipe, op_types),
    }
    with _suppress_output():
        if is_dynamic:
            arguments["tensors_range"] = None
            mode = ort.QuantizationMode.IntegerOps
            quantizer = ONNXQuantizer(mode=mode, static=False, **arguments)
        elif recipe.form == "operator":
            mode = ort.QuantizationMode.QLinearOps
            quantizer = ONNXQuantizer(mode=mode, static=True, **arguments)
        else:
            quantizer = ort.QDQQuantizer(**arguments)
        quantizer.quantize_model()
        quantizer.model.topological_sort()
    return quantizer.model.model


def _build_extra_options(recipe: Recipe, op_types: Collection[str]) -> dict[str, Any]:
    # QLinearConv needs the same zero point in every channel.
    options: dict[str, Any] = {"WeightSymmetric": True}
    if recipe.form == "dynamic":
        options["MatMulConstBOnly"] = True
    elif recipe.form == "weights":
        options["QuantizeBias"] = False
    elif "Add" not in op_types:  # a float op reads the product, so rounding it gains nothing
        options["OpTypesToExcludeOutputQuantization"] = ["MatMul"]
    return options


def find_entropy_threshold(counts: np.ndarray) -> float:
    """The magnitude at which clipping loses least information. `counts` has bins from -1 to 1."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    edges = np.linspace(-1, 1, len(counts) + 1, dtype=np.float32)
    collector = HistogramCollector("entropy", False, len(counts), _ENTROPY_LEVEL_COUNT, 100, "same")
    histogram = (counts, edges, edges[0], edges[-1])
    return float(collector.get_entropy_threshold(histogram, _ENTROPY_LEVEL_COUNT)[1])


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """The quantizer prints, and logs advice that does not apply, which adds a root handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)
