"""The parts of PyTorch's export schema that graphlab reads. Field names are those of the JSON."""

from typing import Any

from msgspec import Struct

MAJOR_VERSION = 8

OneOf = dict[str, Any]
"""A tagged union: an object with a single key, such as {"as_int": 3}."""

DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
MEMORY_FORMATS = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}
LAYOUTS = {
    1: "sparse_coo",
    2: "sparse_csr",
    3: "sparse_csc",
    4: "sparse_bsr",
    5: "sparse_bsc",
    7: "strided",
}
POSITIONAL_KIND = 1
"""The `Argument.kind` of a positional argument."""


class Expression(Struct):
    expr_str: str
    hint: dict[str, Any] | None = None


class Size(Struct):
    as_int: int | None = None
    as_expr: Expression | None = None


class TensorMeta(Struct):
    dtype: int
    sizes: list[Size]
    strides: list[Size]
    storage_offset: Size


class Argument(Struct):
    name: str
    arg: OneOf
    kind: int | None = None


class Node(Struct):
    target: str
    inputs: list[Argument]
    outputs: list[OneOf]
    metadata: dict[str, str] = {}
    name: str | None = None
    is_hop_single_tensor_return: bool | None = None


class Graph(Struct):
    inputs: list[OneOf]
    outputs: list[OneOf]
    nodes: list[Node]
    tensor_values: dict[str, TensorMeta]


class Signature(Struct):
    input_specs: list[OneOf]
    output_specs: list[OneOf]


class CallSignature(Struct):
    in_spec: str
    out_spec: str
    forward_arg_names: list[str] | None = None


class ModuleCall(Struct):
    fqn: str
    signature: CallSignature | None = None


class GraphModule(Struct):
    graph: Graph
    signature: Signature
    module_call_graph: list[ModuleCall] = []


class Range(Struct):
    min_val: int | None = None
    max_val: int | None = None


class Program(Struct):
    graph_module: GraphModule
    range_constraints: dict[str, Range] = {}
    guards_code: list[str] = []


class Version(Struct):
    major: int
    minor: int = 0


class VersionedProgram(Struct):
    schema_version: Version


class Payload(Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: TensorMeta | None = None


class PayloadConfig(Struct):
    config: dict[str, Payload]


class TreeSpec(Struct):
    """How arguments or results nest. A leaf has no type."""

    type: str | None
    context: Any
    children_spec: list[TreeSpec]
