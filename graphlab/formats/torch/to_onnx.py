"""Lower aten ops to ONNX with PyTorch's exporter, and record the origin of each ONNX op."""

from collections import defaultdict

import onnx_ir as ir

from graphlab.errors import format_names
from graphlab.formats.torch import expressions, size_rules
from graphlab.formats.torch.calls import get_call
from graphlab.formats.torch.codegen import PythonSource, generate_source
from graphlab.formats.torch.dialect import DIALECT
from graphlab.formats.torch.interface import Interface, get_interface
from graphlab.formats.torch.onnx_exporter import export_source
from graphlab.model import Model, TensorType, scopes
from graphlab.model.format import FORMATS
from graphlab.model.graph import UniqueNameGenerator, get_output_values, walk_nodes
from graphlab.model.lowering import Lowering
from graphlab.model.traits import Category
from graphlab.model.types import UNKNOWN_DIM

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_STACK_TRACE_KEY = "pkg.torch.onnx.stack_trace"
_COMPLEX_TYPES = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)


def lower_model(model: Model) -> Lowering:
    """Convert `model` to ONNX. Raises UnsupportedConversionError if the exporter fails."""
    source = generate_source(model, is_flat=True)
    onnx_model = export_source(model, source)
    onnx_graph = onnx_model.graph
    for weight in onnx_graph.initializers.values():
        # The exporter's tensors wrap torch tensors.
        if (tensor := weight.const_value) is not None:
            weight.const_value = ir.Tensor(tensor.numpy(), tensor.dtype)
    _separate_outputs(onnx_graph)
    interface = get_interface(model.ir)
    # ONNX has no assertions, so only a static dimension rejects the sizes that break a guard.
    pinned_symbols = size_rules.find_pinned_symbols(interface)
    _restore_graph_interface(onnx_graph, model.graph, interface.dim_names, pinned_symbols)

    origins = _find_origins(onnx_graph, model.graph, source)
    lowered_nodes_by_source: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    op_names = UniqueNameGenerator()
    for node in onnx_graph:
        if origin := origins[node]:
            lowered_nodes_by_source[origin].append(node)
            _label_with_origin(node, origin, op_names)
    notes = (
        *model.notes,
        *_describe_guards(interface, pinned_symbols),
        *_describe_fixed_counts(model.graph),
    )
    lowered_model = Model(onnx_model, FORMATS.load("onnx"), model.name, notes=notes)
    return Lowering(lowered_model, lowered_nodes_by_source)


def _describe_guards(interface: Interface, pinned_symbols: dict[str, int]) -> list[str]:
    """A note with the conditions on sizes that the ONNX file cannot check, if there are any."""
    conditions = [
        expressions.rename_symbols(guard, interface.dim_names)
        for guard in size_rules.list_guards(interface)
        if not set(expressions.find_symbols(guard)) <= pinned_symbols.keys()
    ]
    if not conditions:
        return []
    return [f"It was traced for sizes with {format_names(conditions)}, which it does not check."]


def _describe_fixed_counts(graph: ir.Graph) -> list[str]:
    """A note with the assertions that a size which depends on data equals a constant."""
    op_names = []
    for node in graph:
        if node.op_type != "_assert_scalar":
            continue
        for condition in node.predecessors():
            if condition.op_type == "eq" and len(condition.inputs) == 1:
                op_names.append(node.name)
    if not op_names:
        return []
    return [f"It assumes the example's sizes where {format_names(op_names)} asserted them."]


def _find_origins(
    onnx_graph: ir.Graph, source_graph: ir.Graph, source: PythonSource
) -> dict[ir.Node, ir.Node | None]:
    """The op of `source_graph` that each op of `onnx_graph` came from."""
    last_source_node = next(reversed(source_graph), None)
    origins: dict[ir.Node, ir.Node | None] = {}
    for node in reversed(onnx_graph):
        origin = source.find_origin(node.metadata_props.get(_STACK_TRACE_KEY))
        if origin is None:
            # An op that the exporter adds, such as a constant, belongs with its consumer.
            consumer_origins = (origins.get(consumer) for consumer in node.successors())
            origin = next(filter(None, consumer_origins), last_source_node)
        origins[node] = origin
    return origins


def _label_with_origin(node: ir.Node, origin: ir.Node, op_names: UniqueNameGenerator) -> None:
    """Give `node` and its nested ops the name, scope and source line of `origin`."""
    call = get_call(origin)
    metadata = {
        _SCOPES_KEY: repr([*scopes.to_module_stack(call.scope), origin.name]),
        _STACK_TRACE_KEY: call.stack_trace,
    }
    for inner_node in walk_nodes([node]):
        inner_node.name = op_names.generate_name(f"{origin.name}.{inner_node.op_type}")
        inner_node.metadata_props.clear()
        inner_node.metadata_props.update(metadata)


def _separate_outputs(onnx_graph: ir.Graph) -> None:
    """A translation may return its argument, but each input and output needs its own name."""
    named_values = {*onnx_graph.inputs, *onnx_graph.initializers.values()}
    for index, value in enumerate(onnx_graph.outputs):
        if value in named_values:
            copy = ir.Value(type=value.type, shape=value.shape)
            onnx_graph.append(ir.node("Identity", [value], outputs=[copy]))
            onnx_graph.outputs[index] = copy
        named_values.add(value)


def _restore_graph_interface(
    onnx_graph: ir.Graph,
    source_graph: ir.Graph,
    dim_names: dict[str, str],
    pinned_symbols: dict[str, int],
) -> None:
    """Give the inputs, the outputs and their dynamic dimensions their names in `source_graph`."""
    categories = (DIALECT.get_traits(node).category for node in source_graph)
    has_recurrent_op = Category.RECURRENT in categories
    onnx_io = (*onnx_graph.inputs, *onnx_graph.outputs)
    source_io = (*source_graph.inputs, *source_graph.outputs)
    source_by_io_value = dict(zip(onnx_io, source_io, strict=True))

    defined_values = []
    for node in walk_nodes(onnx_graph):
        defined_values += get_output_values(node)
    defined_values += onnx_graph.initializers.values()

    io_names = {value.name for value in source_by_io_value.values()}
    names = UniqueNameGenerator([*io_names, *(value.name for value in defined_values)])
    for value in defined_values:
        if value in source_by_io_value:
            continue
        if value.name in io_names:
            value.name = names.generate_name(str(value.name))
        if not value.is_initializer() and not value.is_graph_output():
            value.shape = None  # it uses the exporter's own symbols

    for value, source_value in source_by_io_value.items():
        value.name = source_value.name
        shape = TensorType.from_value(source_value).shape
        if shape is None or value.shape is None:
            continue
        if source_value.dtype in _COMPLEX_TYPES:
            shape = (*shape, 2)  # the real and the imaginary part
        if len(shape) != len(value.shape):
            continue
        dims = [
            _to_onnx_dim(expressions.resolve_dim(dim, pinned_symbols), dim_names) for dim in shape
        ]
        if value.is_graph_input():
            # Where the exporter has made a dimension static, other sizes would give wrong results.
            pairs = zip(value.shape, dims, strict=True)
            dims = [_find_static_size(exported, has_recurrent_op) or dim for exported, dim in pairs]
        value.shape = ir.Shape(dims)


def _find_static_size(dim: int | ir.SymbolicDim, has_recurrent_op: bool) -> int | None:
    """A symbol that the exporter has specialized is named by its size.

    It also specializes the length of a recurrent op, although it then keeps that op whole.
    """
    if isinstance(dim, int):
        return dim
    return int(str(dim)) if str(dim).isdigit() and not has_recurrent_op else None


def _to_onnx_dim(dim: int | str, dim_names: dict[str, str]) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return None if dim == UNKNOWN_DIM else expressions.rename_symbols(dim, dim_names)
