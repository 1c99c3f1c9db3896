"""Compare the element types of an op with those that a target lists for it."""

import onnx_ir as ir

from graphlab.compatibility.targets import ANY_OP, Target
from graphlab.formats.onnx.rules.casting import InputDtypes
from graphlab.model.types import ELEMENT_NAMES
from graphlab.rewriting.pass_types import get_qualified_op_type

_DATA_INPUT_INDICES = {"Where": 1, "OneHot": 2}
"""The ops whose data is not their first input."""


def find_unsupported_dtype(node: ir.Node, dtypes: InputDtypes, target: Target) -> str | None:
    """The type of the data of `node`, if `target` lacks it. An entry of None is unknown."""
    supported_names = target.dtypes.get(get_qualified_op_type(node), target.dtypes.get(ANY_OP))
    index = _DATA_INPUT_INDICES.get(node.op_type, 0)
    dtype = dtypes[index] if index < len(dtypes) else None
    if supported_names is None or dtype is None or ELEMENT_NAMES[dtype] in supported_names:
        return None
    return ELEMENT_NAMES[dtype]
