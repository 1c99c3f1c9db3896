"""The PyTorch function for each Paddle op, and how a node's inputs and attributes reach it."""

import annotationlib
import functools
import inspect
import itertools
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError, format_names
from graphlab.formats.paddle.operation import (
    READ_ONLY_OPS,
    get_mutated_input,
    get_operation,
    list_indices,
    select_operand,
)
from graphlab.model.graph import get_attributes, get_subgraphs, walk_nodes

type OpFunction = Callable[..., Any]

BUILTIN_OPS: dict[str, OpFunction] = {}
"""Filled when `builtin_ops` is imported, which needs torch."""
_USER_OPS: dict[str, OpFunction] = {}
CONTROL_FLOW_OPS = ("if", "while")

_IGNORED_ATTRIBUTES = {
    "place",
    "stop_gradient",
    "persistable",
    "op_callstack",
    "op_namescope",
    "op_role",
    "chunk_id",
}
"""They have no effect on an op's outputs."""


def paddle_op[F: Callable[..., Any]](function: F, name: str | None = None) -> F:
    """Register a PyTorch function as a Paddle op, for running and for converting.

    Args:
        function: Its positional parameters take the op's inputs, and its keyword-only ones the
            attributes. An input annotated `int`, `float`, `list[int]` or `list[float]` arrives as
            Python numbers, and any other as a tensor or a list of tensors.
        name: The op's type. By default, the function's name.

    Returns:
        `function`, so that this works as a decorator.
    """
    _USER_OPS[name or function.__name__] = function
    return function


def register_builtin_op[F: Callable[..., Any]](function: F) -> F:
    """A trailing underscore keeps a name such as `sum_` from shadowing Python's."""
    BUILTIN_OPS[function.__name__.rstrip("_")] = function
    return function


def require_attribute(name: str, value: Any, *supported_values: Any) -> None:
    """Raise GraphlabError unless the attribute `name` has one of `supported_values`."""
    if value not in supported_values:
        choices = " or ".join(map(repr, supported_values))
        raise GraphlabError(
            f"Attribute {name} is {value!r}, not {choices}. Supply that form with @gl.paddle_op."
        )


def find_function(node: ir.Node) -> OpFunction | None:
    op_type = node.op_type
    if op_type not in _USER_OPS and _can_run_out_of_place(node):
        op_type = op_type.removesuffix("_")
    return _USER_OPS.get(op_type) or BUILTIN_OPS.get(op_type)


def _can_run_out_of_place(node: ir.Node) -> bool:
    """Later ops already read an in-place op's output. A changed weight would outlast the run."""
    if node.op_type in READ_ONLY_OPS:
        return True
    mutated_input = get_mutated_input(node)
    return mutated_input is not None and not mutated_input.is_initializer()


def find_unsupported_nodes(graph: Iterable[ir.Node]) -> list[ir.Node]:
    """The ops, including those in subgraphs, that have no function."""
    nodes = [node for node in walk_nodes(graph) if node.op_type not in CONTROL_FLOW_OPS]
    return [node for node in nodes if find_function(node) is None]


def get_first_op_names(nodes: list[ir.Node]) -> dict[str, str]:
    """For each op type among `nodes`, the name of its first op."""
    first_names: dict[str, str] = {}
    for node in nodes:
        first_names.setdefault(node.op_type, str(node.name))
    return first_names


def describe_unsupported_ops(graph: Iterable[ir.Node]) -> str:
    """An error message that lists every op type without a function."""
    nodes = find_unsupported_nodes(graph)
    op_counts = Counter(node.op_type for node in nodes)
    descriptions = [
        f"{op_type} ×{op_counts[op_type]} (first {name!r})"
        for op_type, name in get_first_op_names(nodes).items()
    ]
    return (
        f"These ops have no PyTorch function yet: {', '.join(descriptions)}. "
        "Add each with @gl.paddle_op."
    )


def bind_function(node: ir.Node, function: OpFunction) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the data of `node.inputs` to the data of the node's used outputs."""
    operand_indices = get_operation(node).arguments
    keyword_arguments = _bind_attributes(node, function)
    converters = dict(enumerate(map(_find_scalar_converter, _get_parameters(function))))

    def call_function(inputs: Sequence[Any]) -> list[Any]:
        arguments = []
        for position, indices in enumerate(operand_indices):
            argument = select_operand(inputs, indices)
            convert = converters.get(position)
            arguments.append(convert(argument) if convert and argument is not None else argument)
        return _select_outputs(node, function(*arguments, **keyword_arguments))

    return call_function


def _bind_attributes(node: ir.Node, function: OpFunction) -> dict[str, Any]:
    """An attribute that `function` does not take is an error, and is never ignored."""
    subgraphs = get_subgraphs(node)
    arguments = {}
    for name, value in get_attributes(node).items():
        if name not in _IGNORED_ATTRIBUTES and name not in subgraphs:
            arguments["lambda_" if name == "lambda" else name] = value
    unknown_names = set(arguments)
    for parameter in _get_parameters(function):
        if parameter.kind is parameter.VAR_KEYWORD:
            return arguments
        if parameter.kind is parameter.KEYWORD_ONLY:
            unknown_names.discard(parameter.name)
    if unknown_names:
        raise GraphlabError(
            f"Its attribute {format_names(sorted(unknown_names))} is not supported. "
            "Replace it with @gl.paddle_op."
        )
    return arguments


def _select_outputs(node: ir.Node, result: Any) -> list[Any]:
    """A tuple holds several of Paddle's results, and a list is one result of several tensors."""
    tensors: list[Any] = []
    for item in result if isinstance(result, tuple) else (result,):
        tensors += item if isinstance(item, list) else [item]
    pairs = itertools.zip_longest(tensors[: len(node.outputs)], node.outputs)
    outputs = [tensor for tensor, value in pairs if value.name]
    if any(output is None for output in outputs):
        raise GraphlabError(
            "The model reads a further result of it, such as a mask, which is not computed here."
        )
    return outputs


def get_argument_names(node: ir.Node) -> list[str]:
    """Empty until the functions are imported, which viewing a model does not do."""
    function = find_function(node)
    parameters = _get_parameters(function) if function else []
    return [item.name for item in parameters if item.kind is not item.KEYWORD_ONLY]


def find_scalar_inputs(node: ir.Node, function: OpFunction) -> set[int]:
    """The indices of the inputs that `function` takes as Python numbers."""
    input_indices = set()
    operands = get_operation(node).arguments
    for indices, parameter in zip(operands, _get_parameters(function), strict=False):
        if _find_scalar_converter(parameter):
            input_indices.update(list_indices(indices))
    return input_indices


def _convert_to_list(data: Any) -> list[Any]:
    """The elements of a tensor, or of a list of tensors, as Python numbers."""
    numbers = []
    for tensor in data if isinstance(data, list) else [data]:
        numbers += tensor.reshape(-1).tolist()
    return numbers


def _convert_to_scalar(tensor: Any) -> Any:
    return tensor.reshape(-1).tolist()[0]


_SCALAR_CONVERTERS: dict[Any, OpFunction] = {
    int: _convert_to_scalar,
    float: _convert_to_scalar,
    list[int]: _convert_to_list,
    list[float]: _convert_to_list,
}


def _find_scalar_converter(parameter: inspect.Parameter) -> OpFunction | None:
    annotation = parameter.annotation
    union_members = typing.get_args(annotation)
    if type(None) in union_members:  # as in `int | None`
        annotation = union_members[0]
    return _SCALAR_CONVERTERS.get(annotation)


@functools.cache
def _get_parameters(function: OpFunction) -> list[inspect.Parameter]:
    """An annotation that names something imported only for type checkers stays unresolved."""
    forward_references = annotationlib.Format.FORWARDREF
    signature = inspect.signature(function, annotation_format=forward_references)
    parameters = []
    for parameter in signature.parameters.values():
        if isinstance(parameter.annotation, str):
            reference = annotationlib.ForwardRef(parameter.annotation, owner=function)
            parameter = parameter.replace(annotation=reference.evaluate(format=forward_references))
        parameters.append(parameter)
    return parameters
