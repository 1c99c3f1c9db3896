"""A live module as one side of a comparison."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphlab.comparison import metrics
from graphlab.comparison.feeds import adapt_feeds, add_batch_axis
from graphlab.comparison.module_adapter import get_module_format, load_module_adapter, trace_module
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.subjects import Subject
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds
from graphlab.execution.loading import resolve_feeds
from graphlab.execution.timeouts import limit_time
from graphlab.model import Model
from graphlab.model.op_hooks import OpHook
from graphlab.model.sources import LiveModule
from graphlab.model.types import MACHINE_EPSILONS, is_float

TEMPLATE_KEY = "<arguments>"
"""In feeds, the key of arguments that replace a module's template, with other Python values."""


class _Trace(NamedTuple):
    key: list[object]
    """The shapes and Python values for which `model` was traced."""
    model: Model


class ModuleSubject(Subject):
    def __init__(
        self,
        module: LiveModule,
        template: Any = None,
        *,
        may_add_batch_axis: bool = False,
        is_reference: bool = False,
    ) -> None:
        """`template` is a set of arguments of `module`. The feeds replace its tensors, in order."""
        self._module = module
        self._adapter = load_module_adapter(module)
        self._is_reference = is_reference
        self._caller = self._adapter.create_caller(module, is_reference)
        self.name = self._adapter.get_name(module)
        self.format = get_module_format(module)
        self.template = template
        self.prefers_recording = False
        """Whether each trace serves one set of inputs only, as that of a decode step does."""
        self._may_add_batch_axis = may_add_batch_axis
        self._has_detected_conventions = False
        self._adds_batch_axis = False
        self._float_dtype: np.dtype[Any] | None = None
        """The dtype to which float inputs are cast, if the module fails on their own."""
        self._state_names: list[str] = []
        self._last_trace: _Trace | None = None

    @functools.cached_property
    def is_eager(self) -> bool:
        return not self._adapter.is_compiled(self._module)

    def bind_feeds(self, feeds: Feeds) -> Feeds:
        if not self._has_detected_conventions:
            self._detect_conventions(feeds)
        arrays = _remove_template(feeds)
        if self._adds_batch_axis:
            arrays = add_batch_axis(arrays)
        if self._float_dtype is not None:
            for name, array in arrays.items():
                if is_float(array.dtype):
                    arrays[name] = array.astype(self._float_dtype)
        return arrays

    def compute_outputs(self, feeds: Feeds, timeout_seconds: float | None = None) -> Outputs:
        with limit_time(timeout_seconds):
            return self.run_calls([feeds])

    def run_eagerly(self, feeds: Feeds, hook: OpHook | None = None) -> Outputs:
        return self._call_module([feeds], hook, is_eager=True)

    def run_calls(self, calls: Sequence[Feeds]) -> Outputs:
        return self._call_module(calls, None, is_eager=False)

    def find_state(self) -> list[str]:
        return self._state_names

    def trace_graph(self, feeds: Feeds) -> tuple[Model, Feeds]:
        if self._last_trace is not None and self._last_trace.key == _make_trace_key(feeds):
            model = self._last_trace.model
            model_feeds = adapt_feeds(self.bind_feeds(feeds), model)
            if _is_trace_valid(model, model_feeds) and self._has_float_dtype(model_feeds):
                return model, model_feeds
        arguments = self.build_arguments(feeds)
        model = trace_module(
            self._module,
            arguments,
            prefers_recording=self.prefers_recording,
            is_reference=self._is_reference,
        )
        self.cache_trace(model, feeds)
        return model, resolve_feeds(model)

    def cache_trace(self, model: Model, feeds: Feeds) -> None:
        """Record that `model` is the module's graph for `feeds`."""
        self._last_trace = _Trace(_make_trace_key(feeds), model)

    def find_tensors(self, arguments: Any) -> list[np.ndarray]:
        """Return the tensors in `arguments`, in the order of the inputs of the traced graph."""
        return self._adapter.find_tensors(self._module, arguments)

    def vary_python_scalars(self) -> Iterator[tuple[str, Any]]:
        """Yield a description and a copy of `template` for each number or flag, changed alone."""
        return self._adapter.vary_python_scalars(self._module, self.template)

    def copy_if_mode_dependent(self, feeds: Feeds) -> ModuleSubject | None:
        """Return a copy in eval mode, if training mode is on and changes the module's outputs."""
        if not self._adapter.is_training(self._module):
            return None
        subject = copy.copy(self)
        subject._module = self._adapter.copy_module(self._module)
        subject._caller = self._adapter.create_caller(subject._module, self._is_reference)
        subject._last_trace = None
        # The copy runs in both modes, since copying alone may repack a module's weights.
        training_outputs = subject.run_eagerly(feeds)
        self._adapter.set_eval_mode(subject._module)
        subject._state_names = []
        eval_outputs = subject.run_eagerly(feeds)
        return None if _is_identical(training_outputs, eval_outputs) else subject

    def _detect_conventions(self, feeds: Feeds) -> None:
        """Find by trial calls whether the module needs a batch axis or another float dtype."""
        self._has_detected_conventions = True
        if self._may_add_batch_axis:
            self._adds_batch_axis = True  # for the trial call
            self._adds_batch_axis = self._can_run(feeds)
        module_dtype = self._adapter.find_float_dtype(self._module)
        if self.template is None or not module_dtype:
            return
        float_arrays = filter(metrics.is_float_array, _remove_template(feeds).values())
        has_other_dtype = any(array.dtype != module_dtype for array in float_arrays)
        if has_other_dtype and not self._can_run(feeds):
            self._float_dtype = module_dtype

    def _has_float_dtype(self, model_feeds: Feeds) -> bool:
        """Export accepts inputs of another float dtype than the weights, though a call fails."""
        float_arrays = filter(metrics.is_float_array, model_feeds.values())
        dtype = self._float_dtype
        return dtype is None or all(array.dtype == dtype for array in float_arrays)

    def _can_run(self, feeds: Feeds) -> bool:
        try:
            self.compute_outputs(feeds)
        except GraphlabError:
            return False
        return True

    def build_arguments(self, feeds: Feeds) -> Any:
        arrays = self.bind_feeds(feeds)
        if self.template is None:
            widened_arrays = {name: _widen_to_float32(data) for name, data in arrays.items()}
            return self._adapter.build_arguments(self._module, widened_arrays)
        template = feeds.get(TEMPLATE_KEY, self.template)
        return self._adapter.replace_tensors(self._module, template, list(arrays.values()))

    def _call_module(self, calls: Sequence[Feeds], hook: OpHook | None, is_eager: bool) -> Outputs:
        call_arguments = [self.build_arguments(feeds) for feeds in calls]
        result = self._caller.call_module(call_arguments, hook, is_eager)
        if not self._state_names:
            self._state_names = result.updated_state_names
        outputs = Outputs.from_results(result.outputs, {name: name for name in result.outputs})
        outputs.optional_names |= result.python_scalar_names
        return outputs


def _remove_template(feeds: Feeds) -> Feeds:
    return {name: data for name, data in feeds.items() if name != TEMPLATE_KEY}


def _make_trace_key(feeds: Feeds) -> list[object]:
    return [repr(data) if name == TEMPLATE_KEY else np.shape(data) for name, data in feeds.items()]


def _is_trace_valid(model: Model, model_feeds: Feeds) -> bool:
    """A recorded path holds only for its example inputs. An exported graph holds for all values."""
    if not model.format.is_recorded_path(model):
        return True
    example_inputs = model.example_inputs or {}
    return all(np.array_equal(model_feeds[name], data) for name, data in example_inputs.items())


def _is_identical(actual: Outputs, expected: Outputs) -> bool:
    if actual.arrays.keys() != expected.arrays.keys():
        return False
    for name, array in actual.arrays.items():
        if metrics.measure_errors(array, expected.arrays[name]).max_abs:
            return False
    return True


def _widen_to_float32(data: Any) -> Any:
    """A module without parameters computes in its inputs' dtype, and would overflow in 16 bits."""
    is_narrow = isinstance(data, np.ndarray) and data.dtype.name in MACHINE_EPSILONS
    return data.astype(np.float32) if is_narrow else data
