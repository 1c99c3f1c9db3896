"""Raw inputs (text, images and audio), and the feeds that are prepared from them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

TOKEN_IDS_NAME = "input_ids"
"""The name under which a preprocessor returns token ids."""
IMAGE_NAME = "pixel_values"
"""The name under which a preprocessor returns images, as NCHW."""


class Audio(NamedTuple):
    samples: np.ndarray
    """One channel of float32 in [-1, 1]."""
    sample_rate: int

    def resample(self, sample_rate: int) -> np.ndarray:
        """The samples at `sample_rate`."""
        if sample_rate == self.sample_rate:
            return self.samples
        from scipy.signal import resample_poly

        return resample_poly(self.samples, sample_rate, self.sample_rate).astype(np.float32)


@dataclass
class RawInputs:
    """Decoded raw inputs. Each list is a batch."""

    texts: list[str] = field(default_factory=list)
    images: "list[Image]" = field(default_factory=list)
    audios: list[Audio] = field(default_factory=list)

    @property
    def description(self) -> str:
        """What it holds, as in 'text and an image'."""
        items_by_noun = {"text": self.texts, "an image": self.images, "audio": self.audios}
        return " and ".join(noun for noun, items in items_by_noun.items() if items)


class PreparedFeeds(dict[str, Any]):
    """Feeds that were prepared from raw inputs, with a record of how."""

    def __init__(self, feeds: Mapping[str, Any] | None = None, notes: Iterable[str] = ()) -> None:
        super().__init__(feeds or {})
        self.notes = list(notes)
        """Sentences that name the tokenizer or processor, and state each assumption."""
        self.tokens: list[list[str]] = []
        """For each row of the batch, the text of each token."""
        self.raw_inputs: Any = None
        """What the user passed, from which feeds for another model can be prepared."""


def copy_preparation_record(source: object, feeds: dict[str, Any]) -> dict[str, Any]:
    """`feeds`, with the notes and the tokens of `source` if that is a `PreparedFeeds`."""
    if not isinstance(source, PreparedFeeds):
        return feeds
    prepared_feeds = PreparedFeeds(feeds)
    vars(prepared_feeds).update(vars(source))
    return prepared_feeds


class Preprocessor(Protocol):
    """The tokenizer or processor that is shipped with a model. It loads its files on first use."""

    def encode_inputs(self, raw: RawInputs, input_names: Collection[str]) -> PreparedFeeds | None:
        """Arrays under transformers' names, for a model with the inputs `input_names`.

        Returns None if no tokenizer or processor is shipped for `raw`.
        """

    def decode_tokens(self, token_ids: Sequence[int]) -> list[str]:
        """The text of each token. Without a tokenizer, its id."""

    def create_example(self) -> Any:
        """Raw inputs of the kind that the model takes, or None if that is unknown."""

    def find_dimension_size(self, dimension_name: str) -> int | None:
        """The size that the model's configuration gives to a symbolic dimension of its cache."""
