"""The sound mode: what holds for a tensor whatever the inputs are.

A rewrite needs proof, so this mode ignores example inputs and the shapes that the file declares
for intermediate values. It starts from the static dimensions of the graph inputs, and gives every
other dimension a symbol of its own.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.onnx import op_versions, single_op
from graphlab.formats.onnx.map_types import get_vocabulary
from graphlab.formats.onnx.shape_inference import control_flow
from graphlab.formats.onnx.shape_inference.data_propagation import propagate_data, to_array
from graphlab.formats.onnx.shape_inference.driver import OpResult, ShapeDriver
from graphlab.formats.onnx.shape_inference.shape_rules import Mode, OpInfo, apply_shape_rules
from graphlab.formats.onnx.shape_inference.value_info import (
    INDEX_TYPES,
    MAX_SHAPE_TENSOR_SIZE,
    UNKNOWN_INFO,
    InferredValueInfo,
    PartialShape,
    SymbolicDim,
)
from graphlab.model import Model
from graphlab.model.graph import (
    get_attributes,
    get_constant_tensor,
    get_defined_values,
    get_input_values,
    get_output_values,
    get_subgraphs,
    walk_nodes,
)
from graphlab.model.maps import get_map_type
from graphlab.model.types import ELEMENT_NAMES

_CONFLICT_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
"""ONNX has proven that an op is invalid."""
_UNKNOWN_OP_ERRORS = (LookupError, onnx.defs.SchemaError, GraphlabError)
"""The op is custom, the type of an input is unknown, or the data of a weight is missing."""
_INFERENCE_ERRORS = (
    *_CONFLICT_ERRORS,
    *_UNKNOWN_OP_ERRORS,
    ArithmeticError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""These add what ONNX and NumPy raise for invalid attributes, axes and indices."""

_ONNX_ERROR_PREFIX = re.compile(r"\[\w+\] |Node ?\(.*?\) (with schema\(.*?\) )?")
_LOOP_CONTROL_DTYPES = (ir.DataType.INT64, ir.DataType.BOOL)
_FLOAT_DEPENDENT_OPS = ("Resize", "Upsample", "Range")
"""Their output shape may depend on a float input, whose elements are otherwise not tracked."""


class ShapeAnalysis(ShapeDriver):
    """`analysis[value]` is the proven `InferredValueInfo` of `value`, computed on first use."""

    max_data_sizes = dict.fromkeys([*INDEX_TYPES, ir.DataType.BOOL], MAX_SHAPE_TENSOR_SIZE)

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._new_symbols = (f"s{index}" for index in itertools.count())
        self._loops_by_body: dict[object, ir.Node | None] = {}

    def find_shape_conflict(self, node: ir.Node) -> str | None:
        """Why `node` fails for all inputs, or None if that cannot be proven."""
        inputs = [UNKNOWN_INFO if value is None else self[value] for value in node.inputs]
        if get_subgraphs(node):
            return None
        try:
            self._infer_by_schema(node, inputs)
        except _CONFLICT_ERRORS as error:
            return _ONNX_ERROR_PREFIX.sub("", str(error).splitlines()[0])
        except _UNKNOWN_OP_ERRORS:
            pass
        return None

    def clear_cache(self) -> None:
        """Discard the results. They stay true after a rewrite, but a simpler graph proves more."""
        self._infos.clear()
        self._loops_by_body.clear()

    def infer_first_iteration(self, loop: ir.Node) -> list[InferredValueInfo]:
        """The info of each carried value after the first iteration of a Loop or a Scan."""
        carried_values = control_flow.get_carried_values(loop)
        shapes = [self._get_info(item.initial_value).shape for item in carried_values]
        infos = self._infer_body(loop, shapes)
        self._discard_body_infos(loop)  # they hold for no other iteration
        return infos

    def _get_info(self, value: ir.Value | None) -> InferredValueInfo:
        return UNKNOWN_INFO if value is None else self[value]

    def _find_missing_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in get_input_values(node) if value not in self._infos]

    def _describe_source(self, value: ir.Value) -> InferredValueInfo:
        tensor = get_constant_tensor(value)
        if tensor is not None:
            return self._describe_tensor(tensor)
        if value.is_graph_input() and (loop := self._find_enclosing_loop(value)):
            self._infer_loop(loop)
            return self._infos[value]
        return self._describe_declaration(value)

    def _describe_declaration(self, value: ir.Value) -> InferredValueInfo:
        if not isinstance(value.type, ir.TensorType):
            return UNKNOWN_INFO
        # No runtime checks the shapes that a subgraph or a function declares for its inputs.
        if value.shape is None or value.graph is not self._model.graph:
            return InferredValueInfo(value.dtype)
        static_dims = [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]
        return InferredValueInfo(value.dtype, self._name_unknown_dims(static_dims))

    def _name_unknown_dims(self, dims: PartialShape) -> tuple[SymbolicDim, ...]:
        return tuple([next(self._new_symbols) if dim is None else dim for dim in dims])

    def _infer_node(self, node: ir.Node) -> None:
        outputs = self._infer_outputs(node)
        self._infos.update(dict.fromkeys(node.outputs, UNKNOWN_INFO))
        self._infos.update(zip(get_output_values(node), outputs, strict=False))

    def _infer_outputs(self, node: ir.Node) -> OpResult:
        if get_subgraphs(node):  # ONNX would trust the shapes that a subgraph declares
            return self._infer_control_flow(node)
        if vocabulary := get_vocabulary(node):
            return [_describe_vectorized_map(node, len(vocabulary))]
        inputs = self._get_input_infos(node)
        try:
            outputs = self._infer_by_schema(node, inputs)
        except _INFERENCE_ERRORS:
            return _get_declared_dtypes(node)
        with contextlib.suppress(*_INFERENCE_ERRORS):  # a step that fails adds nothing
            if self._is_reviewed_version(node):
                outputs = self._refine_shapes(node, inputs, outputs)
                outputs[0] = self._add_symbolic_data(node, inputs, outputs[0])
        return outputs

    # Control flow

    def _infer_control_flow(self, node: ir.Node) -> OpResult:
        infos = {}
        if control_flow.is_loop(node):
            infos = self._infer_loop(node)
        elif node.op_type == "If" and not node.domain:
            infos = self._infer_branches(node)
        outputs = []
        declared_infos = _get_declared_dtypes(node)
        for value, declared in zip(get_output_values(node), declared_infos, strict=True):
            info = infos.get(value, UNKNOWN_INFO)
            outputs.append(info._replace(dtype=info.dtype or declared.dtype))
        return outputs

    def _infer_branches(self, node: ir.Node) -> dict[ir.Value, InferredValueInfo]:
        branch_outputs = [branch.outputs for branch in get_subgraphs(node).values()]
        infos = {}
        for value, *results in zip(node.outputs, *branch_outputs, strict=False):
            first, last = self[results[0]], self[results[-1]]
            shape = control_flow.intersect_shapes(first.shape, last.shape)
            infos[value] = self._describe_shared_shape(first.dtype or last.dtype, shape)
        return infos

    def _infer_loop(self, loop: ir.Node) -> dict[ir.Value, InferredValueInfo]:
        """By induction, a dimension that an iteration preserves holds in every iteration."""
        carried_values = control_flow.get_carried_values(loop)
        initial_infos = [self._get_info(item.initial_value) for item in carried_values]
        shapes: list[control_flow.SharedShape] = [info.shape for info in initial_infos]
        while True:  # each round discards a dimension or a rank
            next_shapes = [info.shape for info in self._infer_body(loop, shapes)]
            preserved_shapes = list(
                map(control_flow.intersect_shapes, shapes, next_shapes, strict=True)
            )
            if preserved_shapes == shapes:
                break
            shapes = preserved_shapes
        infos = {}
        for value, result in zip(loop.outputs, control_flow.get_body_results(loop), strict=False):
            infos[value] = InferredValueInfo(self[result].dtype)
        for item, info, shape in zip(carried_values, initial_infos, shapes, strict=True):
            if item.final_value is not None:
                infos[item.final_value] = self._describe_shared_shape(info.dtype, shape)
        return infos

    def _infer_body(
        self, loop: ir.Node, carried_shapes: Sequence[control_flow.SharedShape]
    ) -> list[InferredValueInfo]:
        """The carried values after an iteration that starts with `carried_shapes`."""
        body_inputs = get_subgraphs(loop)["body"].inputs
        carried_values = control_flow.get_carried_values(loop)
        infos = {value: self._describe_declaration(value) for value in body_inputs}
        if loop.op_type == "Loop":
            for value, control_dtype in zip(body_inputs, _LOOP_CONTROL_DTYPES, strict=False):
                control_shape = control_flow.get_control_input_shape(value)
                infos[value] = InferredValueInfo(control_dtype, control_shape)
        elif len(loop.inputs) == len(body_inputs):
            scan_indices = range(len(carried_values), len(body_inputs))
            axes = loop.attributes.get_ints("scan_input_axes") or itertools.repeat(0)
            for index, axis in zip(scan_indices, axes, strict=False):
                scan_input = self._get_info(loop.inputs[index])
                infos[body_inputs[index]] = control_flow.describe_scan_slice(scan_input, axis)
        for item, shape in zip(carried_values, carried_shapes, strict=True):
            dtype = self._get_info(item.initial_value).dtype or infos[item.body_input].dtype
            infos[item.body_input] = self._describe_shared_shape(dtype, shape)
        self._discard_body_infos(loop)
        self._infos.update(infos)
        return [self[item.body_output] for item in carried_values]

    def _discard_body_infos(self, loop: ir.Node) -> None:
        body = get_subgraphs(loop)["body"]
        for graph in (body, *body.subgraphs()):
            for value in get_defined_values(graph):
                self._infos.pop(value, None)

    def _describe_shared_shape(
        self, dtype: ir.DataType | None, shape: control_flow.SharedShape
    ) -> InferredValueInfo:
        return InferredValueInfo(dtype, None if shape is None else self._name_unknown_dims(shape))

    def _find_enclosing_loop(self, graph_input: ir.Value) -> ir.Node | None:
        """The Loop or Scan whose body has `graph_input`. A graph has no link to its op."""
        graph = graph_input.graph
        if graph is self._model.graph:
            return None
        if graph not in self._loops_by_body:
            self._loops_by_body[graph] = None
            for loop in filter(control_flow.is_loop, walk_nodes(self._model.graph)):
                self._loops_by_body[get_subgraphs(loop)["body"]] = loop
        return self._loops_by_body[graph]

    # Other ops

    def _is_reviewed_version(self, node: ir.Node) -> bool:
        """Whether graphlab's own rules were written for this version of the op."""
        opset = self._model.ir.opset_imports[node.domain]
        reviewed_opset = op_versions.REVIEWED_OPSETS.get(node.domain, opset)
        return op_versions.find_incompatibility(node, opset, reviewed_opset, []) is None

    def _refine_shapes(
        self, node: ir.Node, inputs: list[InferredValueInfo], outputs: list[InferredValueInfo]
    ) -> list[InferredValueInfo]:
        shape = apply_shape_rules(OpInfo(self._model, node, inputs, outputs[0].shape), Mode.SOUND)
        if shape is None:
            return outputs
        return [output._replace(shape=self._name_unknown_dims(shape)) for output in outputs]

    def _add_symbolic_data(
        self, node: ir.Node, inputs: list[InferredValueInfo], output: InferredValueInfo
    ) -> InferredValueInfo:
        if output.dtype not in self.max_data_sizes:  # this avoids the slower element count
            return output
        if not self._is_data_propagated(output.dtype, output.element_count):
            return output
        return output._replace(symbolic_data=propagate_data(node, inputs, output.dtype))

    def _infer_by_schema(
        self, node: ir.Node, inputs: list[InferredValueInfo]
    ) -> list[InferredValueInfo]:
        """ONNX's own inference, which never guesses."""
        # Symbols are renumbered for each op, so that repeated layers share a cache entry.
        local_symbols: dict[SymbolicDim, str] = {}
        local_inputs = []
        for value, info in zip(node.inputs, inputs, strict=True):
            local_inputs.append(_prepare_schema_input(node, value, info, local_symbols))
        signature = single_op.compute_op_signature(self._model.ir, node)
        local_outputs = self._infer_with_cache(
            (signature or node, tuple(local_inputs)),
            lambda: _run_schema_inference(self._model.ir, node, local_inputs),
        )
        global_symbols = {local: symbol for symbol, local in local_symbols.items()}
        outputs = []
        for output in local_outputs:
            shape = output.shape
            if shape:
                dims = [dim if isinstance(dim, int) else global_symbols.get(dim) for dim in shape]
                shape = self._name_unknown_dims(dims)
            outputs.append(InferredValueInfo(output.dtype, shape))
        return outputs


def _get_declared_dtypes(node: ir.Node) -> OpResult:
    """The result for an op whose output shapes are unknown. A Cast states its own dtype."""
    if node.op_identifier() == ("", "Cast", ""):
        cast_type = get_attributes(node).get("to")
        if isinstance(cast_type, int) and cast_type in ELEMENT_NAMES:
            return [InferredValueInfo(ir.DataType(cast_type))]
    outputs = []
    for value in get_output_values(node):
        is_tensor = isinstance(value.type, ir.TensorType)
        outputs.append(InferredValueInfo(value.dtype) if is_tensor else UNKNOWN_INFO)
    return outputs


def _describe_vectorized_map(vectorizer: ir.Node, column_count: int) -> InferredValueInfo:
    """ONNX's inference needs the type of the input, and `onnx_ir` has none for a map."""
    map_types = [get_map_type(value) for value in get_input_values(vectorizer)]
    if len(map_types) != 1 or map_types[0] is None:
        return UNKNOWN_INFO
    return InferredValueInfo(map_types[0].value_dtype, (1, column_count))


def _prepare_schema_input(
    node: ir.Node,
    value: ir.Value | None,
    info: InferredValueInfo,
    local_symbols: dict[SymbolicDim, str],
) -> InferredValueInfo:
    """`info` with the symbols of `local_symbols`, and with its elements only if all are numbers."""
    shape = _renumber_symbols(info.shape, local_symbols) if info.shape else info.shape
    elements = info.symbolic_data
    tensor = get_constant_tensor(value) if node.op_type in _FLOAT_DEPENDENT_OPS else None
    if tensor is not None:
        is_small = tensor.size <= MAX_SHAPE_TENSOR_SIZE
        elements = tuple(tensor.numpy().ravel().tolist()) if is_small else None
        if node.op_type == "Range":  # exporters write [n] for n, and runtimes accept it
            shape = ()
    if elements and any(element is None or isinstance(element, str) for element in elements):
        elements = None
    return InferredValueInfo(info.dtype, shape, elements)


def _renumber_symbols(
    shape: Sequence[SymbolicDim], local_symbols: dict[SymbolicDim, str]
) -> tuple[SymbolicDim, ...]:
    """Replace each symbol by its entry in `local_symbols`, to which new symbols are added."""
    dims = []
    for dim in shape:
        if not isinstance(dim, int):
            dim = local_symbols.setdefault(dim, f"d{len(local_symbols)}")
        dims.append(dim)
    return tuple(dims)


def _run_schema_inference(
    model: ir.Model, node: ir.Node, inputs: list[InferredValueInfo]
) -> OpResult:
    opset = model.opset_imports[node.domain]
    node_proto = ir.serde.serialize_node(node)
    input_types = {}
    input_data = {}
    for index, info in enumerate(inputs):
        if not node_proto.input[index]:
            continue
        name = f"input {index}"
        node_proto.input[index] = name
        if info.dtype:
            input_types[name] = onnx.helper.make_tensor_type_proto(info.dtype, info.shape)
            if info.symbolic_data is not None:
                input_data[name] = onnx.numpy_helper.from_array(to_array(info))
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    types = onnx.shape_inference.infer_node_outputs(schema, node_proto, input_types, input_data)
    output_names = filter(None, node_proto.output)
    return [_from_type_proto(types.get(name, onnx.TypeProto())) for name in output_names]


def _from_type_proto(type_proto: onnx.TypeProto) -> InferredValueInfo:
    tensor_type = type_proto.tensor_type
    dtype = ir.DataType(tensor_type.elem_type) or None
    if not tensor_type.HasField("shape"):
        return InferredValueInfo(dtype)
    dims = tensor_type.shape.dim
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims)
    return InferredValueInfo(dtype, shape)
