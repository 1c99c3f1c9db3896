"""The inputs of an encoder-decoder model's decoder: start tokens, encoder states and a cache."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphlab.comparison.module_subject import ModuleSubject
from graphlab.execution.input_completion import complete_feeds
from graphlab.execution.input_fitting import fit_array
from graphlab.execution.input_specs import describe_inputs
from graphlab.execution.running import run
from graphlab.model import LoadRequest
from graphlab.model.cache_names import get_cache_input_name, is_cross_attention_name
from graphlab.model.preprocessing import TOKEN_IDS_NAME, PreparedFeeds
from graphlab.model.reading import read_model

_DECODER_IDS_NAME = "decoder_input_ids"
_ENCODER_STATES_NAME = "encoder_hidden_states"
_ENCODER_FILE_NAME = "encoder_model.onnx"
_PREFILL_FILE_NAMES = ("decoder_model.onnx", "decoder_model_merged.onnx")

type Arrays = dict[str, Any]


def find_start_ids(settings: Mapping[str, Any]) -> list[int]:
    """The tokens with which the decoder starts. Empty unless the model has an encoder too."""
    start_id = settings.get("decoder_start_token_id")
    if not settings.get("is_encoder_decoder") or not isinstance(start_id, int):
        return []
    # Whisper's prompt for transcribing English.
    prompt_ids = (
        settings.get("lang_to_id", {}).get("<|en|>"),
        settings.get("task_to_id", {}).get("transcribe"),
        settings.get("no_timestamps_token_id"),
    )
    return [start_id, *(token_id for token_id in prompt_ids if isinstance(token_id, int))]


def add_decoder_inputs(
    encoder_feeds: PreparedFeeds,
    start_ids: list[int],
    input_names: Collection[str],
    module: Any,
    graph_directory: Path | None,
) -> PreparedFeeds | None:
    """The feeds for a whole model, an encoder or a decoder, whichever has `input_names`.

    A decoder's inputs are computed by `module`, or else by the export's other parts in
    `graph_directory`. Returns None if there is neither.
    """
    has_cache = any(map(is_cross_attention_name, input_names))
    is_decoder = _ENCODER_STATES_NAME in input_names or has_cache
    if not is_decoder and _DECODER_IDS_NAME not in input_names:
        return encoder_feeds
    token_ids = encoder_feeds.pop(_DECODER_IDS_NAME, None)
    if token_ids is None:
        batch_size = len(next(iter(encoder_feeds.values())))
        token_ids = np.tile(np.array(start_ids, np.int64), (batch_size, 1))
        encoder_feeds.notes.append(f"The decoder gets its start tokens, {start_ids}.")
    if _DECODER_IDS_NAME in input_names:
        encoder_feeds[_DECODER_IDS_NAME] = token_ids
        return encoder_feeds

    # Without the encoder's states, a decoder takes one token and the cache of those before it.
    needs_cache = _ENCODER_STATES_NAME not in input_names
    prefix_ids = token_ids[:, : max(token_ids.shape[1] - 1, 1)]
    upstream_feeds: Arrays | None
    if module is not None:
        upstream_feeds = _run_module(module, encoder_feeds, prefix_ids, needs_cache)
        origin = type(module).__name__
    elif graph_directory is not None:
        upstream_feeds = _run_parts(graph_directory, encoder_feeds, prefix_ids, needs_cache)
        origin = "the export's other parts"
    else:
        return None
    if upstream_feeds is None:
        return None
    token_ids = token_ids[:, -1:] if needs_cache else token_ids
    feeds = PreparedFeeds({TOKEN_IDS_NAME: token_ids, **upstream_feeds}, encoder_feeds.notes)
    if "attention_mask" in encoder_feeds:
        feeds["encoder_attention_mask"] = encoder_feeds["attention_mask"]
    subject = "cache" if needs_cache else repr(_ENCODER_STATES_NAME)
    feeds.notes.append(f"The decoder's {subject} was computed by {origin}.")
    return feeds


def _run_module(module: Any, encoder_feeds: Arrays, token_ids: Any, needs_cache: bool) -> Arrays:
    outputs = ModuleSubject(module).compute_outputs(encoder_feeds | {_DECODER_IDS_NAME: token_ids})
    if needs_cache:
        return _convert_to_cache_inputs(outputs.copy_to_host())
    return {_ENCODER_STATES_NAME: outputs.copy_to_host()["encoder_last_hidden_state"]}


def _run_parts(
    directory: Path, encoder_feeds: Arrays, token_ids: Any, needs_cache: bool
) -> Arrays | None:
    encoder_path = directory / _ENCODER_FILE_NAME
    prefill_paths = [directory / name for name in _PREFILL_FILE_NAMES]
    prefill_path = next(filter(Path.is_file, prefill_paths), None)
    if not encoder_path.is_file() or (needs_cache and prefill_path is None):
        return None
    hidden_states = next(iter(_run_graph(encoder_path, encoder_feeds).values()))
    if not needs_cache or prefill_path is None:
        return {_ENCODER_STATES_NAME: hidden_states}
    decoder_feeds = {TOKEN_IDS_NAME: token_ids, _ENCODER_STATES_NAME: hidden_states}
    if "attention_mask" in encoder_feeds:
        decoder_feeds["encoder_attention_mask"] = encoder_feeds["attention_mask"]
    return _convert_to_cache_inputs(_run_graph(prefill_path, decoder_feeds))


def _run_graph(path: Path, arrays: Arrays) -> Arrays:
    model = read_model(path, LoadRequest())
    signature = describe_inputs(model)
    feeds = {}
    for name, array in arrays.items():
        if name in signature.specs:
            feeds[name], _ = fit_array(name, array, signature.specs[name], signature)
    complete_feeds(signature, feeds)
    return run(model, feeds)


def _convert_to_cache_inputs(outputs: Arrays) -> Arrays:
    input_names = map(get_cache_input_name, outputs)
    pairs = zip(input_names, outputs.values(), strict=True)
    return {name: array for name, array in pairs if name is not None}
