"""What a `Diff` keeps of its two sides, for its report, its fixes and the Explorer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphlab.comparison.binding import InputBinding
from graphlab.comparison.sample_set import SampleSet
from graphlab.execution.decoding import DecodeOptions
from graphlab.execution.inputs import Feeds
from graphlab.model import Model

if TYPE_CHECKING:
    from graphlab.comparison.result import Diff


@dataclass(frozen=True)
class DiffSources:
    model: Any
    reference: Any
    """With `model`, the arguments of `gl.diff`, resolved."""
    inputs: Any
    """The first inputs as the user gave them, or None."""
    binding: InputBinding
    feeds: Feeds
    """The first inputs."""
    samples: SampleSet | None
    decoding: DecodeOptions | None
    compare_model: Callable[[Model], Diff]
    """Compares another model with `reference`, on the same inputs and with the same options."""
