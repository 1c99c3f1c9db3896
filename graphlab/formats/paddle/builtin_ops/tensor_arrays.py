"""Tensor arrays, in which a loop collects its results, as `paddle.nn.RNN` does.

An array is held as one tensor, with its items stacked along the first axis.
"""

import torch
from torch import Tensor

from graphlab.errors import GraphlabError
from graphlab.formats.paddle.builtin_ops.attributes import parse_dtype
from graphlab.formats.paddle.registry import register_builtin_op


@register_builtin_op
def create_array(*, dtype: str) -> Tensor:
    if torch.compiler.is_exporting():
        raise GraphlabError(
            "A tensor array, as in the loop of paddle.nn.RNN, runs but does not convert. "
            "Use paddle.nn.LSTM, GRU or SimpleRNN, or unroll the loop."
        )
    return torch.zeros(0, dtype=parse_dtype(dtype))


@register_builtin_op
def array_write(array: Tensor, item: Tensor, index: int) -> Tensor:
    """An `index` that is the array's length appends."""
    if index == 0 and len(array) <= 1:
        return item.unsqueeze(0)
    if not 0 <= index <= len(array) or item.shape != array.shape[1:]:
        raise GraphlabError(
            f"It writes an item of shape {list(item.shape)} at index {index} of an array of shape "
            f"{list(array.shape)}. Only arrays with items of one shape and no gaps are supported."
        )
    return torch.cat([array[:index], item.unsqueeze(0), array[index + 1 :]])


@register_builtin_op
def array_read(array: Tensor, index: int) -> Tensor:
    return array[index]


@register_builtin_op
def array_to_tensor(array: Tensor, *, axis: int, use_stack: bool) -> Tensor:
    join_items = torch.stack if use_stack else torch.cat
    return join_items(array.unbind(), axis)


@register_builtin_op
def assign_out(x: Tensor, target: Tensor) -> Tensor:
    """The loop of `paddle.nn.RNN` overwrites its condition with this."""
    return x
