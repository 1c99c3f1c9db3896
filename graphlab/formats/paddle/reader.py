"""Open a Paddle inference model: its program, and the weights beside it."""

import functools
from pathlib import Path

import msgspec
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.paddle.deserializer import deserialize_program
from graphlab.formats.paddle.weights import attach_weights
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.graph import create_missing_weight, pause_gc
from graphlab.model.reading import UTF8_BOM
from graphlab.system.paths import expand_path
from graphlab.system.source_files import find_sibling_file

MAX_JSON_BYTES = 2**30
"""Parsed, JSON takes about ten times its size in memory."""

_JSON_TYPES = (dict, list, str, int, float, type(None))


def read_file(path: Path, request: LoadRequest) -> Model:
    name = path.name
    if path.stem == "inference":  # every export has this name, so the directory tells them apart
        name = f"{path.resolve().parent.name}/{name}"
    ir_model = _read_program(path, name)
    notes: tuple[str, ...] = ()
    if ir_model.graph.initializers:
        weights_path = request.weights or find_sibling_file(path, ".pdiparams", ".npz")
        if weights_path is None:
            notes = ("It has no weights, so it can be viewed but not run.",)
        else:
            attach_weights(ir_model.graph, expand_path(weights_path), name)
    return Model(ir_model, FORMATS.load("paddle"), name, notes=notes)


def _read_program(path: Path, name: str) -> ir.Model:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise GraphlabError(
            f"{name} has over {MAX_JSON_BYTES:,} bytes of JSON, which is the limit. Pass a model."
        )
    text = path.read_bytes().removeprefix(UTF8_BOM)
    if b'"base_code"' not in text:
        raise GraphlabError(
            f"{name} is JSON, but not a Paddle program. Pass the model's inference.json."
        )
    try:
        document = msgspec.json.decode(text)
        if document["base_code"]["magic"] != "pir":
            raise ValueError("it is not marked as a PIR program")
        with pause_gc():
            return deserialize_program(document, functools.partial(_create_placeholder, name))
    except KeyError as error:
        cause = f"it lacks {error}"
    except (ValueError, IndexError, TypeError, RecursionError) as error:
        cause = str(error)
    except AttributeError as error:
        if not isinstance(error.obj, _JSON_TYPES):  # then the fault is not the file's
            raise
        cause = str(error)
    raise GraphlabError(f"{name} is damaged or truncated: {cause}. Download or export it again.")


def _create_placeholder(model_name: str, weight: ir.Value) -> ir.TensorProtocol:
    if weight.dtype is None or weight.shape is None or not weight.shape.is_static():
        raise ValueError(f"parameter {weight.name!r} has no fixed type")
    message = (
        f"{model_name} has no weights. "
        "Put its .pdiparams file beside it, or pass weights= to gl.load."
    )
    return create_missing_weight(message, weight.dtype, weight.shape)
