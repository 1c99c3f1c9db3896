"""`TensorOperations` on a runtime's own data, with which control flow runs."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.model import Kernel, OpRuntime

_UNTYPED_VALUE = ir.Value()
"""For `from_numpy`, where the data alone determines the runtime's type."""


class DataOperations:
    def __init__(self, runtime: OpRuntime) -> None:
        self._runtime = runtime
        self._kernels: dict[Hashable, Kernel] = {}

    def read_scalar(self, tensor: Any) -> Any:
        return np.asarray(self._runtime.to_numpy(tensor)).item()

    def get_shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def create_constant(self, array: np.ndarray) -> Any:
        return self._runtime.from_numpy(array, _UNTYPED_VALUE)

    def apply_op(self, op_type: str, inputs: Sequence[Any], **attributes: Any) -> Any:
        key = (op_type, tuple(tensor.dtype for tensor in inputs), tuple(attributes.items()))
        if key not in self._kernels:
            values = [ir.Value(name=f"input {index}") for index in range(len(inputs))]
            node = ir.node(op_type, values, attributes, outputs=[ir.Value(name="output")])
            self._kernels[key] = self._runtime.create_kernel(node)
        (output,) = self._kernels[key](*inputs)
        return output
