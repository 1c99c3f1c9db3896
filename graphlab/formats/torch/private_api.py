"""Every use of a private PyTorch API. A new PyTorch release can break this module and no other.

Each wrapper has a test that calls it against the installed PyTorch.
"""

import contextlib
import copy
import functools
import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from graphlab.formats.torch.nesting import is_key_list

type TreeSpec = Any
"""The structure of a pytree: nested lists, tuples, dicts and registered classes, without leaves."""
type TreePath = tuple[Any, ...]
"""The keys that lead from the root of a pytree to one leaf."""

QUANTIZED_DECOMPOSED_MODULE = "torch.ao.quantization.fx._decomposed"
"""Importing it registers the ops in `torch.ops.quantized_decomposed`."""
SYMBOLIC_SQRT_NAME = "_sym_sqrt"
"""The function of `torch` that an exported program calls for the square root of a size."""
ASSERT_TENSOR_FUNCTION = "torch._assert_async"
"""For generated code: asserts a Boolean tensor, in a way that can be exported."""
ASSERT_SIZE_FUNCTION = "torch._check"
"""For generated code: asserts a condition on sizes, in a way that can be exported."""
ASSERT_SIZE_OP = torch.ops.aten._assert_scalar.default
"""What an exported program calls with a condition on sizes and a message."""
MODULE_TENSOR_DICT_NAMES = ("_buffers", "_parameters")
"""The attributes in which a module keeps its buffers and its parameters by name."""
PACK_FUNCTION = torch._pack_padded_sequence
PACK_OP = torch.ops.aten._pack_padded_sequence.default
UNPACK_OP = torch.ops.aten._pad_packed_sequence.default
"""What `pack_padded_sequence` and `pad_packed_sequence` call."""

_PACKED_WEIGHT_ATTRIBUTES = ("_packed_params", "_packed_weight", "param")


# Pytrees


def get_tree_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def find_tree_tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_tree_leaf(item: Any) -> bool:
    return _pytree.tree_is_leaf(item)


def flatten_tree(tree: Any) -> tuple[list[Any], TreeSpec]:
    return _pytree.tree_flatten(tree)


def flatten_tree_with_paths(tree: Any) -> tuple[list[tuple[TreePath, Any]], TreeSpec]:
    return _pytree.tree_flatten_with_path(tree)


def unflatten_tree(leaves: Sequence[Any], spec: TreeSpec) -> Any:
    return _pytree.tree_unflatten(leaves, spec)


def format_tree_path(path: TreePath) -> str:
    """`path` as Python subscripts, such as "['extras'][0]"."""
    return _pytree.keystr(path)


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def map_tree_with_paths(function: Callable[[TreePath, Any], Any], tree: Any) -> Any:
    return _pytree.tree_map_with_path(function, tree)


def map_tree_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Apply `function` to the leaves that are tensors, and keep the other leaves."""
    return _pytree.tree_map_only(torch.Tensor, function, tree)


# Ops and dispatch


def is_op_overload(item: object) -> bool:
    """Whether `item` is one overload of an op, such as `torch.ops.aten.add.Tensor`."""
    return isinstance(item, torch._ops.OpOverload)


def is_op_packet(item: object) -> bool:
    """Whether `item` is an op with all its overloads, such as `torch.ops.aten.add`."""
    return isinstance(item, torch._ops.OpOverloadPacket)


def get_op_schema(function: object) -> torch.FunctionSchema | None:
    """The schema of an op overload. None for a Python function or a higher-order op."""
    if isinstance(function, torch._ops.OpOverload):
        return function._schema
    return None


def parse_op_schema(text: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(text)


def is_traced_convolution(function: object) -> bool:
    """Whether `function` is the convolution with cuDNN flags that TorchScript tracing emits."""
    return function is torch.ops.aten._convolution.default


def disable_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """In this context, no `TorchDispatchMode` observes an op."""
    return _python_dispatch._disable_current_modes()


@contextlib.contextmanager
def override_shape_inference(op: Any, infer_outputs: Callable[..., Any]) -> Iterator[None]:
    """Let a tracer that keeps the composite `op` whole get its outputs from `infer_outputs`.

    By default it runs the op's decomposition on fake tensors.
    """
    from torch._subclasses import FakeTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    key = torch._C.DispatchKey.CompositeImplicitAutograd
    decompose_op = op.py_kernels[key]

    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0], FakeTensor) and get_proxy_mode() is None:
            return infer_outputs(*args, **kwargs)
        return decompose_op(*args, **kwargs)

    try:
        op.py_kernels[key] = run_kernel
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels[key] = decompose_op
        op._dispatch_cache.clear()


def run_composite_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run PyTorch's own definition of `op` in terms of other ops, even if a table overrides it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def get_custom_op_overload(item: object) -> object:
    """The overload that a `torch.library.custom_op` defines, or else `item` itself."""
    return getattr(item, "_opoverload", item)


def assert_size(condition: Any) -> None:
    """Tell the tracer that `condition` holds for sizes that depend on data."""
    torch._check(condition)


# Tensors


def get_tensor_id(tensor: torch.Tensor) -> int:
    """The address of the C++ tensor, which can outlive its Python object and so its `id`."""
    return tensor._cdata


def get_storage_id(tensor: torch.Tensor) -> int:
    """The address of the C++ storage, which all views of `tensor` share."""
    return tensor.untyped_storage()._cdata


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Mark the storage of `tensor`, if PyTorch has allocated it. Returns whether it has.

    The lazy clone is dropped at once, so removing the mark later copies nothing.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return is_copy_on_write(tensor)


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    """False once any code has taken a writable pointer to the marked storage of `tensor`."""
    return torch._C._is_cow_tensor(tensor)


def delay_cuda_stream(cycle_count: int) -> None:
    """Queue a kernel on the current stream that only waits."""
    torch.cuda._sleep(cycle_count)


def get_view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of, or None if it is no view."""
    return tensor._base


def is_wrapper_subclass(item: object) -> bool:
    """Whether `item` is a tensor subclass that wraps other tensors, as torchao's weights are."""
    return _python_dispatch.is_traceable_wrapper_subclass(item)


def get_inner_tensors(wrapper: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors inside a wrapper subclass, by attribute name."""
    attribute_names, _ = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in attribute_names}


# Quantization


def make_per_tensor_quantized(
    integers: torch.Tensor, scale: float, zero_point: int
) -> torch.Tensor:
    return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)


def make_per_channel_quantized(
    integers: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, axis: int
) -> torch.Tensor:
    return torch._make_per_channel_quantized_tensor(integers, scales, zero_points, axis)


def find_packed_weights(module: torch.nn.Module) -> list[tuple[str, torch.ScriptObject]]:
    """Each set of packed quantized weights in `module`, with the name of the layer that has it."""
    packed_weights = []
    for name, submodule in module.named_modules():
        for attribute in _PACKED_WEIGHT_ATTRIBUTES:
            item = getattr(submodule, attribute, None)
            if isinstance(item, torch.ScriptObject):
                packed_weights.append((name.removesuffix("._packed_params"), item))
    return packed_weights


def get_script_class_name(script_object: torch.ScriptObject) -> str:
    """The qualified name, such as "__torch__.torch.classes.quantized.LinearPackedParamsBase"."""
    return script_object._type().qualified_name()


def get_script_object_state(script_object: torch.ScriptObject) -> tuple[Any, str]:
    """The pytree that pickling `script_object` would store, and the name of its class."""
    return script_object.__getstate__()


def create_script_object(state: Any, class_name: str) -> torch.ScriptObject:
    """The inverse of `get_script_object_state`. Weights are packed for the current engine."""
    script_object = torch.ScriptObject.__new__(torch.ScriptObject)
    script_object.__setstate__((state, class_name))
    return script_object


# torch.compile and TorchScript


def get_eager_module(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether `module` itself or its `forward` is compiled. Its submodules do not count."""
    if hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None):
        return True
    return hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")


def find_torchscript_loader() -> Callable[..., torch.nn.Module] | None:
    """What was `torch.jit.load` before PyTorch 2.16, or None if this release has removed it."""
    try:
        return importlib.import_module("torch.jit._serialization").load
    except ImportError, AttributeError:
        return None


# torch.export


def import_serializer() -> ModuleType:
    """Import the serializer of `torch.export`, which takes seconds the first time."""
    from torch._export.serde import serialize

    return serialize


def serialize_program(program: torch.export.ExportedProgram) -> str:
    """The JSON of `program` as a .pt2 file holds it, with the fields of `schema.Program`."""
    serializer = import_serializer()
    root_calls = [_simplify_call_entry(entry) for entry in program.module_call_graph[:1]]
    module_serializer = serializer.GraphModuleSerializer(program.graph_signature, root_calls)
    module_serializer.serialize_sym_op_inputs = functools.partial(
        _serialize_size_arguments, module_serializer
    )
    fields = {
        "graph_module": module_serializer.serialize(program.graph_module),
        "range_constraints": serializer.serialize_range_constraints(program.range_constraints),
        "guards_code": list(program._guards_code),
    }
    return json.dumps(serializer._dataclass_to_dict(fields), cls=serializer.EnumEncoder)


def _serialize_size_arguments(module_serializer: Any, function: Any, args: Any) -> list[Any]:
    """PyTorch's own method rejects functions that export allows, such as `math.ceil`."""
    serializer = import_serializer()
    if is_op_overload(function) or function in serializer._SYM_OPS:
        return type(module_serializer).serialize_sym_op_inputs(module_serializer, function, args)
    kind = serializer.ArgumentKind.POSITIONAL
    return [
        serializer.NamedArgument("", module_serializer.serialize_input(argument), kind)
        for argument in args
    ]


def _simplify_call_entry(entry: Any) -> Any:
    """`entry` with dicts and tuples in place of classes, which may have no serialized name."""
    signature = copy.copy(entry.signature)
    signature.in_spec = _pytree.tree_structure(_build_builtin_tree(signature.in_spec))
    signature.out_spec = _pytree.tree_structure(_build_builtin_tree(signature.out_spec))
    return type(entry)(entry.fqn, signature)


def _build_builtin_tree(spec: TreeSpec) -> Any:
    """A tree of dicts, lists and tuples with the structure of `spec`, and 0 for each leaf."""
    if spec.is_leaf():
        return 0
    children = [_build_builtin_tree(child) for child in spec.children()]
    keys = spec.context
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # a dataclass lists its fields, and then those that were None
    if is_key_list(keys, len(children)):
        return dict(zip(keys, children, strict=True))
    return children if spec.type is list else tuple(children)


def decide_guards_by_example() -> contextlib.AbstractContextManager[Any]:
    """In this context, export evaluates a data-dependent condition, and asserts it in the graph."""
    config: Any = importlib.import_module("torch._functorch.config")
    return config.patch(fake_tensor_propagate_real_tensors=True)


def find_dim_names(program: torch.export.ExportedProgram) -> dict[str, str]:
    """The name of the `Dim` behind each symbol. A program that was loaded from a file has none."""
    for fx_node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(fx_node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt):
                return _find_symbol_names(size.node.shape_env)
    return {}


def _find_symbol_names(shape_env: Any) -> dict[str, str]:
    names: dict[str, str] = {}
    for symbol, sources in shape_env.var_to_sources.items():
        for source in sources:
            if isinstance(source, torch._dynamo.source.ConstantSource):
                name = source.name  # the root of a derived Dim, as in 2 * Dim("half")
            else:
                name = shape_env.source_name_to_debug_name.get(source.name, "")
            if name.isidentifier():
                names.setdefault(str(symbol), name)
    return names


# torch.onnx


def build_onnx_registry(opset_version: int) -> Any:
    """The exporter's translation of each op. Building it takes more than a second."""
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(opset_version)


def has_onnx_translation(fx_node: torch.fx.Node, registry: Any) -> bool:
    from torch.onnx._internal.exporter import _core, _dispatching

    if _core._is_onnx_op(fx_node.target):
        return True
    translation, _ = _dispatching.dispatch(fx_node, registry)
    return translation is not None


def export_to_onnx(
    program: torch.export.ExportedProgram,
    registry: Any,
    decompose_program: Callable[..., torch.export.ExportedProgram],
) -> Any:
    """`torch.onnx.export(program).model`, without the exporter's optimizer.

    Args:
        program: The program to translate.
        registry: From `build_onnx_registry`.
        decompose_program: Called with `program` and the exporter's table of decompositions, in
            place of `run_decompositions`. A separate pass would trace the whole program again.
    """
    from torch.onnx._internal.exporter import _core

    hooked_program: Any = copy.copy(program)
    hooked_program._range_constraints = {}  # else it traces each recurrent op as a slow loop
    hooked_program.run_decompositions = functools.partial(decompose_program, program)
    opset_version = registry.opset_version
    return _core.export(
        hooked_program,
        registry=registry,
        opset_version=opset_version,
        optimize=False,
        verbose=False,
    ).model
