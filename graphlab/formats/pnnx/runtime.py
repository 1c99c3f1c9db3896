"""Run pnnx's ops on PyTorch."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from graphlab.errors import GraphlabError
from graphlab.formats.pnnx.adapters import ADAPTED_FUNCTIONS
from graphlab.formats.pnnx.evaluation import evaluate_expression, parse_expression
from graphlab.formats.pnnx.functions import find_function
from graphlab.formats.pnnx.roles import Roles
from graphlab.formats.torch import ops
from graphlab.formats.torch.device import TorchDeviceRuntime
from graphlab.formats.torch.diagnostics import suppress_warnings
from graphlab.formats.torch.tracing import TRACING_LOCK
from graphlab.model import Kernel
from graphlab.model.graph import get_attributes

type OpFunction = Callable[[Sequence[Any], dict[str, Any]], Any]
"""Takes an op's operands, and its weights by role."""

_MAX_FLOAT32 = torch.finfo(torch.float32).max
_MAX_PRINTED_FLOAT32 = 1.001 * _MAX_FLOAT32
"""pnnx prints few digits, which rounds the largest float32 up."""
_PACKING_OPS = ("prim::TupleConstruct", "prim::ListConstruct")
_UNPACKING_OPS = ("prim::TupleUnpack", "prim::ListUnpack")
_SINGLE_OUTPUT_OPS = ("pnnx.Expression", "pnnx.SliceIndexes", "Tensor.size", *_PACKING_OPS)
"""A list that one of these returns is one output."""
_LIST_INPUT_OPS = ("torch.cat", "torch.stack")
_TORCHVISION_MODULES = ("torchvision.ops.DeformConv2d", "torchvision.ops.RoIAlign")
_ATTENTION_MASK_KEYWORDS = ("attn_mask", "key_padding_mask")


class PnnxOnTorchRuntime(TorchDeviceRuntime):
    def create_kernel(self, node: ir.Node) -> Kernel:
        roles: Roles = node.meta["roles"]
        operand_count = len(roles.operands)
        is_unpacked = any(consumer.op_type in _UNPACKING_OPS for consumer in node.successors())
        returns_tuple = node.op_type in _SINGLE_OUTPUT_OPS or (
            is_unpacked and len(node.outputs) == 1
        )
        # Built on first use, so that an op that cannot run fails only when it is reached.
        get_function = functools.cache(functools.partial(_build_function, node))

        def run_op(*inputs: Any) -> Sequence[Any]:
            weights = dict(zip(roles.weights, inputs[operand_count:], strict=True))
            # The lock keeps another thread's export from intercepting a module's call.
            # The warnings are about the deprecated names that pnnx uses.
            with TRACING_LOCK, torch.no_grad(), self.configure_precision(), suppress_warnings():
                result = get_function()(inputs[:operand_count], weights)
            outputs = [result] if returns_tuple else _flatten_result(result)
            if len(outputs) < len(node.outputs):
                raise ValueError(
                    f"It gave {len(outputs)} results, where the graph expects {len(node.outputs)}"
                )
            return outputs

        return run_op


def _flatten_result(result: Any) -> list[Any]:
    if not isinstance(result, tuple | list):
        return [result]
    leaves = []
    for item in result:
        leaves += _flatten_result(item)
    return leaves


def _build_function(node: ir.Node) -> OpFunction:
    op_type = node.op_type
    attributes = {name: _restore_attribute(value) for name, value in get_attributes(node).items()}
    keywords = node.meta["roles"].operands
    if op_type == "pnnx.Expression":
        expression = parse_expression(str(attributes["expr"]))
        return lambda operands, _: evaluate_expression(expression, operands)
    if op_type == "Tensor.index" and "expr" in attributes:
        expression = parse_expression(str(attributes["expr"]))
        attributes["expr"] = evaluate_expression(expression, [])
    if "adaptive" in op_type.lower() and isinstance(attributes.get("output_size"), tuple):
        # pnnx writes 0 for None, which keeps the size of an axis.
        attributes["output_size"] = tuple(size or None for size in attributes["output_size"])
    if op_type == "pnnx.Attribute":
        return lambda _, weights: next(iter(weights.values()))
    if op_type in _PACKING_OPS:
        return lambda operands, _: list(operands)
    if op_type in _UNPACKING_OPS:
        return lambda operands, _: operands[0]
    if op_type.startswith("nn.") or op_type in _TORCHVISION_MODULES:
        return _bind_module(op_type, attributes, keywords)
    return _bind_function(op_type, attributes, keywords)


def _restore_attribute(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_restore_attribute, value))
    if isinstance(value, float) and _MAX_FLOAT32 < abs(value) < _MAX_PRINTED_FLOAT32:
        return math.copysign(_MAX_FLOAT32, value)
    if isinstance(value, str) and value.startswith("torch."):
        return ops.resolve_torch_constant(value.removeprefix("torch."))
    return value


def _bind_function(
    op_type: str, attributes: dict[str, Any], keywords: list[str | None]
) -> OpFunction:
    function = find_function(op_type)
    is_method = op_type.startswith("Tensor.")
    is_first_positional = is_method or op_type in ADAPTED_FUNCTIONS or keywords[:1] == ["input"]

    def call_function(operands: Sequence[Any], weights: dict[str, Any]) -> Any:
        if op_type in _LIST_INPUT_OPS and torch.is_tensor(operands[0]):
            return function(list(operands), **attributes)
        arguments = []
        keyword_arguments = dict(attributes)
        for index, (keyword, operand) in enumerate(zip(keywords, operands, strict=True)):
            # PyTorch's own name for the first parameter varies, so that one goes by position.
            if keyword is None or (index == 0 and is_first_positional):
                arguments.append(operand)
            else:
                keyword_arguments[keyword] = operand
        return function(*arguments, **keyword_arguments | weights)

    return call_function


def _bind_module(
    op_type: str, attributes: dict[str, Any], keywords: list[str | None]
) -> OpFunction:
    module = _create_module(op_type, attributes)

    def call_module(operands: Sequence[Any], weights: dict[str, Any]) -> Any:
        arguments = tuple(operands)
        keyword_arguments: dict[str, Any] = {}
        if op_type == "nn.LSTM" and len(operands) == 3:
            x, hidden_state, cell_state = operands
            arguments = (x, (hidden_state, cell_state))
        elif op_type == "nn.MultiheadAttention":
            arguments, keyword_arguments = _split_attention_operands(operands, keywords)
        return torch.func.functional_call(module, weights, arguments, keyword_arguments)

    return call_module


def _find_module_class(op_type: str) -> type[torch.nn.Module]:
    class_name = op_type.rpartition(".")[2]
    if op_type in _TORCHVISION_MODULES:
        if importlib.util.find_spec("torchvision") is None:
            raise GraphlabError(f"{op_type} needs torchvision: pip install torchvision")
        return getattr(importlib.import_module("torchvision.ops"), class_name)
    module_class: Any = vars(torch.nn).get(op_type.removeprefix("nn."))
    is_class = isinstance(module_class, type)
    if not is_class or not module_class.__module__.startswith("torch.nn.modules."):
        raise GraphlabError(f"{op_type} is a custom op, so it is shown but not run.")
    return module_class


def _create_module(op_type: str, attributes: dict[str, Any]) -> torch.nn.Module:
    module_class = _find_module_class(op_type)
    arguments = {name: value for name, value in attributes.items() if name != "device"}
    with torch.device("meta"):  # its own weights take no memory, and are never used
        return module_class(**arguments).eval()


def _split_attention_operands(
    operands: Sequence[Any], keywords: list[str | None]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the query, the key and the value, and the masks by keyword."""
    masks = {
        keyword: operands[keywords.index(keyword)]
        for keyword in _ATTENTION_MASK_KEYWORDS
        if keyword in keywords
    }
    tensors = list(operands[: len(operands) - len(masks)])
    # pnnx omits a key or a value that is the same tensor as the one before it.
    tensors += tensors[-1:] * (3 - len(tensors))
    return tuple(tensors), masks
