"""The C network under construction, and the order in which each tensor's axes lie in memory.

A Transpose or a Reshape emits no layer at first. Each rule requests its inputs in the order that
its kernel takes, and a copy is emitted only if they have another.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.calls import DOMAIN, get_dtype_name, get_shape
from graphlab.formats.c.format import GENERATED_C
from graphlab.formats.c.lowering.strides import (
    AxisOrder,
    compute_strides,
    get_natural_order,
    merge_loops,
    permute_items,
)
from graphlab.formats.onnx.lowering.lowerer import Blob, Lowerer
from graphlab.model import Model
from graphlab.rewriting.pass_types import NamedMatchFailure, Pass, Rule, require

MAX_COPY_LOOPS = 8
"""The length of the arrays in the copy kernel's struct."""
_MAX_ELEMENT_COUNT = 2**31 - 1
"""The kernels index with `int`."""
MAX_EXACT_INTEGER = 2**24 - 1
"""Integers are held as float32. Unlike 2**24, this cannot be a larger result that was rounded."""
_INTEGER_OPS = frozenset(
    """Reshape Flatten Squeeze Unsqueeze Identity Transpose Slice Split Expand Tile Concat Pad Trilu
    DepthToSpace SpaceToDepth Gather GatherElements GatherND ScatterND ScatterElements Cast Where
    Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not Add Sub Mul Div Mod Min Max Abs Neg
    Sign Relu Clip ReduceSum ReduceMax ReduceMin CumSum ArgMax ArgMin TopK LSTM GRU RNN""".split()
)
"""The ops whose rules are exact for integer and Boolean inputs."""


@Pass
def choose_layout() -> None:
    """Images have their channels last, so that one vector holds the same pixel of many channels.

    The layers in between work in whatever order they are given. So a copy like this one is needed
    only for an input or an output, or where a Reshape depends on the order.
    """


@Pass
def convert_integers() -> None:
    """Integers and Booleans are held as floats, so that every kernel serves them too.

    That is exact up to 2²⁴. A larger input or result makes the run return an error status.
    """


class CLowerer(Lowerer):
    format = GENERATED_C
    domain = DOMAIN

    def __init__(self, model: Model, rules: Sequence[Rule]) -> None:
        self._get_reordered_copy = functools.cache(self._emit_reordered_copy)
        self._get_float_copy = functools.cache(self._emit_float_copy)
        super().__init__(model, rules)

    def lower_input(self, value: ir.Value) -> Blob:
        shape = self.get_dims(value)
        element_type = ir.DataType.from_numpy(self.get_supported_dtype(value))
        return Blob(ir.Value(type=ir.TensorType(element_type), shape=ir.Shape(shape)), shape)

    def lower_output(self, value: ir.Value) -> ir.Value:
        output = self._arrange_any_value(value)
        shape = self.get_dims(value)
        dtype = self.dtype(value)
        if dtype != np.float32:
            size = math.prod(shape)
            return self.emit_layer("to_integers", output, shape=shape, size=size, dtype=dtype.name)
        if output.producer() is None or output in self.outputs:
            output = self.emit_copy(output, [math.prod(shape)], [1])
        set_output_shape(output, shape)
        return output

    def get_dims(self, value: ir.Value | None) -> tuple[int, ...]:
        """The static shape of an ONNX value."""
        shape = tuple(self.get_static_shape(value))
        is_in_range = 0 < math.prod(shape) <= _MAX_ELEMENT_COUNT
        require(is_in_range, "a tensor must have from 1 to 2³¹ elements")
        return shape

    def get_supported_dtype(self, value: ir.Value | None) -> np.dtype[Any]:
        dtype = self.dtype(value)
        is_supported = dtype == np.float32 or dtype.kind in "iub"
        require(is_supported, f"it has only float32, integers and Booleans, not {dtype.name}")
        return dtype

    def get_axis_order(self, value: Any) -> AxisOrder:
        blob = self.value_map.get(value)
        if blob is not None and blob.axis_order:
            return blob.axis_order
        return get_natural_order(self.rank(value))

    def get_channels_last_order(self, value: ir.Value | None) -> AxisOrder:
        return 0, *range(2, self.rank(value)), 1

    def get_strides(self, value: ir.Value | None) -> list[int]:
        return compute_strides(self.get_dims(value), self.get_axis_order(value))

    def get_blob(self, value: ir.Value | None, order: AxisOrder | None = None) -> Blob:
        """`value` with its axes in `order`, by default the one that they already have."""
        if order is None:
            order = self.get_axis_order(value)
        return Blob(self.arrange_value(value, order), self.get_dims(value), order)

    def arrange_value(self, value: Any, order: AxisOrder | None = None) -> ir.Value:
        """The lowered `value` with its axes in `order`, by default their natural one.

        An `order` with more axes than `value` aligns at the last axis, as in broadcasting.
        """
        if self._current_op.op_type not in _INTEGER_OPS:
            self.require_float(value)
        return self._arrange_any_value(value, order)

    def require_float(self, value: ir.Value | None) -> None:
        dtype = self.dtype(value)
        require(dtype == np.float32, f"it computes only in float32, not {dtype.name}")

    def check_integer_range(self, result: Blob, value: ir.Value) -> Blob:
        """If the ONNX `value` is an integer, `result` is checked against its exact range."""
        dtype = self.dtype(value)
        if dtype.kind not in "iu":
            return result
        limits = np.iinfo(dtype)
        shape = get_memory_shape(result)
        output = self.emit_layer(
            "check_range",
            result.value,
            shape=shape,
            size=math.prod(shape),
            low=float(max(limits.min, -MAX_EXACT_INTEGER)),
            high=float(min(limits.max, MAX_EXACT_INTEGER)),
        )
        return result._replace(value=output)

    def _arrange_any_value(self, value: Any, order: AxisOrder | None = None) -> ir.Value:
        dtype = self.get_supported_dtype(value)
        shape = self.get_dims(value)
        if order is None:
            order = get_natural_order(len(shape))
        extra_rank = len(order) - len(shape)
        order = tuple(axis - extra_rank for axis in order if axis >= extra_rank)
        if self.is_constant(value):
            array = self.array(value)
            if dtype.kind in "iu":
                magnitude = max(int(array.max()), -int(array.min()))
                require(magnitude <= MAX_EXACT_INTEGER, "its integers must be below 2²⁴")
            return self.create_layer_weight("constant", array.transpose(order))
        if value not in self.value_map:
            raise NamedMatchFailure("the sizes of {name} are not fixed", value)
        # An axis of size 1 can be anywhere.
        current_axes = [axis for axis in self.get_axis_order(value) if shape[axis] > 1]
        requested_axes = [axis for axis in order if shape[axis] > 1]
        if current_axes == requested_axes:
            return self._get_float_data(value)
        return self._get_reordered_copy(value, order)

    def emit_layer(
        self, op_type: str, *inputs: ir.Value, shape: Sequence[int], **fields: Any
    ) -> ir.Value:
        """Emit a call. `shape` is that of its output in memory, and `fields` fill its struct."""
        attributes = {"shape": ir.AttrInt64s("shape", list(shape)), **fields}
        return self.emit_node(op_type, list(inputs), attributes).outputs[0]

    def emit_result(
        self, op_type: str, node: ir.Node, order: AxisOrder, *inputs: ir.Value, **fields: Any
    ) -> Blob:
        """Emit the call that computes the output of `node`, with its axes in `order`."""
        shape = self.get_dims(node.outputs[0])
        output = self.emit_layer(op_type, *inputs, shape=permute_items(shape, order), **fields)
        return Blob(output, shape, order)

    def emit_copy(
        self, source: ir.Value, sizes: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> ir.Value:
        """Emit a dense copy of the strided view of `source` that starts at `offset`."""
        loop_sizes, (loop_strides,) = merge_loops(sizes, strides)
        require(len(loop_sizes) <= MAX_COPY_LOOPS, f"it moves at most {MAX_COPY_LOOPS} axes")
        return self.emit_layer(
            "copy",
            source,
            shape=sizes,
            rank=len(loop_sizes),
            offset=offset,
            sizes=loop_sizes,
            strides=loop_strides,
        )

    def _get_float_data(self, value: ir.Value) -> ir.Value:
        lowered_value = self.value_map[value].value
        if get_dtype_name(lowered_value) == "float32":
            return lowered_value
        return self._get_float_copy(lowered_value)

    def _emit_float_copy(self, graph_input: ir.Value) -> ir.Value:
        shape = get_shape(graph_input)
        dtype = get_dtype_name(graph_input)
        size = math.prod(shape)
        output = self.emit_layer("from_integers", graph_input, shape=shape, size=size, dtype=dtype)
        self.auxiliary_layer_passes[get_layer(output)] = convert_integers
        return output

    def _emit_reordered_copy(self, value: ir.Value, order: AxisOrder) -> ir.Value:
        sizes = permute_items(self.get_dims(value), order)
        strides = permute_items(self.get_strides(value), order)
        output = self.emit_copy(self._get_float_data(value), sizes, strides)
        self.auxiliary_layer_passes[get_layer(output)] = choose_layout
        return output


def get_memory_shape(blob: Blob) -> list[Any]:
    return permute_items(blob.shape, blob.axis_order) or list(blob.shape)


def get_layer(output: ir.Value) -> ir.Node:
    """The layer that computes `output`."""
    layer = output.producer()
    assert layer is not None
    return layer


def set_output_shape(output: ir.Value, shape: Sequence[int]) -> None:
    get_layer(output).attributes.add(ir.AttrInt64s("shape", shape))
