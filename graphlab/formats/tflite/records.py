"""What a .tflite file states and `onnx_ir` has no field for. The records are kept in `meta`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphlab.formats.tflite.sparsity import SparseLayout

BUILT_IN_DOMAIN = "tfl"
CUSTOM_DOMAIN = "custom"
RECORD_KEY = "tflite"


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (integer - zero_point), per tensor, per channel or per block."""

    scale: np.ndarray
    zero_point: np.ndarray | None
    axis: int = 0
    block_size: int = 0
    """If not 0, this many elements of the last axis share a scale."""


@dataclass(frozen=True, eq=False)
class TensorRecord:
    type_name: str = ""
    """The `TensorType`, which only matters where the value has no element type."""
    file_name: str = ""
    """The tensor's full name. The value has a shorter one, or the signature's."""
    shape: tuple[int, ...] = ()
    """The sizes for which the interpreter first allocates it."""
    quantization: Quantization | None = None
    sparse_layout: SparseLayout | None = None
    """How the file compresses this weight. The value holds it dense."""
    is_variable: bool = False
    """Whether its consumer updates it in each call, as an LSTM does its state."""
    output_names: tuple[str, ...] = ()
    """Its names among the signature's outputs."""


@dataclass(frozen=True, eq=False)
class OpRecord:
    version: int = 1
    options_table: str = ""
    """The schema's class for the op's attributes, or empty if the op has none."""
    custom_options: bytes = b""
    intermediates: tuple[TensorRecord, ...] = ()
    """Tensors without data, which hold the scales inside a quantized LSTM."""


@dataclass(frozen=True, eq=False)
class FileRecord:
    signature: str | None = None
    """The key of the signature that the graph is."""
    other_signatures: Mapping[str, ir.Graph] = field(default_factory=dict)
    description: str = ""
    metadata: tuple[tuple[str, np.ndarray], ...] = ()
    associated_files: bytes = b""
    """The ZIP archive at the end of the file, with label maps and vocabularies."""


def get_tensor_record(value: ir.Value) -> TensorRecord:
    return value.meta.get(RECORD_KEY) or TensorRecord()


def get_op_record(node: ir.Node) -> OpRecord:
    return node.meta.get(RECORD_KEY) or OpRecord()


def get_file_record(graph: ir.Graph) -> FileRecord:
    return graph.meta.get(RECORD_KEY) or FileRecord()


def is_resource(value: ir.Value | None) -> bool:
    """Whether `value` is the handle of a variable or of a hash table."""
    return value is not None and get_tensor_record(value).type_name == "RESOURCE"


def is_built_in_op(node: ir.Node, *op_types: str) -> bool:
    """A custom op may have any name, so `op_type` alone does not identify an op."""
    return node.domain == BUILT_IN_DOMAIN and node.op_type in op_types


def is_quantized_value(value: ir.Value | None) -> bool:
    """Converters also leave a scale on float tensors, and a scale of 0 on plain integers."""
    if value is None or not value.dtype or not value.dtype.is_integer():
        return False
    quantization = get_tensor_record(value).quantization
    return quantization is not None and bool(quantization.scale.any())
