"""The float16 pass, which is applied only on request."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from graphlab.formats.onnx.rules import cleanup, inlining, weights
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.folding import is_quantization_op
from graphlab.formats.onnx.rules.magnitudes import (
    MAX_SAFE_MAGNITUDE,
    MIN_SAFE_MAGNITUDE,
    estimate_magnitude,
)
from graphlab.model.graph import get_subgraphs
from graphlab.rewriting.op_selection import OpSelection
from graphlab.rewriting.pass_types import InPlacePass, MatchFailure, Pass, RuleResult, require, rule

COMPUTE_INTENSIVE_OPS = frozenset(
    "Conv ConvTranspose MatMul GroupedMatMul Gemm Einsum Gather LSTM GRU RNN Attention".split()
)
_FLOAT32_OPS = frozenset(
    [
        # These need the range or the precision of float32.
        *"Pow Exp Expm1 Sqrt Reciprocal Range TopK RoiAlign CumSum CumProd LogCumSumExp".split(),
        *"ReduceSum ReduceProd ReduceSumSquare ReduceL1 ReduceL2 ReduceMean".split(),
        # These gain nothing, and BitCast depends on the width of its input.
        *"Cast CastLike Identity BitCast".split(),
    ]
)

type TypeParameters = list[str | None]
"""For each input or output of a schema, its type parameter if that allows float16."""


def float16(keep: Iterable[str] = ()) -> list[Pass]:
    """Compute in float16 where that is safe. The model's inputs and outputs stay float32.

    Args:
        keep: The ops that stay in float32: names, op types, or scope patterns such as
            "*/ffn/lin2". The name of a function call stands for all ops of that call.

    Returns:
        Passes for `gl.rewrite`. They raise GraphlabError if an item of `keep` matches no op.
    """
    selection = OpSelection(keep)

    @InPlacePass
    def check_kept_ops(context: OnnxContext) -> None:
        """A misspelled name would keep nothing in float32."""
        selection.select_nodes(context.model.replace_graph(context.model.ir), onnx.defs.has)

    @rule
    def to_float16(node: ir.Node, context: OnnxContext) -> RuleResult:
        """op(x) ≈ Cast(op(Cast(x, float16)), float32), and between two such ops the Casts cancel.

        It starts at the compute-intensive layers and spreads to their consumers, so arithmetic on
        shapes stays exact. Sums, powers and ops with constants that float16 cannot hold stay in
        float32. So do the inputs and outputs, and every op from a mask's fill value to its Softmax.
        """
        is_kept = node.op_type in _FLOAT32_OPS or selection.find_selectors(node, context.model)
        require(not is_kept, "it is kept in float32")
        require(not node.domain and not get_subgraphs(node), "it is a custom op or has a body")
        require(
            not context.is_random(node) and not is_quantization_op(node),
            "it is random or quantises",
        )
        inputs, outputs = _find_convertible_values(node, context)
        require(inputs, "it has no float32 input that may be float16")
        require(_is_worth_converting(node, inputs, context), "it follows no float16 op")
        has_mutable_input = any(map(context.is_updated_in_place, inputs))
        require(not has_mutable_input, "an input is overwritten in place")
        _require_float16_range(node, inputs, outputs, context)
        return _convert_node(node, inputs, outputs, context)

    return [
        *inlining.INLINE_FUNCTIONS,
        *([check_kept_ops] if selection.selectors else []),
        weights.store_constants,
        to_float16,
        cleanup.merge_twins,
        weights.merge_weights,
    ]


def _find_convertible_values(
    node: ir.Node, context: OnnxContext
) -> tuple[list[ir.Value], list[ir.Value]]:
    """The float32 inputs and outputs of `node` that its schema allows to be float16."""
    require(onnx.defs.has(node.op_type, context.opset, ""), "it is not a standard op")
    input_parameters, output_parameters = _get_type_parameters(node.op_type, context.opset)
    parameter_by_input = _map_type_parameters(node.inputs, input_parameters)
    parameter_by_output = _map_type_parameters(node.outputs, output_parameters)
    # A sequence, or a tensor of unknown type, would be left in float32.
    all_values = [*parameter_by_input, *parameter_by_output]
    require(all(map(context.get_element_type, all_values)), "the type of a tensor is not known")
    inputs = []
    for value, parameter in parameter_by_input.items():
        if parameter and context.get_element_type(value) == ir.DataType.FLOAT:
            inputs.append(value)
    if node.op_type in ("Resize", "Upsample"):
        require(len(inputs) <= 2, "its region is computed")
    converted_parameters = {parameter_by_input[value] for value in inputs}
    outputs = [
        value
        for value, parameter in parameter_by_output.items()
        if parameter in converted_parameters
    ]
    return inputs, outputs


@functools.cache
def _get_type_parameters(op_type: str, opset: int) -> tuple[TypeParameters, TypeParameters]:
    def get_parameter(formal: onnx.defs.OpSchema.FormalParameter) -> str | None:
        return formal.type_str if "tensor(float16)" in formal.types else None

    schema = onnx.defs.get_schema(op_type, opset, "")
    return list(map(get_parameter, schema.inputs)), list(map(get_parameter, schema.outputs))


def _map_type_parameters(
    values: Sequence[ir.Value | None], parameters: TypeParameters
) -> dict[ir.Value, str | None]:
    """The last of `parameters` may be variadic. Omitted values are left out."""
    parameter_by_value = {}
    for index, value in enumerate(values):
        if value is not None and value.name != "":
            parameter_by_value[value] = parameters[min(index, len(parameters) - 1)]
    return parameter_by_value


def _is_worth_converting(node: ir.Node, inputs: list[ir.Value], context: OnnxContext) -> bool:
    if any(_find_float16_source(value, context) for value in inputs):
        return True
    if node.op_type == "Gather":  # only an embedding is compute-intensive
        return any(map(context.is_constant, inputs))
    return node.op_type in COMPUTE_INTENSIVE_OPS


def _require_float16_range(
    node: ir.Node, inputs: list[ir.Value], outputs: list[ir.Value], context: OnnxContext
) -> None:
    for value in (*inputs, *outputs):
        if context.is_constant(value) and node.op_type != "Attention":
            continue  # `_convert_input` checks a constant, and a large one shows in the output
        require(
            estimate_magnitude(value, context).max_abs < MAX_SAFE_MAGNITUDE,
            f"{value.name!r} may hold values too large for float16, such as a mask's fill value",
        )
    divisor = inputs[-1]
    if node.op_type in ("Div", "Log") and not context.is_constant(divisor):
        require(
            estimate_magnitude(divisor, context).min_nonzero_abs >= MIN_SAFE_MAGNITUDE,
            f"the epsilon that keeps {divisor.name!r} from zero is too small for float16",
        )


def _convert_node(
    node: ir.Node, inputs: list[ir.Value], outputs: list[ir.Value], context: OnnxContext
) -> list[ir.Value]:
    """Copy `node` with `inputs` in float16, and cast each of `outputs` back to float32."""
    new_inputs = list(node.inputs)
    for index, value in enumerate(new_inputs):
        if value is not None and value in inputs:
            new_inputs[index] = _convert_input(value, context)
    result = context.like(node, *new_inputs)
    new_outputs = result if isinstance(result, list) else [result]
    for index, value in enumerate(node.outputs):
        if value in outputs:
            new_outputs[index] = context.op("Cast", new_outputs[index], to=ir.DataType.FLOAT)
    return new_outputs


def _find_float16_source(value: ir.Value, context: OnnxContext) -> ir.Value | None:
    """The float16 tensor that `value` is a Cast of, if there is one."""
    try:
        source = context.producer(value, "Cast", shared=True).inputs[0]
    except MatchFailure:
        return None
    return source if context.get_element_type(source) == ir.DataType.FLOAT16 else None


def _convert_input(value: ir.Value, context: OnnxContext) -> ir.Value:
    if not context.is_constant(value):
        source = _find_float16_source(value, context)
        return source or context.op("Cast", value, to=ir.DataType.FLOAT16)
    array = context.array(value)
    max_abs = np.abs(array[np.isfinite(array)]).max(initial=0)
    limits = np.finfo(np.float16)
    is_in_range = max_abs == 0 or limits.smallest_normal <= max_abs <= limits.max
    require(is_in_range, f"float16 cannot hold {value.name!r}")
    return context.create_weight(array.astype(np.float16))
