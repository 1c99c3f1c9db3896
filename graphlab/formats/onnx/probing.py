"""Test whether the installed ONNX Runtime accepts an op."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
import onnxruntime as ort

from graphlab.errors import GraphlabError
from graphlab.formats.onnx import sessions, single_op
from graphlab.formats.onnx.runtime_opsets import downgrade_proto_for_runtime

ONNXRUNTIME_VERSION = ort.__version__


def find_unsupported_reason(
    model: ir.Model, node: ir.Node, types: Sequence[onnx.TypeProto]
) -> str | None:
    """Why `node` cannot run on inputs of `types`, even in an older opset. None if it can."""
    try:
        proto = single_op.build_single_op_model(model, node, types, {})
        sessions.create_probe_session(downgrade_proto_for_runtime(proto, node.name))
    except GraphlabError as error:
        return str(error)
    except Exception as error:  # the errors of onnx_ir and ONNX Runtime share no base class
        return sessions.summarize_error(error)
    return None
