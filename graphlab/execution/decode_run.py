"""Run one model for several decode steps, on its own greedy tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphlab.errors import GraphlabError
from graphlab.execution.decoding import DecodeLoop, DecodeOptions, add_initial_state
from graphlab.execution.inputs import Feeds, bind_inputs
from graphlab.execution.loading import (
    check_inputs_or_dims,
    get_pretrained_source,
    open_resolved_source,
    prepare_model_and_feeds,
    resolve_feeds,
)
from graphlab.execution.program import FrameSequence, Program, create_main_frame
from graphlab.model import Model
from graphlab.model.format import LoadRequest
from graphlab.model.reading import find_module_format
from graphlab.model.repository import ResolvedSource, resolve_source
from graphlab.model.sources import Dims


class DecodeStep(NamedTuple):
    model: Model
    feeds: Feeds
    tokens: np.ndarray | None
    """Those that the step chose, one for each sequence of the batch."""


@dataclass
class DecodeRun:
    model: Model
    feeds: Feeds
    """Those of the first step."""
    loop: DecodeLoop
    module: ResolvedSource | None = None
    """The source of `model`, if it is a trace. That holds for one length of the cache only."""

    @classmethod
    def from_source(
        cls, source: Any, inputs: Any, dims: Dims | None, options: DecodeOptions
    ) -> DecodeRun:
        """Open `source`. The arguments are those of a public call."""
        resolved, inputs = open_with_initial_state(source, inputs, options)
        module: ResolvedSource | None = resolved
        if isinstance(resolved.source, Model):
            module = get_pretrained_source(resolved.source)
            model, feeds = prepare_model_and_feeds(resolved.source, inputs, dims)
        else:
            model, feeds = _trace_module(resolved, inputs, dims)
        return cls(model, feeds, DecodeLoop(model, options, is_module=module is not None), module)

    @property
    def step_count(self) -> int:
        return self.loop.options.step_count

    def run_steps(
        self, compute_outputs: Callable[[Model, Feeds], Mapping[str, Any]]
    ) -> Iterator[DecodeStep]:
        """Yield each step after `compute_outputs` has run it."""
        model = self.model
        feeds = self.feeds
        for next_step in range(1, self.step_count + 1):
            outputs = compute_outputs(model, feeds)
            tokens = self.loop.choose_tokens(outputs)
            yield DecodeStep(model, feeds, tokens)
            if next_step < self.step_count:
                model, feeds = self._prepare_step(model, feeds, outputs, next_step)

    def generate_frames(self) -> FrameSequence:
        """Yield the main frame of each step."""
        model = self.model
        feeds = self.feeds
        for step in range(self.step_count):
            program = Program.from_model(model)
            results = yield create_main_frame(program, feeds, decode_step=step)
            if step + 1 < self.step_count:
                results_by_value = dict(zip(program.output_values, results, strict=True))
                outputs = {
                    name: program.runtime.to_numpy(results_by_value[value])
                    for name, value in program.outputs.items()
                }
                model, feeds = self._prepare_step(model, feeds, outputs, step + 1)
        return None

    def _prepare_step(
        self, model: Model, feeds: Feeds, outputs: Mapping[str, Any], step: int
    ) -> tuple[Model, Feeds]:
        """The graph and the feeds of `step`, from those of the step before and its `outputs`."""
        next_feeds = self.loop.advance_feeds(feeds, outputs, self.loop.choose_tokens(outputs), step)
        if self.module is not None and _list_shapes(next_feeds) != _list_shapes(feeds):
            return _trace_module(self.module, next_feeds)
        try:
            return model, bind_inputs(model, next_feeds)
        except GraphlabError as error:
            raise GraphlabError(f"Decode step {step} cannot run. {error}") from None


def open_with_initial_state(
    source: Any, inputs: Any, options: DecodeOptions
) -> tuple[ResolvedSource, Any]:
    """Read `source` unless it is a module, and add the state that `inputs` leave out."""
    resolved = resolve_source(source).select_decoder()
    if find_module_format(resolved.source) is not None:
        return resolved, inputs
    model = open_resolved_source(resolved)
    return resolved._replace(source=model), add_initial_state(model, inputs, options)


def _trace_module(
    module: ResolvedSource, inputs: Any, dims: Dims | None = None
) -> tuple[Model, Feeds]:
    """A trace serves one step only, so it is recorded, which is faster than an export."""
    check_inputs_or_dims(inputs, dims)
    model = open_resolved_source(module, inputs, dims, LoadRequest(prefers_recording=True))
    return model, resolve_feeds(model)


def _list_shapes(feeds: Feeds) -> list[object]:
    return [getattr(data, "shape", None) for data in feeds.values()]
