"""A plain Python callable as the reference of a comparison. Only its outputs can be compared."""

import annotationlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphlab.comparison.module_adapter import MODULE_ADAPTERS
from graphlab.comparison.output_pairing import Outputs, pair_outputs
from graphlab.comparison.subjects import Subject
from graphlab.errors import FailureCause, GraphlabError, RunError
from graphlab.execution.inputs import Feeds, convert_to_array
from graphlab.execution.timeouts import limit_time
from graphlab.model import Format, Model, Runtime
from graphlab.model.format import FORMATS
from graphlab.model.op_hooks import OpHook
from graphlab.model.repository import load_repository
from graphlab.model.types import is_float

type ArrayConverter = Callable[[np.ndarray], Any]

_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class _FunctionFormat(Format):
    key = "function"
    name = "Python"
    suffix = ".py"
    has_positional_output_names = True

    def get_runtimes(self) -> list[type[Runtime]]:
        return []


def is_function(source: object) -> bool:
    """Whether `source` is a callable that no format opens."""
    if not callable(source) or isinstance(source, type):
        return False
    return not any(model_format.match_object(source) for model_format in FORMATS.load_all())


class FunctionSubject(Subject):
    """Calls `function` with the inputs of `model`, as arrays or else as a framework's tensors."""

    def __init__(self, function: Callable[..., Any], model: Subject, user_inputs: Any) -> None:
        """`user_inputs` is what the user passed. Its tensor type is tried first."""
        self.name = getattr(function, "__name__", type(function).__name__)
        self.format = _FunctionFormat()
        self._function = function
        self._model = model
        self._converters = _list_converters(user_inputs)

    @property
    def is_eager(self) -> bool:
        return True

    def bind_feeds(self, feeds: Feeds) -> Feeds:
        return self._model.bind_feeds(feeds)

    def compute_outputs(self, feeds: Feeds, timeout_seconds: float | None = None) -> Outputs:
        arguments = self._model.build_arguments(feeds)
        errors = []
        for convert_array in self._converters:
            with limit_time(timeout_seconds):
                args, kwargs = self._bind_parameters(_map_arrays(convert_array, arguments))
                try:
                    result = self._function(*args, **kwargs)
                except Exception as error:  # the user's code may raise anything
                    errors.append(error)
                    continue
            self._converters = [convert_array]
            return self._collect_outputs(result)
        raise RunError(
            f"The reference {self.name} fails on these inputs: {type(errors[0]).__name__}: "
            f"{str(errors[0]).rstrip('.')}. It gets the model's inputs, by name or else in order.",
            FailureCause.INPUTS,
        ) from errors[0]

    def run_eagerly(self, feeds: Feeds, hook: OpHook | None = None) -> Outputs:
        """The function's ops take no hook, so its outputs move as far as the model's do."""
        expected = self.compute_outputs(feeds)
        if hook is None:
            return expected
        baseline = self._model.run_eagerly(feeds)
        perturbed = self._model.run_eagerly(feeds, hook)
        for pair in pair_outputs(baseline, expected, shares_names=False, allows_layouts=False):
            if pair.mismatch_message is None:
                name = str(pair.reference_name)
                moved_array = perturbed.arrays[str(pair.name)]
                expected.arrays[name] = _transfer_change(pair.expected, pair.actual, moved_array)
        return expected

    def find_state(self) -> list[str]:
        return []

    def run_calls(self, calls: Sequence[Feeds]) -> Outputs:
        return [self.compute_outputs(feeds) for feeds in calls][-1]

    def trace_graph(self, feeds: Feeds) -> tuple[Model, Feeds]:
        raise GraphlabError(f"The reference {self.name} is a function, which has no graph.")

    def _bind_parameters(self, arguments: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By name if the function has the names, as one dict if it takes one, or else in order."""
        if not isinstance(arguments, Mapping):
            return tuple(arguments), {}
        try:
            signature = inspect.signature(
                self._function, annotation_format=annotationlib.Format.STRING
            )
        except TypeError, ValueError:  # a function that is written in C may have no signature
            return tuple(arguments.values()), {}
        parameters = signature.parameters.values()
        kinds = [parameter.kind for parameter in parameters]
        names = {parameter.name for parameter in parameters if parameter.kind in _NAMED_KINDS}
        positional_count = sum(kind in _POSITIONAL_KINDS for kind in kinds)
        takes_any_count = inspect.Parameter.VAR_POSITIONAL in kinds
        takes_any_name = inspect.Parameter.VAR_KEYWORD in kinds
        is_positional = len(arguments) == 1 and (takes_any_count or positional_count > 0)
        if arguments.keys() <= names or (takes_any_name and not is_positional):
            return (), dict(arguments)
        if positional_count == 1 < len(arguments) and not takes_any_count:
            return (dict(arguments),), {}
        return tuple(arguments.values()), {}

    def _collect_outputs(self, result: Any) -> Outputs:
        arrays = {}
        for name, leaf in _flatten_result(result, ""):
            array = convert_to_array(leaf, None, f"Result {name!r} of the reference {self.name}")
            arrays[name] = np.array(array)  # the function may reuse its buffers
        if not arrays:
            raise GraphlabError(
                f"The reference {self.name} returned {result!r}. Return an array, or a tuple or "
                "a dict of arrays."
            )
        return Outputs.from_results(arrays, {name: name for name in arrays})


def _list_converters(user_inputs: Any) -> list[ArrayConverter]:
    """Each converter copies, since the function may write to its arguments."""
    converters: list[ArrayConverter] = [np.array]
    for model_format in FORMATS.load_all():
        # A function that needs a framework's tensors has imported that framework.
        if model_format.key not in sys.modules or model_format.key not in MODULE_ADAPTERS:
            continue
        leaves = (leaf for _, leaf in _flatten_result(user_inputs, ""))
        has_tensors = any(model_format.convert_tensor(leaf) is not None for leaf in leaves)
        create_tensor = MODULE_ADAPTERS.load(model_format.key).create_tensor
        converters.insert(0 if has_tensors else len(converters), create_tensor)
    return converters


def _map_arrays(function: ArrayConverter, tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map_arrays(function, item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_arrays(function, item) for item in tree)
    return function(tree) if isinstance(tree, np.ndarray) else tree


def _flatten_result(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its key, named as the outputs of a live module are."""
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = vars(tree)
    if isinstance(tree, Mapping):
        for key, item in load_repository().expand_output_caches(tree).items():
            yield from _flatten_result(item, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, tuple) or (isinstance(tree, list) and not _is_number_list(tree)):
        for index, item in enumerate(tree):
            yield from _flatten_result(item, f"{path}.{index}" if path else f"output_{index}")
    elif tree is not None:
        yield path or "output", tree


def _is_number_list(item: Any) -> bool:
    """Whether `item` is what `ndarray.tolist` returns."""
    while isinstance(item, list) and item:
        item = item[0]
    return isinstance(item, int | float)


def _transfer_change(expected: np.ndarray, baseline: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """`expected`, changed as `baseline` has changed to `moved`."""
    if moved.size != baseline.size:
        return moved
    moved = moved.reshape(expected.shape)
    if not is_float(expected.dtype):
        return np.where(moved == baseline, expected, moved)
    with np.errstate(invalid="ignore"):
        change = np.where(moved == baseline, 0, moved.astype(np.float64) - baseline)
    return expected + change
