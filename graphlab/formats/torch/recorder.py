"""Record the ops that a module runs in eager mode, for TorchScript and wherever export fails.

An op whose result Python may branch on records that result. A run on other inputs then either
takes the same path or raises an error.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.utils.weak import WeakIdKeyDictionary

from graphlab.errors import GraphlabError
from graphlab.formats.torch import private_api, quantized, tensors, torchscript
from graphlab.formats.torch.calls import (
    DEVICE,
    Argument,
    OpTarget,
    PackedWeights,
    TorchConstant,
    get_call,
    iterate_leaves,
    make_node,
    map_arguments,
    select_values,
)
from graphlab.formats.torch.device_array import store_tensor
from graphlab.formats.torch.diagnostics import raise_if_internal_error
from graphlab.formats.torch.forward_interception import ForwardInterceptor
from graphlab.formats.torch.interface import Interface
from graphlab.formats.torch.module_state import is_constant_weight
from graphlab.formats.torch.nesting import is_dataclass_like, name_positional_arguments
from graphlab.formats.torch.opaque_call import Invocation, OpaqueCall
from graphlab.formats.torch.opaque_capture import capture_call, make_opaque_node
from graphlab.formats.torch.private_api import get_tensor_id
from graphlab.formats.torch.program import IR_VERSION, alias_repeated_results
from graphlab.formats.torch.quantization_params import set_recorded_qparams
from graphlab.formats.torch.raw_access import ROOT_NAME, HostReadMode, RawAccessDetector
from graphlab.model import scopes
from graphlab.model.dialect import normalize_op_type
from graphlab.model.graph import UniqueNameGenerator
from graphlab.model.types import ELEMENT_TYPES

_aten = torch.ops.aten

_UNTAGGED_DYNAMIC_SHAPE_OPS = {
    _aten.where.default,
    _aten.nonzero_numpy.default,
    _aten.argwhere.default,
}
"""Their output shapes depend on data, although they lack the tag `dynamic_output_shape`."""
_CONVOLUTION_ARGUMENT_COUNT = 9
"""A traced convolution has the arguments of `aten.convolution`, and then flags for cuDNN."""


class UntraceableModuleError(Exception):
    """The recording lacks what some submodules compute, so they must become opaque ops."""

    def __init__(self, module_names: set[str]) -> None:
        super().__init__(module_names)
        self.module_names = module_names


def record_module(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameter_names: list[str],
    opaque_names: Collection[str],
) -> ir.Model:
    """Call `module` once, and return the graph of the ops that ran.

    Each call of a submodule in `opaque_names` becomes one op.

    Raises:
        UntraceableModuleError: More submodules must be in `opaque_names`.
    """
    recorder = _OpRecorder(module)
    inputs: list[ir.Value] = []

    def define_input(path: private_api.TreePath, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        name = "_".join(str(key).strip("[]'.") for key in path)
        value = recorder.define_value(leaf, recorder.tensor_names.generate_name(name))
        inputs.append(value)
        return value

    named_arguments = name_positional_arguments(parameter_names, args) | kwargs
    arguments = _to_builtin_tree(private_api.map_tree_with_paths(define_input, named_arguments))

    returned = _call_module(module, args, kwargs, recorder, opaque_names)
    leaves, result_spec = private_api.flatten_tree(_to_builtin_tree(returned))
    results = [
        recorder.resolve_value(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves
    ]
    if recorder.detector.module_names:
        raise UntraceableModuleError(recorder.detector.module_names)
    nodes = recorder.nodes
    results = alias_repeated_results(results, nodes, recorder.op_names, recorder.tensor_names)
    graph = ir.Graph(
        inputs, select_values(results), nodes=nodes, initializers=recorder.weights, name="main"
    )
    graph.meta["interface"] = Interface(
        arguments,
        keyword_only=set(kwargs),
        results=private_api.unflatten_tree(results, result_spec),
        parameter_names={name for name, _ in module.named_parameters()},
    )
    graph.meta["trusted"] = True
    if recorder.is_quantized:
        graph.meta["engine"] = quantized.resolve_engine()
    return ir.Model(graph, ir_version=IR_VERSION)


def _call_module(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recorder: _OpRecorder,
    opaque_names: Collection[str],
) -> Any:
    detector = recorder.detector
    interceptor = ForwardInterceptor(module, detector, opaque_names, recorder.record_opaque_call)
    try:
        # In inference mode, autograd does not decompose ops such as linear and conv2d.
        with (
            torch.inference_mode(),
            torchscript.disable_optimizations(),
            detector.observe_call((args, kwargs)),
            interceptor.intercept_calls(),
            HostReadMode(detector),
            recorder,
        ):
            return module(*args, **kwargs)
    except Exception as error:  # the module's own code can raise anything
        raise_if_internal_error(error)
        # The recorder may be the cause. If it is not, the opaque op fails in the same way.
        failing_names = interceptor.find_failing_modules(error)
        if isinstance(error, GraphlabError):  # one op for the whole model would hide its message
            failing_names.discard(ROOT_NAME)
        if not failing_names:
            raise
        raise UntraceableModuleError(failing_names | detector.module_names) from None


def _to_builtin_tree(tree: Any) -> Any:
    """`tree` with only dicts, lists and tuples. Any other object, such as a cache, becomes None."""
    if isinstance(tree, Mapping):
        return {key: _to_builtin_tree(item) for key, item in tree.items()}
    if is_dataclass_like(tree):
        return _to_builtin_tree(vars(tree))
    if isinstance(tree, list):
        return [_to_builtin_tree(item) for item in tree]
    if isinstance(tree, tuple):
        return tuple(_to_builtin_tree(item) for item in tree)
    return tree if isinstance(tree, torch.Tensor | ir.Value | int | float | str) else None


def _iterate_inner_tensors(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """`tensor` itself, or the tensors inside it if it is a subclass such as torchao's."""
    if not private_api.is_wrapper_subclass(tensor):
        yield name, tensor
        return
    for attribute, inner_tensor in private_api.get_inner_tensors(tensor).items():
        yield from _iterate_inner_tensors(f"{name}.{attribute}", inner_tensor)


class _OpRecorder(private_api.TorchDispatchMode):
    """Appends a node to `nodes` for each op that PyTorch dispatches."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        named_weights: list[tuple[str, torch.Tensor]] = []
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            named_weights += _iterate_inner_tensors(name, tensor)

        self.nodes: list[ir.Node] = []
        self.weights: list[ir.Value] = []
        self.op_names = UniqueNameGenerator()
        self.tensor_names = UniqueNameGenerator(name for name, _ in named_weights)
        self.is_quantized = False
        self.detector = RawAccessDetector(module)

        self._weight_names = {get_tensor_id(tensor): name for name, tensor in named_weights}
        self._module_names = {id(submodule): name for name, submodule in module.named_modules()}
        self._packed_layer_names = {
            hash(script_object): name
            for name, script_object in private_api.find_packed_weights(module)
        }
        self._inner_tensor_owners = WeakIdKeyDictionary()
        """For each tensor that was created inside an opaque op, the module that called that op."""
        # These two also hold each object, so that no other object can reuse its address.
        self._values: dict[int, tuple[ir.Value, torch.Tensor]] = {}
        self._packed_weights: dict[int, tuple[PackedWeights, torch.ScriptObject]] = {}

    def define_value(self, tensor: torch.Tensor, name: str) -> ir.Value:
        """Create the value that represents `tensor` from now on. `name` must be unique."""
        type_name = tensors.get_element_type_name(tensor.dtype)
        if type_name not in ELEMENT_TYPES:
            raise GraphlabError(
                f"It uses tensors of type {type_name}, which are not supported. "
                "Pass the float model."
            )
        value_type = ir.TensorType(ELEMENT_TYPES[type_name])
        value = ir.Value(name=name, type=value_type, shape=ir.Shape(tensor.shape))
        if tensor.is_quantized:
            set_recorded_qparams(value, quantized.get_qparams(tensor))
            self.is_quantized = True
        self._values[get_tensor_id(tensor)] = (value, tensor)
        return value

    def resolve_value(self, tensor: torch.Tensor, default_name: str = "constant") -> ir.Value:
        """The value of `tensor`. One that is no input and has no producer becomes a weight."""
        tensor_id = get_tensor_id(tensor)
        if tensor_id in self._values:
            value, _ = self._values[tensor_id]
            return value
        if tensor in self._inner_tensor_owners:  # it is no constant, and no output of that op
            self.detector.module_names.add(self._inner_tensor_owners[tensor])
        name = self._weight_names.get(tensor_id) or self.tensor_names.generate_name(default_name)
        weight = self.define_value(tensor, name)
        if not is_constant_weight(tensor):  # sharing halves the memory for a large model
            tensor = tensor.detach().clone()
        weight.const_value = store_tensor(tensor.detach(), name)
        self.weights.append(weight)
        return weight

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(private_api.is_wrapper_subclass, iterate_leaves([*args, *kwargs.values()]))):
            # The subclass then dispatches ops on its inner tensors, and those are recorded.
            return NotImplemented
        if function.namespace == "profiler" or self._is_reading_qparam(function, args):
            return function(*args, **kwargs)
        if private_api.is_traced_convolution(function):
            function = _aten.convolution.default
            args = args[:_CONVOLUTION_ARGUMENT_COUNT]

        # The arguments are converted first, since the op may mutate a weight.
        named_args = zip(_get_parameter_names(function), args, strict=False)
        positional = map_arguments(self._convert_leaf, named_args)
        keywords = map_arguments(self._convert_leaf, kwargs.items())
        result = self.detector.call_op(function, args, kwargs)
        recorded_result = _summarize_result(function, args, result)
        self._append_node(function, positional, keywords, result, recorded_result)
        return result

    def record_opaque_call(self, module_name: str, invocation: Invocation) -> Any:
        """Run `invocation`, append one node for it, and return its result."""
        with self.detector.suspend_detection():
            call, inputs = OpaqueCall.from_invocation(invocation)
            self.detector.release_tensors(inputs)
            input_values = [self.resolve_value(tensor) for tensor in inputs]
            captured = capture_call(invocation, call, inputs)
        self.detector.watch_tensors([*inputs, *captured.outputs])
        if any(map(self._is_activation, captured.outer_tensors)):
            self.detector.report_access()  # the caller passes it on by other means than an argument
        enclosing_names = self.detector.running_module_names
        for tensor in captured.inner_tensors:
            self._inner_tensor_owners[tensor] = enclosing_names[-1]

        name = self.op_names.generate_name(normalize_op_type(type(invocation.module).__name__))
        outputs = [
            self.define_value(tensor, self.tensor_names.generate_name(name))
            for tensor in captured.outputs
        ]
        scope = scopes.from_module_stack((*enclosing_names, module_name))
        node = make_opaque_node(name, invocation.module, call, input_values, outputs, scope)
        self.nodes.append(node)
        return captured.result

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        value, _ = self._values.get(get_tensor_id(tensor), (None, None))
        return value is not None and value.const_value is None

    def _is_reading_qparam(self, function: Any, args: Any) -> bool:
        """Whether a quantized module reads a scale or a zero point from one of its buffers."""
        if not self.is_quantized or function is not _aten.item.default:
            return False
        return get_tensor_id(args[0]) in self._weight_names

    def _append_node(
        self,
        function: Any,
        positional: list[Argument],
        keywords: list[Argument],
        result: Any,
        recorded_result: Any,
    ) -> None:
        op_type, _, overload = function.__name__.partition(".")
        name = self.op_names.generate_name(op_type.lstrip("_"))
        outputs = []
        for leaf in iterate_leaves(result):
            if isinstance(leaf, torch.Tensor):
                outputs.append(self.define_value(leaf, self.tensor_names.generate_name(name)))
            else:
                outputs.append(ir.Value(name=""))

        module_names, stack_trace = self._inspect_forward_frames()
        if module_names:
            scope = scopes.from_module_stack(module_names)
        else:
            scope = _infer_scope_from_inputs(positional)
        node = make_node(
            name,
            OpTarget(function.namespace, op_type, overload),
            positional,
            keywords,
            outputs,
            scope=scope,
            stack_trace=stack_trace,
            returns_list=isinstance(result, list | tuple),
            recorded_result=recorded_result,
        )
        self.nodes.append(node)

    def _convert_leaf(self, leaf: Any) -> Any:
        """A leaf of an op's argument, in the form that `make_node` takes."""
        if isinstance(leaf, torch.Tensor):
            return self.resolve_value(leaf)
        if isinstance(leaf, torch.ScriptObject):
            return self._resolve_packed_weights(leaf)
        if isinstance(leaf, torch.dtype | torch.layout | torch.memory_format):
            return TorchConstant(str(leaf).removeprefix("torch."))
        if isinstance(leaf, torch.device):
            return DEVICE
        if leaf is None or isinstance(leaf, int | float | complex | str):
            return leaf
        return TorchConstant(f"<{type(leaf).__name__}>")

    def _resolve_packed_weights(self, script_object: torch.ScriptObject) -> PackedWeights:
        object_id = hash(script_object)  # the address of the C++ object
        if object_id in self._packed_weights:
            packed_weights, _ = self._packed_weights[object_id]
            return packed_weights
        layer_name = self._packed_layer_names.get(object_id)

        def define_weight(tensor: torch.Tensor, role: str) -> ir.Value:
            return self.resolve_value(tensor, f"{layer_name}.{role}" if layer_name else role)

        self.is_quantized = True
        packed_weights = quantized.unpack_weights(script_object, define_weight)
        self._packed_weights[object_id] = (packed_weights, script_object)
        return packed_weights

    def _inspect_forward_frames(self) -> tuple[tuple[str, ...], str]:
        """The modules whose `forward` is running, outermost first, and their stack trace."""
        module_names: list[str] = []
        trace_entries: list[str] = []
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not record_module.__code__:
            if frame.f_code.co_name == "forward":
                module_name = self._module_names.get(id(frame.f_locals.get("self")))
                if module_name is not None:
                    module_names.append(module_name)
                    file_name = frame.f_code.co_filename
                    trace_entries.append(scopes.format_frame(file_name, frame.f_lineno))
            frame = frame.f_back
        return tuple(reversed(module_names)), "\n".join(reversed(trace_entries))


def _get_parameter_names(function: Any) -> list[str]:
    schema = private_api.get_op_schema(function)
    assert schema is not None, "the recorder does not accept higher-order ops"
    return [parameter.name for parameter in schema.arguments]


def _infer_scope_from_inputs(positional: list[Argument]) -> str:
    """TorchScript has no Python frames, so an op gets the scope of its weight or of its inputs."""
    inputs = select_values(iterate_leaves([tree for _, tree in positional]))
    for value in inputs:
        if value.const_value is not None and "." in str(value.name):
            return scopes.from_dotted_name(str(value.name).rpartition(".")[0])

    producers = filter(None, (value.producer() for value in inputs))
    producer_scopes = [get_call(producer).scope for producer in producers]
    if producer_scopes:
        # An op without weights is a sibling of the layer before it, and not a part of it.
        producer_scopes[0] = producer_scopes[0].rpartition("/")[0]
    return scopes.find_common_scope(producer_scopes)


def _summarize_result(function: Any, args: Any, result: Any) -> Any:
    """The part of `result` that Python code may branch on, for `Call.recorded_result`."""
    if _has_data_dependent_shape(function, args):
        return [list(tensor.shape) for tensor in iterate_leaves(result)]
    return result if isinstance(result, int | float | complex) else None


def _has_data_dependent_shape(function: Any, args: Any) -> bool:
    if function is _aten.index.Tensor:
        _, indices = args
        return any(index is not None and index.dtype == torch.bool for index in indices)
    if function in _UNTAGGED_DYNAMIC_SHAPE_OPS:
        return True
    return torch.Tag.dynamic_output_shape in function.tags
