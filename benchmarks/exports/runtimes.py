"""Runs modules and exported files on their own runtimes, without graphlab."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from exports.case import Outputs
from exports.exporters import Inputs

Runner = Callable[[Inputs], Outputs]

ONNXRUNTIME_FATAL_SEVERITY = 4
KERNEL_ERRORS = (
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.RuntimeException,
)
# ncnn enables these on processors that support them, which would make the labels depend on the
# processor.
NCNN_REDUCED_PRECISION_OPTIONS = (
    "use_fp16_packed",
    "use_fp16_storage",
    "use_fp16_arithmetic",
    "use_bf16_packed",
    "use_bf16_storage",
)


class InvalidProbeError(Exception):
    """The inputs violate the interface that the file declares."""


class ExecutionError(Exception):
    """The file fails on inputs that its interface allows."""


def flatten_outputs(value: Any) -> Outputs:
    """Return the arrays in `value` in export order. Skip None, and view complex tensors as real."""
    if value is None:
        return []
    if isinstance(value, torch.Tensor):
        tensor = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        return [tensor.numpy(force=True).copy()]
    if dataclasses.is_dataclass(value):
        return flatten_outputs([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, dict):
        return flatten_outputs(list(value.values()))
    arrays = []
    for item in value:
        arrays += flatten_outputs(item)
    return arrays


def make_module_runner(module: torch.nn.Module) -> Runner:
    def run_module(inputs: Inputs) -> Outputs:
        with torch.no_grad():
            return flatten_outputs(module(*(tensor.clone() for tensor in inputs)))

    return run_module


def validate_feeds(
    declared_inputs: Sequence[onnxruntime.NodeArg], feeds: dict[str, np.ndarray]
) -> None:
    """Raise InvalidProbeError if a rank, a static dimension or a named dimension is mismatched."""
    named_sizes: dict[str, int] = {}
    for declared in declared_inputs:
        shape = feeds[declared.name].shape
        message = (
            f"Input {declared.name!r} has shape {shape}, but the file declares {declared.shape}."
        )
        if len(shape) != len(declared.shape):
            raise InvalidProbeError(message)
        for size, dimension in zip(shape, declared.shape, strict=True):
            expected_size = (
                named_sizes.setdefault(dimension, size) if isinstance(dimension, str) else dimension
            )
            if expected_size is not None and size != expected_size:
                raise InvalidProbeError(message)


def convert_onnx_output(output: np.ndarray | list[dict[str, float]]) -> np.ndarray:
    if isinstance(output, np.ndarray):
        return output
    # ZipMap gives one map per row. Sorting by key makes a score under the wrong key visible.
    scores = []
    for row in output:
        scores.append([row[key] for key in sorted(row)])
    return np.array(scores, np.float32)


def make_onnx_runner(path: Path, input_names: Sequence[str]) -> Runner:
    """Return a runner on a default session. `input_names` includes pruned inputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONNXRUNTIME_FATAL_SEVERITY
    session = onnxruntime.InferenceSession(path, options)

    def run_session(inputs: Inputs) -> Outputs:
        tensors = dict(zip(input_names, inputs, strict=True))
        feeds = {}
        for declared in session.get_inputs():
            tensor = tensors[declared.name]
            if declared.type == "tensor(float16)":
                tensor = tensor.half()
            feeds[declared.name] = tensor.numpy()
        validate_feeds(session.get_inputs(), feeds)
        try:
            outputs = session.run(None, feeds)
        except KERNEL_ERRORS as error:
            raise ExecutionError(str(error)) from error
        return [convert_onnx_output(output) for output in outputs]

    return run_session


def make_ncnn_runner(path: Path) -> Runner:
    import ncnn

    net = ncnn.Net()
    for option in NCNN_REDUCED_PRECISION_OPTIONS:
        setattr(net.opt, option, False)
    if net.load_param(str(path)) != 0 or net.load_model(str(path.with_suffix(".bin"))) != 0:
        raise ValueError(f"ncnn cannot load path={path}.")

    def run_net(inputs: Inputs) -> Outputs:
        # ncnn's blobs have no batch axis, and a Mat borrows the memory of its array.
        arrays = [np.ascontiguousarray(tensor.squeeze(0).numpy()) for tensor in inputs]
        extractor = net.create_extractor()
        for name, array in zip(net.input_names(), arrays, strict=True):
            extractor.input(name, ncnn.Mat(array).clone())
        outputs = []
        for name in sorted(net.output_names()):
            return_code, blob = extractor.extract(name)
            if return_code != 0:
                raise ExecutionError(f"Extracting blob {name!r} returned {return_code}.")
            outputs.append(np.array(blob)[None])
        return outputs

    return run_net


def make_file_runner(path: Path, input_names: Sequence[str]) -> Runner:
    match path.suffix:
        case ".onnx":
            return make_onnx_runner(path, input_names)
        case ".pt2":
            # The loaded module checks its input constraints, and raises if a probe violates them.
            return make_module_runner(torch.export.load(path).module())
        case ".param":
            return make_ncnn_runner(path)
    raise ValueError(f"path={path} has no runtime: expected the suffix .onnx, .pt2 or .param.")
