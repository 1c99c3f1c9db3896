"""Convert an `ExportedProgram` that is in memory to a model."""

from typing import Any

import msgspec
import onnx_ir as ir
import torch

from graphlab.errors import GraphlabError
from graphlab.formats.torch import (
    private_api,
    schema,
)
from graphlab.formats.torch.calls import (
    TorchConstant,
)
from graphlab.formats.torch.device_array import store_tensor
from graphlab.formats.torch.diagnostics import summarize_error
from graphlab.formats.torch.interface import get_interface
from graphlab.formats.torch.program import deserialize_program
from graphlab.formats.torch.subclasses import OpaqueSubclassError, WeightData
from graphlab.formats.torch.tracing import guard_tracing
from graphlab.model import Model
from graphlab.model.format import FORMATS

_UNSUPPORTED_PROGRAM_ERRORS = (RuntimeError, ValueError, LookupError, AssertionError)
"""What PyTorch's serializer or `deserialize_program` raises for a program that it cannot handle."""


def read_program(
    program: torch.export.ExportedProgram,
    name: str,
    copy_weights: bool,
    autocast_dtype: TorchConstant | None = None,
) -> Model:
    """Convert `program` to a model. Without `copy_weights`, the two share their weights' memory."""
    try:
        ir_model = _convert_program_with_subclasses(program, copy_weights, autocast_dtype)
    except _UNSUPPORTED_PROGRAM_ERRORS as error:
        raise GraphlabError(
            f"{name} cannot be read: {summarize_error(error)}. "
            "Pass the module and its inputs instead."
        ) from None
    ir_model.graph.meta["trusted"] = True
    get_interface(ir_model).dim_names = private_api.find_dim_names(program)
    return Model(ir_model, FORMATS.load("torch"), name)


def _convert_program_with_subclasses(
    program: torch.export.ExportedProgram, copy_weights: bool, autocast_dtype: TorchConstant | None
) -> ir.Model:
    try:
        return _convert_program(program, copy_weights, autocast_dtype)
    except OpaqueSubclassError:
        # With an empty table, this only traces through the subclasses and removes in-place ops.
        with guard_tracing():
            program = program.run_decompositions({})
        return _convert_program(program, copy_weights, autocast_dtype)


def _convert_program(
    program: torch.export.ExportedProgram, copy_weights: bool, autocast_dtype: TorchConstant | None
) -> ir.Model:
    weights = {**program.state_dict, **program.constants}
    tensors_by_view: dict[tuple[Any, ...], torch.Tensor] = {}

    def convert_weight(name: str, tensor: torch.Tensor) -> WeightData:
        if private_api.is_wrapper_subclass(tensor):
            return {
                attribute: convert_weight(f"{name}.{attribute}", inner_tensor)
                for attribute, inner_tensor in private_api.get_inner_tensors(tensor).items()
            }
        # Tied weights are equal views of one storage, and must stay so.
        view_key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view_key not in tensors_by_view:
            tensors_by_view[view_key] = tensor.detach().clone() if copy_weights else tensor
        return store_tensor(tensors_by_view[view_key], name)

    with guard_tracing():
        program_json = private_api.serialize_program(program)
    serialized_program = msgspec.json.decode(program_json, type=schema.Program)
    return deserialize_program(
        serialized_program, lambda name: convert_weight(name, weights[name]), autocast_dtype
    )
