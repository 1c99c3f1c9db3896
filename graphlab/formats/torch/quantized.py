"""Every use of PyTorch's quantized tensors, which it has deprecated.

In the graph, such a tensor is integers with `QuantizationParams`. Packed weights are unpacked into
tensors, and packed again for the engine that runs them, because packing binds them to one engine.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.formats.torch import private_api
from graphlab.formats.torch.calls import PackedWeights, iterate_leaves
from graphlab.formats.torch.diagnostics import suppress_warnings
from graphlab.model.quantization_params import QuantizationParams

_PACKED_CLASS_PREFIXES = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")
_CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "groups")
_SETTINGS_DTYPE = torch.int16
"""A packed convolution stores its settings as a tensor of this type, which no weight has."""
_ENGINE_LOCK = threading.RLock()


def is_quantized_module(module: torch.nn.Module) -> bool:
    """Whether `module` uses quantized tensors, which `torch.export` cannot trace."""
    if isinstance(module, torch.fx.GraphModule) and "quantize_per_tensor(" in module.code:
        return "quantized_decomposed" not in module.code
    for submodule in module.modules():
        python_module_name = type(submodule).__module__
        # The "reference" layers simulate quantization on float tensors.
        if ".quantized" in python_module_name and "reference" not in python_module_name:
            return True
    return False


def resolve_engine(name: str | None = None) -> str:
    """`name` if PyTorch supports that engine. The default is the process's current engine."""
    supported_engines = torch.backends.quantized.supported_engines
    if name is not None and name not in supported_engines:
        suggestion = format_name_suggestion(name, supported_engines)
        raise GraphlabError(f"This PyTorch has no engine {name!r}. {suggestion}")
    return name or torch.backends.quantized.engine


@contextlib.contextmanager
def use_quantized_engine(engine: str) -> Iterator[None]:
    """Select `engine`, and restore the previous one on exit, as the setting is process-wide."""
    with _ENGINE_LOCK, suppress_warnings():
        previous_engine = torch.backends.quantized.engine
        torch.backends.quantized.engine = engine
        try:
            yield
        finally:
            torch.backends.quantized.engine = previous_engine


def get_qparams(tensor: torch.Tensor) -> QuantizationParams:
    """The scale and the zero point of a quantized `tensor`, as arrays."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return QuantizationParams(np.array(tensor.q_scale()), np.array(tensor.q_zero_point()))
    scales = tensor.q_per_channel_scales().numpy().copy()
    zero_points = tensor.q_per_channel_zero_points().numpy().copy()
    return QuantizationParams(scales, zero_points, tensor.q_per_channel_axis())


def make_quantized_tensor(integers: torch.Tensor, qparams: QuantizationParams) -> torch.Tensor:
    with suppress_warnings():
        if qparams.axis is None:
            scale = qparams.scale.item()
            return private_api.make_per_tensor_quantized(integers, scale, qparams.zero_point.item())
        scales = torch.tensor(qparams.scale)
        zero_points = torch.tensor(qparams.zero_point)
        return private_api.make_per_channel_quantized(integers, scales, zero_points, qparams.axis)


def copy_quantized_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return make_quantized_tensor(tensor.int_repr(), get_qparams(tensor))


def unpack_weights(
    script_object: torch.ScriptObject, define_weight: Callable[[torch.Tensor, str], Any]
) -> PackedWeights:
    """The tensors and settings in `script_object`.

    Args:
        script_object: The packed weights of a quantized layer.
        define_weight: Returns the graph value for a tensor and its role, "weight" or "bias".

    Raises:
        GraphlabError: `script_object` is an instance of another class.
    """
    qualified_name = private_api.get_script_class_name(script_object)
    if not qualified_name.startswith(_PACKED_CLASS_PREFIXES):
        raise GraphlabError(
            f"It passes a {qualified_name.rpartition('.')[2]} to an op, which is not supported. "
            "Leave that op out."
        )
    items: list[Any] = []

    def unpack_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.ScriptObject):
            return unpack_weights(leaf, define_weight)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.dtype == _SETTINGS_DTYPE:
            return leaf.numpy().copy()
        return define_weight(leaf, "weight" if leaf.dim() > 1 else "bias")

    def append_item(leaf: Any) -> int:
        items.append(unpack_leaf(leaf))
        return len(items) - 1

    state, class_name = private_api.get_script_object_state(script_object)
    index_tree = private_api.map_tree(append_item, state)
    attributes = {}
    if "Conv" in class_name:
        attributes = {name: getattr(script_object, name)() for name in _CONVOLUTION_SETTINGS}
    return PackedWeights(items, (index_tree, class_name), attributes)


class WeightPacker:
    """Packs one argument of one op, and reuses the result while its tensors stay the same."""

    def __init__(self) -> None:
        self._cached: tuple[list[Any], Any] | None = None
        """The leaves and the packed argument, in one attribute so that threads see a valid pair."""

    def pack_argument(self, argument: Any) -> Any:
        leaves = list(iterate_leaves(argument))
        if self._cached is not None:
            cached_leaves, packed_argument = self._cached
            if all(map(operator.is_, leaves, cached_leaves, strict=False)):
                return packed_argument
        packed_argument = _pack_weights(argument)
        self._cached = (leaves, packed_argument)
        return packed_argument


def _pack_weights(tree: Any) -> Any:
    """`tree` with a script object for each `PackedWeights`: the inverse of `unpack_weights`."""
    if isinstance(tree, np.ndarray):
        return torch.tensor(tree)
    if not isinstance(tree, list):
        return tree
    items = [_pack_weights(item) for item in tree]
    if not isinstance(tree, PackedWeights):
        return items
    index_tree, class_name = tree.structure
    state = private_api.map_tree(items.__getitem__, index_tree)
    return private_api.create_script_object(state, class_name)
