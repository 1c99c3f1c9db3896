"""Find the tensors that a constant, such as a mask's fill value, puts out of float16's range.

This is an estimate, not a bound: the data counts as having magnitude 1, and constants scale it.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.onnx.kernels import RESHAPE_OPS
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import MAX_SHAPE_TENSOR_SIZE
from graphlab.formats.onnx.single_op import find_called_functions
from graphlab.model.graph import (
    get_constant_tensor,
    get_input_values,
    get_stored_tensor,
    get_subgraphs,
    walk_nodes,
)

MAX_SAFE_MAGNITUDE = 2.0**13
"""From here on float16 has a spacing of 8, so a score that is added to a fill value is lost."""
MIN_SAFE_MAGNITUDE = float(np.finfo(np.float16).smallest_normal)

_DATA_MOVEMENT_OPS = frozenset(RESHAPE_OPS).union(
    "Cast CastLike Transpose Expand Tile Slice Split Trilu Gather GatherElements GatherND".split()
)
"""Their output holds elements of their first input."""
_MASK_OPS = _DATA_MOVEMENT_OPS.union("Add Sub Mul Where Concat Pad Max Min Clip".split())
"""The ops that may lie between a mask and its Softmax."""
_BOUNDED_OPS = frozenset(
    """Softmax Hardmax Sigmoid HardSigmoid Tanh Softsign Erf Sign Sin Cos Shape Size ArgMax ArgMin
    Equal Less LessOrEqual Greater GreaterOrEqual IsInf IsNaN LSTM GRU
    LayerNormalization RMSNormalization InstanceNormalization GroupNormalization""".split()
)
"""The magnitude of their output does not depend on that of their input."""
_BIASED_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_LINEAR_LAYERS = (*_BIASED_LAYERS, "MatMul", "Einsum", "GroupedMatMul", "BatchNormalization")
_ATTENTION_MASK_INDEX = 3


class Magnitude(NamedTuple):
    max_abs: float = 1.0
    """The estimated largest finite absolute value."""
    min_nonzero_abs: float = 1.0
    """A constant's smallest nonzero absolute value, or the epsilon that keeps a tensor from 0."""
    array: np.ndarray | None = None
    """The data of a small tensor that is computed from constants alone."""


type Magnitudes = dict[ir.Value, Magnitude]


def estimate_magnitude(value: ir.Value, context: OnnxContext) -> Magnitude:
    cache: Magnitudes = context.iteration_cache.setdefault(Magnitude, {})
    pending_values = [value]
    while pending_values:  # no recursion, since a graph may be 20,000 ops deep
        current_value = pending_values.pop()
        if current_value in cache:
            continue
        node = current_value.producer()
        tensor = get_stored_tensor(current_value)
        if tensor is not None:
            cache[current_value] = _measure_tensor(tensor)
        elif node is None:
            cache[current_value] = _estimate_input(current_value)
        elif missing_operands := [item for item in _get_operands(node) if item not in cache]:
            pending_values += [current_value, *missing_operands]
        else:
            magnitude = _evaluate_node(node, cache, context)
            if magnitude is None:
                magnitude = _estimate_output(node, cache, context)
            cache.update(dict.fromkeys(node.outputs, magnitude))
    return cache[value]


def _get_operands(node: ir.Node) -> list[ir.Value]:
    """The values that determine the magnitude of the output of `node`."""
    operands = get_input_values(node)
    if node.op_type in _LINEAR_LAYERS:
        # Weights are trained to preserve the scale, and are costly to read. A bias may be a mask.
        factors = node.inputs[:2] if node.op_type in _BIASED_LAYERS else node.inputs
        weights = [value for value in factors if get_constant_tensor(value) is not None]
        return [value for value in operands if value not in weights]
    for subgraph in get_subgraphs(node).values():
        operands.extend(subgraph.outputs)
    return operands


def _measure_tensor(tensor: ir.TensorProtocol) -> Magnitude:
    return Magnitude() if tensor.dtype.is_string() else _measure_array(tensor.numpy())


def _measure_array(array: np.ndarray) -> Magnitude:
    absolute = np.abs(array if array.dtype.kind in "fc" else array.astype(np.float32))
    max_abs = float(absolute.max(initial=0, where=np.isfinite(absolute)))
    min_nonzero_abs = float(absolute.min(initial=np.inf, where=absolute > 0))
    small_array = array if array.size <= MAX_SHAPE_TENSOR_SIZE else None
    return Magnitude(max_abs, min_nonzero_abs, small_array)


def _estimate_input(value: ir.Value) -> Magnitude:
    """A caller may feed an additive mask, and a Loop may carry one. Its fill value is unknown."""
    is_integer = value.dtype is not None and not value.dtype.is_floating_point()
    if not is_integer and _is_added_to_scores(value):
        return Magnitude(math.inf)
    return Magnitude()


def _is_added_to_scores(value: ir.Value) -> bool:
    """Whether `value` is an Attention's mask, or reaches a Softmax combined with another tensor."""
    pending_values = [(value, False)]
    visited_nodes = set()
    while pending_values:
        current_value, is_combined = pending_values.pop()
        for node, index in current_value.uses():
            if node.op_type in ("Softmax", "LogSoftmax") and is_combined:
                return True
            if node.op_type == "Attention" and index == _ATTENTION_MASK_INDEX:
                return True
            if node.op_type in _MASK_OPS and node not in visited_nodes:
                visited_nodes.add(node)
                combines = node.op_type not in _DATA_MOVEMENT_OPS
                pending_values.append((node.outputs[0], is_combined or combines))
    return False


def _evaluate_node(node: ir.Node, cache: Magnitudes, context: OnnxContext) -> Magnitude | None:
    """Run a small op on constants, since a fill value may be computed, as in -(10 ** 9)."""
    arrays = [cache.get(value, Magnitude()).array for value in get_input_values(node)]
    if len(node.outputs) != 1 or get_subgraphs(node) or any(array is None for array in arrays):
        return None
    element_count = context.get_element_count(node.outputs[0])
    if not element_count or element_count > MAX_SHAPE_TENSOR_SIZE:
        return None
    try:
        output = context.runtime.create_kernel(node)(*arrays)[0]
    except Exception:  # ONNX Runtime's errors share no base class
        return None
    if not isinstance(output, np.ndarray) or output.dtype.kind in "OUS":
        return None
    return _measure_array(output)


def _estimate_output(node: ir.Node, cache: Magnitudes, context: OnnxContext) -> Magnitude:
    op_type = node.op_type
    operands = [cache[value] for value in _get_operands(node)]
    max_abs = max((operand.max_abs for operand in operands), default=1.0)
    if op_type in _BOUNDED_OPS or op_type.endswith("Attention"):
        return Magnitude()
    if op_type == "ConstantOfShape":
        return _measure_attributes([node])._replace(array=None)
    if op_type in _LINEAR_LAYERS:
        if op_type == "BatchNormalization" and operands[0].max_abs < MAX_SAFE_MAGNITUDE:
            return Magnitude()
        return Magnitude(max_abs) if max_abs >= MAX_SAFE_MAGNITUDE else Magnitude()
    if functions := find_called_functions(context.model.ir, node):
        inner_nodes = walk_nodes(itertools.chain.from_iterable(functions))
        return Magnitude(max(max_abs, _measure_attributes([node, *inner_nodes]).max_abs))
    if node.domain or not operands:
        return Magnitude(max_abs)
    if op_type in _DATA_MOVEMENT_OPS or op_type.startswith("Reduce"):
        return operands[0]._replace(array=None)
    if op_type in _ARITHMETIC_ESTIMATORS:
        return _ARITHMETIC_ESTIMATORS[op_type](operands)
    return Magnitude(max_abs)


def _estimate_sum(operands: list[Magnitude]) -> Magnitude:
    max_values = [operand.max_abs for operand in operands]
    # A bias has small elements too. Only a constant that is small throughout is an epsilon.
    epsilon = min((max_abs for max_abs in max_values if max_abs > 0), default=1.0)
    return Magnitude(sum(max_values), epsilon)


def _estimate_product(operands: list[Magnitude]) -> Magnitude:
    max_values = [operand.max_abs for operand in operands]
    return Magnitude(0.0 if 0 in max_values else math.prod(max_values))  # 0 * inf would be NaN


def _estimate_quotient(operands: list[Magnitude]) -> Magnitude:
    dividend = operands[0]
    divisor = operands[-1]
    if divisor.array is None:  # an epsilon in a computed divisor does not imply a large quotient
        return Magnitude(dividend.max_abs)
    return Magnitude(dividend.max_abs / divisor.min_nonzero_abs)


def _estimate_root(operands: list[Magnitude]) -> Magnitude:
    return Magnitude(math.sqrt(operands[0].max_abs), math.sqrt(operands[0].min_nonzero_abs))


def _estimate_clip(operands: list[Magnitude]) -> Magnitude:
    max_abs = operands[0].max_abs
    constant_bounds = [bound.max_abs for bound in operands[1:] if bound.array is not None]
    if len(constant_bounds) == 2:
        max_abs = min(max_abs, max(constant_bounds))
    return Magnitude(max_abs, min(operand.min_nonzero_abs for operand in operands))


def _estimate_selection(operands: list[Magnitude]) -> Magnitude:
    max_abs = max(operand.max_abs for operand in operands)
    return Magnitude(max_abs, min(operand.min_nonzero_abs for operand in operands))


_ARITHMETIC_ESTIMATORS = {
    **dict.fromkeys(["Add", "Sub", "Sum"], _estimate_sum),
    "Mul": _estimate_product,
    "Div": _estimate_quotient,
    **dict.fromkeys(["Sqrt", "Log"], _estimate_root),
    "Clip": _estimate_clip,
    **dict.fromkeys(["Max", "Where"], _estimate_selection),
}


def _measure_attributes(nodes: Iterable[ir.Node]) -> Magnitude:
    """The magnitude of the largest float attribute of `nodes`."""
    magnitudes = []
    for attribute in itertools.chain.from_iterable(node.attributes.values() for node in nodes):
        if attribute.is_ref():
            continue
        if attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype.is_floating_point():
            with contextlib.suppress(GraphlabError):  # the model was opened without its weights
                magnitudes.append(_measure_tensor(attribute.value))
        elif attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            magnitudes.append(_measure_array(np.array(attribute.value, np.float32)))
    return max(magnitudes, key=lambda magnitude: magnitude.max_abs, default=Magnitude())
