"""Run an op in another element type, between Casts, where a runtime lacks a kernel for its own."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import onnx
import onnx_ir as ir

from graphlab.formats.onnx import probing, single_op
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.folding import is_quantization_op
from graphlab.model.graph import get_subgraphs
from graphlab.model.types import ELEMENT_NAMES, ELEMENT_TYPES
from graphlab.rewriting.pass_types import MatchFailure, Rule, RuleResult, require, rule

type InputDtypes = Sequence[ir.DataType | None]
"""The element type of each input of an op. None is an omitted input."""
type SupportTest = Callable[[ir.Node, InputDtypes, OnnxContext], bool]

_EXACT_SUBSTITUTES = {
    "bool": ["uint8", "int32", "int64", "float32"],
    **{dtype: ["int32", "int64", "float32"] for dtype in ("int8", "uint8", "int16", "uint16")},
    "int32": ["int64", "float64"],
    "uint32": ["int64", "float64"],
    "float16": ["float32"],
    "bfloat16": ["float32"],
    "float32": ["float64"],
}
"""The types that hold every value of a type, in order of preference."""
_INEXACT_SUBSTITUTES = {
    "int32": ["float32"],
    "uint32": ["int32", "float32"],
    "int64": ["float64", "int32", "float32"],
    "uint64": ["int64", "float64", "int32", "float32"],
    "float64": ["float32"],
}
_WIDTH_DEPENDENT_OPS = ("Cast", "CastLike", "BitCast", "BitShift", "ConvInteger", "MatMulInteger")
_MAX_TRIED_SUBSTITUTIONS = 64


def is_supported_by_runtime(node: ir.Node, dtypes: InputDtypes, context: OnnxContext) -> bool:
    """Whether the installed ONNX Runtime loads `node` with inputs of `dtypes`."""
    model = context.model.ir
    key = (is_supported_by_runtime, single_op.compute_op_signature(model, node) or node, *dtypes)
    if key not in context.iteration_cache:
        types = [onnx.helper.make_tensor_type_proto(dtype, None) for dtype in dtypes if dtype]
        context.iteration_cache[key] = probing.find_unsupported_reason(model, node, types) is None
    return bool(context.iteration_cache[key])


def cast_unsupported_types(
    exact: bool = True, *, is_supported: SupportTest = is_supported_by_runtime
) -> Rule:
    """Put Casts around each op that has no kernel for its element type.

    Args:
        exact: Whether the other type must hold every value. With False, float64 may become
            float32, and a wide integer may become a float or int32.
        is_supported: Tests an op on other input types. By default, it asks ONNX Runtime.

    Returns:
        A rule for `gl.rewrite`.
    """

    @rule
    def cast_unsupported_types(node: ir.Node, context: OnnxContext) -> RuleResult:
        """op(x) = Cast(op(Cast(x, a type that has a kernel)), the type of x)"""
        is_typed = node.op_type in _WIDTH_DEPENDENT_OPS or node.op_type.startswith("QLinear")
        require(not is_typed and not is_quantization_op(node), "its type defines its results")
        require(not get_subgraphs(node) and not context.is_random(node), "it cannot be copied")
        input_parameters, output_parameters = get_type_parameters(node, context)
        dtypes = get_input_dtypes(node, context)
        require(not is_supported(node, dtypes, context), "its types are supported")
        dtype_by_parameter: dict[str, ir.DataType] = {}
        for parameter, dtype in zip(input_parameters, dtypes, strict=True):
            if dtype is not None:
                is_consistent = dtype_by_parameter.setdefault(parameter, dtype) == dtype
                require(is_consistent, "its inputs have conflicting types")
        for substitution in _generate_substitutions(dtype_by_parameter, exact):
            pairs = zip(input_parameters, dtypes, strict=True)
            new_dtypes = [dtype and substitution.get(name, dtype) for name, dtype in pairs]
            if is_supported(node, new_dtypes, context) and _fits_schema(node, new_dtypes, context):
                output_dtypes = [
                    dtype_by_parameter[name] if name in substitution else None
                    for name in output_parameters
                ]
                return _wrap_in_casts(node, new_dtypes, output_dtypes, context)
        raise MatchFailure("no other type has a kernel")

    return cast_unsupported_types


def get_input_dtypes(node: ir.Node, context: OnnxContext) -> InputDtypes:
    """Declines if the type of an input is unknown."""
    for value in filter(None, node.inputs):
        context.dtype(value)
    return [context.get_element_type(value) for value in node.inputs]


def get_type_parameters(node: ir.Node, context: OnnxContext) -> tuple[list[str], list[str]]:
    """The schema's name, such as 'T', for the type of each input and of each output of `node`."""
    schema = _get_schema(node, context)
    inputs = _match_formal_parameters(schema.inputs, len(node.inputs))
    outputs = _match_formal_parameters(schema.outputs, len(node.outputs))
    return [formal.type_str for formal in inputs], [formal.type_str for formal in outputs]


def _get_schema(node: ir.Node, context: OnnxContext) -> onnx.defs.OpSchema:
    opset = context.model.ir.opset_imports.get(node.domain, 0)
    require(onnx.defs.has(node.op_type, opset, node.domain), "it is not a standard op")
    return onnx.defs.get_schema(node.op_type, opset, node.domain)


def _match_formal_parameters(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int
) -> list[onnx.defs.OpSchema.FormalParameter]:
    """The last of `formals` may be variadic."""
    require(formals or not count, "it has too many inputs")
    return [formals[min(index, len(formals) - 1)] for index in range(count)]


def _fits_schema(node: ir.Node, dtypes: InputDtypes, context: OnnxContext) -> bool:
    formals = _match_formal_parameters(_get_schema(node, context).inputs, len(dtypes))
    for formal, dtype in zip(formals, dtypes, strict=True):
        if dtype is not None and f"tensor({dtype.name.lower()})" not in formal.types:
            return False
    return True


def _generate_substitutions(
    dtype_by_parameter: dict[str, ir.DataType], exact: bool
) -> Iterator[dict[str, ir.DataType]]:
    """New types for some of the type parameters, those that change the fewest first."""
    substitutes = {}
    for parameter, dtype in dtype_by_parameter.items():
        names = _EXACT_SUBSTITUTES.get(ELEMENT_NAMES[dtype], [])
        if not exact:
            names = names + _INEXACT_SUBSTITUTES.get(ELEMENT_NAMES[dtype], [])
        if not parameter.startswith("tensor("):  # a fixed type has no parameter's name
            substitutes[parameter] = [ELEMENT_TYPES[name] for name in names]
    for count in range(1, len(substitutes) + 1):
        for parameters in itertools.combinations(substitutes, count):
            combinations = itertools.product(*(substitutes[name] for name in parameters))
            for new_dtypes in itertools.islice(combinations, _MAX_TRIED_SUBSTITUTIONS):
                yield dict(zip(parameters, new_dtypes, strict=True))


def _wrap_in_casts(
    node: ir.Node, input_dtypes: InputDtypes, output_dtypes: InputDtypes, context: OnnxContext
) -> list[ir.Value]:
    """An output whose entry in `output_dtypes` is None needs no Cast."""
    inputs = []
    for value, dtype in zip(node.inputs, input_dtypes, strict=True):
        is_unchanged = dtype == context.get_element_type(value)
        inputs.append(value if is_unchanged else context.op("Cast", value, to=dtype))
    result = context.like(node, *inputs)
    outputs = result if isinstance(result, list) else [result]
    for index, dtype in enumerate(output_dtypes):
        if dtype is not None and node.outputs[index].name:
            outputs[index] = context.op("Cast", outputs[index], to=dtype)
    return outputs
