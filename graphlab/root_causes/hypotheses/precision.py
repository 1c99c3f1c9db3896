"""A type is too narrow: a value overflows it, or loses digits in it."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphlab.comparison.causes import CauseKind
from graphlab.model.types import is_float
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.expressions import Expression, OpInput, OpOutput, make_constant
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side

_WIDER_DTYPES: dict[str, np.dtype] = {
    "float16": np.dtype(np.float32),
    "bfloat16": np.dtype(np.float32),
    "float32": np.dtype(np.float64),
    **dict.fromkeys(["int8", "uint8", "int16", "uint16", "int32"], np.dtype(np.int64)),
}
_SIGNIFICAND_BITS = {"float16": 11, "bfloat16": 8, "float32": 24}


def propose_wider_types(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Compute in a wider type whatever the slice computes in one narrow type."""
    outputs = list(filter(None, map(side.get_output, side.nodes)))
    has_integers = any(side[value].dtype.kind in "iu" for value in (side.result, *side.activations))
    for dtype in dict.fromkeys(side[value].dtype for value in outputs):
        wider_dtype = _WIDER_DTYPES.get(dtype.name)
        # The rounding of float32 is no fault, unless it changes an integer.
        if wider_dtype is None or (dtype == np.float32 and not has_integers):
            continue
        edits = [_widen_op(side, node, dtype, wider_dtype) for node in side.nodes]
        edits = [edit for edit in edits if edit.inputs or edit.result]
        if side.is_solution(edits):
            narrow_values = [value for value in reversed(outputs) if side[value].dtype == dtype]
            yield _describe_loss(side, narrow_values, wider_dtype, edits)


def _widen_op(side: Side, node: ir.Node, dtype: np.dtype, wider_dtype: np.dtype) -> OpEdit:
    output = side.get_output(node)
    inputs = side.get_inputs(node)
    is_narrow = output is not None and side[output].dtype == dtype
    result: Expression | None = None
    if side.get_traits(node).function == "cast" and is_narrow and output is not side.result:
        source_dtype = side[inputs[0]].dtype
        is_widened = source_dtype == dtype and side.get_producer(inputs[0]) in side.nodes
        source = OpInput(wider_dtype if is_widened else source_dtype, 0)
        return OpEdit(str(node.name), result=source.cast(wider_dtype))
    replacements: dict[int, Expression | None] = {}
    for index, value in inputs.items():
        if side[value].dtype != dtype or side.get_producer(value) in side.nodes:
            continue
        if side.is_constant(value):
            replacements[index] = make_constant(side[value].astype(wider_dtype))
        else:
            replacements[index] = OpInput(dtype, index).cast(wider_dtype)
    if is_narrow and output is side.result and side.get_traits(node).function != "cast":
        result = OpOutput(wider_dtype).cast(dtype)
    return OpEdit(str(node.name), inputs=replacements, result=result)


def _describe_loss(
    side: Side, narrow_values: list[ir.Value], wider_dtype: np.dtype, edits: list[OpEdit]
) -> Hypothesis:
    """Name the first op whose result changes in the wider type."""
    dtype = side[narrow_values[0]].dtype
    wide_arrays = side.runner.collect_arrays(edits, narrow_values, side.budget)
    changed_values = [
        value for value in narrow_values if not np.array_equal(side[value], wide_arrays[value])
    ]
    overflows = [
        value for value in changed_values if _has_overflow(side[value], wide_arrays[value])
    ]
    value = (overflows or changed_values or narrow_values)[0]
    node = side.get_producer(value)
    assert node is not None
    peak = np.abs(wide_arrays[value]).max()
    if overflows:
        limit = np.finfo(dtype).max if is_float(dtype) else np.iinfo(dtype).max
        statement = f"{dtype} overflow: {node.op_type} reaches {peak:.3g}, beyond {limit:.10g}"
    else:
        statement = (
            f"precision is lost in {dtype}, whose {_SIGNIFICAND_BITS.get(dtype.name)} bits round "
            f"the values of {node.op_type}, which reach {peak:.3g}"
        )
    remedy = f"compute in {wider_dtype}"
    return Hypothesis(edits, statement, remedy, CauseKind.PRECISION, faulty_nodes=[node])


def _has_overflow(array: np.ndarray, wide_array: np.ndarray) -> bool:
    if is_float(array.dtype):
        return bool(np.any(np.isinf(array) & np.isfinite(wide_array)))
    return not np.array_equal(array, wide_array)
