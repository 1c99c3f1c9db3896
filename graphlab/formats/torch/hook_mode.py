"""Apply an `OpHook` to every aten op that a live module runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from graphlab.formats.torch import private_api
from graphlab.formats.torch.device_array import to_array, to_tensor
from graphlab.formats.torch.dialect import DIALECT, FLOAT_CAST_TRAITS
from graphlab.formats.torch.module_state import is_dense_tensor
from graphlab.formats.torch.uninitialized_memory import is_allocating_op
from graphlab.model.op_hooks import OpHook
from graphlab.model.traits import OpTraits

_FLOAT_DTYPES = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
)
_INDEX_DTYPES = (torch.int32, torch.int64)


class HookMode(private_api.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, hook: OpHook, inputs: Iterable[Any]) -> None:
        """`inputs` has the leaves of the module's arguments."""
        super().__init__()
        self._hook = hook
        self._data_tensors = WeakIdKeyDictionary()
        """The set of tensors that are computed from the values of `inputs`."""
        for item in inputs:
            if isinstance(item, torch.Tensor):
                self._data_tensors[item] = None

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        op_type, _, _ = function.__name__.partition(".")  # the rest names the overload
        traits = DIALECT.get_traits_by_op_type(op_type)
        if traits.function == "cast" and kwargs.get("dtype") in _FLOAT_DTYPES:
            traits = FLOAT_CAST_TRAITS
        input_tensors = private_api.find_tree_tensors((args, kwargs))
        is_data = any(tensor in self._data_tensors for tensor in input_tensors)
        is_data = is_data or is_allocating_op(op_type)  # a kernel may fill it through a pointer
        schema = private_api.get_op_schema(function)
        is_view = getattr(function, "is_view", False)
        # An in-place op or a view must get the original tensor, whose memory it shares.
        if schema is not None and not schema.is_mutable and not is_view:
            args = self._transform_inputs(traits, args)
        result = function(*args, **kwargs)
        input_arrays = []
        if input_tensors and _is_dense_float(input_tensors[0]):
            input_arrays.append(to_array(input_tensors[0]))
        for output in private_api.find_tree_tensors(result):
            if is_data:
                self._mark_as_data(output)
            if not is_view and _is_dense_float(output):
                self._transform_output(traits, input_arrays, output, is_data)
        return result

    def _mark_as_data(self, tensor: torch.Tensor) -> None:
        self._data_tensors[tensor] = None
        base = private_api.get_view_base(tensor)
        if base is not None:  # a write to a view changes its base
            self._data_tensors[base] = None

    def _transform_inputs(self, traits: OpTraits, args: tuple[Any, ...]) -> tuple[Any, ...]:
        transformed_args = list(args)
        argument_indices = [
            index for index, item in enumerate(args) if isinstance(item, torch.Tensor)
        ]
        for tensor_index, argument_index in enumerate(argument_indices):
            tensor = args[argument_index]
            if tensor not in self._data_tensors:
                continue
            if not _is_dense_float(tensor) and tensor.dtype not in _INDEX_DTYPES:
                continue
            array = to_array(tensor)
            replacement = self._hook.transform_input(traits, tensor_index, array)
            if replacement is not array:
                transformed_args[argument_index] = to_tensor(replacement, tensor.device)
        return tuple(transformed_args)

    def _transform_output(
        self, traits: OpTraits, input_arrays: list[np.ndarray], output: torch.Tensor, is_data: bool
    ) -> None:
        """Overwrite `output`, so that the result of an in-place op changes too."""
        array = to_array(output)
        replacement = self._hook.transform_output(traits, input_arrays, array, is_data)
        if replacement is not array:
            output.copy_(to_tensor(replacement, output.device))


def _is_dense_float(tensor: torch.Tensor) -> bool:
    if not is_dense_tensor(tensor) or tensor.dtype not in _FLOAT_DTYPES:
        return False
    return not tensor.is_nested and not tensor.is_meta
