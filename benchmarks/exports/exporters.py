"""The tools that write a PyTorch module to a file. Unspecified options keep their defaults."""

import importlib.util
import inspect
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

Inputs = tuple[torch.Tensor, ...]
# Parameter name -> axis -> dimension name, or torch.export.Dim.
DynamicAxes = Mapping[str, Mapping[int, Any]]

PNNX_TIMEOUT_SECONDS = 120


class Exporter(Protocol):
    def export_module(
        self, module: torch.nn.Module, example: Inputs, output_directory: Path
    ) -> Path: ...


def get_parameter_names(module: torch.nn.Module, example: Inputs) -> list[str]:
    return list(inspect.signature(module.forward).parameters)[: len(example)]


def get_dynamic_shapes(
    module: torch.nn.Module, example: Inputs, dynamic_axes: DynamicAxes
) -> tuple[Any, ...] | None:
    if not dynamic_axes:
        return None
    return tuple(dynamic_axes.get(name) for name in get_parameter_names(module, example))


@dataclass(frozen=True)
class Dynamo:
    """torch.onnx.export, with its default optimiser."""

    dynamic_axes: DynamicAxes = field(default_factory=dict)
    input_names: Sequence[str] | None = None
    opset_version: int | None = None

    def export_module(
        self, module: torch.nn.Module, example: Inputs, output_directory: Path
    ) -> Path:
        path = output_directory / "model.onnx"
        torch.onnx.export(
            module,
            example,
            path,
            dynamic_shapes=get_dynamic_shapes(module, example, self.dynamic_axes),
            input_names=self.input_names,
            opset_version=self.opset_version,
            verbose=False,
        )
        return path


@dataclass(frozen=True)
class Tracer:
    """torch.onnx.export with dynamo=False, which records a TorchScript trace."""

    dynamic_axes: DynamicAxes = field(default_factory=dict)
    input_names: Sequence[str] | None = None
    opset_version: int = 17
    preserves_training_mode: bool = False

    def export_module(
        self, module: torch.nn.Module, example: Inputs, output_directory: Path
    ) -> Path:
        path = output_directory / "model.onnx"
        modes = torch.onnx.TrainingMode
        torch.onnx.export(
            module,
            example,
            path,
            dynamo=False,
            dynamic_axes=self.dynamic_axes,
            input_names=self.input_names or get_parameter_names(module, example),
            opset_version=self.opset_version,
            training=modes.PRESERVE if self.preserves_training_mode else modes.EVAL,
        )
        return path


@dataclass(frozen=True)
class TorchExport:
    """torch.export, saved as a .pt2 archive."""

    dynamic_axes: DynamicAxes = field(default_factory=dict)

    def export_module(
        self, module: torch.nn.Module, example: Inputs, output_directory: Path
    ) -> Path:
        path = output_directory / "model.pt2"
        dynamic_shapes = get_dynamic_shapes(module, example, self.dynamic_axes)
        torch.export.save(torch.export.export(module, example, dynamic_shapes=dynamic_shapes), path)
        return path


@dataclass(frozen=True)
class Pnnx:
    """pnnx, from traced ONNX to ncnn. The file declares no shapes, so it must accept any."""

    has_float16_weights: bool = False

    def export_module(
        self, module: torch.nn.Module, example: Inputs, output_directory: Path
    ) -> Path:
        source = Tracer().export_module(module, example, output_directory)
        executable = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
        shapes = ",".join(str(list(tensor.shape)).replace(" ", "") for tensor in example)
        command = [
            executable,
            source.name,
            f"inputshape={shapes}",
            f"fp16={int(self.has_float16_weights)}",
        ]
        subprocess.run(
            command,
            cwd=output_directory,
            capture_output=True,
            check=True,
            timeout=PNNX_TIMEOUT_SECONDS,
        )
        return output_directory / "model.ncnn.param"
