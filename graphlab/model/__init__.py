"""A model of any format as one `onnx_ir` graph, and the interfaces that formats implement."""

from graphlab.model.dialect import Dialect
from graphlab.model.format import FileMatch, Format, LoadRequest
from graphlab.model.lowering import Lowering
from graphlab.model.model import Model
from graphlab.model.runtime import (
    GraphRuntime,
    GraphSession,
    Kernel,
    KernelTiming,
    OpRuntime,
    Recording,
    Runtime,
    Timings,
)
from graphlab.model.types import TensorType

__all__ = [
    "Dialect",
    "FileMatch",
    "Format",
    "GraphRuntime",
    "GraphSession",
    "Kernel",
    "KernelTiming",
    "LoadRequest",
    "Lowering",
    "Model",
    "OpRuntime",
    "Recording",
    "Runtime",
    "TensorType",
    "Timings",
]
