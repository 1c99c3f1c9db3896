"""Run one call of an untraceable submodule, and capture it as the function of an opaque op."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.utils.weak import WeakIdKeyDictionary

from graphlab.formats.torch import opaque_probes, private_api, tensors
from graphlab.formats.torch.calls import OPAQUE_NAMESPACE, OpTarget, make_node
from graphlab.formats.torch.device import find_tensor_device
from graphlab.formats.torch.module_state import has_equal_elements
from graphlab.formats.torch.opaque_call import Invocation, OpaqueCall, summarize_result
from graphlab.formats.torch.precision import read_autocast_dtype
from graphlab.formats.torch.uninitialized_memory import PoisonMode
from graphlab.model import scopes
from graphlab.model.types import MACHINE_EPSILONS


class CapturedCall(NamedTuple):
    result: Any
    outputs: list[torch.Tensor]
    inner_tensors: list[torch.Tensor]
    """Those that ops inside have created, and that outlive the call."""
    outer_tensors: list[torch.Tensor]
    """Those that the call can read, although they are not among its inputs."""


class _OpObserver(PoisonMode):
    """Collects the tensors and the dtypes of the PyTorch ops that an opaque op runs."""

    def __init__(self) -> None:
        super().__init__()
        self.read_tensors = WeakIdKeyDictionary()
        self.created_tensors = WeakIdKeyDictionary()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in private_api.find_tree_tensors((args, kwargs)):
            self.read_tensors[tensor] = None
        result = super().__torch_dispatch__(function, types, args, kwargs)
        for tensor in private_api.find_tree_tensors(result):
            self.dtypes.add(tensor.dtype)
            self.created_tensors[tensor] = None
        return result


def capture_call(
    invocation: Invocation, call: OpaqueCall, inputs: Sequence[torch.Tensor]
) -> CapturedCall:
    """Run `invocation`, and complete `call`, which was made from it and takes `inputs`."""
    original_inputs = [tensor.detach().clone() for tensor in inputs]
    with _OpObserver() as observer:
        result = invocation.call_forward()
    outputs = invocation.list_outputs(result, inputs)

    call.result_summary = summarize_result(result, outputs)
    call.mutated_indices = list(_find_mutated_indices(call, inputs, original_inputs, outputs))
    call.scratch_indices = opaque_probes.find_scratch_indices(call, original_inputs)
    dtype_names = map(tensors.get_element_type_name, observer.dtypes)
    dtype_epsilon = max((MACHINE_EPSILONS.get(name, 0.0) for name in dtype_names), default=0.0)
    call.machine_epsilon = dtype_epsilon or opaque_probes.measure_machine_epsilon(
        call, original_inputs
    )

    input_ids = set(map(id, inputs))
    reachable_tensors = [*observer.read_tensors, *filter(torch.is_tensor, call.shared_objects)]
    outer_tensors = [tensor for tensor in reachable_tensors if id(tensor) not in input_ids]
    return CapturedCall(result, outputs, list(observer.created_tensors), outer_tensors)


def _find_mutated_indices(
    call: OpaqueCall,
    inputs: Sequence[torch.Tensor],
    original_inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> Iterator[int]:
    """An argument that is returned counts too: an in-place kernel may not change these values."""
    output_ids = set(map(id, outputs))
    for index, (tensor, original) in enumerate(zip(inputs, original_inputs, strict=True)):
        is_returned = call.slots[index].is_argument and id(tensor) in output_ids
        if is_returned or not has_equal_elements(tensor, original):
            yield index


def make_opaque_node(
    name: str,
    module: torch.nn.Module,
    call: OpaqueCall,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    scope: str,
) -> ir.Node:
    """The node of `call`, whose op type is the class of `module`."""
    node = make_node(
        name,
        OpTarget(OPAQUE_NAMESPACE, type(module).__name__, ""),
        [(f"input_{index}", value) for index, value in enumerate(inputs)],
        [],
        outputs,
        scope=scope,
        stack_trace=_format_definition(module.forward),
        autocast_dtype=read_autocast_dtype(find_tensor_device(call.slots)),
        returns_list=True,
        opaque_function=call,
    )
    # These are only displayed. They are no arguments, so no rewrite can change them.
    for attribute_name, setting in vars(module).items():
        is_public = not attribute_name.startswith("_") and attribute_name != "training"
        if is_public and isinstance(setting, int | float | str):
            node.attributes.add(ir.Attr(attribute_name, ir.AttributeType.UNDEFINED, setting))
    return node


def _format_definition(forward: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return "" if code is None else scopes.format_frame(code.co_filename, code.co_firstlineno)
