"""Find the part of a module that a graph was exported from, by the graph's inputs and outputs."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from graphlab.formats.torch import caches
from graphlab.formats.torch.live_modules import copy_module, get_parameter_names
from graphlab.model import Model
from graphlab.model.cache_names import (
    CACHE_OUTPUT_PREFIX,
    is_cross_attention_name,
    parse_cache_name,
)
from graphlab.model.repository import ResolvedSource

_HIDDEN_STATE_NAMES = {"last_hidden_state", "token_embeddings"}
_HEAD_OUTPUT_NAMES = {"logits", "start_logits", "sentence_embedding"}
_DECODER_EXTRA_NAMES = ("decoder_hidden_states", "decoder_attentions", "cross_attentions")
_OUTPUT_PATTERNS_BY_OPTION = {
    "output_attentions": re.compile(r"(\w+_)?attentions\.\d+"),
    "output_hidden_states": re.compile(r"(\w+_)?hidden_states\.\d+"),
}
"""A module returns these outputs only if its configuration has the option."""
_TOWERS = {
    "input_ids": ("text_model", "text_projection", "text_embeds"),
    "pixel_values": ("vision_model", "visual_projection", "image_embeds"),
}
"""For a model such as CLIP, by input: the tower, its projection and the projected output."""


def is_sentence_transformer(module: object) -> bool:
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(module, library.SentenceTransformer)


class SentenceEncoder(torch.nn.Module):
    """A `SentenceTransformer` with the interface of Optimum's export, in place of one dict."""

    original_name = "SentenceTransformer"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None, **extras: Any
    ) -> dict[str, Any]:
        if isinstance(input_ids, Mapping):  # the argument of the library's own forward
            features = dict(input_ids)
        else:
            if attention_mask is None:
                attention_mask = torch.ones_like(input_ids)
            features = {"input_ids": input_ids, "attention_mask": attention_mask, **extras}
            if token_type_ids is not None:
                features["token_type_ids"] = token_type_ids
        results = self.model(features)
        names = ("token_embeddings", "sentence_embedding")
        return {name: results[name] for name in names if name in results}


class Decoder(torch.nn.Module):
    """The decoder and the head of an encoder-decoder model, with the inputs of Optimum's export."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.original_name = f"{type(model).__name__} (decoder)"

    def forward(
        self,
        input_ids: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        encoder_attention_mask: torch.Tensor | None = None,
        cache: Any = None,
        attention_mask: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        from transformers.modeling_outputs import BaseModelOutput

        cached_length = _get_cross_attention_length(cache)
        if encoder_hidden_states is None:
            # Cross-attention reads its cache instead, and uses only the shape of this tensor.
            config = getattr(self.model.config, "encoder", self.model.config)
            shape = (len(input_ids), cached_length, config.hidden_size)
            encoder_hidden_states = input_ids.new_zeros(shape, dtype=self.model.dtype)
        masks = {"attention_mask": encoder_attention_mask, "decoder_attention_mask": attention_mask}
        results = self.model(
            decoder_input_ids=input_ids,
            encoder_outputs=BaseModelOutput(last_hidden_state=encoder_hidden_states),
            cache=cache,
            use_cache=True,
            return_dict=True,
            **{name: mask for name, mask in masks.items() if mask is not None},
        )
        first_name = "logits" if "logits" in results else "last_hidden_state"
        present = caches.find_cache_tensors(results.cache)
        if cached_length:  # as in an export, a cross-attention cache that came in does not go out
            present = {
                key: tensor
                for key, tensor in present.items()
                if not is_cross_attention_name(f"{CACHE_OUTPUT_PREFIX}.{key}")
            }
        extras = {name: results[name] for name in _DECODER_EXTRA_NAMES if name in results}
        return {first_name: results[first_name], CACHE_OUTPUT_PREFIX: present, **extras}


class ProjectedTower(torch.nn.Module):
    """The text or the vision half of a model such as CLIP, with its projection."""

    def __init__(self, tower: Any, projection: Any, output_names: list[str]) -> None:
        """The first of `output_names` is the projection's. The others are the tower's."""
        super().__init__()
        self.tower = tower
        self.projection = projection
        self.output_names = output_names
        self.training = tower.training
        self.original_name = type(tower).__name__

    def forward(
        self, input_ids: Any = None, pixel_values: Any = None, attention_mask: Any = None
    ) -> dict[str, Any]:
        if input_ids is None:
            results = self.tower(pixel_values=pixel_values)
        else:
            results = self.tower(input_ids=input_ids, attention_mask=attention_mask)
        projected_name, *other_names = self.output_names
        other_results = {name: results[name] for name in other_names if name in results}
        return {projected_name: self.projection(results.pooler_output), **other_results}


def select_submodule(resolved: ResolvedSource, graph: Model) -> ResolvedSource:
    """`resolved` with the part of its module that has the interface of `graph`, and a note."""
    input_names = {str(value.name) for value in graph.graph.inputs}
    output_names = {str(value.name) for value in graph.graph.outputs}
    resolved = _enable_optional_outputs(resolved, output_names)
    module = resolved.source
    selection = _select_part(module, input_names, output_names)
    # A module that the user passes is the stated reference, so its head is never dropped.
    if selection is None and resolved.is_pretrained:
        selection = _select_base_model(module, output_names)
    if selection is None:
        return resolved
    submodule, description = selection
    module_name = getattr(module, "original_name", type(module).__name__)
    note = f"{graph.name} is compared with {description} of {module_name}."
    return resolved._replace(source=submodule, notes=(*resolved.notes, note))


def _enable_optional_outputs(resolved: ResolvedSource, output_names: set[str]) -> ResolvedSource:
    """A copy of the module that also returns the attentions or hidden states in `output_names`."""
    if not hasattr(resolved.source, "set_attn_implementation"):
        return resolved
    options = [
        option
        for option, pattern in _OUTPUT_PATTERNS_BY_OPTION.items()
        if any(map(pattern.fullmatch, output_names)) and not getattr(resolved.source.config, option)
    ]
    if not options:
        return resolved
    module = copy_module(resolved.source)
    for submodule in module.modules():
        if not hasattr(submodule, "set_attn_implementation"):
            continue
        if "output_attentions" in options:  # a fused kernel does not return its weights
            submodule.set_attn_implementation("eager")
        for option in options:
            setattr(submodule.config, option, True)
    note = f"{type(module).__name__} runs with {' and '.join(options)}, as the export does."
    return resolved._replace(source=module, notes=(*resolved.notes, note))


def _select_part(
    module: Any, input_names: set[str], output_names: set[str]
) -> tuple[torch.nn.Module, str] | None:
    """The half that `input_names` suit, if the whole module cannot run on those inputs."""
    if not hasattr(module, "config") or not hasattr(module, "get_encoder"):
        return None
    if "decoder_input_ids" in get_parameter_names(module) and module.config.is_encoder_decoder:
        if "decoder_input_ids" in input_names:
            return None
        if "encoder_hidden_states" in input_names or any(map(parse_cache_name, input_names)):
            return Decoder(module), "the decoder"
        token_names = [name for name in input_names if "mask" not in name]
        if len(token_names) == 1 and output_names.isdisjoint(_HEAD_OUTPUT_NAMES):
            return module.get_encoder(), "the encoder"
        return None
    data_names = input_names & _TOWERS.keys()
    has_towers = all(hasattr(module, tower_name) for tower_name, _, _ in _TOWERS.values())
    if not has_towers or len(data_names) != 1:
        return None
    tower_name, projection_name, output_name = _TOWERS[data_names.pop()]
    tower = getattr(module, tower_name)
    if output_name in output_names and hasattr(module, projection_name):
        names = [output_name, *sorted(output_names - {output_name})]
        projected_tower = ProjectedTower(tower, getattr(module, projection_name), names)
        return projected_tower, f"{tower_name} and {projection_name}"
    return tower, tower_name


def _select_base_model(module: Any, output_names: set[str]) -> tuple[torch.nn.Module, str] | None:
    """The module without its head, if the graph returns hidden states and nothing of a head."""
    has_head_output = not output_names.isdisjoint(_HEAD_OUTPUT_NAMES)
    if output_names.isdisjoint(_HIDDEN_STATE_NAMES) or has_head_output:
        return None
    other_names = output_names - _HIDDEN_STATE_NAMES - {"pooler_output"}
    if isinstance(module, SentenceEncoder):
        if other_names:  # it may be the sentence embedding under another name
            return None
        base_model = module.model.transformers_model
    else:
        base_model = getattr(module, "base_model", None)
    if base_model is None or base_model is module:
        return None
    return base_model, f"the base model ({type(base_model).__name__}, without the head)"


def _get_cross_attention_length(cache: Any) -> int:
    cross_attention_cache = getattr(cache, "cross_attention_cache", None)
    return 0 if cross_attention_cache is None else cross_attention_cache.get_seq_length()
