"""Read an ONNX file or a `ModelProto` into a `Model`."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphlab.errors import GraphlabError, find_root_cause
from graphlab.formats.onnx import wire_format
from graphlab.formats.onnx.deserializer import ProtoDeserializer
from graphlab.formats.onnx.weights import WeightResolver
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.graph import pause_gc
from graphlab.system.source_files import SourceFile

_FIRST_IR_VERSION_WITH_OPSETS = 3


def read_file(path: Path, request: LoadRequest = LoadRequest()) -> Model:
    """Open the file at `path`, and leave its large weights on disk."""
    source = SourceFile(path)
    try:
        with path.open("rb") as file:
            proto = onnx.ModelProto.FromString(wire_format.read_without_weights(file, source.size))
    except wire_format.TruncatedFileError as error:
        raise GraphlabError(
            f"{path.name} is truncated: {error}. Download or copy it again."
        ) from None
    except (wire_format.WireFormatError, DecodeError) as error:
        raise GraphlabError(
            f"{path.name} is not an ONNX model, or is damaged or truncated: {error}. "
            "Download or export it again."
        ) from None
    weights = WeightResolver(path.name, request.require_weights, path, source)
    return _deserialize_model(proto, path.name, weights)


def read_proto(proto: onnx.ModelProto, request: LoadRequest) -> Model:
    """Open a copy of `proto`."""
    proto_copy = onnx.ModelProto()
    proto_copy.CopyFrom(proto)
    name = str(proto.graph.name or "model")
    return _deserialize_model(proto_copy, name, WeightResolver(name, request.require_weights))


def _deserialize_model(proto: onnx.ModelProto, name: str, weights: WeightResolver) -> Model:
    _check_required_fields(proto, name)
    try:
        with pause_gc():
            deserializer = ProtoDeserializer(proto, weights)
            ir_model = deserializer.deserialize_model()
    except (ValueError, TypeError, LookupError, RuntimeError) as error:  # from onnx_ir and NumPy
        cause = find_root_cause(error)
        raise GraphlabError(
            f"{name} is damaged or uses an unsupported feature: {cause}. Export it again."
        ) from None
    notes = []
    if proto.training_info or proto.configuration:
        notes.append(
            "Its training and multi-device annotations are not read, and would not be saved."
        )
    return Model(
        ir_model,
        FORMATS.load("onnx"),
        name,
        validation_errors=tuple(deserializer.validation_errors),
        notes=tuple(notes),
    )


def _check_required_fields(proto: onnx.ModelProto, name: str) -> None:
    """A file that is truncated between two fields is still a valid protobuf message."""
    if not proto.HasField("graph"):
        raise GraphlabError(
            f"{name} holds no graph: it is truncated, or not an ONNX model. Export it again."
        )
    if not proto.opset_import and proto.ir_version >= _FIRST_IR_VERSION_WITH_OPSETS:
        raise GraphlabError(
            f"{name} names no opset, so its end is probably truncated. Download or export it again."
        )
