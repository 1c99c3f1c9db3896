"""Translate ONNX's ops on shapes to formulas. ncnn has no such layers, but accepts formulas."""

import itertools
import math

import onnx_ir as ir

from graphlab.formats.ncnn.lowering.formulas import Formula, get_lower_bound
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.onnx.kernels import RESHAPE_OPS
from graphlab.formats.onnx.rules.cleanup import parse_slice_ranges
from graphlab.rewriting.pass_types import MatchFailure, require

_FUNCTION_BY_OP_TYPE = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "Div": "/",
    "Max": "max",
    "Min": "min",
    "Neg": "neg",
    "Floor": "floor",
    "Ceil": "ceil",
    "Sqrt": "sqrt",
    "Pow": "pow",
}
_MAX_ARGUMENT_COUNT = 2
_MAX_DEPTH = 40
"""The longest chain of ops to follow. A longer one would exceed the limit on expression length."""


def derive_formulas(value: ir.Value | None, net: NetBuilder) -> list[Formula]:
    """One formula for each element of a scalar or vector computed from shapes and constants."""
    return _FormulaBuilder(net).derive_formulas(value, depth=0)


class _FormulaBuilder:
    """Follows the producers of a tensor. The cache keeps shared subgraphs from being re-walked."""

    def __init__(self, net: NetBuilder) -> None:
        self._net = net
        self._cache: dict[tuple[ir.Value | None, int], list[Formula]] = {}

    def derive_formulas(self, value: ir.Value | None, depth: int) -> list[Formula]:
        if (value, depth) not in self._cache:
            self._cache[value, depth] = self._translate_value(value, depth)
        return self._cache[value, depth]

    def _translate_value(self, value: ir.Value | None, depth: int) -> list[Formula]:
        net = self._net
        if net.is_constant(value):
            return net.array(value).ravel().tolist()
        if value not in net.shape_values or depth >= _MAX_DEPTH or net.rank(value) > 1:
            raise MatchFailure("its sizes depend on the data")
        dims = net.shape_analysis[value].symbolic_data
        if dims is not None and None not in dims:
            return [dim for dim in dims if dim is not None]
        node = value.producer()
        assert node is not None  # only op outputs are shape values
        return self._translate_node(node, value, depth)

    def _translate_node(self, node: ir.Node, output: ir.Value, depth: int) -> list[Formula]:
        net = self._net
        net.require_known_version(node)
        source = node.inputs[0]
        formulas = self.derive_formulas(source, depth + 1)
        dtype = net.dtype(output)
        require(dtype.kind in "if", f"its sizes are computed in {dtype.name}")

        if node.op_type == "Cast":
            assert source is not None
            if net.has_index_type(output) and not net.has_index_type(source):
                return [("trunc", formula) for formula in formulas]
            return formulas
        if node.op_type in RESHAPE_OPS:
            return formulas
        if node.op_type == "Gather":
            return [formulas[index] for index in net.array(node.inputs[1]).ravel()]
        if node.op_type == "Slice":
            start, end, step = parse_slice_ranges(node, net)[0]
            return formulas[start:end:step]
        operands = [self.derive_formulas(value, depth + 1) for value in node.inputs]
        if node.op_type == "Concat":
            return list(itertools.chain(*operands))
        return self._translate_arithmetic(node.op_type, operands, output)

    def _translate_arithmetic(
        self, op_type: str, operands: list[list[Formula]], output: ir.Value
    ) -> list[Formula]:
        if op_type not in _FUNCTION_BY_OP_TYPE or len(operands) > _MAX_ARGUMENT_COUNT:
            raise MatchFailure(f"its sizes are computed with {op_type}")
        is_integer_division = op_type == "Div" and self._net.has_index_type(output)
        formulas: list[Formula] = []
        for index in range(math.prod(self._net.get_static_shape(output))):
            # The modulo broadcasts an operand of one element.
            arguments = [operand[index % len(operand)] for operand in operands]
            if is_integer_division:
                formulas.append(_divide_integers(*arguments))
            else:
                formulas.append((_FUNCTION_BY_OP_TYPE[op_type], *arguments))
        return formulas


def _divide_integers(dividend: Formula, divisor: Formula) -> Formula:
    """ONNX truncates the quotient, and ncnn's // rounds it down. Its / is a float division."""
    if get_lower_bound(dividend) >= 0 and get_lower_bound(divisor) >= 0:
        return "//", dividend, divisor
    return "trunc", ("/", dividend, divisor)
