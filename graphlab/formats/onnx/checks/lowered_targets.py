"""Describe a format that ONNX lowers to as a target of `gl.check`."""

import functools

from graphlab.compatibility.targets import Target
from graphlab.execution.loading import attach_example_inputs, prepare_model_and_feeds
from graphlab.formats.onnx.checks.check_context import remove_example_inputs
from graphlab.formats.onnx.lowering.pipeline import LoweringPipeline, LoweringTarget
from graphlab.model import Model


def create_lowered_target(
    name: str, lowering_target: LoweringTarget, float16: bool = True
) -> Target:
    """Its ops are those that the lowering rules match, and the rules decline unsupported forms."""
    return Target(
        name,
        lowering_target.op_types,
        dynamic_shapes=lowering_target.supports_dynamic_shapes,
        dynamic_quant_scale=False,
        per_channel_quant="none",
        containers=False,
        float16=float16,
        try_lowering=functools.partial(_try_lowering, lowering_target),
    )


def _try_lowering(lowering_target: LoweringTarget, model: Model) -> dict[str, str]:
    if lowering_target.supports_dynamic_shapes:
        pipeline = LoweringPipeline(remove_example_inputs(model), lowering_target)
    else:
        # Dynamic dimensions are one finding. They would fail every op and hide other reasons.
        model_with_example = attach_example_inputs(*prepare_model_and_feeds(model))
        pipeline = LoweringPipeline(model_with_example, lowering_target, may_fix_shapes=True)
    return pipeline.get_unsupported_reasons()
