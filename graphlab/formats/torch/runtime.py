"""Run aten ops through `torch.ops`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
import torch

from graphlab.errors import FailureCause, GraphlabError, RunError
from graphlab.formats.torch import aliasing, ops, private_api, quantized
from graphlab.formats.torch.arguments import create_argument_builder
from graphlab.formats.torch.calls import (
    DEVICE,
    PATH_GUARD_MESSAGE,
    SubgraphReference,
    TorchConstant,
    get_call,
    is_scalar,
    iterate_leaves,
)
from graphlab.formats.torch.control_flow import find_control_flow
from graphlab.formats.torch.device import TorchDeviceRuntime, adapt_host_arguments, use_seed
from graphlab.formats.torch.diagnostics import raise_if_internal_error
from graphlab.formats.torch.dialect import DIALECT
from graphlab.formats.torch.interface import get_interface
from graphlab.formats.torch.precision import find_op_class, use_autocast
from graphlab.formats.torch.quantization_params import get_recorded_qparams
from graphlab.model import Kernel
from graphlab.model.control_flow import ControlFlow
from graphlab.model.graph import (
    get_defined_values,
    get_input_values,
    get_output_values,
    walk_nodes,
)
from graphlab.model.quantization_params import QuantizationParams
from graphlab.model.runtime import derive_seed
from graphlab.model.timers import OpTimer

_SAMPLING_ARGUMENTS = ("train", "training", "dropout_p", "p", "dropout")
"""A seeded op is deterministic if one of these is false or zero."""


class TorchRuntime(TorchDeviceRuntime):
    """Runs each op with PyTorch.

    Args:
        model: The model to run.
        device: As for `TorchDeviceRuntime`.
        tf32: As for `TorchDeviceRuntime`.
        engine: The engine for quantized ops. By default, the one that was set at load time.

    Raises:
        GraphlabError: `device` or `engine` is not available.
    """

    def __init__(
        self,
        model: ir.Model,
        *,
        device: str | torch.device | None = None,
        tf32: bool | None = None,
        engine: str | None = None,
    ) -> None:
        super().__init__(model, device=device, tf32=tf32)
        self._engine = quantized.resolve_engine(engine or model.graph.meta.get("engine"))

    # Tensors

    @functools.cached_property
    def _qparams_by_name(self) -> dict[str | None, QuantizationParams]:
        """By name, because all versions of a tensor that is mutated in place share theirs."""
        qparams_by_name = {}
        for value in get_defined_values(self.ir.graph):
            if qparams := get_recorded_qparams(value):
                qparams_by_name[value.name] = qparams
        return qparams_by_name

    def finalize_weight(self, weight: Any, value: ir.Value) -> Any:
        qparams = self._qparams_by_name.get(value.name)
        return weight if qparams is None else quantized.make_quantized_tensor(weight, qparams)

    def from_numpy(self, data: Any, value: ir.Value) -> Any:
        if is_scalar(value):
            return data.item()
        return self.finalize_weight(super().from_numpy(data, value), value)

    def get_op_epsilon(self, node: ir.Node) -> float:
        if opaque_function := get_call(node).opaque_function:
            return opaque_function.machine_epsilon
        return super().get_op_epsilon(node)

    # In-place ops and state

    @functools.cached_property
    def _mutation_effects(self) -> aliasing.MutationEffects:
        return aliasing.analyze_mutations(self.ir.graph, self._find_schema)

    def get_mutated_values(self, node: ir.Node) -> list[ir.Value]:
        return self._mutation_effects.mutated_values.get(node, [])

    def classify_error(self, error: Exception) -> FailureCause:
        """An assertion op raises RuntimeError with its argument as the message."""
        if PATH_GUARD_MESSAGE in str(error):
            return FailureCause.RECORDED_PATH
        return super().classify_error(error)

    def get_aliased_values(self) -> set[ir.Value]:
        return self._mutation_effects.aliased_values

    def find_state(self) -> list[str]:
        mutated_weights = aliasing.find_mutated_weights(self.ir.graph, self._find_state_schema)
        weight_names = [str(weight.name) for weight in mutated_weights]
        return weight_names + list(get_interface(self.ir).buffer_updates)

    def run_calls(self, calls: Sequence[Mapping[str, Any]]) -> list[Any] | None:
        """Here in-place ops mutate their inputs, which are copies of the weights and the feeds."""
        state_names = self.find_state()
        if not state_names:
            return None
        graph = self.ir.graph
        weights = {}
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            weight = self.finalize_weight(self.load_weight(value.const_value), value)
            weights[name] = weight.clone() if name in state_names else weight
        for feeds in calls:
            tensors = self._run_mutating_call(weights, feeds)
            for buffer_name, tensor_name in get_interface(self.ir).buffer_updates.items():
                weights[buffer_name] = tensors[tensor_name]
        return [np.array(self.to_numpy(tensors[str(value.name)])) for value in graph.outputs]

    def _run_mutating_call(
        self, weights: Mapping[str, Any], feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Run the graph once, and return all its tensors by name."""
        tensors = dict(weights)
        for value in self.ir.graph.inputs:
            name = str(value.name)
            tensors[name] = self.from_numpy(np.array(feeds[name]), value)
        for node in self.ir.graph:
            try:
                inputs = [tensors[str(value.name)] for value in get_input_values(node)]
                outputs = self._create_mutating_kernel(node)(*inputs)
            except Exception as error:  # PyTorch's ops raise errors of many classes
                raise_if_internal_error(error)
                raise GraphlabError(f"Op {node.name!r} fails in a later call: {error}") from None
            for value, output in zip(get_output_values(node), outputs, strict=False):
                tensors[str(value.name)] = output
        return tensors

    # Looking up ops

    def _resolve_function(self, node: ir.Node) -> Callable[..., Any] | None:
        return ops.resolve_function(node, is_trusted=bool(self.ir.graph.meta.get("trusted")))

    def _find_function(self, node: ir.Node) -> Callable[..., Any] | None:
        """The function of `node`, or None if it is control flow or cannot run."""
        try:
            return self._resolve_function(node)
        except GraphlabError:
            return None

    def _find_schema(self, node: ir.Node) -> torch.FunctionSchema | None:
        if opaque_function := get_call(node).opaque_function:
            return opaque_function.create_schema(includes_scratch=True)
        return private_api.get_op_schema(self._find_function(node))

    def _find_state_schema(self, node: ir.Node) -> torch.FunctionSchema | None:
        """A kernel's scratch buffer is mutated too, but carries nothing to the next call."""
        if opaque_function := get_call(node).opaque_function:
            return opaque_function.create_schema(includes_scratch=False)
        return self._find_schema(node)

    def find_control_flow(self, node: ir.Node) -> ControlFlow | None:
        return find_control_flow(node, is_impure=self._is_impure_op)

    def _is_impure_op(self, node: ir.Node) -> bool:
        mutated_indices = aliasing.find_mutated_input_indices(node, self._find_schema(node))
        return bool(mutated_indices) or self._is_sampling_op(node)

    def is_random(self, node: ir.Node) -> bool:
        return any(self._is_sampling_op(inner_node) for inner_node in walk_nodes([node]))

    def _is_sampling_op(self, node: ir.Node) -> bool:
        """This reads PyTorch's tags, which unlike the dialect's traits also cover custom ops."""
        function = self._find_function(node)
        if torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ()):
            return False
        schema = private_api.get_op_schema(function)
        assert schema is not None
        arguments = {parameter.name: parameter.default_value for parameter in schema.arguments}
        arguments.update(get_call(node).arguments)
        return not any(arguments.get(name) == 0 for name in _SAMPLING_ARGUMENTS)

    # Kernels

    def create_kernel(self, node: ir.Node) -> Kernel:
        return self._make_kernel_pure(node, self._create_mutating_kernel(node))

    def create_timed_kernel(self, node: ir.Node, kernel: Kernel, timer: OpTimer) -> Kernel:
        """The copies that keep a kernel pure are no part of the op, and are not timed."""
        return self._make_kernel_pure(node, self._create_mutating_kernel(node, timer))

    def _make_kernel_pure(self, node: ir.Node, kernel: Kernel) -> Kernel:
        if self.is_random(node) or get_call(node).opaque_function:
            kernel = _wrap_in_context(kernel, lambda: use_seed(self.device, derive_seed(node.name)))
        mutated_indices = aliasing.find_mutated_input_indices(node, self._find_schema(node))
        if not mutated_indices:
            return kernel
        input_count = len(node.inputs)

        def run_on_copies(*arguments: Any) -> Sequence[Any]:
            # After the op's inputs come the values that `get_mutated_values` lists.
            copies = aliasing.copy_mutated_storages(arguments, mutated_indices)
            outputs = kernel(*copies[:input_count])
            return [*outputs, *copies[input_count:]]

        return run_on_copies

    def _create_mutating_kernel(self, node: ir.Node, timer: OpTimer | None = None) -> Kernel:
        """A kernel that is impure if its op is. An op that cannot run fails in its kernel."""
        call = get_call(node)
        try:
            autocast_dtype = self._resolve_leaf(node, call.autocast_dtype)
            if call.opaque_function:
                kernel: Kernel = functools.partial(call.opaque_function.run_op, self.device, timer)
            else:
                kernel = self._create_call_kernel(node)
        except GraphlabError as error:
            return functools.partial(_raise_kernel_error, str(error))

        if timer and not call.opaque_function:
            kernel = super().create_timed_kernel(node, kernel, timer)
        kernel = _wrap_in_context(kernel, lambda: use_autocast(self.device, autocast_dtype))
        if self._is_quantized_op(node):
            use_engine = functools.partial(quantized.use_quantized_engine, self._engine)
            return _wrap_in_context(kernel, use_engine)
        if call.opaque_function or find_op_class(node.op_type):
            return _wrap_in_context(kernel, self.configure_precision)
        return kernel

    def _is_quantized_op(self, node: ir.Node) -> bool:
        if DIALECT.get_traits(node).is_quantized:
            return True
        return any(
            value is not None and value.name in self._qparams_by_name
            for value in (*node.inputs, *node.outputs)
        )

    def _create_call_kernel(self, node: ir.Node) -> Kernel:
        """A kernel that builds the op's arguments, calls its function and lists its outputs."""
        function = self._resolve_function(node) or _CONTROL_FLOW_FUNCTIONS[node.op_type]
        if function is torch.ops.aten.view.default:
            # A tensor that the user has set may have strides that `view` rejects.
            function = torch.ops.aten.reshape.default

        call = get_call(node)
        function = adapt_host_arguments(
            function, [name for name, _ in call.positional], self.device
        )
        resolve_leaf = functools.partial(self._resolve_leaf, node)
        positional = [create_argument_builder(tree, resolve_leaf) for _, tree in call.positional]
        keywords = {
            name: create_argument_builder(tree, resolve_leaf) for name, tree in call.keywords
        }
        output_mask = [bool(value.name) for value in node.outputs]
        has_outputs = any(output_mask)

        def run_op(*inputs: Any) -> Sequence[Any]:
            args = [build_argument(inputs) for build_argument in positional]
            kwargs = {name: build_argument(inputs) for name, build_argument in keywords.items()}
            result = function(*args, **kwargs)
            if call.recorded_result is not None:
                _check_recorded_result(call.recorded_result, result)
            if call.returns_list:
                return _select_outputs(result, output_mask)
            return [result] if has_outputs else []

        return run_op

    def _resolve_leaf(self, node: ir.Node, leaf: Any) -> Any:
        """The object that PyTorch takes for a constant or a subgraph among `node`'s arguments."""
        if isinstance(leaf, TorchConstant):
            return self.device if leaf == DEVICE else ops.resolve_torch_constant(leaf.name)
        if isinstance(leaf, SubgraphReference):
            return self._create_subgraph_kernel(node.attributes[leaf.name].value)
        return leaf

    def _create_subgraph_kernel(self, graph: ir.Graph) -> Kernel:
        kernels = {node: self._create_mutating_kernel(node) for node in graph}
        has_mutations = any(
            aliasing.find_mutated_input_indices(node, self._find_schema(node)) for node in graph
        )

        def run_subgraph(*operands: Any) -> list[Any]:
            inputs = _copy_tensors(operands) if has_mutations else operands
            values = dict(zip(graph.inputs, inputs, strict=True))
            for node, kernel in kernels.items():
                outputs = kernel(*(values[value] for value in node.inputs if value is not None))
                values.update(zip(get_output_values(node), outputs, strict=True))
            return [
                values[result] if isinstance(result, ir.Value) else result
                for result in graph.meta["results"]
            ]

        return run_subgraph


def _copy_tensors(operands: Sequence[Any]) -> list[Any]:
    tensor_indices = [index for index, operand in enumerate(operands) if torch.is_tensor(operand)]
    return aliasing.copy_mutated_storages(operands, tensor_indices)


def _wrap_in_context(
    kernel: Kernel, create_context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Kernel:
    def run_in_context(*inputs: Any) -> Sequence[Any]:
        with create_context():
            return kernel(*inputs)

    return run_in_context


def _raise_kernel_error(message: str, *inputs: Any) -> NoReturn:
    raise GraphlabError(message)


def _select_outputs(result: Any, output_mask: list[bool]) -> list[Any]:
    """The leaves of `result` for which `output_mask` is true."""
    leaves = list(iterate_leaves(result))
    if len(leaves) != len(output_mask):
        raise ValueError(
            f"It gave {len(leaves)} results, where the graph expects {len(output_mask)}"
        )
    return [leaf for leaf, is_output in zip(leaves, output_mask, strict=True) if is_output]


def _check_recorded_result(expected: Any, result: Any) -> None:
    """Raise RunError if `result` differs from the one that Python may have branched on."""
    actual = result
    if isinstance(expected, list):
        actual = [list(tensor.shape) for tensor in iterate_leaves(result)]
    # The reprs are compared so that NaN equals NaN.
    if actual != expected and repr(actual) != repr(expected):
        raise RunError(
            f"It gives {actual}, but gave {expected} when the path through the Python code was "
            "recorded, so these inputs may take another path. Load the module again with them.",
            FailureCause.RECORDED_PATH,
        )


def _run_cond(
    predicate: Any, true_branch: Kernel, false_branch: Kernel, operands: list[Any]
) -> Sequence[Any]:
    branch = true_branch if predicate else false_branch
    return branch(*operands)


def _run_while_loop(
    condition: Kernel, body: Kernel, carried_inputs: Sequence[Any], additional_inputs: list[Any]
) -> Sequence[Any]:
    while condition(*carried_inputs, *additional_inputs)[0]:
        carried_inputs = body(*carried_inputs, *additional_inputs)
    return carried_inputs


_CONTROL_FLOW_FUNCTIONS: dict[str, Kernel] = {"cond": _run_cond, "while_loop": _run_while_loop}
