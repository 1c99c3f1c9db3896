"""Turn text, images and WAV files into the feeds of a graph or a live module."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphlab.errors import GraphlabError, format_names
from graphlab.execution import default_preprocessing
from graphlab.execution.input_completion import complete_feeds
from graphlab.execution.input_fitting import can_take_array, fit_array
from graphlab.execution.input_roles import MASK_NAME_PATTERN
from graphlab.execution.input_specs import (
    TOKEN_TYPE_NAME_PATTERN,
    InputSignature,
    InputSpec,
    describe_inputs,
)
from graphlab.execution.raw_inputs import Modality, decode_raw_inputs, detect_modality
from graphlab.model import Model
from graphlab.model.preprocessing import (
    IMAGE_NAME,
    TOKEN_IDS_NAME,
    PreparedFeeds,
    Preprocessor,
    RawInputs,
)
from graphlab.model.sources import LiveModule

_TEXT_KEYS = ("text", TOKEN_IDS_NAME)
"""Under any other key of a dict, a str is an argument of the model itself."""
_MEDIA_MODALITIES = (Modality.IMAGE, Modality.AUDIO)
_DATA_NAMES = (TOKEN_IDS_NAME, IMAGE_NAME, default_preprocessing.AUDIO_NAME, "input_features")
"""The arrays of a preprocessor that hold the data, unlike the masks beside them."""
_ALIAS_PATTERNS = {"attention_mask": MASK_NAME_PATTERN, "token_type_ids": TOKEN_TYPE_NAME_PATTERN}
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def has_raw_inputs(inputs: object) -> bool:
    """Whether `inputs` holds text, an image or audio. It reads no more than file headers."""
    if isinstance(inputs, Mapping):
        return any(_is_raw_entry(key, item) for key, item in inputs.items())
    if isinstance(inputs, tuple) and any(map(_is_media, inputs)):
        return True
    return _is_raw(inputs)


def prepare_inputs(
    target: Model | LiveModule, inputs: Any, preprocessors: Sequence[Preprocessor | None]
) -> Any:
    """`PreparedFeeds` for `target`, or `inputs` itself if nothing in it is raw.

    The first of `preprocessors` that handles the inputs prepares them. If none does, a default
    applies, which is stated in the notes and in a warning.
    """
    if not has_raw_inputs(inputs):
        return inputs
    signature = describe_inputs(target)
    if _takes_strings(signature):
        return _wrap_text(signature, inputs)
    preparer = _InputPreparer(signature, list(filter(None, preprocessors)))
    feeds = preparer.prepare_feeds(inputs)
    for assumption in preparer.assumptions:
        warn_about_assumption(f"{signature.name}: {assumption}")
    return feeds


def warn_about_assumption(message: str) -> None:
    """Warn at the user's call, since a result such as that of `gl.run` has no notes."""
    warnings.warn(message, UserWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def _list_items(inputs: Any) -> list[Any]:
    is_batch = isinstance(inputs, list | tuple) and detect_modality(inputs) is None
    return list(inputs) if is_batch else [inputs]


def _is_raw(inputs: object) -> bool:
    items = _list_items(inputs)
    modalities = map(detect_modality, items)
    return bool(items) and all(item not in (None, Modality.ARRAYS) for item in modalities)


def _is_media(inputs: object) -> bool:
    return _is_raw(inputs) and detect_modality(_list_items(inputs)[0]) in _MEDIA_MODALITIES


def _is_raw_entry(key: object, item: object) -> bool:
    return _is_raw(item) if key in _TEXT_KEYS else _is_media(item)


def _takes_strings(signature: InputSignature) -> bool:
    return any(
        spec.dtype is not None and spec.dtype.kind == "O" for spec in signature.specs.values()
    )


def _wrap_text(signature: InputSignature, inputs: Any) -> Any:
    """A graph with a string input does its own tokenization."""
    if not isinstance(inputs, str):
        return inputs
    shape = next(iter(signature.specs.values())).shape
    return np.full((1,) * (1 if shape is None else len(shape)), inputs, object)


def _fit_tokens(tokens: list[list[str]], shape: tuple[int, ...]) -> list[list[str]]:
    """`tokens`, repeated, padded or truncated as their ids were to get `shape`."""
    batch_size, length = shape[0], shape[-1]
    rows = tokens * batch_size if len(tokens) == 1 else tokens
    return [(row + [""] * length)[:length] for row in rows]


class _InputPreparer:
    def __init__(self, signature: InputSignature, preprocessors: list[Preprocessor]) -> None:
        self._signature = signature
        self._preprocessors = preprocessors
        self._feeds = PreparedFeeds()
        self._provided_feeds: dict[str, Any] = {}
        self.assumptions: list[str] = []
        """The notes about choices that no file of the model supports."""

    def prepare_feeds(self, inputs: Any) -> PreparedFeeds:
        unnamed_items = []
        named_items = {}
        for name, item in self._iterate_entries(inputs):
            if name is not None and not _is_raw_entry(name, item):
                self._provided_feeds[name] = item
            elif name in self._signature.specs:
                named_items[name] = _list_items(item)
            else:
                unnamed_items += _list_items(item)
        for name, items in named_items.items():
            self._add_raw_inputs(decode_raw_inputs(items), [self._signature.specs[str(name)]])
        if unnamed_items:
            specs = list(self._signature.iterate_data_specs())
            self._add_raw_inputs(decode_raw_inputs(unnamed_items), specs)
        feeds = self._feeds
        feeds.update(self._provided_feeds)
        self.assumptions += complete_feeds(self._signature, feeds)
        self.assumptions = list(dict.fromkeys(self.assumptions))
        feeds.notes = list(dict.fromkeys([*feeds.notes, *self.assumptions]))
        feeds.raw_inputs = inputs
        return feeds

    def _iterate_entries(self, inputs: Any) -> Iterator[tuple[str | None, Any]]:
        """Each part of `inputs`, with the name of the input that it is for, if that is stated."""
        if isinstance(inputs, Mapping):
            yield from inputs.items()
            return
        if isinstance(inputs, tuple) and detect_modality(inputs) is None:
            names = self._signature.required_names
            has_text = Modality.TEXT in map(detect_modality, inputs)
            if not _is_raw(inputs) or (len(inputs) == len(names) and not has_text):
                names = names if len(inputs) == len(names) else list(self._signature.specs)
                if len(inputs) > len(names):
                    raise GraphlabError(
                        f"{self._signature.name} takes {len(names)} inputs ({format_names(names)}) "
                        f"but got {len(inputs)}. Pass a dict by name, or a tuple in this order."
                    )
                yield from zip(names, inputs, strict=False)
                return
        yield None, inputs

    def _add_raw_inputs(self, raw: RawInputs, data_specs: list[InputSpec]) -> None:
        """Prepare `raw`, for inputs among `data_specs`."""
        if not all(raw.texts):
            raise GraphlabError(f"{self._signature.name}: the input text is empty. Pass some text.")
        for preprocessor in self._preprocessors:
            encoded = preprocessor.encode_inputs(raw, self._signature.specs)
            if encoded is not None:
                self._feeds.notes += encoded.notes
                self._assign_arrays(raw, encoded, data_specs)
                return
        self._add_with_defaults(raw, data_specs)

    def _add_with_defaults(self, raw: RawInputs, data_specs: list[InputSpec]) -> None:
        encoders: list[tuple[str, list[Any], Any]] = [
            (IMAGE_NAME, raw.images, default_preprocessing.encode_images),
            (default_preprocessing.AUDIO_NAME, raw.audios, default_preprocessing.encode_audios),
            (TOKEN_IDS_NAME, raw.texts, default_preprocessing.encode_texts),
        ]
        for array_name, items, encode_items in encoders:
            if not items:
                continue
            spec = self._find_data_spec(array_name, data_specs)
            if spec is None:
                raise self._make_unusable_input_error(raw)
            encoded = encode_items(items, self._signature, spec)
            self.assumptions += encoded.notes
            self._assign_arrays(raw, encoded, [spec])

    def _assign_arrays(
        self, raw: RawInputs, encoded: PreparedFeeds, data_specs: list[InputSpec]
    ) -> None:
        """Give each array to the input of its name, or else to a free input that suits it."""
        specs = self._signature.specs
        has_data = False
        # Those with an input of their own name come first, so that no other array takes it.
        for array_name in sorted(encoded, key=lambda name: name not in specs):
            spec: InputSpec | None
            if array_name in specs:
                spec = specs[array_name]
            elif array_name in _DATA_NAMES:
                is_needed = not has_data or bool(self._signature.required_names)
                spec = self._find_data_spec(array_name, data_specs) if is_needed else None
            else:
                spec = self._find_alias_spec(array_name)
            if spec is None:
                continue
            has_data = has_data or array_name in _DATA_NAMES
            array, assumption = fit_array(array_name, encoded[array_name], spec, self._signature)
            self._feeds[spec.name] = array
            if assumption:
                self.assumptions.append(assumption)
            if array_name == TOKEN_IDS_NAME:
                self._feeds.tokens = _fit_tokens(encoded.tokens, np.atleast_2d(array).shape)
            elif array_name == "decoder_input_ids" and TOKEN_IDS_NAME not in encoded:
                self._feeds.tokens = encoded.tokens
        if not has_data:
            raise self._make_unusable_input_error(raw)

    def _is_free(self, spec: InputSpec) -> bool:
        return spec.name not in self._feeds and spec.name not in self._provided_feeds

    def _find_data_spec(self, array_name: str, data_specs: list[InputSpec]) -> InputSpec | None:
        for spec in filter(self._is_free, data_specs):
            if spec.name == array_name:
                return spec
        for spec in filter(self._is_free, data_specs):
            if spec.name in _DATA_NAMES:
                continue  # it is for another modality
            is_first = spec.name == next(iter(self._signature.specs))
            if (spec.is_required or is_first) and can_take_array(spec, array_name):
                return spec
        return None

    def _find_alias_spec(self, array_name: str) -> InputSpec | None:
        pattern = _ALIAS_PATTERNS.get(array_name)
        for spec in filter(self._is_free, self._signature.specs.values()):
            has_suitable_rank = spec.shape is None or len(spec.shape) <= 2
            if pattern and pattern.search(spec.name.lower()) and has_suitable_rank:
                # In a padding mask, True marks the positions to ignore.
                is_inverted = "padding" in spec.name.lower()
                return spec if spec.is_required and not is_inverted else None
        return None

    def _make_unusable_input_error(self, raw: RawInputs) -> GraphlabError:
        signature = self._signature
        names = format_names(signature.required_names or signature.specs)
        remedy = "Pass arrays, or an input of the kind that the model takes."
        if len(raw.texts) == 1:
            remedy += f" If {raw.texts[0][:80]!r} is meant as a path, there is no such input file."
        return GraphlabError(
            f"{signature.name} has no input for {raw.description}: it takes {names}. {remedy}"
        )
