"""Run PyTorch's ONNX exporter on a model's generated source."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch

from graphlab.errors import UnsupportedConversionError, format_names
from graphlab.formats.torch import private_api, writer
from graphlab.formats.torch.codegen import PythonSource
from graphlab.formats.torch.decompositions import extend_table
from graphlab.formats.torch.decompositions.linear_algebra import CHECK_SUBSTITUTES
from graphlab.formats.torch.decompositions.recurrent_layers import PACKED_SEQUENCE_SUBSTITUTES
from graphlab.formats.torch.decompositions.size_arithmetic import (
    SIZE_TRANSLATIONS,
    correct_size_arithmetic,
)
from graphlab.formats.torch.op_substitution import SubstitutionMode
from graphlab.formats.torch.user_decompositions import USER_DECOMPOSITIONS
from graphlab.model import Model
from graphlab.model.graph import walk_nodes

OPSET_VERSION = 20
"""The default of `torch.onnx.export`."""


def export_source(model: Model, source: PythonSource) -> ir.Model:
    """Translate `source`, which `generate_source` made from `model`.

    The exporter's optimizer is off: it would merge ops across steps, and delete small epsilons.

    Raises:
        UnsupportedConversionError: An op has no translation, or its translation fails.
    """
    unsupported_nodes: list[torch.fx.Node] = []

    def decompose_program(
        program: torch.export.ExportedProgram, table: Mapping[Any, Callable[..., Any]]
    ) -> torch.export.ExportedProgram:
        decomposed_program = program.run_decompositions(extend_table(table))
        for module in decomposed_program.graph_module.modules():
            correct_size_arithmetic(module.graph)
        unsupported_nodes.extend(_find_unsupported_nodes(decomposed_program))
        return decomposed_program

    with writer.guard_export(model, "ONNX", source):
        with _substitute_ops(model):
            program = writer.export_program(model, source)
        try:
            return private_api.export_to_onnx(program, _get_registry(), decompose_program)
        except torch.onnx.OnnxExporterError:
            # The exporter stops at the first of them.
            _reject_unsupported_nodes(model, source, unsupported_nodes)
            raise


def _substitute_ops(model: Model) -> contextlib.AbstractContextManager[Any]:
    """The mode slows every op down, so it is active only for a model that needs it."""
    substitutes = PACKED_SEQUENCE_SUBSTITUTES | CHECK_SUBSTITUTES | USER_DECOMPOSITIONS
    for node in walk_nodes(model.graph):
        op_name = f"{node.domain}.{node.op_type}"
        if op_name in substitutes or f"{op_name}.{node.overload}" in substitutes:
            return SubstitutionMode(substitutes)
    return contextlib.nullcontext()


def _get_registry() -> Any:
    return _build_registry(has_torchvision="torchvision" in sys.modules)


@functools.cache
def _build_registry(has_torchvision: bool) -> Any:
    """A registry lacks the ops that are defined later, so `has_torchvision` is the cache key."""
    registry = private_api.build_onnx_registry(OPSET_VERSION)
    for target, translation in SIZE_TRANSLATIONS.items():
        registry.register_op(target, translation)
    return registry


def _find_unsupported_nodes(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        for fx_node in module.graph.nodes:
            # An op without users is an assertion, which the exporter removes.
            if fx_node.op != "call_function" or fx_node.target is operator.getitem:
                continue
            if fx_node.users and not private_api.has_onnx_translation(fx_node, _get_registry()):
                yield fx_node


def _reject_unsupported_nodes(
    model: Model, source: PythonSource, fx_nodes: list[torch.fx.Node]
) -> None:
    origins = []
    targets = []
    for fx_node in fx_nodes:
        if origin := source.find_origin(fx_node.stack_trace):
            origins.append(str(origin.name))
            targets.append(str(fx_node.target))
    if not origins:
        return
    op_names = list(dict.fromkeys(origins))
    raise UnsupportedConversionError(
        f"{model.name} cannot be exported to ONNX: there is no translation of "
        f"{', '.join(dict.fromkeys(targets))}, used by {format_names(op_names)}. "
        "Define it in terms of other ops with @gl.torch_decomposition, or save the model as .py.",
        op_names=op_names,
    ) from None
