"""Export modules that use a `PackedSequence`, whose shapes depend on the values of its lengths.

`torch.export` cannot infer the shapes of aten's packing ops. So it traces a placeholder for each,
which only has a shape rule, and the graph then gets the aten op back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphlab.formats.torch import private_api
from graphlab.formats.torch.recurrent import RECURRENT_OPS, States, create_empty_outputs

_NAMESPACE = "graphlab_placeholders"
_BATCH_SIZE_ATTRIBUTE = "graphlab_batch_size"


def set_batch_size(batch_sizes: Tensor, batch_size: int) -> None:
    """Record the value of `batch_sizes[0]`, which a tracer cannot read from the tensor."""
    setattr(batch_sizes, _BATCH_SIZE_ATTRIBUTE, batch_size)


def find_batch_size(batch_sizes: Tensor) -> int | None:
    return getattr(batch_sizes, _BATCH_SIZE_ATTRIBUTE, None)


@contextlib.contextmanager
def trace_with_placeholders(module: torch.nn.Module) -> Iterator[None]:
    """A context for exporting `module`. Call `replace_placeholders` on the resulting program."""
    layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, torch.nn.RNNBase)]
    if not layers:
        yield
        return
    with contextlib.ExitStack() as stack:
        for layer in layers:
            layer.check_forward_args = functools.partial(_check_forward_args, layer)
            stack.callback(delattr, layer, "check_forward_args")
        with _PlaceholderMode():
            yield


def replace_placeholders(program: torch.export.ExportedProgram) -> None:
    ops_by_placeholder = {placeholder: op for op, placeholder in _define_placeholders().items()}
    for module in program.graph_module.modules():
        for fx_node in module.graph.nodes:
            fx_node.target = ops_by_placeholder.get(fx_node.target, fx_node.target)


def _check_forward_args(layer: Any, x: Tensor, states: States, batch_sizes: Tensor | None) -> None:
    """For a packed `x`, the original calls `int` on the batch size, which makes that static."""
    if batch_sizes is None:
        type(layer).check_forward_args(layer, x, states, batch_sizes)
    else:
        layer.check_input(x, batch_sizes)


class _PlaceholderMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._placeholders = {
            getattr(torch, op.overloadpacket.__name__): placeholder
            for op, placeholder in _define_placeholders().items()
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.__getitem__ and type(args[1]) is int and args[1] == 0:
            batch_size = find_batch_size(args[0])
            if batch_size is not None:
                return batch_size
        if function not in self._placeholders or not _is_lengths_or_batch_sizes(args[1]):
            return function(*args, **kwargs)
        outputs = self._placeholders[function](*args, **kwargs)
        if function is private_api.PACK_FUNCTION:
            _, lengths, _ = args
            set_batch_size(outputs[1], lengths.shape[0])
        return outputs


def _is_lengths_or_batch_sizes(argument: Any) -> bool:
    """For a padded batch, the second argument of a recurrent op is its float state."""
    return isinstance(argument, Tensor) and argument.dtype == torch.int64


@functools.cache
def _define_placeholders() -> dict[Any, Any]:
    """The placeholder of each aten op."""
    shape_rules: dict[Any, Callable[..., Any]] = {
        private_api.PACK_OP: _infer_packed_outputs,
        private_api.UNPACK_OP: _infer_padded_outputs,
        **{op.data: _infer_recurrent_outputs for op in RECURRENT_OPS},
    }
    placeholders = {}
    for op, shape_rule in shape_rules.items():
        name = op.overloadpacket.__name__
        signature = str(private_api.get_op_schema(op)).partition("(")[2]
        signature = signature.replace("int total_length", "SymInt total_length")
        torch.library.define(f"{_NAMESPACE}::{name}", f"({signature}")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", shape_rule)
        placeholders[op] = getattr(getattr(torch.ops, _NAMESPACE), name).default
    return placeholders


def _infer_packed_outputs(
    x: Tensor, lengths: Tensor, is_batch_first: bool
) -> tuple[Tensor, Tensor]:
    context = torch.library.get_ctx()
    token_count = context.new_dynamic_size(min=1)
    max_length = context.new_dynamic_size(min=1)
    private_api.assert_size(max_length <= x.shape[1 if is_batch_first else 0])
    return x.new_empty(token_count, *x.shape[2:]), lengths.new_empty(max_length)


def _infer_padded_outputs(
    data: Tensor, batch_sizes: Tensor, is_batch_first: bool, padding_value: float, length: int
) -> tuple[Tensor, Tensor]:
    batch_size = find_batch_size(batch_sizes)
    if batch_size is None:  # the packed sequence is an input of the module
        batch_size = torch.library.get_ctx().new_dynamic_size(min=1)
    padded = data.new_empty(length, batch_size, *data.shape[1:])
    return padded.transpose(0, 1) if is_batch_first else padded, batch_sizes.new_empty(batch_size)


def _infer_recurrent_outputs(
    data: Tensor, batch_sizes: Tensor, states: States, *options: Any
) -> tuple[Tensor, ...]:
    *_, is_bidirectional = options
    return tuple(create_empty_outputs(data, states, is_bidirectional))
