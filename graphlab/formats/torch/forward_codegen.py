"""Generate the `forward` method of a model.

No text from the model becomes code: variable names are generated here, ops are resolved before
they are named, size rules have been parsed, and all other text goes through `repr`.
"""

import builtins
import itertools
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.errors import GraphlabError, UnsupportedConversionError
from graphlab.formats.torch import expressions, ops, private_api
from graphlab.formats.torch.calls import (
    PATH_GUARD_MESSAGE,
    InputReference,
    SubgraphReference,
    get_call,
    is_scalar,
)
from graphlab.formats.torch.interface import get_interface
from graphlab.formats.torch.python_literals import format_constant, format_tree
from graphlab.model import Model, TensorType
from graphlab.model.graph import UniqueNameGenerator, get_output_values

INDENT = "    "

_MAX_VARIABLE_LENGTH = 60
"""Keeps lines readable where tensor names are long module paths."""
_RESERVED_NAMES = [
    *keyword.kwlist,
    *"self torch aten builtins math operator w device size check Model".split(),
    *"dict next iter complex".split(),
    *(name for name in expressions.FUNCTIONS if hasattr(builtins, name)),
]
"""The names that the generated code itself uses."""

_WEIGHTS_STATEMENT = (
    "w = dict([*self.named_parameters(remove_duplicate=False), "
    "*self.named_buffers(remove_duplicate=False)])"
)
_TENSOR_FORMS = {
    "is_nonzero": "({} != 0)",
    "equal": "({} == {}).all()",
    "allclose": "torch.isclose({}, {}).all()",
}
"""For ops that return a Python bool, an equivalent that returns a tensor and can be exported."""


class Line(NamedTuple):
    text: str
    node: ir.Node | None = None
    """The op of the main graph that the line runs."""


class Parameter(NamedTuple):
    """A parameter of the generated `forward`."""

    variable: str
    tree: Any
    """As in `Interface.arguments`."""
    is_keyword: bool


class ForwardGenerator:
    """With `is_flat`, `forward` takes one argument for each graph input and returns a tuple."""

    def __init__(self, model: Model, is_flat: bool) -> None:
        self._model = model
        self._interface = get_interface(model.ir)
        self._names = UniqueNameGenerator([*_RESERVED_NAMES, *self._interface.sources])
        self._variables: dict[ir.Value, str] = {}
        """The expression that gives each value that has been defined."""

        if is_flat:
            arguments = {str(value.name): value for value in model.graph.inputs}
            keyword_names = set()
            self._results = tuple(model.graph.outputs)
        else:
            arguments = self._interface.arguments
            keyword_names = self._interface.keyword_only
            self._results = self._interface.results
        self.parameters = [
            Parameter(self._create_variable(name), tree, name in keyword_names)
            for name, tree in arguments.items()
        ]

    def generate_method(self) -> list[Line]:
        """The lines of the method. Raises UnsupportedConversionError if an op cannot be written."""
        header = Line(f"def forward({self._format_parameters()}):")
        body = [Line(statement) for statement in self._generate_prologue()]
        body += self._generate_graph(self._model.graph)
        body.append(Line(f"return {self._format_tree(self._results)}"))
        return [header, *indent_lines(body)]

    def _create_variable(self, name: str) -> str:
        """An unused identifier like `name`. It has no "__", which a class would mangle."""
        identifier = re.sub(r"[^A-Za-z0-9_]", "_", name)[:_MAX_VARIABLE_LENGTH]
        identifier = re.sub(r"^(?=\d|$)|^_+(?=__)", "v", identifier)
        return self._names.generate_name(identifier.replace("__", "_"))

    def _define_variables(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            self._variables[value] = self._create_variable(str(value.name))

    def _format_tree(self, tree: Any) -> str:
        return format_tree(tree, self._format_leaf)

    def _format_leaf(self, leaf: Any) -> str:
        return self._variables[leaf] if isinstance(leaf, ir.Value) else format_constant(leaf)

    # The signature and the prologue

    def _format_parameters(self) -> str:
        """A keyword argument that export fixed at a constant has that constant as its default."""
        declarations = []
        has_defaults = []
        for variable, tree, is_keyword in self.parameters:
            has_default = is_keyword and not _has_graph_values(tree)
            declarations.append(
                f"{variable}={self._format_tree(tree)}" if has_default else variable
            )
            has_defaults.append(has_default)
        # Only a keyword-only parameter may lack a default after one that has a default.
        if (True, False) in itertools.pairwise(has_defaults):
            positional_count = sum(not parameter.is_keyword for parameter in self.parameters)
            declarations.insert(positional_count, "*")
        return ", ".join(["self", *declarations])

    def _generate_prologue(self) -> Iterator[str]:
        for parameter in self.parameters:
            yield from self._unpack_argument(parameter.variable, parameter.tree)
        for value in self._model.graph.inputs:
            yield from self._generate_shape_checks(value)
        yield from self._generate_size_rule_checks()
        yield _WEIGHTS_STATEMENT
        for name, weight in self._model.graph.initializers.items():
            self._variables[weight] = f"w[{name!r}]"
        yield f"device = {self._format_device()}"

    def _unpack_argument(self, expression: str, tree: Any) -> Iterator[str]:
        """Assign each tensor in `expression` to a variable, and check each constant."""
        if isinstance(tree, ir.Value):
            if expression.isidentifier():
                self._variables[tree] = expression
            else:
                self._define_variables([tree])
                yield f"{self._variables[tree]} = {expression}"
        elif isinstance(tree, dict | list | tuple):
            for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
                yield from self._unpack_argument(f"{expression}[{self._format_tree(key)}]", item)
        else:
            message = f"{expression} was fixed at {tree!r} by export"
            yield _format_check(f"{expression} == {format_constant(tree)}", message)

    def _generate_shape_checks(self, value: ir.Value) -> Iterator[str]:
        """Check the rank and the static dimensions of a graph input."""
        shape = TensorType.from_value(value).shape
        if is_scalar(value) or shape is None:
            return
        variable = self._variables[value]
        message = f"{value.name} must have shape {list(shape)}"
        yield _format_check(f"{variable}.dim() == {len(shape)}", message)
        for axis, size in enumerate(shape):
            if isinstance(size, int):
                message = f"dimension {axis} of {value.name} must be {size}"
                yield _format_check(f"{variable}.shape[{axis}] == {size}", message)

    def _generate_size_rule_checks(self) -> Iterator[str]:
        variables = {str(value.name): self._variables[value] for value in self._model.graph.inputs}
        for symbol, source in self._interface.sources.items():
            size = f"{variables[source.name]}.shape[{source.axis}]"
            if source.factor == 1 and source.offset == 0:
                yield f"{symbol} = {size}"
            else:
                yield f"{symbol} = ({size} - {source.offset}) // {source.factor}"
        for rule in self._interface.rules:
            size = f"{variables[rule.name]}.shape[{rule.axis}]"
            condition = re.sub(r"\bsize\b", size, rule.condition)
            message = f"dimension {rule.axis} of {rule.name} must {rule.requirement}"
            yield _format_check(condition, message)

    def _format_device(self) -> str:
        """The device of the first input tensor, or else of the first weight."""
        for value in self._model.graph.inputs:
            if not is_scalar(value):
                return f"{self._variables[value]}.device"
        if self._model.graph.initializers:
            return "next(iter(w.values())).device"
        return "'cpu'"

    # The ops

    def _generate_graph(self, graph: ir.Graph) -> Iterator[Line]:
        previous_scope = ""
        for node in graph:
            call = get_call(node)
            if call.scope and call.scope != previous_scope:
                yield Line(f"# {_escape_comment(call.scope)}")
            previous_scope = call.scope
            try:
                lines = list(self._generate_op(node))
            except GraphlabError as error:
                raise self._make_unsupported_op_error(node, error) from None
            if call.autocast_dtype:
                dtype = format_tree(call.autocast_dtype, format_constant)
                yield Line(f"with torch.autocast(torch.device(device).type, {dtype}):", node)
                lines = indent_lines(lines)
            yield from lines

    def _make_unsupported_op_error(
        self, node: ir.Node, cause: GraphlabError
    ) -> UnsupportedConversionError:
        op_names = [str(node.name)]
        if isinstance(cause, UnsupportedConversionError):  # from an op in a subgraph of `node`
            op_names += cause.op_names
        return UnsupportedConversionError(
            f"{self._model.name}: op {node.name!r} ({node.op_type}) cannot be written. {cause}",
            op_names=op_names,
        )

    def _generate_op(self, node: ir.Node) -> Iterator[Line]:
        call = get_call(node)
        function = _format_function(node, is_trusted=bool(self._model.graph.meta.get("trusted")))
        subgraph_functions: dict[str, str] = {}
        for name, attribute in node.attributes.items():
            if attribute.type is ir.AttributeType.GRAPH:
                is_loop_condition = node.op_type == "while_loop" and not subgraph_functions
                subgraph_functions[name] = self._create_variable(name)
                yield from self._generate_subgraph(
                    node, attribute.value, subgraph_functions[name], is_loop_condition
                )

        arguments = [
            self._format_argument(node, tree, subgraph_functions) for _, tree in call.positional
        ]
        if call.recorded_result is not None and not isinstance(call.recorded_result, list):
            yield Line(_format_scalar_assertion(node, arguments), node)
            return
        for name, tree in call.keywords:
            argument = self._format_argument(node, tree, subgraph_functions)
            arguments.append(_format_keyword_argument(name, argument))

        self._define_variables(get_output_values(node))
        targets = [self._variables.get(value, "_") for value in node.outputs]
        statement = f"{function}({', '.join(arguments)})"
        if call.returns_list or subgraph_functions:
            statement = f"[{', '.join(targets)}] = {statement}"
        elif get_output_values(node):
            statement = f"{targets[0]} = {statement}"
        yield Line(statement, node)

        for target, shape in zip(targets, call.recorded_result or (), strict=False):
            for axis, size in enumerate(shape):
                condition = f"{target}.shape[{axis}] == {size}"
                yield Line(f"{private_api.ASSERT_SIZE_FUNCTION}({condition})", node)

    def _generate_subgraph(
        self, node: ir.Node, graph: ir.Graph, function_name: str, is_loop_condition: bool
    ) -> list[Line]:
        """A nested function for `graph`, whose ops are all attributed to `node`."""
        self._define_variables(graph.inputs)
        parameters = ", ".join(self._variables[value] for value in graph.inputs)
        body = [Line(line.text, node) for line in self._generate_graph(graph)]
        results = graph.meta["results"]
        returned = results[0] if is_loop_condition else tuple(results)
        body.append(Line(f"return {self._format_tree(returned)}"))
        return [Line(f"def {function_name}({parameters}):"), *indent_lines(body)]

    def _format_argument(
        self, node: ir.Node, tree: Any, subgraph_functions: Mapping[str, str]
    ) -> str:
        if isinstance(tree, SubgraphReference):
            return subgraph_functions[tree.name]
        if isinstance(tree, InputReference):
            return self._format_leaf(node.inputs[tree.index])
        if not isinstance(tree, list):
            return self._format_tree(tree)
        items = [self._format_argument(node, item, subgraph_functions) for item in tree]
        if subgraph_functions:  # control flow takes its operands as tuples
            return "(" + "".join(f"{item}, " for item in items) + ")"
        return f"[{', '.join(items)}]"


def indent_lines(lines: Iterable[Line]) -> list[Line]:
    return [Line(INDENT + line.text, line.node) for line in lines]


def _has_graph_values(tree: Any) -> bool:
    if isinstance(tree, dict):
        return any(_has_graph_values(item) for item in tree.values())
    if isinstance(tree, list | tuple):
        return any(_has_graph_values(item) for item in tree)
    return isinstance(tree, ir.Value)


def _is_ascii_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def _escape_comment(text: str) -> str:
    """`text` on one line of ASCII: its repr without the quotes."""
    return ascii(text)[1:-1]


def _format_check(condition: str, message: str) -> str:
    return f"check({condition}, {message!r})"


def _format_keyword_argument(name: str, argument: str) -> str:
    if _is_ascii_identifier(name) and not keyword.iskeyword(name):
        return f"{name}={argument}"
    return f"**{{{name!r}: {argument}}}"


def _format_scalar_assertion(node: ir.Node, arguments: list[str]) -> str:
    """Assert that `node` gives the scalar that was recorded, in a form that can be exported."""
    actual = _TENSOR_FORMS.get(node.op_type, "{}").format(*arguments)
    expected = format_constant(get_call(node).recorded_result)
    return f"{private_api.ASSERT_TENSOR_FUNCTION}({actual} == {expected}, {PATH_GUARD_MESSAGE!r})"


def _format_function(node: ir.Node, is_trusted: bool) -> str:
    """The expression for the function of `node`. Raises GraphlabError if it must not run."""
    function = ops.resolve_function(node, is_trusted)
    overload = node.overload
    name_parts = [node.domain, node.op_type, overload] if overload else [node.domain, node.op_type]
    if not all(map(_is_ascii_identifier, name_parts)):
        raise GraphlabError("Its name is not an identifier. Export the model again.")
    if function is not None and not private_api.is_op_overload(function):
        return f"{node.domain}.{node.op_type}"  # a Python function on sizes
    if function is None and overload != "default":
        name_parts = name_parts[:2]  # control flow has no overloads

    if node.domain == "aten":
        expression = "aten"  # the template defines it
        name_parts = name_parts[1:]
    else:
        expression = "torch.ops"
    for name in name_parts:
        expression += f".__getattr__({name!r})" if keyword.iskeyword(name) else f".{name}"
    return expression
