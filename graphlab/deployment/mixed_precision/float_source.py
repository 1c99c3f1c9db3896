"""What a quantizer has discarded, looked up in the float model: weights and activation ops."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import weight_comparison
from graphlab.comparison.feeds import resolve_model_and_feeds
from graphlab.comparison.reference import ModelReference
from graphlab.formats.onnx.format import ONNX
from graphlab.formats.onnx.rules.catalog import SIMPLIFY_PASSES
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, get_defined_values, get_stored_tensor
from graphlab.model.quantization_params import QuantizationParams
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.history import History

CLIPPING_OPS = ("Relu", "Clip")

_COMPARED_ELEMENT_COUNT = 4096
_MAX_ERROR_STEPS = 1.01
"""Rounding costs half a step, and a whole one at the end of a symmetric 4-bit range."""
_FLOAT32_RELATIVE_ERROR = 1e-6
"""A step of an int32 bias is below the spacing of float32."""


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


class FloatSource:
    """The float model that `model` was quantized from."""

    def __init__(self, original: Model, model: Model) -> None:
        self.name = original.name
        self._original = original
        self._model = model
        self._weights: dict[str, np.ndarray | None] = {}

    def find_weight(
        self, integers: ir.Value, qparams: QuantizationParams, smoothing_factors: np.ndarray | None
    ) -> np.ndarray | None:
        """The floats that were rounded to the stored `integers`, or None if there are none.

        Smoothing may have divided the weight by `smoothing_factors`, along one axis.
        """
        name = str(integers.name)
        if name not in self._weights:
            tensor = get_stored_tensor(integers)
            assert tensor is not None
            self._weights[name] = self._search_weight(
                name, tensor.numpy(), qparams, smoothing_factors
            )
        return self._weights[name]

    def find_dropped_bounds(self, tensor_name: str) -> Bounds | None:
        """The bounds of the Relu or Clip at `tensor_name` that a quantized range has replaced.

        They are infinite if there was no such op, and None if the float model cannot tell.
        """
        value = self._values_by_name.get(tensor_name)
        if value is None:
            return None
        consumers = value.consumers()
        for node in (value.producer(), consumers[0] if len(consumers) == 1 else None):
            if node is None or node.op_type not in CLIPPING_OPS:
                continue
            if node.name not in self._model.nodes:
                return _read_bounds(node)
        return Bounds()

    def _search_weight(
        self,
        name: str,
        data: np.ndarray,
        qparams: QuantizationParams,
        smoothing_factors: np.ndarray | None,
    ) -> np.ndarray | None:
        matcher = _WeightMatcher(qparams.dequantize_array(data), qparams, smoothing_factors)
        for weights_by_size in self._generate_weight_indexes():
            candidates = weights_by_size.get(matcher.size, [])
            namesakes = [value for value in candidates if name.startswith(f"{value.name}_")]
            for values in (namesakes, candidates):
                if (weight := matcher.find_best_match(values)) is not None:
                    return weight
        if data.ndim < 2:
            return None
        # This also finds a weight of another format, or one whose scale or zero point is wrong.
        comparison = weight_comparison.compare_weight(data, qparams, self._reference)
        return comparison.load_float_weight(matcher.shape) if comparison else None

    def _generate_weight_indexes(self) -> Iterator[dict[int, list[ir.Value]]]:
        if self._original.format.key == ONNX.key:
            yield self._weights_by_size
            yield self._simplified_weights_by_size

    @cached_property
    def _weights_by_size(self) -> dict[int, list[ir.Value]]:
        return _index_weights(self._original)

    @cached_property
    def _simplified_weights_by_size(self) -> dict[int, list[ir.Value]]:
        """The quantize pass simplifies first, which folds scales and biases into weights."""
        return _index_weights(History(self._original, verify=False).apply(SIMPLIFY_PASSES).model)

    @cached_property
    def _reference(self) -> ModelReference:
        return ModelReference(*resolve_model_and_feeds(self._original, self._model, None, None))

    @cached_property
    def _values_by_name(self) -> dict[str | None, ir.Value]:
        if self._original.format.key != ONNX.key:
            return {}
        return {value.name: value for value in _iterate_values(self._original)}


class _WeightMatcher:
    """Compares candidates with a dequantized weight, on evenly spaced elements."""

    def __init__(
        self, weight: np.ndarray, qparams: QuantizationParams, smoothing_factors: np.ndarray | None
    ) -> None:
        self.shape = weight.shape
        self.size = weight.size
        flat_indices = np.linspace(0, self.size - 1, min(self.size, _COMPARED_ELEMENT_COUNT))
        self._flat_indices = flat_indices.astype(np.int64)
        self._expected = weight.flat[self._flat_indices]
        steps = np.broadcast_to(qparams.broadcast_params(self.shape)[0], self.shape)
        self._tolerance = _MAX_ERROR_STEPS * steps.flat[self._flat_indices]
        self._tolerance += _FLOAT32_RELATIVE_ERROR * np.abs(self._expected)
        self._smoothing_factors = smoothing_factors

    def find_best_match(self, values: list[ir.Value]) -> np.ndarray | None:
        best_weight = None
        min_error = math.inf
        for value in values:
            for weight in self._generate_layouts(value):
                errors = np.abs(weight.flat[self._flat_indices] - self._expected)
                if (errors <= self._tolerance).all() and errors.sum() < min_error:
                    best_weight = weight
                    min_error = errors.sum()
        return best_weight

    def _generate_layouts(self, value: ir.Value) -> Iterator[np.ndarray]:
        tensor = get_stored_tensor(value)
        assert tensor is not None
        for array in (tensor.numpy(), tensor.numpy().T):
            if array.shape != self.shape:
                continue
            yield array
            if self._smoothing_factors is None or array.ndim != 2:
                continue
            for axis, size in enumerate(array.shape):
                if size == self._smoothing_factors.size:
                    yield array / np.expand_dims(self._smoothing_factors, 1 - axis)


def _iterate_values(model: Model) -> Iterator[ir.Value]:
    for graph in (model.graph, *model.graph.subgraphs()):
        yield from get_defined_values(graph)


def _index_weights(model: Model) -> dict[int, list[ir.Value]]:
    weights_by_size = defaultdict(list)
    for value in _iterate_values(model):
        tensor = get_stored_tensor(value)
        if tensor is not None and tensor.dtype.is_floating_point():
            weights_by_size[tensor.size].append(value)
    return weights_by_size


def _read_bounds(node: ir.Node) -> Bounds | None:
    """None if a bound is computed."""
    if node.op_type == "Relu":
        return Bounds(low=0)
    bounds = []
    for index, (name, default) in enumerate(zip(("min", "max"), Bounds(), strict=True), start=1):
        value = get_optional_input(node, index)
        tensor = get_constant_tensor(value)
        if value is None:
            bounds.append(node.attributes.get_float(name, default))
        elif tensor is not None:
            bounds.append(tensor.numpy().item())
        else:
            return None
    return Bounds(*bounds)
