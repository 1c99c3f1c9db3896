"""Generate a model's Python source: the template, with `forward` and the example inputs."""

import functools
import re
from dataclasses import dataclass
from importlib import resources
from string import Template
from typing import Any

import onnx_ir as ir

from graphlab.formats.torch import expressions, ops
from graphlab.formats.torch.calls import TorchConstant, is_scalar
from graphlab.formats.torch.forward_codegen import (
    INDENT,
    ForwardGenerator,
    Parameter,
    indent_lines,
)
from graphlab.formats.torch.interface import Interface, get_interface
from graphlab.formats.torch.python_literals import format_constant, format_dict_entries, format_tree
from graphlab.formats.torch.size_rules import MIN_DYNAMIC_SIZE
from graphlab.model import Model, TensorType
from graphlab.model.graph import walk_nodes

SOURCE_FILE_NAME = "<graphlab>"
"""The file name under which generated source is compiled, and so appears in stack traces."""

_GENERATED_FRAME = re.compile(rf'File "{SOURCE_FILE_NAME}", line (\d+)')
_AUTOMATIC_DIM = "torch.export.Dim.AUTO"


@dataclass(frozen=True)
class PythonSource:
    text: str
    nodes_by_line_number: dict[int, ir.Node]
    """The op that each line of `text` runs."""

    def find_origin(self, stack_trace: str | None) -> ir.Node | None:
        """The op of the outermost generated line in the `stack_trace` of an exported op."""
        frame = _GENERATED_FRAME.search(stack_trace or "")
        if frame is None:
            return None
        return self.nodes_by_line_number.get(int(frame[1]))


def generate_source(
    model: Model, weights_file_name: str = "", is_flat: bool = False
) -> PythonSource:
    """Generate a Python module that computes `model`.

    Args:
        model: A PyTorch model.
        weights_file_name: The file beside the source, from which it loads its weights.
        is_flat: Whether `forward` takes one argument for each graph input and returns a tuple,
            whatever the nesting of the original module's arguments and results.

    Raises:
        UnsupportedConversionError: An op cannot be written.
    """
    generator = ForwardGenerator(model, is_flat)
    forward_lines = indent_lines(generator.generate_method())
    example_statements = _generate_example(get_interface(model.ir), generator.parameters)

    template = resources.files(__package__).joinpath("template.py.txt").read_text("utf-8")
    header_template, _, footer_template = template.partition("$forward")
    namespaces = {node.domain for node in walk_nodes(model.graph)}
    header = Template(header_template).substitute(
        standard_imports=_format_standard_imports(namespaces, get_interface(model.ir)),
        op_imports=_format_op_imports(namespaces),
        weights_file=repr(weights_file_name),
    )
    forward = "\n".join(line.text for line in forward_lines)
    example = "\n".join(INDENT + statement for statement in example_statements)
    footer = Template(footer_template).substitute(example=example)

    nodes_by_line_number = {}
    for line_number, line in enumerate(forward_lines, start=header.count("\n") + 1):
        if line.node is not None:
            nodes_by_line_number[line_number] = line.node
    return PythonSource(header + forward + footer, nodes_by_line_number)


def _format_standard_imports(namespaces: set[str], interface: Interface) -> str:
    """The imports for the functions that ops and size rules apply to sizes."""
    imports = ""
    if "builtins" in namespaces:
        imports += "import builtins\n"
    if "math" in namespaces or any("math." in rule.condition for rule in interface.rules):
        imports += "import math\n"
    if "operator" in namespaces:
        imports += "import operator\n"
    return imports


def _format_op_imports(namespaces: set[str]) -> str:
    library_namespaces = namespaces & ops.DEFINING_MODULES.keys()
    module_names = sorted(ops.DEFINING_MODULES[namespace] for namespace in library_namespaces)
    return "".join(f"import {name}  # defines ops that the model calls\n" for name in module_names)


def _generate_example(interface: Interface, parameters: list[Parameter]) -> list[str]:
    """The body of `example_inputs`, which returns what `torch.export.export` takes."""
    args = []
    kwargs = {}
    for parameter in parameters:
        if parameter.is_keyword:
            kwargs[parameter.variable] = parameter.tree
        else:
            args.append(parameter.tree)
    trees_by_variable = {parameter.variable: parameter.tree for parameter in parameters}
    format_input = functools.partial(_format_example_input, interface)
    format_dims = functools.partial(_format_dynamic_dims, interface)
    return [
        f"args = {format_tree(tuple(args), format_input)}",
        f"kwargs = {format_tree(kwargs, format_input)}",
        f"return args, kwargs, {format_tree(trees_by_variable, format_dims)}",
    ]


def _format_example_input(interface: Interface, leaf: Any) -> str:
    if not isinstance(leaf, ir.Value):
        return format_constant(leaf)
    if is_scalar(leaf):
        return str(MIN_DYNAMIC_SIZE)
    dtype, shape = TensorType.from_value(leaf)
    sizes = []
    for dim in shape or ():
        size = expressions.resolve_dim(dim, interface.size_hints)
        sizes.append(size if isinstance(size, int) else MIN_DYNAMIC_SIZE)
    return f"torch.ones({sizes}, dtype={format_constant(TorchConstant(str(dtype)))})"


def _format_dynamic_dims(interface: Interface, leaf: Any) -> str:
    """The entry of `dynamic_shapes` for one leaf of the arguments."""
    if not isinstance(leaf, ir.Value):
        return "None"
    if is_scalar(leaf):
        return _AUTOMATIC_DIM
    entries = []
    for axis, dim in enumerate(TensorType.from_value(leaf).shape or ()):
        if isinstance(dim, str):
            entries.append(f"{axis}: {_format_dynamic_dim(interface, dim)}")
    return format_dict_entries(entries)


def _format_dynamic_dim(interface: Interface, dim: str) -> str:
    bounds = interface.bounds.get(dim)
    if bounds is None:
        return _AUTOMATIC_DIM
    arguments = []
    for name, limit in (("min", bounds.min_val), ("max", bounds.max_val)):
        if limit is not None and limit > MIN_DYNAMIC_SIZE:
            arguments.append(f"{name}={limit}")
    return f"{_AUTOMATIC_DIM}({', '.join(arguments)})" if arguments else _AUTOMATIC_DIM
