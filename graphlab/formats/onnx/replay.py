"""Repeat a run on inputs of the same shapes, with every op bound to its buffers in advance.

On a small model, passing arrays to a session and back takes three times as long as the ops do. A
bound call passes nothing. Each op still runs in its own session, and ONNX Runtime raises an error
if an output no longer fits its buffer.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx import ort_values, private_api, sessions, single_op
from graphlab.formats.onnx.kernels import RESHAPE_OPS, OpKernel
from graphlab.model import Kernel, Recording
from graphlab.model.graph import get_input_values, get_output_values, get_subgraphs

MAX_RECORDING_BYTES = 2**27
"""With larger tensors the call overhead is negligible, and the retained memory is not."""

_MAX_UNCOUNTED_SIZE = 1024
"""Constants with up to this many elements do not count towards `MAX_RECORDING_BYTES`."""
_MIN_BUFFER_BYTES = 8
"""An empty tensor still needs a valid address, aligned for every dtype."""
_SHAPE_ONLY_OPS = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike"}
"""Their outputs depend only on the shape of their input, since random kernels are seeded."""

Values = Mapping[ir.Value, Any]


class _BufferPool:
    """Reference-counted byte buffers. Reusing few of them keeps them in the processor's cache."""

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self._buffers: dict[ir.Value, np.ndarray] = {}
        self._reference_counts: Counter[int] = Counter()
        self._free_buffers: list[np.ndarray] = []
        """Sorted by size."""

    def allocate_array(self, value: ir.Value, template: np.ndarray) -> np.ndarray:
        """An array for `value` like `template`, in the smallest free buffer that holds it."""
        byte_count = template.nbytes
        index = bisect.bisect_left(self._free_buffers, byte_count, key=len)
        if index < len(self._free_buffers):
            buffer = self._free_buffers.pop(index)
        else:
            buffer = np.empty(max(byte_count, _MIN_BUFFER_BYTES), np.uint8)
            self.allocated_bytes += byte_count
        self._retain_buffer(value, buffer)
        return buffer[:byte_count].view(template.dtype).reshape(template.shape)

    def share_buffer(self, view: ir.Value, base: ir.Value) -> None:
        if base in self._buffers:
            self._retain_buffer(view, self._buffers[base])

    def release_buffer(self, value: ir.Value) -> None:
        buffer = self._buffers.pop(value, None)
        if buffer is None:
            return
        self._reference_counts[id(buffer)] -= 1
        if not self._reference_counts[id(buffer)]:
            bisect.insort_left(self._free_buffers, buffer, key=len)

    def _retain_buffer(self, value: ir.Value, buffer: np.ndarray) -> None:
        self._buffers[value] = buffer
        self._reference_counts[id(buffer)] += 1


class BoundRecording(Recording):
    """A recording as a list of session calls with I/O bindings."""

    def __init__(self, model: ir.Model, feeds: Mapping[str, Any]) -> None:
        self._model = model
        self._input_arrays: dict[ir.Value, np.ndarray] = {}
        for value in model.graph.inputs:
            if value.name in feeds:
                self._input_arrays[value] = np.array(feeds[str(value.name)])
        self._variable_arrays = dict(self._input_arrays)
        """The values that depend on the data of the feeds."""
        self._constant_arrays: dict[ir.Value, np.ndarray] = {}
        self._constant_bytes = 0
        self._pool = _BufferPool()
        self._calls: list[tuple[Callable[..., None], Any]] = []
        self._retained_objects: list[Any] = []
        """A binding holds no reference to its session or its arrays."""

    def record_op(
        self, node: ir.Node, kernel: Kernel, values: Values, values_to_free: Sequence[ir.Value]
    ) -> bool:
        inputs = get_input_values(node)
        outputs = get_output_values(node)
        if not all(is_bindable(values[value]) for value in (*inputs, *outputs)):
            return False
        is_variable = [value in self._variable_arrays for value in inputs]
        is_standard_op = not node.domain
        if not any(is_variable) or (is_standard_op and node.op_type in _SHAPE_ONLY_OPS):
            self._record_constants(outputs, values)
        elif is_standard_op and node.op_type in RESHAPE_OPS and not any(is_variable[1:]):
            self._record_view(outputs[0], inputs[0], values[outputs[0]].shape)
        elif isinstance(kernel, OpKernel) and self._can_bind_op(node, values):
            self._bind_op(node, kernel, values)
        else:
            return False
        for value in values_to_free:
            self._constant_arrays.pop(value, None)
            self._pool.release_buffer(value)
        return self._constant_bytes + self._pool.allocated_bytes <= MAX_RECORDING_BYTES

    def replay_run(self, feeds: Mapping[str, Any]) -> dict[ir.Value, Any]:
        for value, array in self._input_arrays.items():
            array[...] = feeds[str(value.name)]
        options = sessions.DEFAULT_RUN_OPTIONS
        for run, binding in self._calls:
            run(binding, options)
        outputs = {}
        for value in self._model.graph.outputs:
            if value in self._constant_arrays:
                outputs[value] = self._constant_arrays[value]
            elif value in self._variable_arrays:
                outputs[value] = self._variable_arrays[value]
        return outputs

    def _record_constants(self, outputs: list[ir.Value], values: Values) -> None:
        for value in outputs:
            array = values[value]
            self._constant_arrays[value] = array
            if array.size > _MAX_UNCOUNTED_SIZE:
                self._constant_bytes += array.nbytes

    def _record_view(self, view: ir.Value, base: ir.Value, shape: tuple[int, ...]) -> None:
        self._variable_arrays[view] = self._variable_arrays[base].reshape(shape)
        self._pool.share_buffer(view, base)

    def _can_bind_op(self, node: ir.Node, values: Values) -> bool:
        """Random ops, control flow and integer division need the guards in `OpKernel`."""
        if single_op.is_random(self._model, node):
            return False
        if get_subgraphs(node) or node.op_identifier() in self._model.functions:
            return False
        if node.op_type != "Div":
            return True
        divisor = get_input_values(node)[-1]
        if values[divisor].dtype.kind != "i":
            return True
        return divisor not in self._variable_arrays and not (values[divisor] == -1).any()

    def _bind_op(self, node: ir.Node, kernel: OpKernel, values: Values) -> None:
        inputs = get_input_values(node)
        arguments = [self._variable_arrays.get(value, values[value]) for value in inputs]
        session = kernel.get_session(arguments)
        binding = session.io_binding()
        ort_inputs = [ort_values.to_ort_value(argument) for argument in arguments]
        for name, ort_input in zip(single_op.get_input_names(node), ort_inputs, strict=True):
            binding.bind_ortvalue_input(name, ort_input)
        output_names = single_op.get_output_names(node)
        for name, value in zip(output_names, get_output_values(node), strict=True):
            array = self._pool.allocate_array(value, values[value])
            self._variable_arrays[value] = array
            binding.bind_ortvalue_output(name, ort_values.to_ort_value(array))
        self._retained_objects.append((session, binding, ort_inputs))
        self._calls.append(private_api.get_native_bound_run(session, binding))


def is_bindable(data: Any) -> bool:
    """Whether `data` is an array of numbers whose memory ONNX Runtime can use directly."""
    if type(data) is not np.ndarray:
        return False
    return data.dtype.kind in "biuf" and not ort_values.has_extended_dtype(data)
