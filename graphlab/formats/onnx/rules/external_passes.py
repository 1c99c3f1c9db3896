"""Passes that another library runs on the entire model. Their steps are derived afterwards."""

import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.formats.onnx import fusion, graph_optimization, opsets, sessions
from graphlab.formats.onnx.rules import inlining, weights
from graphlab.model import Model
from graphlab.model.graph import get_output_values, is_constant_op
from graphlab.rewriting.driver import copy_model
from graphlab.rewriting.pass_types import FunctionalPass, Pass, Step

_LEVEL_EXPLANATIONS = {
    "basic": (
        "ONNX Runtime's basic level folds constants, removes no-ops and folds batch norm, all in "
        "standard ops."
    ),
    "extended": (
        "ONNX Runtime's extended level fuses ops into kernels of its own, which no other runtime "
        "has."
    ),
    "all": (
        "ONNX Runtime's highest level picks memory layouts for this processor, so the result may "
        "not run on others."
    ),
}

# The IR version that introduced each feature.
_MIN_IR_VERSION = 4
"""Before this version, each weight had to be a graph input too."""
_FUNCTION_IR_VERSION = 8
_OVERLOAD_IR_VERSION = 10
_IR_VERSION_BY_DTYPE_PREFIX = {
    "float8_e8m0fnu": 12,
    "float8": 9,
    "int4": 10,
    "uint4": 10,
    "float4_e2m1fn": 11,
    "int2": 13,
    "uint2": 13,
    "float6_": 14,
}
"""The first prefix that matches applies."""


def set_opset(version: int) -> list[Pass]:
    """Convert the model to another version of the standard ops.

    Args:
        version: The opset of the result.

    Returns:
        Passes that raise GraphlabError if that opset lacks one of the model's ops.
    """

    def set_opset(model: Model) -> tuple[Model, list[Step]]:
        """ONNX's version converter restates each op as the other opset defines it."""
        if model.ir.opset_imports.get("") == version:
            return model, []
        result = model.replace_graph(opsets.convert_opset(model, version))
        steps = derive_steps(model, result, "set_opset")
        return result, steps or [Step("set_opset", [], [], {})]

    return [inlining.inline_function, weights.remove_unused, FunctionalPass(set_opset)]


def set_ir_version(version: int) -> Pass:
    """Declare another IR version, for a runtime that is older than the exporter.

    Args:
        version: The IR version of the result.

    Returns:
        A pass that raises GraphlabError if the model uses a feature of a later version.
    """

    def set_ir_version(model: Model) -> tuple[Model, list[Step]]:
        """The IR version says which features a file may use.

        Exporters often declare a newer one than they need.
        """
        for feature, min_version in _find_min_ir_versions(model).items():
            if min_version > version:
                raise GraphlabError(
                    f"{model.name} uses {feature}, which needs IR version {min_version}. "
                    "Ask for that one."
                )
        result = copy_model(model)
        result.ir.ir_version = version
        return result, [Step("set_ir_version", [], [], {})]

    return FunctionalPass(set_ir_version)


def _find_min_ir_versions(model: Model) -> dict[str | None, int]:
    """The IR version that each element type and each function of `model` requires."""
    dtypes = dict.fromkeys(tensor_type.dtype for tensor_type in model.types.values())
    versions = {dtype: _get_min_ir_version(dtype or "") for dtype in dtypes}
    for function in model.ir.functions.values():
        version = _OVERLOAD_IR_VERSION if function.overload else _FUNCTION_IR_VERSION
        versions[f"function {function.name!r}"] = version
    return versions


def _get_min_ir_version(dtype: str) -> int:
    for prefix, version in _IR_VERSION_BY_DTYPE_PREFIX.items():
        if dtype.startswith(prefix):
            return version
    return _MIN_IR_VERSION


def onnxruntime(level: str = "all") -> list[Pass]:
    """Apply ONNX Runtime's graph optimizations, one level after another.

    Args:
        level: The last level to apply: "basic", "extended" or "all".

    Returns:
        A pass for each level.

    Raises:
        GraphlabError: `level` is unknown.
    """
    levels = list(_LEVEL_EXPLANATIONS)
    if level not in levels:
        suggestion = format_name_suggestion(level, levels)
        raise GraphlabError(f"Unknown optimization {level!r}. {suggestion}")
    return [_create_optimization_pass(name) for name in levels[: levels.index(level) + 1]]


def _create_optimization_pass(level: str) -> Pass:
    pass_name = f"onnxruntime_{level}"

    def optimize_model(model: Model) -> tuple[Model, list[Step]]:
        optimized = graph_optimization.optimize_model(model, sessions.SessionSettings(level))
        result = model.replace_graph(optimized.ir)
        return result, derive_steps(model, result, pass_name)

    optimize_model.__name__ = pass_name
    optimize_model.__doc__ = _LEVEL_EXPLANATIONS[level]
    return FunctionalPass(optimize_model)


def derive_steps(before: Model, after: Model, rule_name: str) -> list[Step]:
    """A step for all ops that were removed, and then one for each new or changed op of `after`.

    A new op also gets the scope and source line of the nearest op of `before`.
    """
    steps = []
    covered_nodes = set()
    matches = fusion.map_kernels_to_nodes(before.graph, after.graph)
    for new_node, old_nodes, nearest_node in matches:
        covered_nodes.update(old_nodes)
        if not new_node.metadata_props:
            new_node.metadata_props.update(nearest_node.metadata_props)
        if len(old_nodes) != 1 or not _is_same_op(old_nodes[0], new_node):
            steps.append(_create_replacement_step(rule_name, old_nodes, new_node))
    removed_nodes = [
        node for node in before.graph if node not in covered_nodes and node.name not in after.nodes
    ]
    if not all(map(is_constant_op, removed_nodes)):
        steps.insert(0, Step(rule_name, [str(node.name) for node in removed_nodes], [], {}))
    return steps


def _is_same_op(old_node: ir.Node, new_node: ir.Node) -> bool:
    """ONNX Runtime writes default attributes explicitly, so attributes are not compared."""
    has_same_type = old_node.op_identifier() == new_node.op_identifier()
    return has_same_type and len(old_node.inputs) == len(new_node.inputs)


def _create_replacement_step(rule_name: str, old_nodes: list[ir.Node], new_node: ir.Node) -> Step:
    old_outputs = get_output_values(old_nodes[-1]) if old_nodes else []
    output_pairs = zip(old_outputs, get_output_values(new_node), strict=False)
    tensors = {str(old.name): str(new.name) for old, new in output_pairs}
    return Step(rule_name, [str(node.name) for node in old_nodes], [str(new_node.name)], tensors)
