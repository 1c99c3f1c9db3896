"""Convert and describe the tensors that a user exchanges with a stepper."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphlab.errors import GraphlabError
from graphlab.execution.inputs import validate_input
from graphlab.model import TensorType
from graphlab.model.arrays import is_array
from graphlab.model.types import ELEMENT_TYPES, get_dtype_name, is_float


def convert_replacement(value: ArrayLike, current_data: Any, key: object, subject: str) -> Any:
    """`value` as an array of the type of `current_data`, the tensor `key`. A number fills it."""
    current_type = TensorType.from_data(current_data)
    if not isinstance(current_data, np.ndarray):
        raise GraphlabError(
            f"{key!r} is a {current_type.dtype}. Overwrite a tensor before or after it."
        )
    dtype = current_data.dtype
    if isinstance(value, np.ndarray) and is_float(value.dtype) and is_float(dtype):
        value = value.astype(dtype)  # arithmetic on a tensor easily widens it
    if isinstance(value, int | float):
        value = np.full(current_data.shape, value).tolist()
    value_type = ir.TensorType(ELEMENT_TYPES[get_dtype_name(dtype)])
    return validate_input(value, value_type, current_type, subject)


def describe_data(data: Any) -> str:
    tensor_type = TensorType.from_data(data)
    if not is_array(data) or not data.size or data.dtype.kind in "Oc":
        return str(tensor_type)
    return f"{tensor_type} from {float(data.min()):.4g} to {float(data.max()):.4g}"
