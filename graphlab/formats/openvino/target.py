"""The target "openvino" of `gl.check`. The installed OpenVINO compiles the model for the CPU."""

import bisect
import importlib.metadata
import re

import onnx_ir as ir

from graphlab.compatibility.targets import Target
from graphlab.errors import WorkerCrashError
from graphlab.formats.onnx.checks.check_context import remove_example_inputs
from graphlab.formats.openvino import session
from graphlab.formats.openvino.op_tags import TaggedModel
from graphlab.formats.openvino.session import CompileError, DeviceSettings, OpenVinoSession
from graphlab.model import Model
from graphlab.model.graph import get_output_values, is_constant_op, walk_nodes
from graphlab.rewriting.pass_types import get_qualified_op_type

_MISSING_OP_TYPES = re.compile(r"No conversion rule found for operations: (.*)")
_OPSET_SUFFIX = re.compile(r"-\d+$")
_FAILURE_SEPARATOR = re.compile(r"^-- (?:\S+ with a message:)?", re.MULTILINE)
_NODE_PREFIX = re.compile(r"While validating ONNX node '<.*?>':")


def create_target() -> Target:
    session.require_installed()
    version = importlib.metadata.version("openvino")
    return Target("openvino", version=version, functions=True, try_lowering=_try_compiling)


def _try_compiling(model: Model) -> dict[str, str]:
    """The reason for each op that OpenVINO rejects. Of one op type, it names only the first."""
    model = remove_example_inputs(model)
    tagged_model = TaggedModel(model.ir)
    message = _find_compile_error(tagged_model.ir, model.name)
    if message is None:
        return {}
    reasons = _find_missing_ops(model, message)
    for section in _FAILURE_SEPARATOR.split(message):
        # A message names the failing op first, and then the producers of its inputs.
        for node in tagged_model.find_nodes(section)[:1]:
            reasons[str(node.name)] = _describe_failure(node, tagged_model.restore_names(section))
    if not reasons and (failing_node := _bisect_failing_op(model)):
        reason = _describe_failure(failing_node, tagged_model.restore_names(message))
        reasons[str(failing_node.name)] = reason
    return reasons


def _find_compile_error(model: ir.Model, model_name: str) -> str | None:
    try:
        OpenVinoSession(model, model_name, DeviceSettings()).close()
    except CompileError as error:
        return error.runtime_message
    except WorkerCrashError as error:
        return f"it crashes with {error.reason}"
    return None


def _find_missing_ops(model: Model, message: str) -> dict[str, str]:
    match = _MISSING_OP_TYPES.search(message)
    if match is None:
        return {}
    op_types = {_OPSET_SUFFIX.sub("", name.strip()) for name in match[1].split(",")}
    return {
        str(node.name): f"has no {get_qualified_op_type(node)}"
        for node in walk_nodes(model.graph)
        if get_qualified_op_type(node) in op_types
    }


def _bisect_failing_op(model: Model) -> ir.Node | None:
    """The last op of the shortest prefix of the graph that does not compile."""
    nodes = [node for node in model.graph if get_output_values(node) and not is_constant_op(node)]

    def has_error(last_index: int) -> bool:
        prefix = model.extract(str(node.name) for node in nodes[: last_index + 1])
        return _find_compile_error(prefix.ir, model.name) is not None

    # The full graph is known to fail.
    index = bisect.bisect_left(range(len(nodes) - 1), True, key=has_error)
    return nodes[index] if nodes else None


def _describe_failure(node: ir.Node, message: str) -> str:
    description = session.summarize_error(_NODE_PREFIX.sub("", message))
    return f"cannot compile this {get_qualified_op_type(node)} ({description})"
