"""Decide which inputs a comparison runs on, and in which side's form they are held.

The sources are already open: each side is a `Model`, a live module or dumped tensors.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphlab.comparison.declared_shapes import guess_shape, map_declared_shapes
from graphlab.comparison.feeds import (
    adapt_feeds,
    get_required_inputs,
    has_known_inputs,
    to_channels_first,
)
from graphlab.comparison.function_subject import FunctionSubject
from graphlab.comparison.module_adapter import trace_module
from graphlab.comparison.module_subject import TEMPLATE_KEY, ModuleSubject
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.precision import has_low_precision
from graphlab.comparison.reference import DumpReference
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.errors import GraphlabError
from graphlab.execution.decoder_variants import constrain_decoder_shapes
from graphlab.execution.decoding import DecodeOptions, add_initial_state
from graphlab.execution.inputs import Feeds, bind_inputs, read_arrays
from graphlab.execution.loading import bind_example_inputs, resolve_feeds
from graphlab.model import Model
from graphlab.model.preprocessing import PreparedFeeds
from graphlab.model.repository import load_repository
from graphlab.model.sources import Dims, Inputs, LiveModule
from graphlab.model.types import Shape

type ResolvedReference = Model | LiveModule | DumpReference


@dataclass
class InputBinding:
    model: Subject
    reference: Subject | DumpReference
    interface_model: Model
    """The feeds have the names and types of this graph's inputs. Each side adapts them."""
    is_generated: bool = False
    notes: list[str] = field(default_factory=list)
    """The files and submodules that were chosen, and how raw inputs were prepared."""
    prepare_sample: Callable[[Inputs], Any] = read_arrays
    """Converts raw inputs and array files to arrays."""

    def __post_init__(self) -> None:
        if self.interface_model.format.get_input_qparams(self.interface_model):
            for subject in self.subjects:
                if isinstance(subject, GraphSubject):
                    subject.feed_source = self.interface_model

    @property
    def subjects(self) -> list[Subject]:
        """The sides that can run, the model first."""
        return [side for side in (self.model, self.reference) if isinstance(side, Subject)]

    @property
    def has_two_modules(self) -> bool:
        return isinstance(self.model, ModuleSubject) and isinstance(self.reference, ModuleSubject)

    def compute_expected_outputs(
        self, feeds: Feeds, timeout_seconds: float | None = None
    ) -> Outputs | None:
        """Run the reference, or return None for dumps.

        Raises GraphlabError if the reference or the model's declared interface rejects `feeds`.
        """
        self.model.bind_feeds(feeds)
        if isinstance(self.reference, DumpReference):
            return None
        return self.reference.compute_outputs(feeds, timeout_seconds)

    def bind_sample(self, sample: Inputs, decoding: DecodeOptions | None = None) -> Feeds:
        """Convert one item of `samples=`, in the form of either side, to feeds."""
        if decoding is not None:
            sample = add_initial_state(self.interface_model, sample, decoding)
        sample = self.prepare_sample(sample)
        for subject in self.subjects:
            if isinstance(subject, ModuleSubject) and subject.template is not None:
                return self._bind_arguments(subject, sample)
        try:
            return bind_inputs(self.interface_model, sample)
        except GraphlabError:
            for subject in self.subjects:
                if isinstance(subject, GraphSubject):
                    with contextlib.suppress(GraphlabError):
                        feeds = bind_inputs(subject.model, sample)
                        return adapt_feeds(feeds, self.interface_model, subject.model)
            raise

    def find_declared_shapes(self, feeds: Feeds) -> dict[str, Shape]:
        """Return the shape of each feed, with a name for each dynamic dimension of the model."""
        arrays = {name: data for name, data in feeds.items() if isinstance(data, np.ndarray)}
        for subject in self.subjects:
            if isinstance(subject, GraphSubject) and subject.format.has_batch_axis:
                shapes = map_declared_shapes(subject.model, arrays, subject.bind_feeds(feeds))
                return constrain_decoder_shapes(feeds, shapes)
        if self.has_two_modules:
            return {name: guess_shape(array) for name, array in arrays.items()}
        return {}

    def _bind_arguments(self, subject: ModuleSubject, arguments: Any) -> Feeds:
        """Bypass `interface_model`: a trace holds only for the first sample's shapes and values."""
        arrays = subject.find_tensors(arguments)
        names = list(self.interface_model.example_inputs or {})
        if len(arrays) != len(names):
            raise GraphlabError(
                f"A sample has {len(arrays)} tensors, and the first has {len(names)}. "
                "Give each the same arguments."
            )
        return dict(zip(names, arrays, strict=True)) | {TEMPLATE_KEY: arguments}


def bind_subjects(
    model: Model | LiveModule, reference: ResolvedReference, inputs: Any, dims: Dims | None
) -> InputBinding:
    """Pair the two sides. The interface has example inputs, unless they must be generated."""
    binding = _bind_inputs(model, reference, inputs, dims)
    if arrays := _find_channels_first_inputs(binding):
        with contextlib.suppress(GraphlabError):  # the first binding reports the module's error
            is_generated = binding.is_generated
            binding = _bind_inputs(model, reference, arrays, None)
            binding.is_generated = is_generated
    return binding


def _find_channels_first_inputs(binding: InputBinding) -> tuple[np.ndarray, ...] | None:
    """Return real, channels-first inputs if a module rejects those of a channels-last graph."""
    graph = binding.interface_model
    modules = [subject for subject in binding.subjects if isinstance(subject, ModuleSubject)]
    if not modules or not graph.format.is_channels_last:
        return None
    feeds = resolve_feeds(graph)
    try:
        modules[0].compute_outputs(feeds)
    except GraphlabError:
        return to_channels_first(feeds, graph)
    return None


def _bind_inputs(
    model: Model | LiveModule, reference: ResolvedReference, inputs: Any, dims: Dims | None
) -> InputBinding:
    if not isinstance(model, Model):
        if isinstance(inputs, PreparedFeeds) and isinstance(reference, Model):
            if inputs.keys() <= reference.values.keys():  # they were prepared for the reference
                return _bind_module(model, bind_example_inputs(reference, inputs), None, None)
        return _bind_module(model, reference, inputs, dims)
    subject = GraphSubject(model, is_deployed=True)
    if inputs is None and model.example_inputs is None and isinstance(reference, DumpReference):
        inputs = _read_dumped_inputs(model, reference)
    if inputs is not None:
        return _bind_provided_inputs(subject, reference, inputs, dims)
    interface_model = _choose_interface(model, reference, dims)
    return InputBinding(
        subject,
        _create_reference_subject(reference, model),
        bind_example_inputs(interface_model, None, dims),
        is_generated=interface_model.example_inputs is None or bool(dims),
    )


def bind_function(
    model: Model | LiveModule, function: Callable[..., Any], inputs: Any, dims: Dims | None
) -> InputBinding:
    """Like `bind_subjects`, for a reference that is a plain callable."""
    subject: Subject
    if isinstance(model, Model):
        subject = GraphSubject(model, is_deployed=True)
        interface_model = bind_example_inputs(model, inputs, dims)
    else:
        subject = ModuleSubject(model, inputs)
        interface_model = trace_module(model, inputs, dims)
        subject.cache_trace(interface_model, resolve_feeds(interface_model))
    is_generated = interface_model.example_inputs is None or bool(dims)
    reference = FunctionSubject(function, subject, inputs)
    return InputBinding(subject, reference, interface_model, is_generated)


def _bind_provided_inputs(
    subject: GraphSubject, reference: ResolvedReference, inputs: Any, dims: Dims | None
) -> InputBinding:
    """Bind `inputs` to the model, or else to the reference."""
    model = subject.model
    if isinstance(reference, Model):
        # If the model lost the batch axis in a conversion, only the reference knows the sizes.
        prefers_reference = not model.format.has_batch_axis
    else:
        # A module must get a cache object itself, whose class and position no tensor shows.
        prefers_reference = _has_cache(inputs)
    if prefers_reference and not dims:
        if binding := _bind_to_reference(subject, reference, inputs):
            return binding
    try:
        reference_subject = _create_reference_subject(reference, model)
        return InputBinding(subject, reference_subject, bind_example_inputs(model, inputs, dims))
    except GraphlabError:
        binding = None if dims else _bind_to_reference(subject, reference, inputs)
        if binding is None:
            raise
        return binding


def _has_cache(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and load_repository().flatten_caches(inputs) is not inputs


def _bind_to_reference(
    subject: GraphSubject, reference: ResolvedReference, inputs: Any
) -> InputBinding | None:
    """Bind `inputs` in the reference's form. The model may lack some, or take other dtypes."""
    if isinstance(reference, DumpReference):
        return None
    try:
        if isinstance(reference, Model):
            interface_model = bind_example_inputs(reference, inputs)
        else:
            interface_model = trace_module(reference, inputs, is_reference=True)
        feeds = resolve_feeds(interface_model)
        adapt_feeds(feeds, subject.model, interface_model)
    except GraphlabError:
        return None
    if isinstance(reference, Model):
        return InputBinding(subject, _create_graph_reference(reference), interface_model)
    reference_subject = ModuleSubject(reference, inputs, is_reference=True)
    reference_subject.cache_trace(interface_model, feeds)
    return InputBinding(subject, reference_subject, interface_model)


def _bind_module(
    module: LiveModule, reference: ResolvedReference, inputs: Any, dims: Dims | None
) -> InputBinding:
    if inputs is None and isinstance(reference, Model):
        return InputBinding(
            ModuleSubject(module, may_add_batch_axis=not reference.format.has_batch_axis),
            _create_graph_reference(reference),
            bind_example_inputs(reference, None, dims),
            is_generated=reference.example_inputs is None or bool(dims),
        )
    subject = ModuleSubject(module, inputs)
    try:
        interface_model = trace_module(module, inputs, dims)
        subject.cache_trace(interface_model, resolve_feeds(interface_model))
    except GraphlabError:
        if inputs is None or isinstance(reference, Model | DumpReference):
            raise
        # The inputs may have the reference's float dtype.
        interface_model = trace_module(reference, inputs, dims)
    if isinstance(reference, Model | DumpReference):
        reference_subject = _create_reference_subject(reference, interface_model)
    else:
        reference_subject = ModuleSubject(reference, inputs, is_reference=True)
    return InputBinding(subject, reference_subject, interface_model)


def _choose_interface(model: Model, reference: ResolvedReference, dims: Dims | None) -> Model:
    """Return the side that specifies more about the inputs."""
    if not isinstance(reference, Model) or dims:
        return model
    if model.example_inputs is None and _is_more_specific(reference, model):
        with contextlib.suppress(GraphlabError):
            adapt_feeds(resolve_feeds(reference), model, reference)
            return reference
    if model.example_inputs is not None and not model.format.has_batch_axis:
        with contextlib.suppress(GraphlabError):
            return bind_example_inputs(reference, adapt_feeds(model.example_inputs, reference))
        # A conversion may reshape an input in a way that cannot be undone, as a scalar to [1].
        if has_known_inputs(reference):
            with contextlib.suppress(GraphlabError):
                adapt_feeds(resolve_feeds(reference), model)
                return reference
    return model


def _is_more_specific(reference: Model, model: Model) -> bool:
    """Return whether `reference` may have information about the inputs that `model` lacks."""
    has_more_inputs = len(get_required_inputs(reference)) > len(get_required_inputs(model))
    has_default_dims = bool(reference.format.get_default_dims(reference))
    return (
        has_known_inputs(reference)
        or has_default_dims
        or has_more_inputs
        or not model.format.has_batch_axis
    )


def _create_reference_subject(
    reference: ResolvedReference, model: Model
) -> Subject | DumpReference:
    if isinstance(reference, DumpReference):
        return reference
    if isinstance(reference, Model):
        return _create_graph_reference(reference)
    may_add_batch_axis = not model.format.has_batch_axis
    return ModuleSubject(reference, may_add_batch_axis=may_add_batch_axis, is_reference=True)


def _create_graph_reference(reference: Model) -> GraphSubject:
    # Op by op, a graph computes what its file specifies, which a default optimizer may change.
    # At low precision, however, the fused kernels are a part of what the model computes.
    has_default_optimization = reference.format.has_default_optimization(reference)
    is_deployed = not has_default_optimization or has_low_precision(reference)
    return GraphSubject(reference.runtime.get_reference_model(reference), is_deployed=is_deployed)


def _read_dumped_inputs(model: Model, dumps: DumpReference) -> Feeds:
    arrays = {}
    for name in model.inputs:
        dumped_tensor = dumps.find_by_name(name)
        if dumped_tensor is None:
            raise GraphlabError(
                f"{dumps.name} does not hold input {name!r}. "
                "Pass the inputs that the tensors were dumped for."
            )
        arrays[name] = dumped_tensor.load_array()
    return adapt_feeds(arrays, model)
