"""The samples of one diff: read once, and kept as far as needed to open one later."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphlab.comparison.labels import pair_samples
from graphlab.comparison.sample_results import SampleResult
from graphlab.errors import GraphlabError
from graphlab.execution.raw_inputs import is_input_file
from graphlab.model.sources import Inputs
from graphlab.system.paths import replace_undecodable_bytes

MAX_KEPT_SAMPLES = 50
"""Of an iterator's samples, those that changed most are kept. All of them may not fit in memory."""
_MAX_TEXT_LENGTH = 120


class LabeledSample(NamedTuple):
    position: int
    inputs: Any
    label: Any

    def describe_input(self) -> str | None:
        """Return the name of its file or the start of its text, or None for arrays."""
        if is_input_file(self.inputs):
            return replace_undecodable_bytes(os.path.basename(self.inputs))
        if not isinstance(self.inputs, str):
            return None
        text = " ".join(self.inputs.split())
        return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 1]}…"


class SampleSet:
    """Raises GraphlabError if `samples` is empty or is a single set of inputs."""

    def __init__(self, samples: Iterable[Inputs], labels: Iterable[Any] | None = None) -> None:
        if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
            raise GraphlabError(
                f"samples= takes an iterable of inputs, and not a {type(samples).__name__}. "
                "Put a single one in square brackets."
            )
        self._sequence = samples if isinstance(samples, Sequence | np.ndarray) else None
        self._pairs = enumerate(pair_samples(samples, labels))
        self._kept_inputs: dict[int, Any] = {}
        self._change_heap: list[tuple[tuple[bool, float], int]] = []
        first_sample = next(self.iterate_remaining(), None)
        if first_sample is None:
            raise GraphlabError("samples= is empty. Give at least one set of inputs.")
        self.first_sample = first_sample

    @property
    def later_count(self) -> int | None:
        """The number of samples after the first, if that is known."""
        return None if self._sequence is None else len(self._sequence) - 1

    def iterate_remaining(self) -> Iterator[LabeledSample]:
        """Yield each sample that has not been read. It is kept at least until `record_result`."""
        for position, (inputs, label) in self._pairs:
            if self._sequence is None:
                self._kept_inputs[position] = inputs
            yield LabeledSample(position, inputs, label)

    def record_result(self, result: SampleResult) -> None:
        """Release the sample that changed least, once `MAX_KEPT_SAMPLES` later ones are kept."""
        if self._sequence is not None or result.sample == 0:
            return
        heapq.heappush(self._change_heap, (result.compute_change(), result.sample))
        if len(self._change_heap) > MAX_KEPT_SAMPLES:
            _, position = heapq.heappop(self._change_heap)
            del self._kept_inputs[position]

    def list_kept_inputs(self) -> list[Any]:
        """Return every sample of a sequence, or those of an iterator that were kept."""
        return list(self._kept_inputs.values() if self._sequence is None else self._sequence)

    def has_inputs(self, position: int) -> bool:
        return self._sequence is not None or position in self._kept_inputs

    def get_inputs(self, position: int) -> Any:
        """Return the sample at `position` as the user gave it."""
        if not self.has_inputs(position):
            raise GraphlabError(
                f"Sample {position} was not kept: samples= was an iterator, of which only the "
                f"{MAX_KEPT_SAMPLES} samples that changed most are. Pass a list."
            )
        return self._kept_inputs[position] if self._sequence is None else self._sequence[position]
