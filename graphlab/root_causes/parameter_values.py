"""The attributes and small constants of a slice, and the values to try for each."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.model.types import is_float
from graphlab.rewriting.op_catalog import AttributeDomain
from graphlab.root_causes.edits import OpEdit
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.roles import EPSILON_ROLE, describe_constant_role
from graphlab.root_causes.sides import Side
from graphlab.root_causes.statements import MAX_QUOTED_ELEMENTS, Statement, format_value

# The names that the dialects have for each role.
_AXIS_NAMES = frozenset("axis axes dim dims dim0 dim1 start_dim end_dim".split())
_EPSILON_NAMES = ("eps", "epsilon")
KERNEL_NAMES = frozenset("kernel_shape kernel_size ksize kernel_w".split())
STRIDE_NAMES = frozenset("strides stride stride_w".split())
DILATION_NAMES = frozenset("dilations dilation dilation_w".split())
PADDING_NAMES = frozenset("pads padding paddings pad_left".split())
WINDOW_NAMES = KERNEL_NAMES | STRIDE_NAMES | DILATION_NAMES
_SIGNED_NAMES = _AXIS_NAMES | PADDING_NAMES | {"perm", "diagonal", "start", "end", "index"}
"""Any other integer attribute may be a count, and a runtime may crash if that is not positive."""

SCALAR_OPERAND_NAME = "other"
"""The attribute that holds the second operand of an arithmetic op, if that is a number."""

_MAX_PERMUTED_RANK = 5
_MAX_SHIFTED_INTEGER = 2**31
"""A larger one stands for the end of an axis."""


@dataclass(frozen=True, eq=False)
class Parameter:
    node: ir.Node
    name: str
    domain: AttributeDomain
    subject: Statement
    build_edits: Callable[[Any], list[OpEdit]]
    is_constant: bool = False
    """Whether it is an input of `node`, and not an attribute."""
    is_epsilon: bool = False

    @property
    def value(self) -> Any:
        return self.domain.value

    @property
    def is_real(self) -> bool:
        return self.domain.element_type is float

    @property
    def is_number(self) -> bool:
        return type(self.value) in (int, float) and not self.domain.choices

    def accepts_value(self, value: Any) -> bool:
        if value is None:
            return not self.is_constant
        if self.is_constant:
            return isinstance(value, list) == isinstance(self.value, list)
        if self.domain.choices or self.is_real or self.name in _SIGNED_NAMES:
            return True
        return bool(np.all(np.asarray(value) > 0)) or self.name.startswith(("pad", "output_pad"))

    def format_value(self, value: Any) -> str:
        if isinstance(value, int) and value in self.domain.labels:
            return self.domain.labels[value]
        return format_value(value)


def list_parameters(side: Side) -> list[Parameter]:
    """Return the attributes and the small constants of the suspect ops."""
    if list_parameters not in side.cache:
        parameters: list[Parameter] = []
        for node in side.nodes:
            if side.get_traits(node).function != "constant":
                parameters += _list_attributes(side, node)
        small_constants = (item for item in side.constants if is_small_constant(side, item))
        parameters += (_create_constant_parameter(side, value) for value in small_constants)
        side.cache[list_parameters] = parameters
    return side.cache[list_parameters]


def is_small_constant(side: Side, value: ir.Value) -> bool:
    """Whether `value` is a number or a list of settings, and not a weight."""
    array = side[value]
    if array.size == 1:
        return array.dtype.kind != "b"
    if array.ndim > 1 or array.size > MAX_QUOTED_ELEMENTS or array.dtype.kind == "b":
        return False
    node, index = _find_first_use(side, value)
    return not is_float(array.dtype) or index in side.get_traits(node).setting_inputs


def _find_first_use(side: Side, value: ir.Value) -> tuple[ir.Node, int]:
    node = side.get_consumers(value)[0]
    return node, next(index for index, item in side.get_inputs(node).items() if item is value)


def _list_attributes(side: Side, node: ir.Node) -> Iterator[Parameter]:
    def build_edits(name: str, value: Any) -> list[OpEdit]:
        return [OpEdit(str(node.name), attributes={name: value})]

    for name, domain in side.catalog.get_attribute_domains(node).items():
        if domain.value is None:
            domain = domain._replace(value=_infer_default(side, node, name))
        edit_attribute = functools.partial(build_edits, name)
        yield Parameter(
            node,
            name,
            domain,
            f"attribute {name}",
            edit_attribute,
            is_epsilon=name in _EPSILON_NAMES,
        )


def _infer_default(side: Side, node: ir.Node, name: str) -> list[int] | None:
    """These defaults depend on the rank of the input."""
    rank = _get_input_rank(side, node)
    spatial_rank = max(rank - 2, 0)
    if name in STRIDE_NAMES | DILATION_NAMES:
        return [1] * spatial_rank
    if name in PADDING_NAMES:
        return [0] * 2 * spatial_rank
    return list(reversed(range(rank))) if name == "perm" else None


def _get_input_rank(side: Side, node: ir.Node) -> int:
    return next((side[value].ndim for value in side.get_inputs(node).values()), 0)


def _create_constant_parameter(side: Side, value: ir.Value) -> Parameter:
    array = side[value]
    node, index = _find_first_use(side, value)
    name = side.catalog.get_input_name(node, index) or ""
    element_type = float if is_float(array.dtype) else int
    is_list = array.ndim == 1 and (array.size > 1 or element_type is int)
    numbers = array.astype(element_type)
    domain = AttributeDomain(numbers.tolist() if is_list else numbers.item(), element_type)
    role = describe_constant_role(side, node, index)
    if role is None and name and index in side.get_traits(node).setting_inputs:
        role = f"{name} of {node.op_type}"
    subject = t"constant {value.name!r} ({role})" if role else t"constant {value.name!r}"

    def build_edits(new_value: Any) -> list[OpEdit]:
        new_array = np.array(new_value)
        return side.replace_constant(
            value, new_array if is_list else np.full(array.shape, new_array)
        )

    return Parameter(
        node, name, domain, subject, build_edits, is_constant=True, is_epsilon=role == EPSILON_ROLE
    )


def generate_nearby_values(problem: Problem, side: Side, parameter: Parameter) -> Iterable[Any]:
    """Return the values that an integer parameter is likely to be mistaken for."""
    value = parameter.value
    if parameter.domain.element_type is not int or parameter.domain.choices:
        return ()
    rank = _get_input_rank(side, parameter.node)
    function = side.get_traits(parameter.node).function
    if function == "transpose" and isinstance(value, list):
        return map(list, itertools.permutations(range(min(rank, _MAX_PERMUTED_RANK))))
    if parameter.name in _AXIS_NAMES:
        axes = range(rank + len(np.ravel(value)) if function in ("unsqueeze", "stack") else rank)
        return _generate_axis_lists(axes) if isinstance(value, list) else axes
    if value is None or parameter.name in WINDOW_NAMES:
        return ()
    reference_values = []
    if problem.reference and side is problem.model:
        reference_values = [item.value for item in list_parameters(problem.reference)]
    if not isinstance(value, list):
        integers = [item for item in reference_values if type(item) is int]
        return dict.fromkeys([*_list_neighbors(value), *integers])
    lists = [item for item in reference_values if np.shape(item) == np.shape(value)]
    return itertools.chain(_generate_neighbor_lists(value), lists)


def _generate_axis_lists(axes: Sequence[int]) -> Iterator[list[int]]:
    for count in range(1, len(axes) + 1):
        yield from map(list, itertools.combinations(axes, count))


def _list_neighbors(number: int) -> list[int]:
    if abs(number) >= _MAX_SHIFTED_INTEGER:
        return [-1]
    return [number - 1, number + 1, -number, 0, number * 2, number // 2, number - 2, number + 2]


def _generate_neighbor_lists(numbers: list[int]) -> Iterator[list[int]]:
    for first, second in itertools.combinations(range(len(numbers)), 2):
        swapped = list(numbers)
        swapped[first], swapped[second] = numbers[second], numbers[first]
        yield swapped
    if len(numbers) > 1:
        half = len(numbers) // 2
        yield numbers[half:] + numbers[:half]
        for shift in (1, -1):
            yield [number + shift if number else 0 for number in numbers]
        yield [-number for number in numbers]
    for index, number in enumerate(numbers):
        for neighbor in dict.fromkeys(_list_neighbors(number)):
            yield [*numbers[:index], neighbor, *numbers[index + 1 :]]
