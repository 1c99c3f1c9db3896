"""The argument domains, alternative ops and canonical functions of aten."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from graphlab.formats.torch import private_api
from graphlab.formats.torch.calls import (
    InputReference,
    OpTarget,
    TorchConstant,
    get_call,
    has_leaf,
    iterate_leaves,
    make_node,
    map_arguments,
)
from graphlab.formats.torch.dialect import DIALECT
from graphlab.formats.torch.ops import find_overload
from graphlab.rewriting.op_catalog import AttributeDomain, OpCatalog

_SKIPPED_ARGUMENTS = frozenset(
    """bidirectional cudnn_enable cudnn_enabled copy dropout dropout_p has_biases implicit momentum
    non_blocking num_layers padding_idx pin_memory scale_grad_by_freq sparse train
    training""".split()
)
"""These have no effect on inference, or determine which tensors the op takes."""
_CHOICES: dict[str, Sequence[Any]] = {
    "approximate": ("none", "tanh"),
    "rounding_mode": ("floor", "trunc"),
    "interpolation_mode": (0, 1, 2),
    "padding_mode": (0, 1, 2),
    "mode": ("constant", "reflect", "replicate", "circular"),
    "reduce": ("sum", "prod", "mean", "amax", "amin"),
}
_LABELS = {
    "interpolation_mode": {0: "bilinear", 1: "nearest", 2: "bicubic"},
    "padding_mode": {0: "zeros", 1: "border", 2: "reflection"},
}
_REAL_TYPE_NAMES = ("float", "number", "Optional[float]", "Optional[number]")
_GATE_NAMES = {
    "lstm": ("input", "forget", "cell", "output"),
    "gru": ("reset", "update", "new"),
}
_FAMILIES = (
    ("max_pool{}", "avg_pool{}"),
    ("upsample_nearest{}", "_upsample_nearest_exact{}"),
    ("upsample_bilinear{}", "upsample_bicubic{}", "_upsample_bilinear{}_aa"),
    ("sum", "mean", "amax", "amin", "logsumexp"),
    ("argmax", "argmin"),
    ("triu", "tril"),
    ("rnn_tanh", "rnn_relu"),
)
"""Ops that take the same arguments. "{}" stands for a spatial rank such as "2d"."""
_SPATIAL_RANK = re.compile("[123]d")
_TARGETS = {
    "add": "add.Tensor",
    "sub": "sub.Tensor",
    "mul": "mul.Tensor",
    "div": "div.Tensor",
    "pow": "pow.Tensor_Tensor",
    "mod": "remainder.Tensor",
    "fmod": "fmod.Tensor",
    "less": "lt.Tensor",
    "less_equal": "le.Tensor",
    "greater": "gt.Tensor",
    "greater_equal": "ge.Tensor",
    "equal": "eq.Tensor",
    "where": "where.self",
    "softmax": "softmax.int",
    "log_softmax": "log_softmax.int",
    "clip": "clamp.default",
    "trilu": "triu.default",
    "transpose": "permute.default",
    "hard_swish": "hardswish.default",
    **{
        name: f"{name}.default"
        for name in """abs ceil cos elu erf exp floor floor_divide full_like gelu leaky_relu log
        logical_not maximum minimum mish neg reciprocal relu round selu sigmoid sign silu sin
        softplus sqrt tanh trunc unsqueeze""".split()
    },
}
"""The op of each canonical function whose operands and settings are its first arguments."""


class TorchCatalog(OpCatalog):
    def get_attribute_domains(self, node: ir.Node) -> dict[str, AttributeDomain]:
        stated_values = dict(get_call(node).arguments)
        domains = {}
        for parameter in _list_parameters(node):
            name = parameter.name
            value = stated_values.get(name, parameter.default_value)
            if name in _SKIPPED_ARGUMENTS or has_leaf(value, (InputReference, TorchConstant)):
                continue
            is_real = str(parameter.type) in _REAL_TYPE_NAMES
            if name in _CHOICES:
                labels = _LABELS.get(name, {})
                domains[name] = AttributeDomain(value, type(value), _CHOICES[name], labels)
            elif is_real and not isinstance(value, bool):
                domains[name] = AttributeDomain(value, float)
            elif domain := AttributeDomain.from_value(value):
                domains[name] = domain
        return domains

    def get_input_name(self, node: ir.Node, index: int) -> str | None:
        for name, tree in get_call(node).arguments:
            if InputReference(index) in iterate_leaves(tree):
                return name
        return None

    def get_gate_names(self, node: ir.Node) -> Sequence[str]:
        return _GATE_NAMES.get(DIALECT.get_traits(node).function, ())

    def list_alternative_op_types(self, node: ir.Node) -> list[str]:
        rank_match = _SPATIAL_RANK.search(node.op_type)
        for family in _FAMILIES:
            op_types = [item.format(rank_match[0] if rank_match else "") for item in family]
            if node.op_type in op_types and node.domain == "aten":
                return [op_type for op_type in op_types if op_type != node.op_type]
        return []

    def create_alternative(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None]
    ) -> ir.Value:
        def resolve_leaf(leaf: Any) -> Any:
            return inputs[leaf.index] if isinstance(leaf, InputReference) else leaf

        arguments = dict(map_arguments(resolve_leaf, get_call(node).arguments))
        for overload in (node.overload, "dim_IntList", "dim", "default"):
            target = OpTarget("aten", op_type, overload)
            if parameters := _list_parameters(target):
                names = [item.name for item in parameters if item.name in arguments]
                return self._create_call(target, {name: arguments[name] for name in names})
        return super().create_alternative(node, op_type, inputs)

    def create_function(
        self,
        function: str,
        operands: Sequence[ir.Value],
        dtype: np.dtype[Any],
        settings: Mapping[str, Any],
    ) -> ir.Value:
        x = operands[0]
        match function:
            case "cast":
                return self._call_op("to.dtype", x, TorchConstant(dtype.name))
            case "flip":
                return self._call_op("flip.default", x, [settings["axis"]])
            case "gather":
                return self._call_op("index_select.default", x, settings["axis"], operands[1])
            case "reduce_mean" | "reduce_max":
                target = "mean.dim" if function == "reduce_mean" else "amax.default"
                keepdim = True
                return self._call_op(target, x, [settings["axis"]], keepdim)
        if function not in _TARGETS:
            return super().create_function(function, operands, dtype, settings)
        return self._call_op(_TARGETS[function], *operands, *settings.values())

    def _call_op(self, qualified_name: str, *arguments: Any) -> ir.Value:
        target = OpTarget("aten", *qualified_name.split("."))
        names = [parameter.name for parameter in _list_parameters(target)]
        return self._create_call(target, dict(zip(names, arguments, strict=False)))

    def _create_call(self, target: OpTarget, arguments: Mapping[str, Any]) -> ir.Value:
        """Arguments are positional up to the first one that is omitted or is keyword-only."""
        keywords = dict(arguments)
        positional = []
        for parameter in _list_parameters(target):
            if parameter.kwarg_only or parameter.name not in keywords:
                break
            positional.append((parameter.name, keywords.pop(parameter.name)))
        output = ir.Value()
        node = make_node(target.op_type, target, positional, list(keywords.items()), [output])
        self.context.pending_nodes.append(node)
        return output


def _list_parameters(op: ir.Node | OpTarget) -> list[torch.Argument]:
    """The parameters in the schema of `op`. Empty if PyTorch has no such op."""
    target = OpTarget(op.domain, op.op_type, op.overload) if isinstance(op, ir.Node) else op
    schema = private_api.get_op_schema(find_overload(target))
    return list(schema.arguments) if schema else []
