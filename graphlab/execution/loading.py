"""`gl.load`, and the first step of every call: resolving a model and the inputs to run it on."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.execution.input_generation import generate_inputs
from graphlab.execution.input_preparation import (
    has_raw_inputs,
    prepare_inputs,
    warn_about_assumption,
)
from graphlab.execution.inputs import Feeds, bind_inputs, read_arrays
from graphlab.execution.program import Program, ValueStore
from graphlab.model import Model, TensorType
from graphlab.model.format import LoadRequest
from graphlab.model.preprocessing import copy_preparation_record
from graphlab.model.reading import find_module_format, read_model
from graphlab.model.repository import ResolvedSource, resolve_source
from graphlab.model.sources import Dims, FilePath, Inputs, ModelSource

_PRETRAINED_SOURCE_KEY = "pretrained source"
"""In `Model.cache`, which a rewrite and `Model.on` reset."""


def load(
    source: ModelSource,
    inputs: Inputs | None = None,
    *,
    dims: Dims | None = None,
    trusted: bool = False,
    require_weights: bool = True,
    dynamic_shapes: Mapping[str, object] | tuple[object, ...] | list[object] | None = None,
    weights: FilePath | None = None,
    signature: str | None = None,
) -> Model:
    """Open a model.

    Args:
        source: A file, a directory, a hub name such as "hf://org/name", an `onnx.ModelProto`, an
            `ExportedProgram` or an `nn.Module`.
        inputs: Example inputs: arrays, text, an image or a WAV file. They make the shapes static,
            and are the default for later calls. A module is traced on them.
        dims: Sizes for generated example inputs, such as {"batch": 2}, instead of `inputs`.
        trusted: Allow files and repositories whose loading can run code.
        require_weights: With False, a model whose external data is missing opens for viewing.
        dynamic_shapes: For a module, the argument of `torch.export.export`.
        weights: A weight file that is not beside the graph: .pdiparams or .npz for Paddle, .bin
            for ncnn and pnnx, or a state dict for a module or TorchScript.
        signature: For a TFLite file with several signatures, the key of the one to open.

    Returns:
        The model, in its own format's ops.

    Raises:
        GraphlabError: The source is missing or corrupt, the inputs do not fit it, or it cannot
            use an option.
    """
    check_inputs_or_dims(inputs, dims)
    request = LoadRequest(
        None, trusted, require_weights, dynamic_shapes, weights, signature=signature
    )
    resolved = resolve_source(source, trusted)
    if inputs is not None and (pretrained_source := get_pretrained_source(source)):
        assert isinstance(source, Model)
        with contextlib.suppress(GraphlabError):  # other shapes than the traced ones
            if not has_raw_inputs(inputs):
                return bind_example_inputs(read_model(source, request), inputs)
        resolved = pretrained_source
    if resolved.parts:
        warn_about_assumption(resolved.notes[0])
    return open_resolved_source(resolved, inputs, dims, request)


def open_resolved_source(
    resolved: ResolvedSource,
    inputs: Inputs | None = None,
    dims: Dims | None = None,
    request: LoadRequest = LoadRequest(),
) -> Model:
    """Read or trace the source, and bind `inputs` to it."""
    source = resolved.source
    if find_module_format(source) is not None:
        if inputs is None and not dims:
            inputs = create_example_inputs(resolved)
        inputs = prepare_inputs(source, inputs, [resolved.preprocessor])
    if not has_raw_inputs(inputs):
        inputs = read_arrays(inputs)
    model = read_model(source, dataclasses.replace(request, inputs=inputs))
    if model is not source:
        model = dataclasses.replace(
            model, preprocessor=resolved.preprocessor, source_notes=resolved.notes
        )
    if resolved.is_pretrained and request.weights is None and request.dynamic_shapes is None:
        model.cache[_PRETRAINED_SOURCE_KEY] = resolved
    return bind_example_inputs(model, inputs, dims)


def get_pretrained_source(source: object) -> ResolvedSource | None:
    """The module that graphlab built and traced for `source`, if that is an unchanged trace."""
    return source.cache.get(_PRETRAINED_SOURCE_KEY) if isinstance(source, Model) else None


def create_example_inputs(resolved: ResolvedSource) -> Any:
    """Feeds on which a pretrained module can be traced, or None for any other source."""
    if not resolved.is_pretrained or resolved.preprocessor is None:
        return None
    example = resolved.preprocessor.create_example()
    feeds = prepare_inputs(resolved.source, example, [resolved.preprocessor])
    if feeds is not None:
        feeds.notes.insert(0, "No inputs were given, so a built-in example is used.")
    return feeds


def check_inputs_or_dims(inputs: Inputs | None, dims: Dims | None) -> None:
    """Raise GraphlabError if both are given."""
    if inputs is not None and dims:
        raise GraphlabError(
            "dims= sizes generated inputs, so it cannot be combined with inputs. Pass one of them."
        )


def bind_example_inputs(
    model: Model, inputs: Inputs | None = None, dims: Dims | None = None
) -> Model:
    """`model` with `inputs`, or with inputs generated for `dims`. With neither, `model` itself."""
    check_inputs_or_dims(inputs, dims)
    if dims:
        inputs = generate_inputs(model, dims)
    if inputs is None:
        return model
    return attach_example_inputs(model, bind_inputs(model, inputs))


def prepare_model_and_feeds(
    source: ModelSource, inputs: Inputs | None = None, dims: Dims | None = None
) -> tuple[Model, Feeds]:
    """Load `source`, with feeds from `inputs`, or its example inputs, or else generated ones."""
    model = load(source, inputs, dims=dims)
    return model, resolve_feeds(model)


def resolve_feeds(model: Model) -> Feeds:
    """The example inputs of `model`, or else generated ones."""
    if model.example_inputs is None:
        return bind_inputs(model, generate_inputs(model))
    return copy_preparation_record(model.example_inputs, dict(model.example_inputs))


def attach_example_inputs(model: Model, feeds: Mapping[str, Any]) -> Model:
    """A copy of `model` whose shapes and default inputs are those of `feeds`, already bound."""
    if model.example_inputs is feeds:
        return model
    return dataclasses.replace(model, example_inputs=feeds, measure_types=_measure_types)


def _measure_types(model: Model) -> dict[ir.Value, TensorType]:
    """The types that a run on the example inputs produces, up to the first op that fails."""
    types = {}
    with contextlib.suppress(GraphlabError):
        program = Program.from_model(model)
        values = ValueStore(program, model.example_inputs or {})
        instructions = iterate_with_progress(program.compute_instructions, "Measuring shapes")
        for instruction in program.execute_instructions(values, instructions, free=True):
            for value in instruction.outputs:
                types[value] = TensorType.from_data(program.runtime.to_array(values[value]))
    return types
