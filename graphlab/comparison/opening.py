"""Open the two sides of a comparison, and prepare raw inputs once for both."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphlab.comparison.binding import InputBinding, bind_function, bind_subjects
from graphlab.comparison.feeds import is_module
from graphlab.comparison.function_subject import is_function
from graphlab.comparison.reference import DumpReference, is_dump
from graphlab.comparison.subjects import GraphSubject
from graphlab.errors import GraphlabError
from graphlab.execution.input_preparation import has_raw_inputs, prepare_inputs
from graphlab.execution.inputs import read_arrays
from graphlab.execution.loading import (
    attach_example_inputs,
    check_inputs_or_dims,
    create_example_inputs,
    get_pretrained_source,
    open_resolved_source,
    resolve_feeds,
)
from graphlab.model import LoadRequest, Model
from graphlab.model.preprocessing import PreparedFeeds, copy_preparation_record
from graphlab.model.repository import ResolvedSource, load_repository, resolve_source
from graphlab.model.sources import Dims, Inputs


@dataclass
class _Sides:
    """Each `source` is a `Model` or a live module. The reference's may be dumps or a function."""

    model: ResolvedSource
    reference: ResolvedSource
    inputs: Any

    def prepare_inputs(self, inputs: Any) -> Any:
        """Raw inputs are prepared for a graph if there is one, since it states what it needs."""
        target = self.model.source
        if not isinstance(target, Model) and isinstance(self.reference.source, Model):
            if self.reference.source.format.has_batch_axis:
                target = self.reference.source
        preprocessors = [self.model.preprocessor, self.reference.preprocessor]
        return read_arrays(prepare_inputs(target, inputs, preprocessors))


def bind_sources(
    model: Any, reference: Any, inputs: Inputs | None, dims: Dims | None
) -> InputBinding:
    """Open both sides, and bind `inputs` to them."""
    sides = _open_sides(model, reference, inputs, dims)
    prepared_inputs = sides.prepare_inputs(sides.inputs)
    bind_sides = bind_function if is_function(sides.reference.source) else bind_subjects
    binding = bind_sides(sides.model.source, sides.reference.source, prepared_inputs, dims)
    binding.prepare_sample = sides.prepare_inputs
    interface_model = binding.interface_model
    if interface_model.preprocessor is None:
        if preprocessor := sides.model.preprocessor or sides.reference.preprocessor:
            binding.interface_model = dataclasses.replace(
                interface_model, preprocessor=preprocessor
            )
    notes = [*sides.model.notes, *sides.reference.notes, *binding.interface_model.input_notes]
    if isinstance(prepared_inputs, PreparedFeeds):
        notes += prepared_inputs.notes
    binding.notes += [note.removesuffix(".") for note in dict.fromkeys(notes)]
    return binding


def load_beside_reference(
    source: Any,
    reference: Any,
    inputs: Inputs | None,
    dims: Dims | None = None,
    trusted: bool = False,
) -> Model:
    """Open `source` as `gl.load` does, but as the model of a comparison with `reference`.

    Raw inputs may then be prepared by the reference's tokenizer or processor, and a module is
    reduced to the part that the reference was exported from.
    """
    check_inputs_or_dims(inputs, dims)
    resolved = open_trusted_source(source, inputs) if trusted else resolve_source(source)
    if inputs is not None:
        resolved = get_pretrained_source(resolved.source) or resolved
    needs_reference = is_module(resolved.source) if inputs is None else has_raw_inputs(inputs)
    if reference is None or not needs_reference:
        return open_resolved_source(resolved, inputs, dims)
    binding = bind_sources(resolved, reference, inputs, dims)
    feeds = resolve_feeds(binding.interface_model)
    if isinstance(binding.model, GraphSubject):
        model, model_feeds = binding.model.model, binding.model.bind_feeds(feeds)
    else:
        model, model_feeds = binding.model.trace_graph(feeds)
    return attach_example_inputs(model, copy_preparation_record(feeds, model_feeds))


def open_trusted_source(source: Any, inputs: Inputs | None) -> ResolvedSource:
    """Do all that needs `trusted=True`, an option that a comparison does not have."""
    resolved = resolve_source(source, trusted=True)
    if resolved.parts or not isinstance(resolved.source, Path):
        return resolved
    request = LoadRequest(trusted=True)
    try:
        model = open_resolved_source(resolved, request=request)
    except GraphlabError:  # TorchScript has no graph without inputs
        model = open_resolved_source(resolved, inputs, request=request)
    return resolved._replace(source=model)


def resolve_reference(source: Any) -> ResolvedSource:
    """Like `resolve_source`, for a source that may also be dumps or a function."""
    if isinstance(source, ResolvedSource):
        return source
    if is_function(source):
        return ResolvedSource(source)
    if is_dump(source):
        return ResolvedSource(DumpReference(source))
    return resolve_source(source)


def _open_sides(model: Any, reference: Any, inputs: Any, dims: Dims | None) -> _Sides:
    resolved_reference = resolve_reference(reference)
    resolved_model = resolve_source(model)
    if is_function(resolved_model.source):
        raise GraphlabError(
            "A function can only be the reference, since it has no graph. Swap the arguments."
        )
    # A trace holds only for the shapes of its example, so a pretrained module is called instead.
    if pretrained_source := get_pretrained_source(resolved_reference.source):
        has_own_inputs = getattr(resolved_model.source, "example_inputs", None) is not None
        if inputs is None and not dims and not has_own_inputs:
            feeds = resolved_reference.source.example_inputs
            inputs = feeds.raw_inputs if isinstance(feeds, PreparedFeeds) else feeds
        resolved_reference = pretrained_source
    if inputs is not None:
        resolved_model = get_pretrained_source(resolved_model.source) or resolved_model
    sides = _Sides(_read_graph(resolved_model), _read_graph(resolved_reference), inputs)
    has_graph = any(isinstance(side.source, Model) for side in (sides.model, sides.reference))
    if inputs is None and not dims and not has_graph:
        sides.inputs = create_example_inputs(sides.model)
    sides.reference = _select_submodule(sides.reference, sides.model.source)
    sides.model = _select_submodule(sides.model, sides.reference.source)
    return sides


def _read_graph(resolved: ResolvedSource) -> ResolvedSource:
    source = resolved.source
    if isinstance(source, DumpReference) or is_module(source) or is_function(source):
        return resolved
    return resolved._replace(source=open_resolved_source(resolved))


def _select_submodule(resolved: ResolvedSource, other_side: Any) -> ResolvedSource:
    if not isinstance(other_side, Model) or not is_module(resolved.source):
        return resolved
    return load_repository().select_submodule(resolved, other_side)
