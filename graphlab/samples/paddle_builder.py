"""Build the JSON of a Paddle PIR program without Paddle. Values are known by integer IDs."""

import itertools
from typing import Any

import numpy as np

type Json = dict[str, Any]

NO_VALUE = 0
"""The ID for an optional input that is omitted."""
CPU_PLACE = {"#": "1.a_place", "D": [1, 0, ""]}

_ATTRIBUTE_TAGS = {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", str: "0.a_str"}
_ELEMENT_TAGS = {"float32": "f32", "int32": "i32"}


class ProgramBuilder:
    def __init__(self) -> None:
        self.weights: dict[str, Any] = {}
        self.scope = ""
        """The scope of the ops that are added next."""
        self._ops: list[Json] = []
        self._value_ids = itertools.count(1)

    def add_op(
        self, op_type: str, inputs: list[int], *output_types: Json, **attributes: Any
    ) -> int:
        """Returns the ID of the first output."""
        if self.scope:
            attributes["struct_name"] = f"/{self.scope}/"
        output_ids = [next(self._value_ids) for _ in output_types]
        outputs = zip(output_ids, output_types, strict=True)
        op = {
            "#": op_type,
            "A": [{"N": name, "AT": _encode_attribute(item)} for name, item in attributes.items()],
            "I": [{"%": value_id} for value_id in inputs],
            "O": [{"%": value_id, "TT": output_type} for value_id, output_type in outputs],
            "OA": [],
        }
        self._ops.append(op)
        return output_ids[0]

    def add_weight(self, name: str, array: np.ndarray) -> int:
        self.weights[name] = array.astype(np.float32)
        value_id = next(self._value_ids)
        output = {"%": value_id, "TT": make_tensor_type(list(array.shape))}
        self._ops.insert(0, {"#": "p", "A": [0, 1, 1, name], "O": output, "OA": [1, 0, 1]})
        return value_id

    def add_scalar(self, value: float, dtype: str) -> int:
        return self.add_op(
            "1.full",
            [],
            make_tensor_type([1], _ELEMENT_TAGS[dtype]),
            shape=make_shape_attribute([1]),
            value={"#": "0.a_f64", "D": float(value)},
            dtype=make_dtype_attribute(dtype),
            place=CPU_PLACE,
        )

    def add_int_array(self, values: list[int]) -> int:
        return self.add_op(
            "1.full_int_array",
            [],
            make_tensor_type([len(values)], "i64"),
            value=[{"#": "0.a_i64", "D": value} for value in values],
            dtype=make_dtype_attribute("int64"),
            place=CPU_PLACE,
        )

    def build_document(self) -> Json:
        block = {"#": "block_0", "args": [], "ops": self._ops}
        return {
            "base_code": {"magic": "pir", "trainable": True, "version": 1},
            "program": {"regions": [{"#": "region_0", "blocks": [block]}]},
        }


def make_tensor_type(shape: list[int], element_tag: str = "f32") -> Json:
    return {"#": "0.t_dtensor", "D": [{"#": f"0.t_{element_tag}"}, shape, "NCHW", [], 0]}


def make_shape_attribute(shape: list[int]) -> Json:
    return {"#": "1.a_intarray", "D": shape}


def make_dtype_attribute(name: str) -> Json:
    return {"#": "1.a_dtype", "D": name}


def _encode_attribute(value: Any) -> Json:
    """A dict is already encoded."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return {"#": "0.a_array", "D": list(map(_encode_attribute, value))}
    return {"#": _ATTRIBUTE_TAGS[type(value)], "D": value}
