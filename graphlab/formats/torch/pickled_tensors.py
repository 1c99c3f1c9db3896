"""Find the tensors inside a pickled subclass, such as a torchao weight, without unpickling it.

The opcodes are parsed into inert records. No name in the pickle is imported, and nothing is called.
"""

import pickletools
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphlab.formats.torch.diagnostics import suppress_warnings

MAX_NESTING_DEPTH = 8
"""Bounds the recursion. torchao nests its subclasses only a few levels deep."""

_INVALID_TENSOR_MESSAGE = "one of its tensors has no valid storage or shape"

_STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_OPCODES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE"}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class TensorView(NamedTuple):
    """A tensor, as a view of the storage that the archive holds under `storage_key`."""

    storage_key: str
    dtype: str
    sizes: list[int]
    strides: list[int]
    offset: int


type InnerTensors = dict[str, TensorView | InnerTensors]


@dataclass(eq=False)
class _Global:
    name: str


@dataclass(eq=False)
class _Call:
    function: Any
    arguments: Any


@dataclass(eq=False)
class _PersistentId:
    fields: Any
    """For a storage: "storage", its class, its key, its device and its element count."""


def find_inner_tensors(pickle_bytes: bytes) -> InnerTensors:
    """The tensor attributes of a pickled wrapper subclass, by name.

    Raises:
        ValueError: The pickle is malformed, or holds anything else.
    """
    try:
        with suppress_warnings():  # pickletools warns about escape sequences in corrupt text
            root = _PickleParser().parse_pickle(pickle_bytes)
        inner_tensors = _interpret_tensor(root, set())
    except (LookupError, TypeError) as error:
        raise ValueError(f"its pickle is malformed ({type(error).__name__})") from None
    if not isinstance(inner_tensors, dict):
        raise ValueError("it is not a tensor subclass that wraps plain tensors")
    return inner_tensors


def _interpret_tensor(
    item: Any, visited_subclasses: set[_Call], depth: int = 0
) -> TensorView | InnerTensors | None:
    """Interpret a call of a function in `torch._utils`. None if `item` is no tensor."""
    if not isinstance(item, _Call) or not isinstance(item.function, _Global):
        return None
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"its tensors are nested more than {MAX_NESTING_DEPTH} deep")
    match item.function.name, item.arguments:
        case "_rebuild_tensor_v2", (storage, offset, sizes, strides, _, _):
            return _make_view(storage, _get_storage_dtype(storage), sizes, strides, offset)
        case "_rebuild_tensor_v3", (storage, offset, sizes, strides, _, _, _Global(dtype)):
            return _make_view(storage, dtype, sizes, strides, offset)
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_):
            return _interpret_tensor(data, visited_subclasses, depth + 1)
        case "_rebuild_from_type_v2", (_Global("_rebuild_wrapper_subclass"), _, _, dict(state)):
            # Repeated references could make a small pickle expand exponentially.
            if item in visited_subclasses:
                raise ValueError("it holds one tensor subclass twice")
            visited_subclasses.add(item)
            return _interpret_attributes(state, visited_subclasses, depth + 1)
        case "_rebuild_from_type_v2", (function, _Global("Tensor"), arguments, _):
            # An ordinary tensor that has Python attributes.
            return _interpret_tensor(_Call(function, arguments), visited_subclasses, depth + 1)
    return None


def _interpret_attributes(
    attributes: dict[str, Any], visited_subclasses: set[_Call], depth: int
) -> InnerTensors:
    """The `attributes` that are tensors, without settings such as a block size."""
    inner_tensors: InnerTensors = {}
    for name, item in attributes.items():
        tensor = _interpret_tensor(item, visited_subclasses, depth)
        if tensor is not None:
            inner_tensors[name] = tensor
    return inner_tensors


def _get_storage_dtype(storage: object) -> str:
    match storage:
        case _PersistentId((_, _Global(class_name), *_)):
            return _STORAGE_DTYPES[class_name]
    raise ValueError(_INVALID_TENSOR_MESSAGE)


def _make_view(storage: object, dtype: str, sizes: Any, strides: Any, offset: Any) -> TensorView:
    has_integer_layout = all(type(item) is int for item in (*sizes, *strides, offset))
    match storage:
        case _PersistentId((_, _, str(storage_key), *_)) if has_integer_layout:
            return TensorView(storage_key, dtype, list(sizes), list(strides), offset)
    raise ValueError(_INVALID_TENSOR_MESSAGE)


class _PickleParser:
    """The opcodes of protocol 2, which torch.save writes."""

    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def parse_pickle(self, pickle_bytes: bytes) -> Any:
        for opcode, argument, _ in pickletools.genops(pickle_bytes):
            if opcode.name not in ("PROTO", "STOP"):
                self._apply_opcode(opcode.name, argument)
        return self._stack.pop()

    def _apply_opcode(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERAL_OPCODES:
            stack.append(argument)
        elif name in _CONSTANT_OPCODES:
            stack.append(_CONSTANT_OPCODES[name])
        elif name in _TUPLE_LENGTHS:
            stack.append(self._pop_items(_TUPLE_LENGTHS[name]))
        elif name == "TUPLE":
            stack.append(self._pop_to_mark())
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name == "GLOBAL":
            stack.append(_Global(argument.rpartition(" ")[2]))
        elif name in ("REDUCE", "NEWOBJ"):
            stack.append(_Call(*self._pop_items(2)))
        elif name == "BINPERSID":
            stack.append(_PersistentId(stack.pop()))
        elif name == "EMPTY_DICT":
            stack.append({})
        elif name == "SETITEM":
            self._set_items(self._pop_items(2))
        elif name == "SETITEMS":
            self._set_items(self._pop_to_mark())
        # Lists and object state hold settings that the exported graph has already applied.
        elif name == "EMPTY_LIST":
            stack.append([])
        elif name in ("APPEND", "BUILD"):
            stack.pop()
        elif name == "APPENDS":
            self._pop_to_mark()
        else:
            raise ValueError(f"its pickle has the opcode {name}, which is not supported")

    def _pop_items(self, count: int) -> tuple[Any, ...]:
        return tuple(reversed([self._stack.pop() for _ in range(count)]))

    def _pop_to_mark(self) -> tuple[Any, ...]:
        return self._pop_items(len(self._stack) - self._marks.pop())

    def _set_items(self, items: tuple[Any, ...]) -> None:
        dictionary = self._stack[-1]
        for key, item in zip(items[::2], items[1::2], strict=True):
            if isinstance(dictionary, dict) and isinstance(key, str):
                dictionary[key] = item
