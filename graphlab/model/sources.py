"""The types of the arguments that the public calls share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike

from graphlab.model.model import Model


class LiveModule(Protocol):
    """Code that computes a network, such as a `torch.nn.Module`."""

    forward: Callable[..., Any]


class ExportedGraph(Protocol):
    """A traced module, such as a `torch.export.ExportedProgram`."""

    @property
    def graph_module(self) -> Any: ...


class ProtobufModel(Protocol):
    """A parsed model file, such as an `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


class RasterImage(Protocol):
    """A `PIL.Image.Image`."""

    def getbands(self) -> tuple[str, ...]: ...


type FilePath = str | os.PathLike[str]

type ModelSource = Model | FilePath | LiveModule | ExportedGraph | ProtobufModel
"""Anything that `gl.load` opens. A str may also be a hub name, as in "hf://org/name"."""

type Inputs = Mapping[str, object] | Sequence[object] | ArrayLike | FilePath | RasterImage
"""Arrays or tensors by name or in order, a single one, or the path of a .npy or .npz file.

Or raw inputs: text, an image (a path or a PIL image), the path of a WAV file, or a list of those.
"""

type Dims = Mapping[str, int]
"""A size for each named dynamic dimension."""
