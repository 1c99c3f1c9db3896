"""Resolve an op to its function. An op that could have effects outside its tensors is rejected."""

import builtins
import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from graphlab.errors import GraphlabError
from graphlab.formats.torch import private_api
from graphlab.formats.torch.calls import OpTarget
from graphlab.formats.torch.diagnostics import suppress_diagnostics
from graphlab.formats.torch.tracing import TRACING_LOCK

DEFINING_MODULES = {
    "quantized_decomposed": private_api.QUANTIZED_DECOMPOSED_MODULE,
    "torchao": "torchao.quantization",
    "torchvision": "torchvision",
}
"""The module whose import registers each namespace. A model can cause no other import."""

# These are allowlists for untrusted files, so they name ops exactly and do not use traits.
_TENSOR_NAMESPACES = {"aten", "prims", "torchvision", "quantized_decomposed"}
_TORCHAO_TENSOR_OPS = {
    "quantize_affine",
    "dequantize_affine",
    "choose_qparams_affine",
    "choose_scale_float8",
}
"""torchao's other ops are native kernels that do not validate the layout of their arguments."""
_CONTROL_FLOW_OPS = {"cond", "while_loop"}
_SIDE_EFFECT_OPS = {"from_file", "save", "_print", "warn", "manual_seed", "set_grad_enabled"}

_SIZE_FUNCTION_MODULES = {"builtins": builtins, "operator": operator, "math": math, "torch": torch}
_SIZE_FUNCTION_NAMES = {
    "builtins": {"round"},
    "operator": {
        *"add sub mul truediv floordiv mod neg pos abs pow lshift rshift".split(),
        *"eq ne lt le gt ge and_ or_ xor not_".split(),
    },
    "math": {"floor", "ceil", "trunc"},
    "torch": {
        *"sym_int sym_float sym_not sym_min sym_max sym_ite sym_sum".split(),
        private_api.SYMBOLIC_SQRT_NAME,
    },
}
"""The Python functions that a program may call on sizes, by namespace."""


def resolve_function(node: ir.Node, is_trusted: bool) -> Callable[..., Any] | None:
    """The function that `node` calls. None for control flow, which each caller implements.

    Raises:
        GraphlabError: The op does not exist, or is not safe to run.
    """
    namespace = node.domain
    if node.op_type in _SIZE_FUNCTION_NAMES.get(namespace, ()):
        return getattr(_SIZE_FUNCTION_MODULES[namespace], node.op_type)
    if namespace == "higher_order":
        if node.op_type not in _CONTROL_FLOW_OPS:
            raise GraphlabError(
                "Of the higher-order ops, only cond and while_loop run. "
                "Export the model without it."
            )
        return None
    _reject_unsafe_op(node, is_trusted)
    target = OpTarget(namespace, node.op_type, node.overload)
    overload = find_overload(target)
    if overload is None and namespace in DEFINING_MODULES:
        _import_op_library(DEFINING_MODULES[namespace])
        overload = find_overload(target)
    if overload is None:
        raise GraphlabError(
            f"PyTorch {torch.__version__} has no such op. Import the library that defines it."
        )
    return overload


def _reject_unsafe_op(node: ir.Node, is_trusted: bool) -> None:
    if node.op_type in _SIDE_EFFECT_OPS:
        raise GraphlabError(
            "It touches files or the process, so it is shown but not run. "
            "Export the model without it."
        )
    is_torchao_tensor_op = node.domain == "torchao" and node.op_type in _TORCHAO_TENSOR_OPS
    if not (is_trusted or node.domain in _TENSOR_NAMESPACES or is_torchao_tensor_op):
        raise GraphlabError(
            "It is not a built-in tensor op and could do anything. "
            "To run it, load with trusted=True."
        )


def find_overload(target: OpTarget) -> Callable[..., Any] | None:
    """The op of that name, if PyTorch has one. It may not be safe to call."""
    try:
        packet = getattr(getattr(torch.ops, target.namespace), target.op_type)
        overload = getattr(packet, target.overload or "default")
    except AttributeError, RuntimeError:  # all three names come from the file
        return None
    return overload if private_api.is_op_overload(overload) else None


def _import_op_library(module_name: str) -> None:
    try:
        with TRACING_LOCK, suppress_diagnostics():
            importlib.import_module(module_name)
    except (ImportError, RuntimeError) as error:  # RuntimeError: it was built for another PyTorch
        package_name = module_name.partition(".")[0]
        raise GraphlabError(
            f"It is defined in {module_name}, which cannot be imported ({error}). "
            f"Install a version of {package_name} that has it."
        ) from None


def is_tensor_op(name: str) -> bool:
    """Whether aten has an op `name` that has no effects outside its tensors."""
    if name in _SIDE_EFFECT_OPS:
        return False
    return private_api.is_op_packet(getattr(torch.ops.aten, name, None))


def resolve_torch_constant(name: str) -> torch.dtype | torch.layout | torch.memory_format:
    """The dtype, layout or memory format `torch.<name>`. Raises GraphlabError for other names."""
    constant = vars(torch).get(name)
    if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
        raise GraphlabError(
            f"Its argument {name} cannot be restored. Export the model with plain tensors."
        )
    return constant
