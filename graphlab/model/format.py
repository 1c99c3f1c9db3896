"""A format describes itself: how it is recognized, read, displayed, run and saved."""

import annotationlib
import enum
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.model.dialect import Dialect
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.quantization_params import QuantizationParams, QuantizationTable
from graphlab.model.runtime import Runtime
from graphlab.model.types import Shape, TensorType
from graphlab.system.paths import expand_path

if TYPE_CHECKING:
    from graphlab.model.model import Model


HEADER_BYTES = 512


class FileMatch(enum.IntEnum):
    """How strongly a format claims a file. The strongest claim wins."""

    NONE = 0
    FALLBACK = 1
    """The format has no magic number, so any file may be one of its own."""
    SUFFIX = 2
    """Only the file name matches. The format's reader can say what is wrong with the contents."""
    CONTAINER = 3
    """The header matches, but other formats have it too, as with ZIP and JSON."""
    SIGNATURE = 4
    """The header is unique to the format."""


class OpDocumentation(NamedTuple):
    """An op's documentation, and the names of its inputs and outputs."""

    text: str = ""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


@dataclass(frozen=True)
class LoadRequest:
    """The options of `gl.load`, for the readers that need them."""

    inputs: Any = None
    """Example inputs, from which a graph is traced if the source has none."""
    trusted: bool = False
    require_weights: bool = True
    dynamic_shapes: Any = None
    weights: str | os.PathLike[str] | None = None
    prefers_recording: bool = False
    """For a module, record the path of one call. That is many times faster than an export."""
    signature: str | None = None

    @property
    def weights_path(self) -> Path | None:
        """The file that `weights` names. Raises GraphlabError if it does not exist."""
        if self.weights is None:
            return None
        if not isinstance(self.weights, str | os.PathLike):
            type_name = type(self.weights).__name__
            raise GraphlabError(
                f"weights= takes the path of a file, not a {type_name}. Save it first."
            )
        path = expand_path(self.weights)
        if not os.path.isfile(path):
            raise GraphlabError(
                f"Cannot read weights={str(path)!r}: there is no such file. Check the path."
            )
        return path

    def reject_weights(self, source_name: str) -> None:
        """Raise GraphlabError if `weights` is set, for a source that holds its own."""
        if self.weights is not None:
            raise GraphlabError(
                f"{source_name} has its own weights. Leave weights= out: it is for a module, and "
                "for formats that keep their weights in a second file."
            )

    def reject_signature(self, source_name: str) -> None:
        """Raise GraphlabError if `signature` is set, for a source that has one graph."""
        if self.signature is not None:
            raise GraphlabError(
                f"{source_name} has no signatures to choose from. Leave signature= out: it is "
                "for a file with several entry points."
            )

    def reject_dynamic_shapes(self, source_name: str) -> None:
        """Raise GraphlabError if `dynamic_shapes` is set, for a source that is already a graph."""
        if self.dynamic_shapes is not None:
            raise GraphlabError(
                f"{source_name} already has its shapes. Leave dynamic_shapes= out: it is for "
                "exporting a PyTorch module."
            )


class Format(ABC):
    """One model format. Only `key`, `name`, `suffix`, `get_runtimes` and a way to read are needed.

    Every format is imported to recognize a file, so its module must import no heavy library.
    """

    key: ClassVar[str]
    """Its name as an extension, in lower case. `gl.convert` takes this."""
    name: ClassVar[str]
    """Its name in messages and titles."""
    suffix: ClassVar[str]
    """The suffix of the file that `save_model` writes."""
    other_suffixes: ClassVar[Sequence[str]] = ()
    """Further suffixes that `save_model` accepts."""
    converted_infix: ClassVar[str] = ""
    """Goes before `suffix` in the default file name of a converted model."""
    input_description: ClassVar[str] = ""
    """The in-memory types that `read_object` takes, for error messages."""
    has_batch_axis: ClassVar[bool] = True
    is_channels_last: ClassVar[bool] = False
    """Whether its images usually have the channel axis last, unlike those of a live module."""
    has_complex_tensors: ClassVar[bool] = True
    """If False, a complex tensor is held as real pairs on a last axis."""
    has_positional_output_names: ClassVar[bool] = False
    """Whether outputs may be named by their index, so that equal names prove nothing."""
    has_signatures: ClassVar[bool] = False
    """Whether a file may have several entry points, of which `LoadRequest.signature` names one."""
    has_static_quantization: ClassVar[bool] = False
    """Whether each quantized model has calibrated ranges that its `QuantizationTable` omits."""
    optimizer_name: ClassVar[str] = ""
    """The runtime whose optimizer may change what a full graph computes, for messages."""
    legacy_reproducer_files: ClassVar[Sequence[str]] = ()
    """The model files that `Fault.save` wrote before it had a manifest, the graph's first."""
    dialect: ClassVar[Dialect] = Dialect()

    # Recognizing and reading

    @property
    def input_suffix(self) -> str | None:
        """How the name of a model file usually ends. None if the format is only written."""
        return self.suffix

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        """Whether a file is of this format, by its name and its first `HEADER_BYTES` bytes."""
        return FileMatch.SUFFIX if self.is_model_file(path) else FileMatch.NONE

    def is_model_file(self, path: Path) -> bool:
        """Whether a search of a directory should count `path` as a model of this format."""
        return self.input_suffix is not None and path.name.lower().endswith(self.input_suffix)

    def find_graph_file(self, path: Path) -> Path | None:
        """The file to open instead, if `path` is a companion such as a weight file."""
        return None

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        """Open a file that `match_file` claimed. Raises GraphlabError if it is corrupt."""
        raise GraphlabError(f"{path.name} is {self.name}, which graphlab cannot read.")

    def match_object(self, source: object) -> bool:
        """Whether `read_object` takes `source`."""
        return False

    def is_module(self, source: object) -> bool:
        """Whether `source` is code, which has no graph until it is traced on inputs."""
        return False

    def read_object(self, source: Any, request: LoadRequest) -> Model:
        """Open an in-memory object that `match_object` accepted."""
        raise NotImplementedError

    def convert_tensor(self, data: object) -> np.ndarray | None:
        """`data` as an array, if it is a tensor of this format's framework."""
        return None

    # Describing

    def infer_types(self, model: Model) -> dict[ir.Value, TensorType]:
        """The type of every value. A dimension that stays unknown is measured in a run."""
        return model.get_declared_types()

    def build_quantization_table(self, model: Model) -> QuantizationTable:
        """The quantized tensors of the main graph."""
        return QuantizationTable()

    def get_input_qparams(self, model: Model) -> dict[str, QuantizationParams]:
        """The resolved scale of each input that the caller must quantize, by name."""
        return {}

    def get_scope(self, node: ir.Node) -> str:
        """The module that an op came from, such as 'encoder/layer.0/attention'."""
        return ""

    def get_source_line(self, node: ir.Node) -> str | None:
        """The line of the user's code that an op came from, as 'file.py:12: y = f(x)'."""
        return None

    def get_caption(self, node: ir.Node) -> str:
        """What an op's type omits, such as a fused activation, in a word or two."""
        return ""

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        return OpDocumentation()

    def get_output_keys(self, model: Model) -> list[str] | None:
        """The source's name for each output, if those differ from the graph's tensor names."""
        return None

    def has_quantized_weights(self, model: Model) -> bool:
        """Whether weights are quantized although the `QuantizationTable` does not list them."""
        return False

    def is_recorded_path(self, model: Model) -> bool:
        """Whether `model` is the one path through Python code that its example inputs took."""
        return False

    def order_outputs(self, names: list[str]) -> list[str] | None:
        """The output `names` in the order of the model's source, or None if that is unknown."""
        return names

    # Running

    @abstractmethod
    def get_runtimes(self) -> list[type[Runtime]]:
        """The format's own runtimes, the default first."""

    def flatten_inputs(self, model: Model, inputs: Any) -> Any:
        """Convert the nested arguments that a framework allows to a flat tuple or dict."""
        return inputs

    def adapt_inputs(self, model: Model, feeds: dict[str, Any]) -> dict[str, Any]:
        """Convert feeds that suit the source of a conversion to this format's layout."""
        return feeds

    def check_inputs(self, model: Model, feeds: Mapping[str, Any]) -> None:  # noqa: B027
        """Raise GraphlabError for feeds that fit the declared types but violate a guard."""

    def get_default_shapes(self, model: Model) -> dict[str, Shape]:
        """Input shapes that the file suggests but does not require."""
        return {}

    def get_default_dims(self, model: Model) -> dict[str, int]:
        """Sizes that the file suggests for its dynamic dimensions."""
        return {}

    def has_default_optimization(self, model: Model) -> bool:
        """Whether a full-graph run applies optimizations that `model.on` did not request."""
        return False

    def normalize_output(self, value: ir.Value, data: Any) -> Any:
        """Undo what a runtime changes in the data of the graph output `value`."""
        return data

    # Writing

    @property
    def save_options(self) -> list[str]:
        """The keyword parameters of `save_model`, which follow `model` and `path`."""
        signature = inspect.signature(
            self.save_model, annotation_format=annotationlib.Format.STRING
        )
        return list(signature.parameters)[2:]

    def finalize_extracted_model(self, extracted: ir.Model, source: Model) -> None:  # noqa: B027
        """Add the format's own metadata to a subgraph that was extracted from `source`."""

    def save_model(self, model: Model, path: Path) -> None:
        """Write `model` atomically. The options of `Model.save` are further keyword parameters."""
        raise GraphlabError(
            f"{model.name} is a {self.name} graph, which cannot be saved. "
            "Load its original instead."
        )

    def load_saved_model(self, model: Model, path: Path) -> Model:
        """Open the file that `save_model` has just written from `model`, as its users will."""
        return self.read_file(path, LoadRequest())


FORMATS = ExtensionPoint[Format]("formats", "format")
