"""Derive the feeds of each decode step from the previous step: state, tokens, masks, positions."""

import copy
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.execution.inputs import Feeds, convert_to_array, read_arrays
from graphlab.model import Model, TensorType
from graphlab.model.cache_names import get_cache_input_name, is_cross_attention_name
from graphlab.model.types import is_float

DEFAULT_STEP_COUNT = 8
"""For `state_bindings` without `decode_steps`."""

_TOKEN_INPUT_NAMES = ("decoder_input_ids", "input_ids", "tokens", "token_ids", "idx", "ids")
"""An encoder-decoder model has both of the first two, and decodes the first."""
_CACHE_FLAG_NAME = "use_cache_branch"
_POSITION_NAME = re.compile(r"(decoder_)?position_ids|cache_position")
_PAST_LENGTH_NAME = re.compile(r"past_seq(uence)?_len(gth)?")
_TOTAL_LENGTH_NAME = re.compile(r"total_seq(uence)?_len(gth)?")
_STATE_NAME_RULES = (
    (r"present(.*)", r"past\1"),
    (r"present(.*)", r"past_key_values\1"),
    (r"(?:new|next|out|output)_(.+)", r"\1"),
    (r"(?:out|output)_(.+)", r"in_\1"),
    (r"(.+)_(?:new|next|out|output)", r"\1"),
    (r"(.+)_out", r"\1_in"),
    (r"(state|h|c)[Nn]", r"\1"),
)
"""A pattern for the name of an output, and the name of the input that takes it."""


@dataclass(frozen=True)
class DecodeOptions:
    step_count: int
    state_bindings: Mapping[str, str] = field(default_factory=dict)
    """The user's own bindings, from an output's name to an input's."""
    later_inputs: Sequence[Mapping[str, Any]] = ()
    """The inputs that the user gives for the steps after the first."""


def parse_decode_options(
    inputs: Any, decode_steps: int | None, state_bindings: Mapping[str, str] | None
) -> tuple[Any, DecodeOptions | None]:
    """Return the inputs of the first step, and the options, which are None without decode steps.

    `inputs` may be a list with a dict for each step.
    """
    if decode_steps is None and state_bindings is None:
        return inputs, None
    is_name_mapping = isinstance(state_bindings, Mapping) and all(
        isinstance(name, str) for name in (*state_bindings, *state_bindings.values())
    )
    if state_bindings is not None and not is_name_mapping:
        raise GraphlabError(
            f"state_bindings={state_bindings!r} is not a dict of names. "
            'Map each output to the input that takes it, as in {"new_state": "state"}.'
        )
    step_inputs = []
    if isinstance(inputs, list) and inputs and all(isinstance(item, Mapping) for item in inputs):
        step_inputs = inputs
        inputs = step_inputs[0]
    if decode_steps is None:
        decode_steps = len(step_inputs) or DEFAULT_STEP_COUNT
    is_integer = isinstance(decode_steps, int | np.integer) and not isinstance(decode_steps, bool)
    if not is_integer or decode_steps < 1:
        raise GraphlabError(f"decode_steps={decode_steps!r} is not a count. Use 1 or more.")
    if step_inputs and len(step_inputs) < decode_steps:
        raise GraphlabError(
            f"inputs has {len(step_inputs)} steps, but decode_steps={decode_steps}. "
            "Give a dict for each step, or a single dict for all."
        )
    return inputs, DecodeOptions(int(decode_steps), dict(state_bindings or {}), step_inputs[1:])


def add_initial_state(model: Model, inputs: Any, options: DecodeOptions) -> Any:
    """`inputs`, with zeros for each bound input of `model` that a dict of them lacks."""
    if isinstance(inputs, str | os.PathLike) and os.fspath(inputs).endswith(".npz"):
        inputs = read_arrays(inputs)
    if not isinstance(inputs, Mapping):
        return inputs
    input_values = {str(value.name): value for value in model.graph.inputs}
    output_names = [str(value.name) for value in model.graph.outputs]
    bindings = find_state_bindings(model.name, input_values, output_names, options.state_bindings)
    batch_sizes = [len(data) for data in inputs.values() if getattr(data, "ndim", 0) > 1]
    zeros = {}
    for output_name, name in bindings.items():
        value = input_values[name]
        shape = TensorType.from_input(value).shape
        # Binding creates an empty key-value cache, whose head size may be symbolic.
        if name in inputs or get_cache_input_name(output_name) or shape is None or not value.dtype:
            continue
        sizes = [_choose_initial_size(dim, batch_sizes[0] if batch_sizes else 1) for dim in shape]
        zeros[name] = np.zeros(sizes, value.dtype.numpy())
    return {**inputs, **zeros} if zeros else inputs


def _choose_initial_size(dim: int | str, batch_size: int) -> int:
    if isinstance(dim, int):
        return dim
    return 0 if re.search("past|seq|len", dim) else batch_size


def has_conventional_state(model: Model) -> bool:
    """Whether `model` can decode without `state_bindings`."""
    input_names = {str(value.name) for value in model.graph.inputs}
    output_names = [str(value.name) for value in model.graph.outputs]
    if any(map(get_cache_input_name, output_names)):
        return True
    return bool(find_state_bindings(model.name, input_names, output_names, {}))


def find_state_bindings(
    model_name: str,
    input_names: Collection[str],
    output_names: Collection[str],
    provided_bindings: Mapping[str, str],
) -> dict[str, str]:
    """The input that takes each output: by `provided_bindings`, or else by conventional names."""
    for output_name, input_name in provided_bindings.items():
        checks = (("output", output_name, output_names), ("input", input_name, input_names))
        for role, name, known_names in checks:
            if name not in known_names:
                raise GraphlabError(
                    f"state_bindings maps outputs to inputs, but {model_name} has no {role} "
                    f"{name!r}. {format_name_suggestion(name, known_names)}"
                )
    bindings = dict(provided_bindings)
    for output_name in output_names:
        for pattern, template in _STATE_NAME_RULES:
            match = re.fullmatch(pattern, output_name)
            if match is None:
                continue
            input_name = match.expand(template)
            if input_name in input_names and input_name not in bindings.values():
                bindings.setdefault(output_name, input_name)
    return bindings


class DecodeLoop:
    """The rules by which one step's feeds and outputs give the next step's feeds.

    Args:
        model: The graph whose input and output names the feeds have.
        options: The user's options.
        is_module: Whether `model` is a trace of a module, which takes the cache that it returns
            even if the traced call had none.

    Raises:
        GraphlabError: A binding names no input or output, or nothing passes between steps.
    """

    def __init__(self, model: Model, options: DecodeOptions, is_module: bool = False) -> None:
        self.options = options
        self._model_name = model.name
        self._input_values = {str(value.name): value for value in model.graph.inputs}
        self._has_declared_shapes = not is_module
        output_names = [str(value.name) for value in model.graph.outputs]
        input_names = list(self._input_values)
        if is_module:
            input_names += filter(None, map(get_cache_input_name, output_names))
        self.state_bindings = find_state_bindings(
            model.name, input_names, output_names, options.state_bindings
        )
        self.token_input = self._find_token_input()
        self.logits_output = self._find_logits_output(output_names)
        """None for a model that chooses no tokens, as is `token_input`."""
        if self.logits_output is None:
            self.token_input = None
        if not self.state_bindings and self.token_input is None:
            raise GraphlabError(
                f"{model.name} has no cache or token ids by a conventional name, so nothing passes "
                'from one decode step to the next. Pass state_bindings={"output": "input"}. Its '
                f"outputs are {format_names(output_names)}, and its inputs "
                f"{format_names(input_names)}."
            )

    def copy_without_state(self) -> DecodeLoop:
        """A loop that gives the whole sequence to each step, and leaves the cache empty."""
        loop = copy.copy(self)
        loop.state_bindings = {}
        return loop

    def choose_tokens(self, outputs: Mapping[str, Any]) -> np.ndarray | None:
        """The greedy token of each sequence in the batch. None if the model has no logits."""
        if self.logits_output is None:
            return None
        return np.asarray(select_last_logits(outputs[self.logits_output]).argmax(-1))

    def advance_feeds(
        self, feeds: Feeds, outputs: Mapping[str, Any], tokens: np.ndarray | None, next_step: int
    ) -> Feeds:
        """The feeds of step `next_step`, from the `feeds` and the `outputs` of the step before."""
        next_feeds = dict(feeds)
        for output_name, input_name in self.state_bindings.items():
            # A merged decoder returns its cross-attention cache once, and then an empty tensor.
            state = outputs.get(output_name, ())
            if np.size(state) or not is_cross_attention_name(input_name):
                next_feeds[input_name] = state
        if _CACHE_FLAG_NAME in feeds and self.state_bindings:
            next_feeds[_CACHE_FLAG_NAME] = np.ones_like(feeds[_CACHE_FLAG_NAME])
        if tokens is not None:
            next_feeds |= self._advance_sequence(feeds, tokens)
        if next_step <= len(self.options.later_inputs):
            next_feeds |= self._convert_step_inputs(feeds, next_step)
        return next_feeds

    def _find_token_input(self) -> str | None:
        integer_names = [
            name
            for name, value in self._input_values.items()
            if value.dtype and value.dtype.is_integer() and name not in self.state_bindings.values()
        ]
        return next((name for name in _TOKEN_INPUT_NAMES if name in integer_names), None)

    def _find_logits_output(self, output_names: list[str]) -> str | None:
        if self.token_input is None:
            return None
        names = [name for name in output_names if name not in self.state_bindings]
        for name in names:
            if "logits" in name:
                return name
        if len(names) == 1 and "hidden" not in names[0]:
            return names[0]
        return None

    def _advance_sequence(self, feeds: Feeds, tokens: np.ndarray) -> Feeds:
        """The inputs that have an item for each position. Without a cache, they all grow."""
        token_input = str(self.token_input)
        token_ids = feeds[token_input]
        prefix = "decoder_" if token_input.startswith("decoder_") else ""
        new_ids = tokens.astype(token_ids.dtype).reshape(*token_ids.shape[:-1], 1)
        new_items = {token_input: new_ids}
        updates = {}
        for name, data in feeds.items():
            if name in self.state_bindings.values():
                continue
            if name == f"{prefix}attention_mask":
                updates[name] = self._extend_mask(name, data)
            elif _POSITION_NAME.fullmatch(name):
                new_items[name] = data[..., -1:] + 1
            elif name == f"{prefix}token_type_ids":
                new_items[name] = data[..., -1:]
            elif _PAST_LENGTH_NAME.fullmatch(name):
                updates[name] = np.asarray(data + token_ids.shape[-1])
            elif _TOTAL_LENGTH_NAME.fullmatch(name):
                updates[name] = np.asarray(data + 1)
        if self.state_bindings:
            return updates | new_items
        for name, item in new_items.items():
            updates[name] = np.concatenate([feeds[name], item], axis=-1)
        return updates

    def _extend_mask(self, name: str, mask: np.ndarray) -> np.ndarray:
        """Allow attention to one more position. A mask of a static length has unused ones."""
        declared_shape = TensorType.from_input(self._input_values[name]).shape
        if self._has_declared_shapes and declared_shape and isinstance(declared_shape[-1], int):
            return _fill_next_position(self._model_name, mask)
        is_additive = is_float(mask.dtype) and bool((mask <= 0).all())
        if mask.ndim > 2 and self.state_bindings:  # a row for each query, and one query follows
            mask = mask[..., -1:, :]
        new_column = np.full_like(mask[..., -1:], 0 if is_additive else 1)
        return np.concatenate([mask, new_column], axis=-1)

    def _convert_step_inputs(self, feeds: Feeds, step: int) -> Feeds:
        arrays = {}
        for name, data in self.options.later_inputs[step - 1].items():
            if name not in feeds:
                suggestion = format_name_suggestion(name, feeds)
                raise GraphlabError(
                    f"{self._model_name} has no input {name!r}, which step {step} has. {suggestion}"
                )
            subject = f"{self._model_name}: input {name!r} of step {step}"
            arrays[name] = convert_to_array(data, getattr(feeds[name], "dtype", None), subject)
        return arrays


def select_last_logits(logits: np.ndarray) -> np.ndarray:
    """The scores for the next token, as [batch, vocabulary]."""
    if logits.ndim > 2:
        logits = logits[..., -1, :]
    return logits.reshape(-1, logits.shape[-1])


def _fill_next_position(model_name: str, mask: np.ndarray) -> np.ndarray:
    used_positions = np.flatnonzero(mask.reshape(-1, mask.shape[-1]).any(axis=0))
    next_position = int(used_positions.max(initial=-1)) + 1
    if next_position == mask.shape[-1]:
        raise GraphlabError(
            f"{model_name} has a mask of {next_position} positions, and all are in use. "
            "Lower decode_steps, or export the model with a dynamic length."
        )
    extended_mask = mask.copy()
    extended_mask[..., next_position] = 1
    return extended_mask
