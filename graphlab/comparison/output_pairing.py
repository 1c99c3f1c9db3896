"""Pair a model's outputs one to one with the reference's, and convert each pair to one shape."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphlab.comparison import layouts, metrics, tolerances
from graphlab.model.arrays import DeviceArray, to_host
from graphlab.model.cache_names import is_cross_attention_name

_CROSS_ATTENTION_GROUP = "present.encoder"
"""An exported decoder returns the cross-attention cache only from its first step."""
AUXILIARY_OUTPUTS = {
    "attentions",
    "cache",
    "cross_attentions",
    "decoder_attentions",
    "decoder_hidden_states",
    "encoder_attentions",
    "encoder_hidden_states",
    "encoder_last_hidden_state",
    "extract_features",
    "hidden_states",
    "past_key_values",
    "pooler_output",
    "present",
    "token_embeddings",
    _CROSS_ATTENTION_GROUP,
}
"""Transformers returns these beside the result, and its exporters omit them by design."""
_POSITIONAL_KEY = re.compile(r"output(_\d+)?")
"""The key of an output that the source does not name."""
_MAX_LISTED_KEYS = 8


@dataclass
class Outputs:
    """The results of one run as a flat table of real arrays."""

    arrays: dict[str, np.ndarray]
    keys: Mapping[str, str] = field(default_factory=dict)
    """For a tensor name, its key in the dict that the source returns."""
    optional_names: set[str] = field(default_factory=set)
    """The outputs that the other side may lack."""
    column_keys: dict[str, list[Any]] = field(default_factory=dict)
    """For an output that was a map, the key of each column."""
    sources: dict[str, str] = field(default_factory=dict)
    """For each array, the name of the result that it is, or of which it is an item."""
    is_ordered: bool = True

    @classmethod
    def from_results(
        cls, results: Mapping[str, Any], keys: Mapping[str, str] | None = None
    ) -> Outputs:
        """Flatten `results`. `keys` has their keys, if the source names them differently."""
        outputs = cls({}, keys or {})
        for name, data in results.items():
            outputs._add_result(name, data, name)
            if keys and outputs.get_group(name) in AUXILIARY_OUTPUTS:
                outputs.optional_names.add(name)
        return outputs

    def copy_to_host(self) -> dict[str, np.ndarray]:
        """Return `arrays` for other uses than a comparison. Large ones may be on a device."""
        return {name: to_host(array) for name, array in self.arrays.items()}

    def get_key(self, name: str) -> str:
        return self.keys.get(name, name)

    def get_group(self, name: str) -> str:
        """Return the outermost key, which the tensors of a KV cache share."""
        key = self.get_key(name)
        return _CROSS_ATTENTION_GROUP if is_cross_attention_name(key) else key.partition(".")[0]

    def _add_result(self, name: str, data: Any, source_name: str) -> None:
        rows = [data] if isinstance(data, dict) else data
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            column_keys = list(dict.fromkeys(key for row in rows for key in row))
            self.column_keys[name] = column_keys
            data = np.array([_select_columns(row, column_keys) for row in rows])
        if isinstance(data, list) and not data and name == source_name:
            data = np.zeros(0)  # an empty sequence is a result too
        if isinstance(data, list):
            for index, item in enumerate(data):
                self._add_result(f"{name}[{index}]", item, source_name)
        elif data is not None:
            is_device_array = isinstance(data, DeviceArray)
            self.arrays[name] = metrics.to_real_pairs(data if is_device_array else np.asarray(data))
            self.sources[name] = source_name


@dataclass
class OutputPair:
    name: str | None
    """None if the model lacks the reference's output."""
    reference_name: str | None
    """None if the reference lacks the model's output."""
    actual: np.ndarray
    """In the shape of `expected`, unless there is a `mismatch_message`."""
    expected: np.ndarray
    mismatch_message: str | None = None
    """Why the values cannot be compared."""


class MisplacedOutput(NamedTuple):
    """The pair whose expected values another output of the model holds."""

    pair: OutputPair
    is_duplicate: bool
    """Whether the model's output in `pair` holds them too. If not, outputs are swapped."""


class _PairingCandidate(NamedTuple):
    distance: float
    is_incomparable: bool
    name: str
    reference_name: str


def pair_outputs(
    actual: Outputs, expected: Outputs, *, shares_names: bool, allows_layouts: bool
) -> list[OutputPair]:
    """Return a pair for each output of the model, and then for each required one that it lacks.

    Args:
        actual: The model's outputs.
        expected: The reference's outputs.
        shares_names: Whether outputs with equal names are the same output.
        allows_layouts: Whether the sides may order their axes differently.
    """
    reference_names = _pair_by_name(actual, expected, shares_names)
    reference_names |= _pair_remaining_outputs(actual, expected, reference_names)
    pairs = []
    for name, array in actual.arrays.items():
        if name in reference_names:
            pairs.append(_align_pair(actual, name, expected, reference_names[name], allows_layouts))
        elif last_item_name := _find_shorter_sequence(name, actual, expected):
            message = f"output {actual.sources[name]!r} has more items than the reference's"
            pairs.append(OutputPair(name, last_item_name, array, np.zeros(0), message))
        elif name not in actual.optional_names and not _is_placeholder(name, array):
            message = f"the reference has no output for {name!r}"
            pairs.append(OutputPair(name, None, array, np.zeros(0), message))
    for name in _find_missing_outputs(expected, set(reference_names.values())):
        message = f"the reference's output {expected.get_key(name)!r} is missing"
        pairs.append(OutputPair(None, name, np.zeros(0), expected.arrays[name], message))
    return pairs


def _find_shorter_sequence(name: str, actual: Outputs, expected: Outputs) -> str | None:
    """Return the reference's last item of the sequence that holds the unpaired item `name`."""
    source_name = actual.sources.get(name, name)
    if source_name == name:
        return None
    item_names = [item for item, source in expected.sources.items() if source == source_name]
    return item_names[-1] if item_names else None


def find_misplaced_output(array: np.ndarray, pairs: list[OutputPair]) -> MisplacedOutput | None:
    """Return the first of `pairs` whose expected values `array` holds."""
    if not metrics.is_informative(array):
        return None
    for pair in pairs:
        if pair.reference_name is not None and _has_same_values(array, pair.expected):
            is_duplicate = pair.name is not None and _has_same_values(pair.actual, pair.expected)
            return MisplacedOutput(pair, is_duplicate)
    return None


def _is_placeholder(name: str, array: np.ndarray) -> bool:
    """After the first step, Optimum's merged decoder returns an empty cross-attention cache."""
    return array.size == 0 and is_cross_attention_name(name)


def _has_same_values(actual: np.ndarray, expected: np.ndarray) -> bool:
    return metrics.measure_errors(actual, expected).rel_l2 <= tolerances.MAX_SAME_VALUES_ERROR


def _select_columns(row: Mapping[Any, Any], column_keys: list[Any]) -> list[Any]:
    return [row.get(key, math.nan) for key in column_keys]


def _pair_by_name(actual: Outputs, expected: Outputs, shares_names: bool) -> dict[str, str]:
    """Pair by keys, which the user chose. Tensor names may be generated, and equal by chance."""
    name_by_key = {actual.get_key(name): name for name in actual.arrays}
    reference_name_by_key = {expected.get_key(name): name for name in expected.arrays}
    trusts_positional_keys = shares_names or _is_either_subset(name_by_key, reference_name_by_key)
    reference_names = {}
    for key, name in name_by_key.items():
        if key not in reference_name_by_key:
            continue
        if trusts_positional_keys or not _POSITIONAL_KEY.fullmatch(key):
            reference_names[name] = reference_name_by_key[key]
    if not reference_names and _is_either_subset(actual.arrays, expected.arrays):
        return {name: name for name in actual.arrays if name in expected.arrays}
    return reference_names


def _is_either_subset(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    """Return whether one mapping has all the keys of the other."""
    return first.keys() <= second.keys() or second.keys() <= first.keys()


def _pair_remaining_outputs(
    actual: Outputs, expected: Outputs, reference_names: Mapping[str, str]
) -> dict[str, str]:
    """Pair the outputs outside `reference_names`: in order if their counts agree, else by value."""
    names = [name for name in actual.arrays if name not in reference_names]
    candidate_names = [name for name in expected.arrays if name not in reference_names.values()]
    required_names = [name for name in candidate_names if name not in expected.optional_names]
    if actual.is_ordered and expected.is_ordered:
        if len(names) == len(candidate_names):
            return dict(zip(names, candidate_names, strict=True))
        if len(names) == len(required_names):
            return dict(zip(names, required_names, strict=True))
    return _pair_by_value(actual, names, expected, candidate_names)


def _pair_by_value(
    actual: Outputs, names: list[str], expected: Outputs, candidate_names: list[str]
) -> dict[str, str]:
    """Pair `names` with `candidate_names` greedily, the closest first."""
    candidates = []
    for name in names:
        for reference_name in candidate_names:
            pair = _align_pair(actual, name, expected, reference_name, allows_layouts=True)
            is_incomparable = pair.mismatch_message is not None
            distance = math.inf
            if not is_incomparable:
                distance = metrics.measure_errors(pair.actual, pair.expected).rel_l2
            candidates.append(_PairingCandidate(distance, is_incomparable, name, reference_name))
    candidates.sort(key=lambda candidate: (candidate.distance, candidate.is_incomparable))
    reference_names: dict[str, str] = {}
    for _, _, name, reference_name in candidates:
        if name not in reference_names and reference_name not in reference_names.values():
            reference_names[name] = reference_name
    return reference_names


def _find_missing_outputs(expected: Outputs, paired_names: set[str]) -> list[str]:
    """Return the required outputs outside `paired_names`. A group is optional only as a whole."""
    paired_groups = {expected.get_group(name) for name in paired_names} & AUXILIARY_OUTPUTS
    missing_names = []
    for name in expected.arrays:
        if name in paired_names:
            continue
        if name not in expected.optional_names or expected.get_group(name) in paired_groups:
            missing_names.append(name)
    return missing_names


def _align_pair(
    actual: Outputs, name: str, expected: Outputs, reference_name: str, allows_layouts: bool
) -> OutputPair:
    """Return the pair with the model's array in the reference's shape, or with why that fails."""
    array = actual.arrays[name]
    expected_array = expected.arrays[reference_name]
    pair = OutputPair(name, reference_name, array, expected_array)
    columns = actual.column_keys.get(name)
    expected_columns = expected.column_keys.get(reference_name)
    if columns and expected_columns:
        if set(columns) != set(expected_columns):
            pair.mismatch_message = (
                f"output {name!r} has the keys {columns[:_MAX_LISTED_KEYS]}, "
                f"where the reference has {expected_columns[:_MAX_LISTED_KEYS]}"
            )
            return pair
        array = array[:, [columns.index(key) for key in expected_columns]]
    has_map = bool(columns or expected_columns)
    candidates = list(_generate_layouts(array, expected_array.shape, allows_layouts or has_map))
    if not candidates:
        pair.mismatch_message = (
            f"output {name!r} has the shape {list(array.shape)}, "
            f"where the reference has {list(expected_array.shape)}"
        )
    elif len(candidates) == 1:
        pair.actual = candidates[0]
    else:
        pair.actual = min(
            candidates,
            key=lambda candidate: metrics.measure_errors(candidate, expected_array).rel_l2,
        )
    return pair


def _generate_layouts(
    array: np.ndarray, shape: tuple[int, ...], allows_layouts: bool
) -> Iterator[np.ndarray]:
    """Yield `array` in each layout that has `shape`.

    Equal shapes mean equal layouts, so that a transposed square tensor is a mismatch.
    """
    if array.size != math.prod(shape):
        return
    if array.shape == shape or array.size <= 1:
        yield array.reshape(shape)
    elif allows_layouts:
        for layout in layouts.find_candidate_layouts(array.shape, shape):
            if layout.is_shape_compatible(array.shape, shape):
                yield layout.to_reference_layout(array).reshape(shape)
