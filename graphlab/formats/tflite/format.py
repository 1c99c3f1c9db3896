"""TFLite as a `Format`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.tflite import records
from graphlab.formats.tflite.custom_ops import describe_custom_options
from graphlab.formats.tflite.dialect import DIALECT, FUSED_ACTIVATION
from graphlab.formats.tflite.operand_names import INPUT_NAMES
from graphlab.formats.tflite.schema import DEFAULT_SIGNATURE, FILE_IDENTIFIER
from graphlab.model import Format, Model, Runtime, TensorType
from graphlab.model.format import FileMatch, LoadRequest, OpDocumentation
from graphlab.model.graph import get_defined_values, get_input_values, walk_nodes
from graphlab.model.quantization_params import QuantizationParams, QuantizationTable
from graphlab.system.atomic_files import write_atomically

_IDENTIFIER_OFFSET = 4
_NUMBERED_OUTPUT = re.compile(r"(?:Identity|output|(?:Stateful)?PartitionedCall)(?:[_:](\d+))?")
_MODULE_CLASS_PATH = re.compile(r"(?<![^/])(?:\w+\.)+(?=[A-Z])")
"""The PyTorch converter names a scope by its full class, as in 'torch.nn.modules.conv.Conv2d_a'."""


class Tflite(Format):
    key = "tflite"
    name = "TFLite"
    suffix = ".tflite"
    other_suffixes = (".lite",)
    optimizer_name = "LiteRT"
    has_signatures = True
    is_channels_last = True
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        if header.startswith(FILE_IDENTIFIER, _IDENTIFIER_OFFSET):
            return FileMatch.SIGNATURE
        return super().match_file(path, header)

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        from graphlab.formats.tflite.reader import read_file

        return read_file(path, request, self)

    def infer_types(self, model: Model) -> dict[ir.Value, TensorType]:
        """Op by op, the data of a variable's handle is the variable's contents."""
        types = model.get_declared_types()
        for node in walk_nodes(model.graph):
            if records.is_built_in_op(node, "READ_VARIABLE"):
                for handle, contents in zip(get_input_values(node), node.outputs, strict=False):
                    types[handle] = types[contents]
        return types

    def build_quantization_table(self, model: Model) -> QuantizationTable:
        table = QuantizationTable()
        for value in get_defined_values(model.graph):
            if qparams := _get_qparams(value):
                table.qparams_by_value[value] = qparams
        for node in model.graph:
            function = DIALECT.get_traits(node).function
            if function == "quantize":
                table.quantizers.add(node)
            elif function == "dequantize":
                table.dequantizers.add(node)
        return table

    def get_input_qparams(self, model: Model) -> dict[str, QuantizationParams]:
        all_qparams = {str(value.name): _get_qparams(value) for value in model.graph.inputs}
        return {name: qparams for name, qparams in all_qparams.items() if qparams}

    def get_scope(self, node: ir.Node) -> str:
        """The op of an output is named after that output, so it joins its input's model."""
        scope = str(node.name).rpartition("/")[0]
        if not scope and any(value.is_graph_output() for value in node.outputs):
            source_names = (str(source.name) for source in node.predecessors())
            scope = next((name.partition("/")[0] for name in source_names if "/" in name), "")
        return _MODULE_CLASS_PATH.sub("", scope)

    def get_caption(self, node: ir.Node) -> str:
        if records.is_built_in_op(node, "STABLEHLO_COMPOSITE"):
            return node.attributes.get_string("name") or ""
        if DIALECT.get_traits(node).fused_functions:
            return node.attributes[FUSED_ACTIVATION].value
        return "custom" if node.domain == records.CUSTOM_DOMAIN else ""

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        if node.domain == records.CUSTOM_DOMAIN:
            sentences = ["A custom op.", describe_custom_options(node)]
        else:
            sentences = [f"Version {records.get_op_record(node).version} of the op."]
        if node.outputs and (file_name := records.get_tensor_record(node.outputs[0]).file_name):
            source_names = list(dict.fromkeys(filter(None, file_name.split(";"))))
            if len(source_names) > 1:
                sentences.append(f"The converter fused it from {', '.join(source_names)}.")
        return OpDocumentation(" ".join(filter(None, sentences)), INPUT_NAMES.get(node.op_type, ()))

    def order_outputs(self, names: list[str]) -> list[str] | None:
        """Converters list the outputs in any order, so only numbered names give the source's."""
        numbers = {}
        for name in names:
            match = _NUMBERED_OUTPUT.fullmatch(name)
            if match is None:
                return names if len(names) == 1 else None
            numbers[name] = int(match[1] or 0)
        return sorted(names, key=numbers.__getitem__)

    def get_runtimes(self) -> list[type[Runtime]]:
        from graphlab.formats.tflite.runtime import LiteRtGraphRuntime, LiteRtRuntime

        return [LiteRtRuntime, LiteRtGraphRuntime]

    def flatten_inputs(self, model: Model, inputs: Any) -> Any:
        """An input has the signature's name, but `get_input_details` shows the tensor's."""
        if not isinstance(inputs, Mapping):
            return inputs
        values = model.graph.inputs
        names = {records.get_tensor_record(value).file_name: value.name for value in values}
        names |= {str(value.name): value.name for value in values}
        return {names.get(name, name): data for name, data in inputs.items()}

    def adapt_inputs(self, model: Model, feeds: dict[str, Any]) -> dict[str, Any]:
        """The usual remedy for a wrong dtype is a cast, which would be wrong for these inputs."""
        for name, qparams in self.get_input_qparams(model).items():
            data = feeds.get(name)
            if isinstance(data, np.ndarray) and data.dtype.kind == "f":
                raise GraphlabError(
                    f"{model.name}: input {name!r} is quantized ({qparams}), but has {data.dtype}. "
                    f"Pass round(x / scale) + zero as {model.inputs[name].dtype}."
                )
        return feeds

    def finalize_extracted_model(self, extracted: ir.Model, source: Model) -> None:
        """A signature keeps the names of the inputs and outputs in a saved file."""
        extracted.graph.meta[records.RECORD_KEY] = records.FileRecord(DEFAULT_SIGNATURE)

    def save_model(self, model: Model, path: Path) -> None:
        from graphlab.formats.tflite.writer import serialize_file

        if path.suffix.lower() not in (self.suffix, *self.other_suffixes):
            raise GraphlabError(
                f"Cannot save {model.name} as {path.name!r}. Use the suffix {self.suffix}."
            )
        model.require_valid()
        data = serialize_file(model.graph)
        with write_atomically(path) as file:
            file.write(data)

    def load_saved_model(self, model: Model, path: Path) -> Model:
        signature = records.get_file_record(model.graph).signature
        return self.read_file(path, LoadRequest(signature=signature))


def _get_qparams(value: ir.Value) -> QuantizationParams | None:
    quantization = records.get_tensor_record(value).quantization
    if quantization is None or not records.is_quantized_value(value):
        return None
    zero_point = 0 if quantization.zero_point is None else quantization.zero_point
    qparams = QuantizationParams(
        quantization.scale, zero_point, quantization.axis, quantization.block_size
    )
    return qparams.resolve_static_params()


TFLITE = Tflite()
