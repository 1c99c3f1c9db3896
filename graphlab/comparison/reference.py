"""The tensors that a model is matched against, in order, from another model or from dumps."""

import bisect
import functools
import math
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import layouts, metrics
from graphlab.comparison.backward_slices import BackwardSlice, get_machine_epsilon
from graphlab.comparison.layouts import Layout, Shape
from graphlab.comparison.tolerances import FLOAT32_EPSILON
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.inputs import convert_to_array, read_arrays
from graphlab.execution.program import Instruction, Program
from graphlab.model import Model
from graphlab.model.constants import find_constant_values
from graphlab.model.format import FORMATS
from graphlab.model.types import MACHINE_EPSILONS
from graphlab.system.paths import expand_path

MAX_CACHE_BYTES = 2**27
"""The activation cache of each run. A comparison holds three, and recomputes what they evict."""
SEARCH_WINDOW_SIZE = 128
"""The tensors before and after the last match that are searched first in a large reference."""
_MAX_UNWINDOWED_GROUP_SIZE = 2 * SEARCH_WINDOW_SIZE
"""Among this many tensors of one shape, a window would save nothing."""
_DOT_PRODUCT_MARGIN = 1e-6
"""A distance from dot products loses half of its digits to cancellation."""

_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11}
"""The narrowest type comes first, since its numbers also fit the other."""
_MIN_DISTINCT_VALUES = 8
"""With fewer, all values of a dump may fit a 16-bit type by chance."""

type ArrayLoader = Callable[[], np.ndarray]
type DumpSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(eq=False)
class ReferenceTensor:
    """One tensor of the reference. Only `sample` is in memory, and `load_array` reads it all."""

    name: str
    index: int
    shape: Shape
    sample: np.ndarray
    load_array: ArrayLoader
    value: ir.Value | None = None
    machine_epsilon: float = FLOAT32_EPSILON
    is_matched: bool = False

    @property
    def node(self) -> ir.Node | None:
        return self.value.producer() if self.value else None


class MatchCandidate(NamedTuple):
    distance: float
    """The relative L2 distance between the two samples, in `layout`."""
    reference_tensor: ReferenceTensor
    layout: Layout


class _TensorGroup:
    """The reference tensors of one shape and one sample length, in order."""

    def __init__(self) -> None:
        self.tensors: list[ReferenceTensor] = []

    @functools.cached_property
    def samples(self) -> np.ndarray:
        """One row per tensor. It is first read when the reference is complete."""
        return np.stack([tensor.sample for tensor in self.tensors])

    @functools.cached_property
    def _norms(self) -> np.ndarray:
        """That of each sample. NaN for one with extreme values, which distances may leave out."""
        is_ordinary = (self.samples > metrics.MASK_FILL_THRESHOLD) & (self.samples < math.inf)
        with np.errstate(all="ignore"):
            return np.where(is_ordinary.all(axis=1), np.linalg.norm(self.samples, axis=1), math.nan)

    def find_plausible_rows(
        self, sample: np.ndarray, max_distance: float, window: slice
    ) -> np.ndarray:
        """Return the indices in `window` that a dot product cannot place beyond `max_distance`."""
        norms = self._norms[window]
        with np.errstate(all="ignore"):
            squared_errors = norms**2 - 2 * (self.samples[window] @ sample) + sample @ sample
            is_far = squared_errors > ((max_distance + _DOT_PRODUCT_MARGIN) * norms) ** 2
        return window.start + np.flatnonzero(~is_far)

    @property
    def is_windowed(self) -> bool:
        return len(self.tensors) > _MAX_UNWINDOWED_GROUP_SIZE

    def select_window(self, center_index: int | None) -> slice:
        """Return the part of `tensors` around the tensor index `center_index`, or all of it."""
        if center_index is None or not self.is_windowed:
            return slice(0, None)
        center = bisect.bisect(self.tensors, center_index, key=lambda tensor: tensor.index)
        return slice(max(center - SEARCH_WINDOW_SIZE, 0), center + SEARCH_WINDOW_SIZE)


class Reference:
    """An index of tensors by name, by graph value and by data."""

    name: str
    model: Model | None = None
    cache: ActivationCache | None = None

    def __init__(self) -> None:
        self.tensors: list[ReferenceTensor] = []
        self.outputs: dict[str, ReferenceTensor] = {}
        self.random_tensors: list[ReferenceTensor] = []
        self.tensors_by_value: dict[ir.Value, ReferenceTensor] = {}
        self.constant_values: set[ir.Value] = set()
        self._tensors_by_name: dict[str, ReferenceTensor] = {}
        self._groups_by_size: defaultdict[int, defaultdict[tuple[Shape, int], _TensorGroup]] = (
            defaultdict(functools.partial(defaultdict, _TensorGroup))
        )

    def add_tensor(
        self, name: str, array: np.ndarray, load_array: ArrayLoader, value: ir.Value | None = None
    ) -> ReferenceTensor:
        """Index a sample of `array`. `load_array` must return `array` again."""
        tensor = ReferenceTensor(
            name=name,
            index=len(self.tensors),
            shape=array.shape,
            sample=layouts.sample_elements(array),
            load_array=load_array,
            value=value,
            machine_epsilon=get_machine_epsilon(array.dtype),
        )
        self.tensors.append(tensor)
        # The sample of a complex tensor is twice as long.
        self._groups_by_size[array.size][array.shape, len(tensor.sample)].tensors.append(tensor)
        self._tensors_by_name[_normalize_name(name)] = tensor
        if value is not None:
            self.tensors_by_value[value] = tensor
        return tensor

    def find_by_name(self, name: str | None) -> ReferenceTensor | None:
        """Return the tensor of that name, ignoring the characters that a file name may lack."""
        return self._tensors_by_name.get(_normalize_name(str(name)))

    def find_nearest_tensors(
        self,
        array: np.ndarray,
        max_distance: float,
        center_index: int | None = None,
        clip_bounds: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Iterator[MatchCandidate]:
        """Yield each tensor and layout in which the sample is near that of `array`.

        Args:
            array: A tensor of the model.
            max_distance: The largest relative L2 distance between the samples.
            center_index: Limits the search of a large group to the tensors around this index.
            clip_bounds: The lowest and the highest value, to which the reference is clipped.
        """
        samples_by_layout: dict[Layout, np.ndarray] = {}
        for (shape, sample_length), group in self._groups_by_size.get(array.size, {}).items():
            window = group.select_window(center_index)
            for layout in layouts.find_candidate_layouts(array.shape, shape):
                sample = samples_by_layout.get(layout)
                if sample is None:
                    sample = layouts.sample_elements(layout.to_reference_layout(array))
                    samples_by_layout[layout] = sample
                if len(sample) != sample_length:
                    continue
                max_unclipped_distance = math.inf if clip_bounds else max_distance
                rows = group.find_plausible_rows(sample, max_unclipped_distance, window)
                if not rows.size:
                    continue
                reference_samples = group.samples[rows]
                if clip_bounds:
                    reference_samples = reference_samples.clip(*clip_bounds)
                distances = metrics.compute_distances(sample, reference_samples)
                for index in np.flatnonzero(distances <= max_distance):
                    tensor = group.tensors[rows[index]]
                    yield MatchCandidate(float(distances[index]), tensor, layout)

    def is_windowed(self, element_count: int) -> bool:
        """Return whether a `center_index` limits the search for a tensor of that size."""
        groups = self._groups_by_size.get(element_count)
        return groups is not None and any(group.is_windowed for group in groups.values())

    def find_weights(self, element_count: int) -> list[ReferenceTensor]:
        """Return the constant tensors of that size. Any dumped tensor may be a weight."""
        weights = []
        for group in self._groups_by_size.get(element_count, {}).values():
            for tensor in group.tensors:
                if tensor.value is None or tensor.value in self.constant_values:
                    weights.append(tensor)
        return weights

    def get_consumers(self, tensor: ReferenceTensor) -> list[Instruction]:
        """Return the instructions that read `tensor`. A dumped tensor has none."""
        if self.cache is None or tensor.value is None:
            return []
        return self.cache.program.consumers.get(tensor.value, [])

    def build_slice(self, tensor: ReferenceTensor) -> BackwardSlice | None:
        """Return the ops that compute `tensor` from matched tensors, or None for a dump."""
        if self.cache is None or tensor.value is None:
            return None
        return BackwardSlice(self.cache, tensor.value, self._is_matched_value)

    def _is_matched_value(self, value: ir.Value) -> bool:
        tensor = self.tensors_by_value.get(value)
        return tensor is not None and tensor.is_matched


class ModelReference(Reference):
    """The tensors of one run of `model` on `feeds`.

    With `splits_complex`, a complex tensor becomes real pairs, for a format with no complex type.
    """

    model: Model
    cache: ActivationCache

    def __init__(
        self, model: Model, feeds: Mapping[str, Any], splits_complex: bool = False
    ) -> None:
        super().__init__()
        self._splits_complex = splits_complex
        self.name = model.name
        self.feeds = feeds
        self.model = model.runtime.get_optimized_model(model)
        self.cache = ActivationCache(Program.from_model(self.model), feeds, MAX_CACHE_BYTES)
        self.constant_values = find_constant_values(self.model)
        self._run_model()

    def _run_model(self) -> None:
        program = self.cache.program
        for value in self.model.graph.inputs:
            self._add_value(value)
        for instruction in iterate_with_progress(program.instructions, f"Running {self.name}"):
            self.cache.execute_next_instruction()
            for value in (*instruction.inputs, *instruction.outputs):
                self._add_value(value)
            if instruction.outputs and program.dialect.is_random(self.model.ir, instruction.node):
                self.random_tensors += filter(
                    None, map(self.tensors_by_value.get, instruction.outputs)
                )
        for name, value in program.outputs.items():
            self._add_value(value)
            if value in self.tensors_by_value:
                self.outputs[name] = self.tensors_by_value[value]

    def _add_value(self, value: ir.Value) -> None:
        if value in self.tensors_by_value:
            return
        array = self._read_array(value)
        if array is not None:
            load_array = functools.partial(self._reload_array, value)
            self.add_tensor(str(value.name), array, load_array, value)

    def _reload_array(self, value: ir.Value) -> np.ndarray:
        self.cache.seek_to_producer(value)
        array = self._read_array(value)
        assert array is not None
        return array

    def _read_array(self, value: ir.Value) -> np.ndarray | None:
        array = metrics.to_array(self.cache.get_dequantized(value))
        if array is not None and self._splits_complex:
            return metrics.to_real_pairs(array)
        return array


class DumpReference(Reference):
    """The tensors in a directory of .npy files, an .npz file or a dict."""

    def __init__(self, source: DumpSource) -> None:
        super().__init__()
        if isinstance(source, Mapping):
            self.name = "the dumped tensors"
            loaders = _create_mapping_loaders(source)
        else:
            self.name = Path(source).name
            loaders = _create_file_loaders(expand_path(source))
        for name, load_array in loaders:
            array = load_array()
            tensor = self.add_tensor(name, array, load_array)
            inferred_epsilon = _infer_machine_epsilon(array, tensor.sample)
            tensor.machine_epsilon = max(tensor.machine_epsilon, inferred_epsilon)
        if not self.tensors:
            raise GraphlabError(
                f"{self.name} holds no tensors. Dump each as a .npy file, or all as one .npz."
            )

    def reset_matches(self) -> None:
        """Mark every tensor as unmatched, for another run of the matcher."""
        for tensor in self.tensors:
            tensor.is_matched = False


def is_dump(source: object) -> bool:
    """Return whether `source` is dumped tensors, and not a model."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Mapping)
    path = expand_path(source)
    if not path.is_dir():
        return path.suffix.lower() in (".npz", ".npy")
    if any(file.suffix.lower() == ".npy" for file in path.iterdir()):
        return True
    return not any(map(_is_model_file, path.iterdir())) and any(path.rglob("*.npy"))


def _is_model_file(path: Path) -> bool:
    if not path.is_file():
        return False
    return any(model_format.is_model_file(path) for model_format in FORMATS.load_all())


def _create_mapping_loaders(tensors: Mapping[str, Any]) -> list[tuple[str, ArrayLoader]]:
    arrays = {}
    for name, data in tensors.items():
        arrays[str(name)] = convert_to_array(data, None, f"Dumped tensor {name!r}")
    return [(name, array.view) for name, array in arrays.items()]


def _create_file_loaders(path: Path) -> list[tuple[str, ArrayLoader]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        return [(name, functools.partial(read_arrays, path, only=name)) for name in names]
    if not path.is_dir():
        return [(path.stem, functools.partial(read_arrays, path))]
    loaders: list[tuple[str, ArrayLoader]] = []
    for file in sorted(filter(_is_dump_file, path.rglob("*")), key=_make_natural_sort_key):
        name = file.relative_to(path).with_suffix("").as_posix()
        loaders.append((name, functools.partial(read_arrays, file)))
    return loaders


def _is_dump_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not path.name.startswith(".")


def _make_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key by which "layer2" sorts before "layer10"."""
    parts = re.split(r"(\d+)", str(path))  # the digit runs are at the odd indices
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _infer_machine_epsilon(array: np.ndarray, sample: np.ndarray) -> float:
    """Return the epsilon of the 16-bit type that holds all of `sample`, or 0 if none does.

    A device that computes in 16 bits often dumps float32.
    """
    if not metrics.is_informative(array) or len(np.unique(sample)) < _MIN_DISTINCT_VALUES:
        return 0.0
    significands, _ = np.frexp(sample)
    for dtype_name, bit_count in _SIGNIFICAND_BITS.items():
        scaled_significands = significands * 2**bit_count
        if np.array_equal(scaled_significands, np.round(scaled_significands), equal_nan=True):
            return MACHINE_EPSILONS[dtype_name]
    return 0.0


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")
