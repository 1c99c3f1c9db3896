"""Read modules and exported programs that are already in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import onnx_ir as ir
import torch

from graphlab.errors import FailureCause, GraphlabError, RunError, format_names
from graphlab.formats.torch import (
    packed_sequences,
    private_api,
    quantized,
    torchscript,
)
from graphlab.formats.torch.calls import (
    PATH_GUARD_MESSAGE,
    find_opaque_nodes,
    get_call,
)
from graphlab.formats.torch.data_dependent_sizes import keep_sizes_symbolic
from graphlab.formats.torch.device import (
    SETTINGS_KEY,
    DeviceSettings,
    find_tensor_device,
    preserve_generators,
)
from graphlab.formats.torch.diagnostics import raise_if_internal_error, summarize_error
from graphlab.formats.torch.live_modules import (
    copy_module,
    find_call_device,
    get_parameter_names,
    prepare_traced_call,
)
from graphlab.formats.torch.live_programs import read_program
from graphlab.formats.torch.module_names import apply_interface_names
from graphlab.formats.torch.module_state import mark_opaque_module
from graphlab.formats.torch.object_graphs import find_pinned_objects
from graphlab.formats.torch.precision import read_autocast_dtype
from graphlab.formats.torch.raw_access import BUILTIN_NAMESPACES
from graphlab.formats.torch.recorder import UntraceableModuleError, record_module
from graphlab.formats.torch.recurrent import keep_sequence_lengths_dynamic
from graphlab.formats.torch.signatures import hide_unresolved_annotations
from graphlab.formats.torch.state_dicts import load_weights
from graphlab.formats.torch.tracing import TRACING_LOCK, guard_tracing
from graphlab.formats.torch.uninitialized_memory import is_allocating_op
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.graph import get_input_values, get_output_values, is_unused
from graphlab.system.interrupts import defer_interrupts
from graphlab.system.source_files import SourceFile


class _ModuleCall(NamedTuple):
    """A private copy of a module, and the arguments on which it is traced."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def device(self) -> torch.device:
        return find_call_device(self.module, (self.args, self.kwargs))


type _ModuleFactory = Callable[[], torch.nn.Module]
"""Each call gives a new copy, since a recording runs code that may mutate the module."""


def read_object(
    source: torch.nn.Module | torch.export.ExportedProgram, request: LoadRequest
) -> Model:
    """The weights are copied, so that training the module later does not change the model."""
    _import_tracers()
    if isinstance(source, torch.export.ExportedProgram):
        request.reject_weights("An ExportedProgram")
        request.reject_dynamic_shapes("An ExportedProgram")
        model = read_program(source, "ExportedProgram", copy_weights=True)
        device = find_tensor_device(private_api.find_tree_tensors(source.state_dict))
        model.graph.meta[SETTINGS_KEY] = DeviceSettings.from_device(device)
        return model
    with TRACING_LOCK:
        module = private_api.get_eager_module(source)
        name = getattr(module, "original_name", type(module).__name__)
        model = _read_module(lambda: copy_module(module), name, request)
    if find_opaque_nodes(model.graph):
        mark_opaque_module(module)
    return apply_interface_names(model)


def read_torchscript(source: SourceFile, request: LoadRequest) -> Model:
    _import_tracers()
    with TRACING_LOCK:
        return _read_module(lambda: torchscript.load_script_module(source), source.name, request)


def _import_tracers() -> None:
    """Import `torch.export` before any tracing mode is active."""
    with defer_interrupts():  # after an interrupt, this import cannot be repeated
        private_api.import_serializer()


def _read_module(create_module: _ModuleFactory, name: str, request: LoadRequest) -> Model:
    def prepare_call() -> _ModuleCall:
        module = create_module()
        if request.inputs is None:
            raise GraphlabError(
                f"{name} has no graph until it runs. Give example inputs: gl.load(module, inputs)."
            )
        if (weights_path := request.weights_path) is not None:
            load_weights(module, name, weights_path, request.trusted)
        return _ModuleCall(module, *prepare_traced_call(module, request.inputs))

    call = prepare_call()
    settings = DeviceSettings.from_device(call.device)
    model = _trace_call(call, prepare_call, name, request)
    model.graph.meta[SETTINGS_KEY] = settings
    return model


def _trace_call(
    call: _ModuleCall, prepare_call: Callable[[], _ModuleCall], name: str, request: LoadRequest
) -> Model:
    """Export `call`, or if that is impossible record its ops."""
    opaque_names = {path for path, item in call.module.named_modules() if find_pinned_objects(item)}
    exported_model = None
    has_export_failed = False
    if torchscript.is_script_module(call.module):
        recording_reason = "TorchScript"
    elif quantized.is_quantized_module(call.module):
        recording_reason = "Quantised"
    elif request.prefers_recording:
        recording_reason = "One decode step"
    elif opaque_names:
        recording_reason = "It holds the address of a tensor"
    else:
        try:
            exported_model = _export_call(call, name, request.dynamic_shapes)
            recording_reason = "An op is a kernel that export does not describe"
        except Exception as error:  # the module's own code, and so the tracer, can raise anything
            raise_if_internal_error(error)
            has_export_failed = True
            recording_reason = f"torch.export failed ({summarize_error(error)})"
    if exported_model is not None:
        if not any(map(_may_hide_writes, exported_model.graph)):
            return exported_model
        call = prepare_call()  # `exported_model` shares the weights of the first copy
    elif request.dynamic_shapes is not None:
        _raise_dynamic_shapes_error(name, recording_reason)

    ir_model = _record_call(call, prepare_call, name, opaque_names)
    if opaque_nodes := find_opaque_nodes(ir_model.graph):
        recording_reason = _describe_opaque_ops(opaque_nodes)
        if request.dynamic_shapes is not None:
            _raise_dynamic_shapes_error(name, recording_reason)
    elif exported_model is not None:
        return exported_model
    elif has_export_failed and _branches_only_on_sizes(ir_model.graph):
        if model := _export_example_path(call, name):
            return model
    note = (
        f"{recording_reason}: this graph is the path that these inputs took, "
        "recorded in eager mode."
    )
    return Model(ir_model, FORMATS.load("torch"), name, notes=(note,))


def _raise_dynamic_shapes_error(name: str, recording_reason: str) -> NoReturn:
    raise GraphlabError(
        f"{name} cannot be loaded with dynamic_shapes=. {recording_reason}: its graph can only "
        "be recorded in eager mode, with static shapes. "
        "Correct dynamic_shapes=, or leave it out."
    )


def _describe_opaque_ops(opaque_nodes: list[ir.Node]) -> str:
    class_names = format_names(dict.fromkeys(node.op_type for node in opaque_nodes))
    return f"PyTorch cannot trace {class_names}, so each call is one opaque op"


def _may_hide_writes(node: ir.Node) -> bool:
    """Whether `node` is a bare Triton kernel, or an extension's op that may fill an argument.

    An unused allocation is left by a kernel that failed in export, before the module's fallback.
    """
    if is_allocating_op(node.op_type):
        return all(map(is_unused, node.outputs))
    if node.domain == "higher_order":
        return node.op_type.startswith("triton_kernel")
    if node.domain in BUILTIN_NAMESPACES:
        return False
    producers = filter(None, (value.producer() for value in get_input_values(node)))
    return not get_output_values(node) or any(is_allocating_op(op.op_type) for op in producers)


def _export_call(call: _ModuleCall, name: str, dynamic_shapes: Any) -> Model:
    program = _export_module(*call, dynamic_shapes)
    return read_program(program, name, False, read_autocast_dtype(call.device))


def _export_module(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    hide_unresolved_annotations(module)
    with (
        guard_tracing(),
        torch.random.fork_rng([]),
        keep_sequence_lengths_dynamic(),
        packed_sequences.trace_with_placeholders(module),
    ):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    packed_sequences.replace_placeholders(program)
    return program


def _branches_only_on_sizes(recorded_graph: ir.Graph) -> bool:
    """Whether some shapes depend on data, as after NMS, while Python reads no tensor's value."""
    results = [get_call(node).recorded_result for node in recorded_graph]
    return {type(result) for result in results if result is not None} == {list}


def _export_example_path(call: _ModuleCall, name: str) -> Model | None:
    """Export with the example deciding each condition, such as whether any box is left.

    The graph asserts only those conditions, whereas a recorded one fixes every size.
    """
    try:
        with private_api.decide_guards_by_example(), keep_sizes_symbolic(call.module):
            program = _export_module(*call, dynamic_shapes=None)
        assertion_op = private_api.ASSERT_SIZE_OP
        for fx_node in program.graph.find_nodes(op="call_function", target=assertion_op):
            fx_node.update_arg(1, f"{fx_node.args[1]}: {PATH_GUARD_MESSAGE}")
        model = read_program(program, name, False, read_autocast_dtype(call.device))
    except Exception as error:  # the module's own code, and so the tracer, can raise anything
        raise_if_internal_error(error)
        return None
    note = (
        "The module branches on sizes that depend on data: "
        "this graph is the path that these inputs took."
    )
    return Model(model.ir, model.format, name, notes=(note,))


def _record_call(
    call: _ModuleCall, prepare_call: Callable[[], _ModuleCall], name: str, opaque_names: set[str]
) -> ir.Model:
    """Record `call` again until each submodule that cannot be traced is an opaque op."""
    while True:
        try:
            return _record_eager_call(call, name, opaque_names)
        except UntraceableModuleError as error:
            if error.module_names <= opaque_names:
                raise GraphlabError(
                    f"{name} has a hook that reaches a tensor's memory through a pointer. "
                    "Move that code into the forward of a submodule."
                ) from None
            opaque_names = opaque_names | error.module_names
        call = prepare_call()


def _record_eager_call(call: _ModuleCall, name: str, opaque_names: set[str]) -> ir.Model:
    parameter_names = get_parameter_names(call.module)
    try:
        with guard_tracing(), preserve_generators(call.device):
            return record_module(*call, parameter_names, opaque_names)
    except UntraceableModuleError:
        raise
    except GraphlabError as error:
        raise GraphlabError(f"{name}: {error}") from None
    except Exception as error:  # the module's own code can raise anything
        raise_if_internal_error(error)
        raise RunError(
            f"{name} fails on these inputs: {summarize_error(error)}. "
            "Check their names, shapes and types.",
            FailureCause.INPUTS,
        ) from error
