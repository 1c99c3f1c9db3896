"""Run one ONNX op in a session of its own.

A call to a session costs about 10 µs, which is more than most shape ops take. So a result is
reused wherever it cannot differ.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from graphlab.formats.onnx import in_place, map_types, ort_values, private_api, sessions, single_op
from graphlab.formats.onnx.runtime_opsets import downgrade_proto_for_runtime
from graphlab.model.graph import (
    get_constant_tensor,
    get_implicit_inputs,
    get_input_values,
    get_output_values,
    get_subgraphs,
)

Arguments = Sequence[Any]
Runner = Callable[[Arguments], Sequence[Any]]
"""Like a kernel, but it takes one sequence, which saves unpacking it at each level."""

RESHAPE_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}

_MAX_SMALL_TENSOR_SIZE = 64
"""Integer tensors up to this size are shapes or axes, and are faster to compare than to compute."""
_MAX_SHAPE_VECTOR_LENGTH = 8
"""A vector up to this length may be a shape."""
_MIN_PARALLEL_COST = 2**21
"""Below this many multiply-adds, waking a second thread takes longer than the op."""
_ELEMENT_ACCESS_COST = 8
"""Reading or writing one element takes about as long as this many multiply-adds."""
_PRODUCT_OP_TYPE = re.compile("Conv|MatMul|Gemm")


class KernelContext:
    """The state that all kernels of one model share."""

    def __init__(self, model: ir.Model, settings: sessions.SessionSettings) -> None:
        self.model = model
        self.settings = settings
        self.container_types: dict[ir.Value, onnx.TypeProto] = {}
        """The type of each sequence, map and optional, which its data lacks if it is empty."""
        for value in model.graph.inputs:
            if isinstance(value.type, ir.SequenceType | ir.OptionalType):
                self.container_types[value] = ir.serde.serialize_type(value.type)
            elif (map_type := map_types.load_type_proto(value)) is not None:
                self.container_types[value] = map_type

    def find_container_type(self, value: ir.Value, data: Any) -> onnx.TypeProto | None:
        """None for a tensor. No kernel has recorded the type of a value that enters a frame."""
        if value in self.container_types:
            return self.container_types[value]
        if isinstance(value.type, ir.SequenceType | ir.OptionalType):
            return ir.serde.serialize_type(value.type)
        if isinstance(data, list):
            dtype = data[0].dtype if data else np.dtype(np.float32)
            return onnx.helper.make_sequence_type_proto(ort_values.make_tensor_type(dtype, None))
        return None


class OpKernel:
    """Selects a runner for an op from its arguments, and again whenever their shapes change."""

    def __init__(self, context: KernelContext, node: ir.Node) -> None:
        self._context = context
        self._node = node
        # One tuple, so that no thread sees the runner of other shapes.
        self._shapes_and_runner: tuple[list[Any] | None, Any] = (None, None)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        try:
            shapes: list[Any] = [argument.shape for argument in arguments]
        except AttributeError:  # a sequence, a map or an empty optional
            shapes = [getattr(argument, "shape", None) for argument in arguments]
        previous_shapes, runner = self._shapes_and_runner
        if shapes != previous_shapes:
            runner = self._select_runner(arguments)
            self._shapes_and_runner = (shapes, runner)
        return runner(arguments)

    # These depend on the node alone, while `_select_runner` runs again for each new shape.

    @functools.cached_property
    def _has_in_place_updates(self) -> bool:
        return in_place.may_update_inputs(self._context.model, self._node)

    @functools.cached_property
    def _is_random(self) -> bool:
        return single_op.is_random(self._context.model, self._node)

    @functools.cached_property
    def _has_subgraphs(self) -> bool:
        return bool(get_subgraphs(self._node))

    @functools.cached_property
    def _signature(self) -> Hashable | None:
        return single_op.compute_op_signature(self._context.model, self._node)

    @functools.cached_property
    def _input_and_output_names(self) -> tuple[list[str], list[str]]:
        return single_op.get_input_names(self._node), single_op.get_output_names(self._node)

    def _select_runner(self, arguments: Arguments) -> Runner:
        if self._has_in_place_updates:
            return self._run_on_copies
        if self._is_random:
            return self._run_in_new_session
        if self._has_subgraphs:
            get_runner = _cache_last_result(self._create_runner, self._serialize_captured_constants)
            return lambda arguments: get_runner(arguments)(arguments)
        runner = self._create_runner(arguments)
        has_only_arrays = all(type(argument) is np.ndarray for argument in arguments)
        if self._node.domain or not arguments or not has_only_arrays:
            return runner
        return _specialize_runner(runner, self._node.op_type, arguments)

    def _run_on_copies(self, arguments: Arguments) -> Sequence[Any]:
        """A kernel must be pure, so ONNX Runtime overwrites copies and a new session's weights."""
        return self._create_runner(arguments)(copy.deepcopy(arguments))

    def _run_in_new_session(self, arguments: Arguments) -> Sequence[Any]:
        """A session's generator advances with each run. A new session repeats the numbers."""
        return self._create_runner(arguments)(arguments)

    def _find_captured_constants(self, arguments: Arguments) -> dict[str, np.ndarray]:
        """The small int64 constants that the op's subgraphs read, such as axes.

        ONNX Runtime infers the shapes in a subgraph only if these are initializers.
        """
        if not self._has_subgraphs:
            return {}
        implicit_inputs = get_implicit_inputs(self._node)
        implicit_arguments = arguments[len(arguments) - len(implicit_inputs) :]
        constants = {}
        for value, data in zip(implicit_inputs, implicit_arguments, strict=True):
            if get_constant_tensor(value) is None:
                continue
            if data.dtype == np.int64 and data.size <= _MAX_SMALL_TENSOR_SIZE:
                constants[str(value.name)] = data
        return constants

    def _serialize_captured_constants(self, arguments: Arguments) -> list[bytes]:
        return _serialize_arrays(list(self._find_captured_constants(arguments).values()))

    def _create_runner(self, arguments: Arguments) -> Runner:
        session = self.get_session(arguments)
        input_names, output_names = self._input_and_output_names
        constant_names = set(self._find_captured_constants(arguments))
        output_types = [output.type for output in session.get_outputs()]
        self._record_container_types(output_types)
        run_options = sessions.DEFAULT_RUN_OPTIONS

        def run_session(arguments: Arguments, options: ort.RunOptions = run_options) -> list[Any]:
            named_arguments = zip(input_names, arguments, strict=True)
            feeds = {name: data for name, data in named_arguments if name not in constant_names}
            return ort_values.run_session(session, feeds, options)

        def run_interruptibly(arguments: Arguments) -> list[Any]:
            return sessions.run_interruptibly(functools.partial(run_session, arguments))

        if self._has_subgraphs or self._node.op_identifier() in self._context.model.functions:
            return run_interruptibly
        if any(map(ort_values.is_extended_type_name, output_types)):
            return run_session
        if any(map(ort_values.has_extended_dtype, arguments)):
            return run_session
        native_run = private_api.get_native_run(session)

        def run_natively(arguments: Arguments) -> list[Any]:
            feeds = dict(zip(input_names, arguments))  # noqa: B905 (`strict` slows each call)
            return native_run(output_names, feeds, run_options)

        return run_natively

    def _record_container_types(self, output_types: list[str]) -> None:
        for value, type_name in zip(get_output_values(self._node), output_types, strict=True):
            if not type_name.startswith("tensor"):
                self._context.container_types[value] = ort_values.parse_type(type_name)

    def get_session(self, arguments: Arguments) -> ort.InferenceSession:
        """A session that accepts `arguments`, with dynamic dimensions so that many ops share it."""
        static_shapes = [getattr(data, "shape", None) for data in arguments]
        dynamic_shapes = [self._make_dims_dynamic(shape) for shape in static_shapes]
        try:
            return self._get_session_for_shapes(arguments, dynamic_shapes)
        except Exception:  # a few ops need static shapes; ONNX Runtime's errors share no base class
            pass
        return self._get_session_for_shapes(arguments, static_shapes)

    def _make_dims_dynamic(self, shape: tuple[int, ...] | None) -> tuple[int | None, ...] | None:
        if not shape:
            return shape
        # The length of a vector may be the rank of a tensor in a subgraph.
        if self._has_subgraphs and len(shape) == 1 and shape[0] <= _MAX_SHAPE_VECTOR_LENGTH:
            return shape
        return (None,) * len(shape)

    def _get_session_for_shapes(
        self, arguments: Arguments, shapes: list[Any]
    ) -> ort.InferenceSession:
        context = self._context
        node = self._node
        values = get_input_values(node)
        container_types = map(context.find_container_type, values, arguments, strict=True)
        inputs = list(zip(container_types, arguments, shapes, strict=True))

        def build_model() -> onnx.ModelProto:
            input_types = []
            for container_type, data, shape in inputs:
                input_types.append(container_type or ort_values.make_tensor_type(data.dtype, shape))
            constants = self._find_captured_constants(arguments)
            proto = single_op.build_single_op_model(context.model, node, input_types, constants)
            return downgrade_proto_for_runtime(proto, node.name)

        settings = context.settings
        if self._signature is None:
            return sessions.get_single_op_session(None, build_model, settings)
        input_keys = []
        for container_type, data, shape in inputs:
            input_keys.append(str(container_type) if container_type else (data.dtype, shape))
        if _estimate_cost(node, arguments) < _MIN_PARALLEL_COST:
            settings = dataclasses.replace(settings, threads=1)
        key = (self._signature, tuple(input_keys))
        return sessions.get_single_op_session(key, build_model, settings)


def _specialize_runner(runner: Runner, op_type: str, arguments: Sequence[np.ndarray]) -> Runner:
    """Wrap the `runner` of a standard op, for arrays with the shapes and dtypes of `arguments`."""
    if op_type in ("Shape", "Size"):
        return _cache_last_result(runner, lambda arguments: None)
    if op_type == "Div" and arguments[0].dtype.kind == "i":
        runner = _guard_division(runner)
    if all(map(_is_small_integer_array, arguments)):
        return _cache_last_result(runner, _serialize_arrays)
    if op_type in RESHAPE_OPS:
        return _create_view_runner(runner)
    return runner


def _is_small_integer_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "iub" and array.size <= _MAX_SMALL_TENSOR_SIZE


def _create_view_runner(runner: Runner) -> Runner:
    """Take only the output shape from `runner`, and return a view of the input, not a copy."""
    get_output_shape = _cache_last_result(
        lambda arguments: runner(arguments)[0].shape,
        lambda arguments: _serialize_arrays(arguments[1:]),
    )
    return lambda arguments: (arguments[0].reshape(get_output_shape(arguments)),)


def _estimate_cost(node: ir.Node, arguments: Arguments) -> float:
    """The approximate duration of an op, in multiply-adds."""
    sizes = sorted(getattr(data, "size", 0) for data in arguments)
    access_cost = _ELEMENT_ACCESS_COST * sum(sizes)
    if not _PRODUCT_OP_TYPE.search(node.op_type) or len(sizes) < 2 or arguments[0].ndim < 2:
        return access_cost
    reduced_axis = 1 if "Conv" in node.op_type else -1
    reduced_dim = arguments[0].shape[reduced_axis] or 1
    return max(sizes[-1] * sizes[-2] / reduced_dim, access_cost)


def _serialize_arrays(arrays: Arguments) -> list[bytes]:
    return [array.tobytes() for array in arrays]


def _cache_last_result(
    compute_result: Callable[[Arguments], Any], compute_key: Callable[[Arguments], Any]
) -> Callable[[Arguments], Any]:
    """Wrap `compute_result`, so that it runs again only when `compute_key` changes."""
    cache_entry: tuple[Any, Any] = (NotImplemented, None)  # no key equals NotImplemented

    def get_result(arguments: Arguments) -> Any:
        nonlocal cache_entry
        key = compute_key(arguments)
        cached_key, result = cache_entry
        if key != cached_key:
            result = compute_result(arguments)
            cache_entry = (key, result)
        return result

    return get_result


def _guard_division(runner: Runner) -> Runner:
    """The minimum signed integer divided by -1 overflows, which kills the process with SIGFPE."""

    def run_division(arguments: Arguments) -> Sequence[Any]:
        dividend, divisor = arguments
        if dividend.dtype.kind == "i":
            is_minimum = dividend == np.iinfo(dividend.dtype).min
            if (is_minimum & (divisor == -1)).any():
                raise OverflowError(f"dividing the lowest {dividend.dtype} by -1 overflows")
        return runner(arguments)

    return run_division
