"""A CUDA tensor behind NumPy's interface, with which tensors are compared where they are."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from graphlab.formats.torch import private_api, tensors
from graphlab.model.arrays import DeviceArray, to_host
from graphlab.model.types import ELEMENT_TYPES

ARRAY_DEVICE_TYPES = ("cuda",)
"""The devices on which arrays stay. Others may lack float64, in which errors are summed."""
MAX_HOST_SIZE = 4096
"""Up to this many elements, one copy to the host costs less than a few kernel launches."""

_NUMPY_DTYPES = {
    getattr(torch, name): ELEMENT_TYPES[name].numpy()
    for name in "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64".split()
}
_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in _NUMPY_DTYPES.items()}
_MUTATING_METHODS = ("fill", "partition", "put", "resize", "sort")
_UNSUPPORTED_CALL_ERRORS = (LookupError, OverflowError, RuntimeError, TypeError, ValueError)
"""After one of these NumPy repeats the call on the host. It then raises its own error, if any."""


def to_array(tensor: torch.Tensor) -> Any:
    """`tensor` as a `TorchArray` if it is large and on a GPU, and otherwise as a NumPy array."""
    is_large = tensor.numel() > MAX_HOST_SIZE and tensor.dtype in _NUMPY_DTYPES
    if is_large and _is_on_array_device(tensor):
        return TorchArray(tensor.detach() if tensor.requires_grad else tensor)
    return tensors.to_numpy(tensor)


def store_tensor(tensor: torch.Tensor, name: str) -> ir.Tensor[Any]:
    """A graph's weight on the memory of `tensor`. On a GPU it stays there until it is read."""
    if _is_on_array_device(tensor) and tensors.get_element_type_name(tensor.dtype) in ELEMENT_TYPES:
        return DeviceWeight(tensor.detach(), name)
    return ir.Tensor(tensors.to_numpy(tensor), name=name)


def load_stored_tensor(tensor: ir.TensorProtocol) -> torch.Tensor:
    """A weight as a tensor on the device that holds it, without a copy."""
    return tensor.raw if isinstance(tensor, DeviceWeight) else tensors.from_numpy(tensor.numpy())


def _is_on_array_device(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_quantized
    return is_strided and tensor.device.type in ARRAY_DEVICE_TYPES


def to_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """A NumPy array or a `TorchArray` as a contiguous tensor on `device`."""
    if isinstance(array, TorchArray):
        return array.tensor.to(device).contiguous()
    return tensors.from_numpy(np.asarray(array, order="C")).to(device)


class DeviceWeight(TorchTensor):
    """A `DeviceTensor`. Each call of `numpy` makes a new copy on the host."""

    def get_array(self) -> Any:
        return to_array(self.raw)


class TorchArray(DeviceArray):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.dtype = _NUMPY_DTYPES[tensor.dtype]
        self.shape = tuple(tensor.shape)
        self.ndim = tensor.ndim
        self.size = tensor.numel()
        self.nbytes = self.size * self.dtype.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def flat(self) -> _FlatIndexer:
        return _FlatIndexer(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"TorchArray({self.dtype}{list(self.shape)} on {self.tensor.device})"

    def __getitem__(self, key: Any) -> Any:
        return self._call_method("__getitem__", key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in _MUTATING_METHODS:
            raise AttributeError(f"A TorchArray is immutable, so it has no method {name!r}")
        if name in _OPERATIONS:
            return functools.partial(self._call_method, name)
        return getattr(np.asarray(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(tensors.to_numpy(self.tensor), dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(output is self for output in kwargs.get("out", ())):
            del kwargs["out"]  # the array is immutable, so `x += y` rebinds `x`
        if method == "__call__" and not kwargs:
            with contextlib.suppress(*_UNSUPPORTED_CALL_ERRORS):
                return _wrap_result(_apply_ufunc(ufunc, inputs, self.tensor.device))
        return _call_on_host(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        device = self.tensor.device
        with contextlib.suppress(*_UNSUPPORTED_CALL_ERRORS):
            if function is np.asarray:
                return _create_array(device, *args, **kwargs)
            if function is np.where:
                return _wrap_result(_select_elements(device, *args))
            operation = _OPERATIONS[function.__name__]
            return _wrap_result(operation(*_to_operands(args, device), **kwargs))
        return _call_on_host(function, args, kwargs)

    def _call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(*_UNSUPPORTED_CALL_ERRORS):
            operands = _to_operands(args, self.tensor.device)
            return _wrap_result(_OPERATIONS[name](self.tensor, *operands, **kwargs))
        return _call_on_host(getattr(np.asarray(self), name), args, kwargs)


class _FlatIndexer:
    """`array.flat`, which reads elements by their flat index without a contiguous copy."""

    def __init__(self, array: TorchArray) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            if self._array.tensor.is_contiguous():  # this needs no indices on the device
                return self._array.ravel()[key]
            key = np.arange(*key.indices(self._array.size))
        return self._array.take(np.asarray(key))


def _wrap_result(result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return result
    array = to_array(result)
    return array if result.ndim else array[()]


def _call_on_host(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    host_args, host_kwargs = private_api.map_tree(to_host, (tuple(args), dict(kwargs)))
    return function(*host_args, **host_kwargs)


# Operands


def _to_operands(args: Sequence[Any], device: torch.device) -> list[Any]:
    """`args`, with a tensor in place of each array."""
    return [
        _to_operand(item, device) if isinstance(item, TorchArray | np.ndarray) else item
        for item in args
    ]


def _to_operand(data: Any, device: torch.device, dtype: Any = None) -> torch.Tensor:
    """An array or a number as a tensor, which has the NumPy `dtype` if one is given."""
    if isinstance(data, TorchArray):
        return data.tensor.to(device, _TORCH_DTYPES[data.dtype if dtype is None else dtype])
    array = np.asarray(data, dtype)
    torch_dtype = _TORCH_DTYPES[array.dtype]
    if array.ndim:
        return to_tensor(array, device)
    # Unlike a copy from the host, this does not wait for the device.
    return torch.full((), array.item(), dtype=torch_dtype, device=device)


def _apply_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], device: torch.device) -> torch.Tensor:
    """The operands are cast by NumPy's rules, which differ from PyTorch's."""
    function = _UFUNCS[ufunc.__name__]
    input_dtypes = [getattr(item, "dtype", type(item)) for item in inputs]
    *operand_dtypes, _ = ufunc.resolve_dtypes((*input_dtypes, None))
    operands = zip(inputs, operand_dtypes, strict=True)
    return function(*(_to_operand(item, device, dtype) for item, dtype in operands))


def _select_elements(device: torch.device, condition: Any, *choices: Any) -> torch.Tensor:
    dtype = np.result_type(*(getattr(choice, "dtype", choice) for choice in choices))
    if_true, if_false = (_to_operand(choice, device, dtype) for choice in choices)
    return torch.where(_to_operand(condition, device), if_true, if_false)


def _create_array(
    device: torch.device, data: Any, dtype: Any = None, order: str | None = None
) -> TorchArray:
    tensor = _to_operand(data, device, dtype if dtype is None else np.dtype(dtype))
    return TorchArray(tensor.contiguous() if order == "C" else tensor)


# NumPy's functions on tensors, with the parameters that graphlab's analyses pass


def _transpose_axes(tensor: torch.Tensor, *axes: Any) -> torch.Tensor:
    return tensor.permute(*axes or reversed(range(tensor.ndim)))


def _repeat_to_shape(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    element_count = torch.Size(shape).numel()
    repeat_count = element_count // tensor.numel() + 1
    return tensor.ravel().repeat(repeat_count)[:element_count].reshape(shape)


def _sort_elements(tensor: torch.Tensor, axis: int | None = -1) -> torch.Tensor:
    return torch.sort(tensor.ravel()).values if axis is None else torch.sort(tensor, axis).values


def _compute_median(tensor: torch.Tensor) -> torch.Tensor:
    """Of two middle elements PyTorch returns the lower, and NumPy the mean."""
    values = _to_float(tensor)
    return (values.median() - (-values).median()) / 2


def _has_equal_elements(first: torch.Tensor, second: torch.Tensor, equal_nan: bool = False) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype != second.dtype:  # PyTorch would round a large integer to float32
        first, second = first.double(), second.double()
    if equal_nan:
        return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return torch.equal(first, second)


def _reduce_axes(
    reduce: Callable[..., torch.Tensor], tensor: torch.Tensor, axis: Any = None
) -> torch.Tensor:
    if axis == ():
        raise ValueError("PyTorch would reduce every axis")
    return reduce(tensor) if axis is None else reduce(tensor, axis)


def _compute_mean(tensor: torch.Tensor, *axis: Any) -> torch.Tensor:
    return _to_float(tensor).mean(*axis)


def _to_float(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_floating_point() else tensor.double()


_UFUNCS: dict[str, Callable[..., torch.Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in """
            absolute add subtract multiply divide remainder negative square sqrt maximum minimum
            isfinite isnan isinf not_equal less less_equal greater greater_equal
            bitwise_and bitwise_or
        """.split()
    },
    "equal": torch.eq,
    "invert": torch.bitwise_not,
    "rint": torch.round,
}
_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "all": torch.all,
    "any": torch.any,
    "argmax": torch.argmax,
    "count_nonzero": torch.count_nonzero,
    "max": torch.amax,
    "mean": _compute_mean,
    "min": torch.amin,
    "sum": torch.sum,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_reduce_axes, reduce) for name, reduce in _REDUCTIONS.items()},
    "__getitem__": torch.Tensor.__getitem__,
    "array_equal": _has_equal_elements,
    "astype": lambda tensor, dtype: tensor.to(_TORCH_DTYPES[np.dtype(dtype)]),
    "bincount": torch.bincount,
    "dot": torch.dot,
    "isposinf": torch.isposinf,
    "median": _compute_median,
    "nan_to_num": torch.nan_to_num,
    "ndim": torch.Tensor.dim,
    "ravel": torch.ravel,
    "reshape": torch.Tensor.reshape,
    "resize": _repeat_to_shape,
    "shape": lambda tensor: tuple(tensor.shape),
    "size": torch.numel,
    "sort": _sort_elements,
    "take": lambda tensor, indices: torch.take(tensor, indices.long()),
    "transpose": _transpose_axes,
    "view": lambda tensor, dtype: tensor.view(_TORCH_DTYPES[np.dtype(dtype)]),
}
"""By the name of a NumPy function, or of the method that takes the same arguments."""
