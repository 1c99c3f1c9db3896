"""The best-effort mode: the shapes that are displayed, with expressions such as '(h + 1)//2'.

The rules come from `onnx_shape_inference`, and from ONNX itself for control flow and functions.
Where both fail, the shape that the file declares is used. No rewrite may depend on the result.
"""

import contextlib
from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from graphlab.formats.onnx import single_op
from graphlab.formats.onnx.shape_inference import dimensions, shape_rules
from graphlab.formats.onnx.shape_inference.data_propagation import evaluate_constant_op, to_array
from graphlab.formats.onnx.shape_inference.driver import OpResult, ShapeDriver
from graphlab.formats.onnx.shape_inference.library_rules import find_library_rule
from graphlab.formats.onnx.shape_inference.shape_rules import FIRST_SPATIAL_AXIS, Mode, OpInfo
from graphlab.formats.onnx.shape_inference.value_info import (
    INDEX_TYPES,
    UNKNOWN_INFO,
    InferredValueInfo,
    SymbolicDim,
)
from graphlab.model import Model, TensorType
from graphlab.model.graph import (
    get_constant_tensor,
    get_input_values,
    get_output_values,
    get_subgraphs,
    is_constant_op,
)
from graphlab.model.maps import get_map_type
from graphlab.model.types import ELEMENT_NAMES, UNKNOWN_DIM, get_type_name

_MAX_INTEGER_COUNT = 256
"""Integer tensors up to this size may be shapes, axes, pads or split sizes."""
_MAX_FLOAT_COUNT = 8
"""Float tensors up to this size may be the scales or the region of a Resize."""
_MAX_DATA_SIZES: dict[ir.DataType | None, int] = {
    ir.DataType.INT64: _MAX_INTEGER_COUNT,
    ir.DataType.INT32: _MAX_INTEGER_COUNT,
    ir.DataType.BOOL: _MAX_INTEGER_COUNT,
    ir.DataType.FLOAT: _MAX_FLOAT_COUNT,
}
_PLACEHOLDER_DIM = 2**20
"""A static dimension that is larger than any window."""


def infer_types(model: Model) -> dict[ir.Value, TensorType]:
    """The type of every value of `model`, including those in subgraphs and functions."""
    inference = BestEffortInference(model)
    inference.infer_graph(model.graph)
    for function in model.ir.functions.values():
        inference.infer_graph(function.graph)
    return inference.build_display_types()


class BestEffortInference(ShapeDriver):
    """In the shapes and the elements that it infers, a string is a symbolic expression."""

    max_data_sizes = _MAX_DATA_SIZES

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._symbols = dimensions.SymbolTable()
        self._context = ShapeInferenceContext(model.ir.opset_imports)

    def build_display_types(self) -> dict[ir.Value, TensorType]:
        """The types inferred so far, with the file's own names for the dimensions."""
        distinct_types: dict[object, TensorType] = {}
        types = {}
        for value, info in self._infos.items():
            key = (info.dtype, info.shape, info.container_type)
            if key not in distinct_types:
                distinct_types[key] = self._to_display_type(info)
            types[value] = distinct_types[key]
        for value in (*self._model.graph.inputs, *self._model.graph.outputs):
            if get_map_type(value):
                types[value] = TensorType.from_value(value)
        return types

    def _to_display_type(self, info: InferredValueInfo) -> TensorType:
        if info.container_type is not None:
            return TensorType(get_type_name(info.container_type))
        dtype_name = ELEMENT_NAMES.get(info.dtype) if info.dtype else None
        if info.shape is None:
            return TensorType(dtype_name)
        return TensorType(dtype_name, tuple(map(self._symbols.format_dim, info.shape)))

    # What the file and the example inputs declare

    def _describe_source(self, value: ir.Value) -> InferredValueInfo:
        if value.graph is not self._model.graph or not value.is_graph_input():
            return self._merge_declared_type(UNKNOWN_INFO, value)
        example = (self._model.example_inputs or {}).get(str(value.name))
        if isinstance(example, np.ndarray) and isinstance(value.type, ir.TensorType):
            return self._describe_example(value.type.dtype, example)
        info = self._merge_declared_type(UNKNOWN_INFO, value)
        named_shape = TensorType.from_input(value).shape
        if named_shape is None:
            return info
        return info._replace(shape=self._intern_dims(named_shape))

    def _describe_example(self, dtype: ir.DataType, example: np.ndarray) -> InferredValueInfo:
        if self._is_data_propagated(dtype, example.size):
            return InferredValueInfo(dtype, example.shape, tuple(example.ravel().tolist()))
        return InferredValueInfo(dtype, example.shape)

    def _merge_declared_type(self, info: InferredValueInfo, value: ir.Value) -> InferredValueInfo:
        """Complete an `info` that has no shape with the declaration of `value`."""
        if info.container_type is not None:
            return info
        if not isinstance(value.type, ir.TensorType | None):
            return InferredValueInfo(value.dtype, container_type=value.type)
        dtype = info.dtype or value.dtype
        declared_shape = TensorType.from_value(value).shape
        if declared_shape is None:
            return InferredValueInfo(dtype)
        return InferredValueInfo(dtype, self._intern_dims(declared_shape))

    def _intern_dims(self, declared_dims: Iterable[SymbolicDim]) -> tuple[SymbolicDim, ...]:
        dims: list[SymbolicDim] = []
        for dim in declared_dims:
            if isinstance(dim, int):
                dims.append(dim)
            elif dim == UNKNOWN_DIM:
                dims.append(self._create_unresolved_symbol())
            else:
                dims.append(self._symbols.intern_name(dim))
        return tuple(dims)

    def _create_unresolved_symbol(self) -> str:
        return str(self._context.new_symbolic_dim().value)

    # One op

    def _infer_node(self, node: ir.Node) -> None:
        for value, info in zip(get_output_values(node), self._infer_outputs(node), strict=False):
            if info.shape is None:  # declared shapes are often stale, so they are the last resort
                info = self._merge_declared_type(info, value)
            self._infos[value] = info

    def _infer_outputs(self, node: ir.Node) -> OpResult:
        if is_constant_op(node) and len(node.outputs) == 1:
            return [self._describe_tensor(get_constant_tensor(node.outputs[0]))]
        inputs = [self._infos[value] for value in get_input_values(node)]
        try:
            signature = single_op.compute_op_signature(self._model.ir, node)
        except Exception:  # onnx_ir raises several classes for a corrupt attribute, and asserts
            signature = None
        if signature is None:
            return self._infer_output_types(node, inputs)
        return self._infer_with_cache(
            (signature, tuple(inputs)),
            lambda: self._add_symbolic_data(node, inputs, self._infer_output_types(node, inputs)),
            lambda outputs: not _has_new_unresolved_dims(inputs, outputs),
        )

    def _infer_output_types(self, node: ir.Node, inputs: list[InferredValueInfo]) -> OpResult:
        outputs: OpResult = [UNKNOWN_INFO] * len(get_output_values(node))
        # Both libraries reject an invalid op with errors of any class.
        with contextlib.suppress(Exception):
            outputs = self._infer_by_library(node) or outputs
        if all(info.shape is not None or info.container_type for info in outputs):
            return outputs
        with contextlib.suppress(Exception):
            outputs = self._infer_by_single_op_model(node, inputs)
        return outputs

    def _infer_by_library(self, node: ir.Node) -> OpResult | None:
        """Apply the library's rule to a copy of `node`, and then the rules of `shape_rules`."""
        library_rule = find_library_rule(node, self._context)
        is_function_call = node.op_identifier() in self._model.ir.functions
        if library_rule is None or is_function_call or get_subgraphs(node):
            return None
        inputs = self._get_input_infos(node)
        node_copy = self._copy_node(node, inputs)
        is_window_op = not node.domain and node.op_type in shape_rules.WINDOW_OPS
        if is_window_op and not _prepare_window_input(node_copy, inputs[0]):
            return None
        library_rule(self._context, node_copy)
        if shape_rules.has_shape_rules(node, Mode.BEST_EFFORT):
            self._refine_shapes(node_copy, inputs)
        return [self._from_value(value) for value in get_output_values(node_copy)]

    def _copy_node(self, node: ir.Node, inputs: list[InferredValueInfo]) -> ir.Node:
        input_values = []
        for value, info in zip(node.inputs, inputs, strict=True):
            input_values.append(None if value is None else self._to_value(info))
        outputs = [ir.Value(name=value.name) for value in node.outputs]
        return ir.Node(node.domain, node.op_type, input_values, node.attributes, outputs=outputs)

    def _refine_shapes(self, node: ir.Node, inputs: list[InferredValueInfo]) -> None:
        library_shape = node.outputs[0].shape
        output_shape = None if library_shape is None else shape_rules.from_ir_dims(library_shape)
        op = OpInfo(self._model, node, inputs, output_shape)
        shape = shape_rules.apply_shape_rules(op, Mode.BEST_EFFORT)
        if shape is not None:
            for value in node.outputs:
                value.shape = ir.Shape(shape)

    def _infer_by_single_op_model(self, node: ir.Node, inputs: list[InferredValueInfo]) -> OpResult:
        """ONNX's inference of a whole model, which enters subgraphs and functions."""
        input_types = [ir.serde.serialize_value(self._to_value(info)).type for info in inputs]
        proto = single_op.build_single_op_model(self._model.ir, node, input_types, {})
        input_dims = _collect_dims(inputs)
        outputs = []
        for output_proto in onnx.shape_inference.infer_shapes(proto).graph.output:
            value = ir.serde.deserialize_value_info_proto(output_proto, None)
            if value.shape is not None:
                value.shape = _discard_other_symbols(value.shape, input_dims)
            outputs.append(self._from_value(value))
        return outputs

    def _add_symbolic_data(
        self, node: ir.Node, inputs: list[InferredValueInfo], outputs: OpResult
    ) -> OpResult:
        """Run an op with small outputs whose elements the library has not propagated."""
        for info in outputs:
            if info.symbolic_data is not None:
                return outputs
            if not self._is_data_propagated(info.dtype, info.element_count):
                return outputs
        try:
            return evaluate_constant_op(self._model, node, inputs, outputs[0].dtype) or outputs
        except Exception:  # ONNX Runtime's errors share no base class
            return outputs

    # Conversion to and from the values that the libraries take

    def _to_value(self, info: InferredValueInfo) -> ir.Value:
        value_type = info.container_type
        if not value_type and info.dtype:
            value_type = ir.TensorType(info.dtype)
        shape = None if info.shape is None else ir.Shape(info.shape)
        value = ir.Value(name="value", type=value_type, shape=shape)
        if info.symbolic_data is None or info.dtype is None or info.shape is None:
            return value
        if not any(isinstance(element, str) for element in info.symbolic_data):
            value.const_value = ir.Tensor(to_array(info))
        elif len(info.shape) <= 1:
            self._context.set_symbolic_value(value, list(ir.Shape(info.symbolic_data)))
        return value

    def _from_value(self, value: ir.Value) -> InferredValueInfo:
        if not isinstance(value.type, ir.TensorType | None):
            return InferredValueInfo(value.dtype, container_type=value.type)
        if value.shape is None:
            return InferredValueInfo(value.dtype)
        info = InferredValueInfo(value.dtype, tuple(map(self._from_ir_dim, value.shape)))
        elements = self._context.get_symbolic_value(value)
        if elements is None or value.dtype not in INDEX_TYPES:
            return info
        if len(elements) != info.element_count or len(elements) > _MAX_INTEGER_COUNT:
            return info
        return info._replace(symbolic_data=tuple(map(self._from_ir_element, elements)))

    def _from_ir_dim(self, dim: int | ir.SymbolicDim) -> SymbolicDim:
        if isinstance(dim, int) and dim < 0:
            return self._create_unresolved_symbol()
        return self._from_ir_element(dim)

    def _from_ir_element(self, element: int | ir.SymbolicDim) -> SymbolicDim:
        if not isinstance(element, ir.SymbolicDim):
            return int(element)
        expression = element.value
        if expression is None or len(expression) > dimensions.MAX_EXPRESSION_LENGTH:
            return self._create_unresolved_symbol()
        if expression.lstrip("-").isdigit():
            return int(expression)
        return dimensions.simplify_expression(expression)


def _prepare_window_input(node: ir.Node, data: InferredValueInfo) -> bool:
    """Hide symbolic spatial dimensions from the library, since `shape_rules` is faster on them.

    Returns False if the shape of the first input is too incomplete for the library.
    """
    input_value = node.inputs[0]
    if input_value is None or data.shape is None or len(data.shape) < FIRST_SPATIAL_AXIS:
        return False
    if shape_rules.has_symbolic_windows(node, data.shape):
        placeholders = [_PLACEHOLDER_DIM] * (len(data.shape) - FIRST_SPATIAL_AXIS)
        input_value.shape = ir.Shape([*data.shape[:FIRST_SPATIAL_AXIS], *placeholders])
    return True


def _collect_dims(infos: Iterable[InferredValueInfo]) -> set[SymbolicDim]:
    dims: set[SymbolicDim] = set()
    for info in infos:
        dims.update(info.shape or ())
    return dims


def _discard_other_symbols(shape: ir.Shape, input_dims: set[SymbolicDim]) -> ir.Shape:
    """A symbol that no input has comes from a subgraph's own declarations."""
    dims = []
    for dim in shape:
        is_known = isinstance(dim, int) or dim.value in input_dims
        dims.append(dim if is_known else None)
    return ir.Shape(dims)


def _has_new_unresolved_dims(inputs: OpResult, outputs: OpResult) -> bool:
    """Such dimensions depend on data: two NonZero ops may differ on inputs of equal shapes."""
    new_dims = _collect_dims(outputs) - _collect_dims(inputs)
    return any(map(dimensions.is_unresolved, new_dims))
