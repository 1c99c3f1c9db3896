"""From ONNX to C."""

from graphlab.errors import GraphlabError
from graphlab.formats.c.compiler import find_unavailable_reason
from graphlab.formats.c.lowering import (
    arithmetic,
    data_movement,
    indexing,
    layers,
    logic,
    optimization_passes,
    recurrent,
    resampling,
)
from graphlab.formats.c.lowering.lowerer import CLowerer
from graphlab.formats.onnx.lowering.pipeline import LoweringTarget
from graphlab.model import Model, TensorType


def _require_static_shapes(model: Model) -> None:
    for value in model.graph.inputs:
        input_type = TensorType.from_input(value)
        if input_type.size is None and value.const_value is None:
            raise GraphlabError(
                f"C needs fixed shapes, and input {value.name!r} of {model.name} has the dynamic "
                f'shape {input_type}. Give an example, as in gl.convert(model, "c", inputs=x), '
                "or apply gl.passes.fix_shapes first. From a shell, use --shape."
            )


LOWERING_TARGET = LoweringTarget(
    "c",
    pre_passes=[],
    lowerer_class=CLowerer,
    # `lower_linear` comes first, so that it takes in the Add of a bias.
    rules=[
        layers.lower_linear,
        *arithmetic.RULES,
        *layers.RULES,
        *data_movement.RULES,
        *resampling.RULES,
        *indexing.RULES,
        *logic.RULES,
        *recurrent.RULES,
    ],
    post_passes=optimization_passes.PASSES,
    get_skip_reason=find_unavailable_reason,
    validate_model=_require_static_shapes,
    supports_dynamic_shapes=False,
)
