"""Runtimes that compute in fewer bits than the model's tensors have, as most accelerators do."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.black_box.subgraphs import ReferenceRun
from graphlab.comparison.matching_tolerances import MAX_PARAMETER_SIZE
from graphlab.comparison.perturbation import RoundingPerturbation
from graphlab.errors import GraphlabError
from graphlab.execution.program import ValueStore
from graphlab.model.black_box import INT8_EPSILON
from graphlab.model.graph import get_input_values, get_output_values
from graphlab.model.traits import Category
from graphlab.model.types import MACHINE_EPSILONS

PRODUCT_CATEGORIES = (Category.CONVOLUTION, Category.MATRIX_PRODUCT)
"""Every runtime that uses a narrow type uses it in these ops."""
_ROUNDING_ULPS = 0.5
_PRODUCT_SUM_DIVISOR = 7
"""A sum of n terms of both signs has an error of about sqrt(n) over this, in ULPs."""
_REDUCTION_SUM_DIVISOR = 2
"""The same for terms that may all be positive, so that the sum outgrows them."""
_MAX_SUM_ULPS = 12
"""With its margin, that is 2% in float16. An op that loses more is worth a report."""
_INT8_STEP_COUNT = 255
_SAMPLE_SIZE = 251
_MIN_DISTINCT_VALUES = 8
"""Fewer values may all fit a narrow type by chance, or because a fault made them constant."""
_MIN_NARROW_TENSOR_SHARE = 0.25
"""With fewer narrow tensors, an op that rounds is an exception, and is reported as a fault."""
_MAX_TESTED_PRODUCTS = 8
_MIN_OPERAND_ULPS = 0.01
"""Rounded operands give a product a larger relative error than this many ULPs."""
_MAX_RESIDUAL_RATIO = 0.5
"""Rounding the operands explains a result if it leaves at most this share of its error."""

type ArrayTransform = Callable[[ir.Value, np.ndarray], np.ndarray]


class NarrowType(NamedTuple):
    name: str
    epsilon: float
    dtype: Any
    """None for integers with a scale."""

    def round_array(self, array: np.ndarray) -> np.ndarray:
        """Return the nearest values of this type. One beyond its range stays as it is."""
        with np.errstate(all="ignore"):
            if self.dtype is None:
                rounded = _round_to_int8(array)
            else:
                rounded = array.astype(self.dtype).astype(array.dtype)
        return np.where(np.isfinite(rounded), rounded, array)

    def can_represent(self, array: np.ndarray) -> bool:
        """Return whether the elements of `array` all fit this type, and not by chance."""
        sample = _sample_elements(array)
        has_variety = len(np.unique(sample)) >= _MIN_DISTINCT_VALUES
        return has_variety and np.array_equal(self.round_array(sample), sample)


FLOAT16 = NarrowType("float16", MACHINE_EPSILONS["float16"], np.float16)
BFLOAT16 = NarrowType("bfloat16", MACHINE_EPSILONS["bfloat16"], ml_dtypes.bfloat16)
INT8 = NarrowType("int8", INT8_EPSILON, None)
_INFERRED_TYPES = (BFLOAT16, FLOAT16)
"""The coarser one comes first, since most of its values fit the other too."""


def get_narrow_type(machine_epsilon: float) -> NarrowType | None:
    """Return the type that a runtime's `machine_epsilon` stands for, or None for float32."""
    if machine_epsilon < FLOAT16.epsilon:
        return None
    if machine_epsilon == FLOAT16.epsilon:
        return FLOAT16
    return BFLOAT16 if machine_epsilon <= BFLOAT16.epsilon else INT8


def infer_narrow_type(
    run: ReferenceRun, inputs: Mapping[ir.Value, Any], results: Mapping[ir.Value, np.ndarray]
) -> NarrowType | None:
    """Return the type that the `results` of a runtime on `inputs` prove, if any.

    Either its results fit the type, or its products are those of operands that do. An error that
    only has the size of such a rounding is no proof, so a small fault is not taken for a loss.
    """
    for narrow_type in _INFERRED_TYPES:
        if _has_narrow_results(run, results, narrow_type):
            return narrow_type
        if _has_narrow_operands(run, inputs, results, narrow_type):
            return narrow_type
    return None


def find_storage_type(actual: np.ndarray, expected: np.ndarray) -> NarrowType | None:
    """Return the type to which `expected` is rounded to give `actual`, if there is one."""
    for narrow_type in _INFERRED_TYPES:
        if narrow_type.can_represent(actual) and not narrow_type.can_represent(expected):
            if metrics.measure_errors(actual, expected).rel_l2 <= narrow_type.epsilon:
                return narrow_type
    return None


def simulate_rounding(
    run: ReferenceRun,
    nodes: Sequence[ir.Node],
    tensors: Mapping[ir.Value, Any],
    result: ir.Value,
    narrow_type: NarrowType,
    seed: int,
    has_narrow_sums: bool,
) -> np.ndarray | None:
    """Return `result` as `nodes` compute it from `tensors` in `narrow_type`, or None on an error.

    Each tensor is also moved by half a ULP, as the runtime may round a copy that it returns.
    With `has_narrow_sums`, the result of a long sum is moved by the error of its accumulator.
    """
    perturbation = RoundingPerturbation(narrow_type.epsilon, seed)

    def round_tensor(value: ir.Value, array: np.ndarray) -> np.ndarray:
        # A perturbed scale would change a shape, so a setting is only rounded.
        is_setting = value not in run.data_values and array.size <= MAX_PARAMETER_SIZE
        if not is_setting:
            array = perturbation.perturb_array(array, _ROUNDING_ULPS)
        return narrow_type.round_array(array)

    def round_result(value: ir.Value, array: np.ndarray) -> np.ndarray:
        if has_narrow_sums and (ulps := _estimate_sum_ulps(run, value)):
            array = perturbation.perturb_array(array, ulps)
        return round_tensor(value, array)

    return _compute_result(run, nodes, tensors, result, round_tensor, round_result)


def _estimate_sum_ulps(run: ReferenceRun, result: ir.Value) -> float:
    """Return the error of `result` if its op adds up in the narrow type, or 0 if it has no sum."""
    node = run.program.producer[result].node
    traits = run.get_traits(node)
    shapes = [run.get_shape(value) for value in get_input_values(node)]
    if not shapes or not shapes[0]:
        return 0
    if traits.category is Category.CONVOLUTION and len(shapes) > 1:
        ulps = math.sqrt(math.prod(shapes[1][1:])) / _PRODUCT_SUM_DIVISOR
    elif traits.category is Category.MATRIX_PRODUCT:
        ulps = math.sqrt(shapes[0][-1]) / _PRODUCT_SUM_DIVISOR
    elif traits.is_summation:
        term_count = math.prod(shapes[0]) / math.prod(run.get_shape(result))
        ulps = math.sqrt(term_count) / _REDUCTION_SUM_DIVISOR
    elif traits.category is Category.NORMALIZATION or traits.function == "softmax":
        ulps = math.sqrt(shapes[0][-1]) / _PRODUCT_SUM_DIVISOR
    else:
        return 0
    return min(ulps, _MAX_SUM_ULPS)


def _compute_result(
    run: ReferenceRun,
    nodes: Sequence[ir.Node],
    tensors: Mapping[ir.Value, Any],
    result: ir.Value,
    transform_input: ArrayTransform,
    transform_output: ArrayTransform,
) -> np.ndarray | None:
    """Run `nodes`, with the transforms on each float tensor that they read and write."""
    program = run.program
    runtime = program.runtime
    values = ValueStore(program, {})

    def store_value(value: ir.Value, data: Any, transform: ArrayTransform) -> None:
        if metrics.is_float_array(data) and data.size:
            data = transform(value, data)
        values[value] = runtime.from_numpy(data, value)

    stored_values: set[ir.Value] = set()
    try:
        for instruction in map(run.get_instruction, nodes):
            for value in instruction.inputs:
                if value not in stored_values:
                    data = tensors[value] if value in tensors else runtime.to_numpy(values[value])
                    store_value(value, data, transform_input)
                    stored_values.add(value)
            next(program.execute_instructions(values, [instruction], free=False))
            for value in instruction.outputs:
                store_value(value, runtime.to_numpy(values[value]), transform_output)
                stored_values.add(value)
            for value in instruction.values_to_free:
                if value is not result:
                    values.pop(value, None)
    except GraphlabError:
        return None
    return runtime.to_numpy(values[result])


def _has_narrow_results(
    run: ReferenceRun, results: Mapping[ir.Value, np.ndarray], narrow_type: NarrowType
) -> bool:
    tested_count = 0
    narrow_count = 0
    for value, array in results.items():
        if not _is_wide_result(run, value, array):
            continue
        if not narrow_type.can_represent(run.cache[value]):
            tested_count += 1
            narrow_count += narrow_type.can_represent(array)
    return narrow_count > 0 and narrow_count >= _MIN_NARROW_TENSOR_SHARE * tested_count


def _is_wide_result(run: ReferenceRun, value: ir.Value, array: Any) -> bool:
    """Return whether `value` is a float32 result of arithmetic, with enough distinct elements."""
    producer = value.producer()
    if producer is None or value not in run.data_values or not metrics.is_float_array(array):
        return False
    if run.types[value].dtype not in ("float32", "float64"):
        return False
    if run.get_traits(producer).is_exact and not value.is_graph_output():
        return False
    return len(np.unique(_sample_elements(array))) >= _MIN_DISTINCT_VALUES


def _has_narrow_operands(
    run: ReferenceRun,
    inputs: Mapping[ir.Value, Any],
    results: Mapping[ir.Value, np.ndarray],
    narrow_type: NarrowType,
) -> bool:
    tensors = {**inputs, **results}
    products = []
    for value in results:
        producer = value.producer()
        if producer and run.get_traits(producer).category in PRODUCT_CATEGORIES:
            data_inputs = run.data_values.intersection(producer.inputs)
            if data_inputs and all(map(tensors.__contains__, data_inputs)):
                products.append(producer)
    tested_products = products[:: max(1, math.ceil(len(products) / _MAX_TESTED_PRODUCTS))]
    narrow_count = sum(
        _is_narrow_product(run, node, tensors, narrow_type) for node in tested_products
    )
    return narrow_count > 0 and narrow_count >= _MIN_NARROW_TENSOR_SHARE * len(tested_products)


def _is_narrow_product(
    run: ReferenceRun, node: ir.Node, tensors: Mapping[ir.Value, Any], narrow_type: NarrowType
) -> bool:
    """Return whether rounding all operands, or only the weights, explains the result of `node`."""
    result = get_output_values(node)[0]
    nodes = run.find_slice(result, tensors)

    def keep_tensor(value: ir.Value, array: np.ndarray) -> np.ndarray:
        return array

    def round_operand(value: ir.Value, array: np.ndarray) -> np.ndarray:
        is_bias = array.ndim <= 1  # it is added to the sum, which has more bits
        return array if is_bias else narrow_type.round_array(array)

    def round_weight(value: ir.Value, array: np.ndarray) -> np.ndarray:
        return array if value in run.data_values else narrow_type.round_array(array)

    def measure_error(transform: ArrayTransform) -> float:
        expected = _compute_result(run, nodes, tensors, result, transform, keep_tensor)
        if expected is None:
            return math.nan
        return metrics.measure_errors(tensors[result], expected).rel_l2

    error = measure_error(keep_tensor)
    if not error >= _MIN_OPERAND_ULPS * narrow_type.epsilon:
        return False
    max_residual = _MAX_RESIDUAL_RATIO * error
    return any(measure_error(rounding) < max_residual for rounding in (round_operand, round_weight))


def _sample_elements(array: np.ndarray) -> np.ndarray:
    odd_stride = (array.size // _SAMPLE_SIZE) | 1  # an even one may line up with the rows
    sample = array.flat[::odd_stride].astype(np.float32)
    return sample[np.isfinite(sample)]


def _round_to_int8(array: np.ndarray) -> np.ndarray:
    """Round to the steps of one scale, whose range is that of `array` and includes zero."""
    step = (max(array.max(), 0) - min(array.min(), 0)) / _INT8_STEP_COUNT
    return np.asarray(np.rint(array / step) * step, array.dtype)
