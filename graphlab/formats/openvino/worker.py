"""The functions that `session` calls in the worker process."""

import sys
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

# `import openvino` imports its model converter, which at once sends a usage event through the
# telemetry package. Both imports are optional, and a None in `sys.modules` makes them fail.
for blocked_module in ("openvino.tools.ovc", "openvino_telemetry"):
    sys.modules[blocked_module] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

_DTYPES_OUTSIDE_NUMPY = {
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
}
"""OpenVINO presents the bits of these as another type of the same width."""
_BITS_PER_BYTE = 8
_MILLISECONDS_PER_SECOND = 1000

type Config = Mapping[str, Any]

_CORE = ov.Core()
_MODELS_BY_KEY: dict[int, Any] = {}


def resolve_precision(device: str, config: Config) -> str:
    """The precision that `config` gives. A device silently replaces one that it lacks."""
    parameter = ov.opset13.parameter([1], ov.Type.f32)
    model = ov.Model([ov.opset13.relu(parameter)], [parameter])
    compiled_model = _CORE.compile_model(model, device, dict(config))
    return compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name()


def compile_model(key: int, path: str, device: str, config: Config) -> dict[str, Any]:
    """The names of the inputs, and the kernels in execution order. On failure, the error."""
    try:
        compiled_model = _CORE.compile_model(_CORE.read_model(path), device, dict(config))
    except RuntimeError as error:  # `WorkerProcess` would truncate the list of failing ops
        return {"error": str(error)}
    _MODELS_BY_KEY[key] = compiled_model
    input_names = [name for port in compiled_model.inputs for name in port.get_names()]
    return {"input_names": input_names, "kernels": _list_kernels(compiled_model)}


def run_model(key: int, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray] | None:
    """The outputs, or None if a restart has lost the model."""
    if key not in _MODELS_BY_KEY:
        return None
    request = _create_request(key, feeds)
    request.infer()
    return list(map(_read_tensor, request.output_tensors))


def time_kernels(key: int, feeds: Mapping[str, np.ndarray]) -> dict[str, float] | None:
    """Run once, and return each kernel's mean milliseconds so far. None is as for `run_model`."""
    if key not in _MODELS_BY_KEY:
        return None
    request = _create_request(key, feeds)
    request.infer()
    return {
        item.node_name: item.real_time.total_seconds() * _MILLISECONDS_PER_SECOND
        for item in request.profiling_info
    }


def release_model(key: int) -> None:
    _MODELS_BY_KEY.pop(key, None)


def _list_kernels(compiled_model: Any) -> list[tuple[Any, ...]]:
    """The fields of each `session.CompiledKernel`."""
    try:
        operations = compiled_model.get_runtime_model().get_ordered_ops()
    except RuntimeError:  # not every device shows its graph
        return []
    kernels = []
    for operation in operations:
        info = {name: item.astype(str) for name, item in operation.get_rt_info().items()}
        if info.get("layerType") in ("Const", "Input", "Output"):
            continue
        sources = [value.get_node().get_friendly_name() for value in operation.input_values()]
        fields = ("layerType", "runtimePrecision", "originalLayersNames")
        kernels.append(
            (operation.get_friendly_name(), *(info.get(field, "") for field in fields), sources)
        )
    return kernels


def _create_request(key: int, feeds: Mapping[str, np.ndarray]) -> Any:
    compiled_model = _MODELS_BY_KEY[key]
    request = compiled_model.create_infer_request()
    for port in compiled_model.inputs:
        name = next(name for name in port.get_names() if name in feeds)
        request.set_tensor(port, _create_tensor(feeds[name], port.get_element_type()))
    return request


def _create_tensor(array: np.ndarray, element_type: Any) -> Any:
    if array.dtype.kind == "O":
        return ov.Tensor(array.astype(str))
    tensor = ov.Tensor(element_type, list(array.shape))
    _view_elements(tensor)[...] = array
    return tensor


def _read_tensor(tensor: Any) -> np.ndarray:
    if tensor.element_type == ov.Type.string:
        return tensor.str_data.astype(object)
    return _view_elements(tensor).copy()


def _view_elements(tensor: Any) -> np.ndarray:
    type_name = tensor.element_type.get_type_name()
    if tensor.element_type.bitwidth < _BITS_PER_BYTE:
        raise ValueError(f"an input or an output of type {type_name} is not supported")
    return tensor.data.view(_DTYPES_OUTSIDE_NUMPY.get(type_name, tensor.data.dtype))
