"""Prepare raw inputs with the tokenizer, image processor or feature extractor of a model."""

import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphlab.errors import GraphlabError, import_optional_dependency
from graphlab.formats.huggingface import decoder_inputs, examples, layouts
from graphlab.formats.huggingface.libraries import guard_library_call
from graphlab.model.preprocessing import IMAGE_NAME, TOKEN_IDS_NAME, PreparedFeeds, RawInputs

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "spiece.model")
_REMEDY = "Check the files beside the model, or pass arrays as inputs."
_PICKLED_ATTRIBUTES = ("_location", "_trusted", "_graph_directory")


class ShippedPreprocessor:
    """A `Preprocessor` for the files at `location`: a directory, or a repository on the hub."""

    def __init__(
        self,
        location: str | None,
        trusted: bool,
        *,
        module: Any = None,
        graph_directory: Path | None = None,
    ) -> None:
        """An exported decoder gets its inputs from `module`, or from `graph_directory`'s graphs."""
        self._location = location
        self._trusted = trusted
        self._module = module
        self._graph_directory = graph_directory

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES} | {"_module": None}

    def encode_inputs(self, raw: RawInputs, input_names: Collection[str]) -> PreparedFeeds | None:
        with guard_library_call(f"prepare {raw.description} for {self._name}", _REMEDY):
            start_ids = decoder_inputs.find_start_ids(self._generation_settings)
            feeds = self._encode_modalities(raw, is_text_for_decoder=bool(start_ids))
            if feeds is None or not start_ids:
                return feeds
            feeds = decoder_inputs.add_decoder_inputs(
                feeds, start_ids, input_names, self._module, self._graph_directory
            )
            if feeds is not None and not feeds.tokens:
                token_ids = feeds.get("decoder_input_ids", feeds.get(TOKEN_IDS_NAME, []))
                feeds.tokens = [self.decode_tokens(row) for row in token_ids]
            return feeds

    def decode_tokens(self, token_ids: Sequence[int]) -> list[str]:
        with guard_library_call(f"load the tokenizer of {self._name}", _REMEDY):
            tokenizer = self._tokenizer
        if tokenizer is None:
            return [str(token_id) for token_id in token_ids]
        return [tokenizer.decode([int(token_id)]) for token_id in token_ids]

    def create_example(self) -> Any:
        settings = self._processor_settings
        if self._timm_config is not None:
            return examples.create_image()
        if "feature_extractor" in settings:
            return examples.create_audio()
        has_tokenizer = self._has_tokenizer()
        if "image_processor" not in settings:
            return examples.TEXT if has_tokenizer else None
        is_captioner = bool(decoder_inputs.find_start_ids(self._generation_settings))
        image = examples.create_image()
        return (image, examples.TEXT) if has_tokenizer and not is_captioner else image

    def find_dimension_size(self, dimension_name: str) -> int | None:
        """onnxruntime-genai leaves the head size of the cache symbolic."""
        decoder = self._read_config(layouts.GENAI_CONFIG_NAME).get("model", {}).get("decoder", {})
        key = "num_key_value_heads" if "heads" in dimension_name else "head_size"
        size = decoder.get(key)
        return size if isinstance(size, int) else None

    # Encoding

    def _encode_modalities(self, raw: RawInputs, is_text_for_decoder: bool) -> PreparedFeeds | None:
        """Beside an image or audio, an encoder-decoder model's text is its decoder's prompt."""
        has_media = bool(raw.images or raw.audios)
        if raw.texts and raw.images and not is_text_for_decoder:
            return self._encode_jointly(raw)
        feeds = PreparedFeeds()
        encoders: list[tuple[list[Any], Callable[[list[Any]], PreparedFeeds | None]]] = [
            (raw.images, self._encode_images),
            (raw.audios, self._encode_audios),
            (raw.texts, self._encode_texts),
        ]
        for items, encode_items in encoders:
            if not items:
                continue
            part = encode_items(items)
            if part is None:
                return None
            if items is raw.texts and has_media and is_text_for_decoder:
                feeds["decoder_input_ids"] = part[TOKEN_IDS_NAME]
            else:
                feeds.update(part)
            feeds.notes += part.notes
            feeds.tokens = part.tokens
        return feeds

    def _encode_texts(self, texts: list[str]) -> PreparedFeeds | None:
        if self._timm_config is not None:
            raise GraphlabError(
                f"A timm model takes an image, and {texts[0][:80]!r} is no image file. "
                "Pass the path of one, or a PIL image."
            )
        tokenizer = self._tokenizer
        if tokenizer is None:
            return None
        if hasattr(self._module, "preprocess"):  # sentence-transformers has its own length limit
            encoding = self._module.preprocess(texts)
        else:
            encoding = tokenizer(texts, padding=len(texts) > 1, truncation=True)
            # An export may require inputs that the tokenizer omits by default.
            encoding.setdefault("attention_mask", np.ones(np.shape(encoding[TOKEN_IDS_NAME]), int))
        feeds = _convert_encoding(encoding)
        length = feeds[TOKEN_IDS_NAME].shape[-1]
        note = f"The text was tokenised by {type(tokenizer).__name__}, to {length} tokens"
        full_length = max(map(len, tokenizer(texts)[TOKEN_IDS_NAME]))
        if full_length > length:
            note += f", truncated from {full_length}"
        feeds.notes.append(f"{note}.")
        feeds.tokens = [self.decode_tokens(row) for row in feeds[TOKEN_IDS_NAME]]
        return feeds

    def _encode_images(self, images: list[Any]) -> PreparedFeeds | None:
        if self._timm_config is not None:
            return self._transform_with_timm(images)
        if "image_processor" not in self._processor_settings:
            return None
        processor = self._load_component("AutoImageProcessor")
        feeds = _convert_encoding(processor(images=images, return_tensors="np"))
        feeds.notes.append(f"The image was prepared by {type(processor).__name__}.")
        return feeds

    def _transform_with_timm(self, images: list[Any]) -> PreparedFeeds:
        data = import_optional_dependency("timm.data", extra="hub")
        config = data.resolve_data_config(pretrained_cfg=self._timm_config)
        transform = data.create_transform(**config)
        channel_count, height, width = config["input_size"]
        mode = "L" if channel_count == 1 else "RGB"
        pixels = np.stack([transform(image.convert(mode)).numpy() for image in images])
        note = (
            f"The image was prepared by timm's transform for the model: {width}×{height}, "
            f"crop {config['crop_pct']}, mean {tuple(config['mean'])}, std {tuple(config['std'])}."
        )
        return PreparedFeeds({IMAGE_NAME: pixels}, [note])

    def _encode_audios(self, audios: list[Any]) -> PreparedFeeds | None:
        if "feature_extractor" not in self._processor_settings:
            return None
        extractor = self._load_component("AutoFeatureExtractor")
        sample_rate = extractor.sampling_rate
        waveforms = [audio.resample(sample_rate) for audio in audios]
        # Whisper pads and truncates to a fixed window by default, which padding= would undo.
        window_size = getattr(extractor, "n_samples", None)
        options = {"padding": True} if len(audios) > 1 and not window_size else {}
        encoding = extractor(waveforms, sampling_rate=sample_rate, return_tensors="np", **options)
        feeds = _convert_encoding(encoding)
        note = f"The audio was prepared by {type(extractor).__name__}, as mono at {sample_rate} Hz"
        if window_size and max(map(len, waveforms)) > window_size:
            note += f", and cut to its first {window_size / sample_rate:g} seconds"
        feeds.notes.append(f"{note}.")
        return feeds

    def _encode_jointly(self, raw: RawInputs) -> PreparedFeeds | None:
        """A processor may expand a placeholder in the text to the image's tokens."""
        if "image_processor" not in self._processor_settings or not self._has_tokenizer():
            return None
        processor = self._load_component("AutoProcessor")
        encoding = processor(text=raw.texts, images=raw.images, padding=True, return_tensors="np")
        feeds = _convert_encoding(encoding)
        feeds.notes.append(f"The text and the image were prepared by {type(processor).__name__}.")
        feeds.tokens = [self.decode_tokens(row) for row in feeds.get(TOKEN_IDS_NAME, [])]
        return feeds

    # The model's files

    @property
    def _name(self) -> str:
        return self._location or type(self._module).__name__

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if hasattr(self._module, "preprocess"):
            return self._module.tokenizer
        if not self._has_tokenizer():
            return None
        tokenizer = self._load_component("AutoTokenizer")
        if tokenizer.pad_token is None:  # as in GPT-2; the mask hides the padding
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _has_tokenizer(self) -> bool:
        return hasattr(self._module, "preprocess") or any(map(self._find_file, _TOKENIZER_FILES))

    @functools.cached_property
    def _timm_config(self) -> dict[str, Any] | None:
        config = getattr(self._module, "pretrained_cfg", None)
        if self._module is None:
            config = self._read_config(layouts.CONFIG_NAME).get("pretrained_cfg")
        return config if isinstance(config, dict) else None

    @functools.cached_property
    def _processor_settings(self) -> dict[str, Any]:
        """The settings under "image_processor" and "feature_extractor", as far as they exist."""
        settings = self._read_config("processor_config.json")
        if config := self._read_config("preprocessor_config.json"):
            # Older image processors also call themselves feature extractors.
            key = "feature_extractor" if "sampling_rate" in config else "image_processor"
            settings.setdefault(key, config)
        return settings

    @functools.cached_property
    def _generation_settings(self) -> dict[str, Any]:
        if self._module is None:
            model_config = self._read_config(layouts.CONFIG_NAME)
            return model_config | self._read_config("generation_config.json")
        settings = {}
        for attribute in ("config", "generation_config"):
            config = getattr(self._module, attribute, None)
            if config is not None and hasattr(config, "to_dict"):
                entries = config.to_dict().items()
                settings.update({key: value for key, value in entries if value is not None})
        return settings

    def _load_component(self, class_name: str) -> Any:
        transformers = import_optional_dependency("transformers", extra="hub")
        with guard_library_call(f"load the {class_name} of {self._name}", _REMEDY):
            auto_class = getattr(transformers, class_name)
            return auto_class.from_pretrained(self._location, trust_remote_code=self._trusted)

    def _read_config(self, file_name: str) -> dict[str, Any]:
        path = self._find_file(file_name)
        return layouts.read_config(path) if path else {}

    def _find_file(self, file_name: str) -> Path | None:
        if self._location is None:
            return None
        if os.path.isdir(self._location):
            path = Path(self._location, file_name)
            return path if path.is_file() else None
        from graphlab.formats.huggingface.hub import download_optional_file

        return download_optional_file(self._location, file_name)


def _convert_encoding(encoding: Any) -> PreparedFeeds:
    """The numeric entries of what a tokenizer or a processor returned, as arrays."""
    feeds = PreparedFeeds()
    for name, data in encoding.items():
        array = np.asarray(data.cpu() if hasattr(data, "cpu") else data)
        if array.dtype.kind in "biuf" and array.ndim:
            feeds[name] = array
    if not feeds:
        raise GraphlabError(f"The processor returned no arrays. {_REMEDY}")
    return feeds
