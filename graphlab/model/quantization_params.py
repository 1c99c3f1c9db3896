"""The values of a quantized tensor's integers: real = scale * (integer - zero_point)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.model.graph import get_stored_tensor


@dataclass(frozen=True, eq=False)
class QuantizationParams:
    """`scale` and `zero_point` are arrays, or graph values until `resolve_params` reads them."""

    scale: Any
    zero_point: Any = 0
    axis: int | None = None
    """The axis along which they vary, or None for one scale per tensor."""
    block_size: int = 0
    """The elements along `axis` that share a scale, if the scales have the other axes too."""
    packing: tuple[int, int] | None = None
    """The bit width and the row length, if several integers share a byte."""

    @property
    def is_stored(self) -> bool:
        """Whether the file holds the scale and the zero point, so that no op computes them."""
        for param in (self.scale, self.zero_point):
            if isinstance(param, ir.Value) and get_stored_tensor(param) is None:
                return False
        return True

    def resolve_params(self, read_value: Callable[[ir.Value], Any]) -> QuantizationParams:
        """These parameters as float32 arrays. `read_value` returns the data of a graph value."""
        scale = _resolve_param(self.scale, read_value)
        zero_point = _resolve_param(self.zero_point, read_value)
        if self.packing:
            bit_width, row_length = self.packing
            blocks_per_row = math.ceil(row_length / self.block_size)
            scale = scale.reshape(-1, blocks_per_row)
            if zero_point.ndim:
                zero_point = zero_point.reshape(len(scale), -1)
                if zero_point.dtype == np.uint8:
                    zero_point = _unpack_rows(zero_point, bit_width)[:, :blocks_per_row]
        is_per_tensor = max(scale.size, zero_point.size) <= 1
        return QuantizationParams(
            scale.astype(np.float32),
            zero_point.astype(np.float32),
            None if is_per_tensor else self.axis,
            self.block_size,
            self.packing,
        )

    def resolve_static_params(self) -> QuantizationParams | None:
        """Resolve them from the file alone. None if they are computed at run time."""
        if not self.is_stored:
            return None
        try:
            return self.resolve_params(_read_stored_array)
        except GraphlabError, ValueError:  # the weights are missing, or have the wrong shape
            return None

    def unpack_integers(self, data: np.ndarray) -> np.ndarray:
        if self.packing is None:
            return data
        bit_width, row_length = self.packing
        return _unpack_rows(data.reshape(len(self.scale), -1), bit_width)[:, :row_length]

    def broadcast_params(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, reshaped to broadcast against a tensor of `shape`."""
        return self._broadcast_param(self.scale, shape), self._broadcast_param(
            self.zero_point, shape
        )

    def _broadcast_param(self, param: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if param.size == 1 or self.axis is None:
            return param.reshape(())
        if self.block_size:
            block_indices = np.arange(shape[self.axis]) // self.block_size
            return param.take(block_indices, self.axis)
        trailing_axis_count = len(shape) - 1 - self.axis % len(shape)
        return param.reshape([-1] + [1] * trailing_axis_count)

    def dequantize_array(self, data: np.ndarray) -> np.ndarray:
        result = np.array(self.unpack_integers(data), np.float32)
        scale, zero_point = self.broadcast_params(result.shape)
        result -= zero_point
        result *= scale
        return result

    def quantize_array(self, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        scale, zero_point = self.broadcast_params(array.shape)
        limits = ml_dtypes.iinfo(dtype)
        with np.errstate(all="ignore"):
            integers = np.rint(array / scale) + zero_point
            return np.asarray(integers.clip(limits.min, limits.max).astype(dtype), order="C")

    def get_representable_range(
        self, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest real value that integers of `dtype` represent."""
        scale, zero_point = self.broadcast_params(shape)
        limits = ml_dtypes.iinfo(dtype)
        return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale.item():.3g}, zero {self.zero_point.item():g}"
        if self.block_size:
            return f"blocks of {self.block_size}"
        return f"per channel, axis {self.axis}"


def _resolve_param(param: Any, read_value: Callable[[ir.Value], Any]) -> np.ndarray:
    return np.asarray(read_value(param) if isinstance(param, ir.Value) else param)


def _read_stored_array(value: ir.Value) -> np.ndarray:
    tensor = get_stored_tensor(value)
    assert tensor is not None
    return tensor.numpy()


def _unpack_rows(rows: np.ndarray, bit_width: int) -> np.ndarray:
    """The first integer is in the low bits of its byte."""
    mask = 2**bit_width - 1
    # Broadcasting the shifts along a new last axis is several times slower.
    parts = [(rows >> shift) & mask for shift in range(0, 8, bit_width)]
    return np.stack(parts, axis=-1).reshape(len(rows), -1)


@dataclass
class QuantizationTable:
    """The quantized tensors of a model."""

    qparams_by_value: dict[ir.Value, QuantizationParams] = field(default_factory=dict)
    """As each tensor's producer states them. For a weight, as its first consumer does."""
    qparams_by_use: dict[tuple[ir.Node, ir.Value], QuantizationParams] = field(default_factory=dict)
    """As each consumer states them, in dialects where consumers do."""
    quantizers: set[ir.Node] = field(default_factory=set)
    """The ops that only convert floats to integers."""
    dequantizers: set[ir.Node] = field(default_factory=set)

    def describe_qparams(self, value: ir.Value) -> str:
        """A label for `value`, which is empty if it is not quantized."""
        if value not in self.qparams_by_value:
            return ""
        static_qparams = self.qparams_by_value[value].resolve_static_params()
        return str(static_qparams) if static_qparams else "scale found at run time"

    def find_quantized_value(self, value: ir.Value) -> ir.Value | None:
        """The quantized tensor that `value` is, is dequantized from, or is quantized to."""
        candidates: list[ir.Value | None] = [value]
        producer = value.producer()
        if producer is not None and producer in self.dequantizers:
            candidates += producer.inputs[:1]
        for consumer, input_index in value.uses():
            if consumer in self.quantizers and input_index == 0:
                candidates.append(consumer.outputs[0])
        for candidate in candidates:
            if candidate in self.qparams_by_value:
                return candidate
        return None
