"""The lowering "onnx-to-ncnn"."""

from graphlab.formats.ncnn.lowering import LOWERING_TARGET
from graphlab.formats.onnx.lowering.pipeline import LoweringPipeline
from graphlab.model import Model
from graphlab.rewriting.stage import Stage


def lower_to_ncnn(model: Model) -> list[Stage]:
    """The stages that simplify an ONNX model, lower it to ncnn layers, and fuse those."""
    return LoweringPipeline(model, LOWERING_TARGET, may_fix_shapes=True).build_stages()
