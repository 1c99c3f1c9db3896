"""Keep sizes that depend on data symbolic, where Python code would make them the example's."""

import contextlib
import sys
from collections.abc import Iterator, Sized
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_BATCHED_NMS_MODULE_NAMES = ("torchvision.ops", "torchvision.ops.boxes")


@contextlib.contextmanager
def keep_sizes_symbolic(module: torch.nn.Module) -> Iterator[None]:
    """Replace `batched_nms`, and `len` wherever a class of `module` or a submodule is defined."""
    defining_names = {type(submodule).__module__ for submodule in module.modules()}
    with contextlib.ExitStack() as patches:
        for name in defining_names & sys.modules.keys():
            if not hasattr(sys.modules[name], "len"):
                patches.enter_context(mock.patch.object(sys.modules[name], "len", _get_length))
        for name in sys.modules.keys() & _BATCHED_NMS_MODULE_NAMES:
            patch = mock.patch.object(sys.modules[name], "batched_nms", _suppress_by_class)
            patches.enter_context(patch)
        yield


def _get_length(item: Sized) -> Any:
    """The built-in `len` converts its result to an integer."""
    if isinstance(item, Tensor) and item.dim() > 0:
        return item.shape[0]
    return len(item)


def _suppress_by_class(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Each class's boxes move away from the others'.

    For many boxes, torchvision's `batched_nms` instead loops over the classes that occur.
    """
    coordinates = torch.cat([boxes.flatten(), boxes.new_zeros(1)])  # there may be no boxes
    offsets = idxs.to(boxes.dtype) * (coordinates.max() - coordinates.min() + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)
