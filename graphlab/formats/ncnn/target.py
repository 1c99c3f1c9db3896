"""The target "ncnn" of `gl.check`."""

from graphlab.compatibility.targets import Target
from graphlab.formats.ncnn.lowering import LOWERING_TARGET
from graphlab.formats.onnx.checks.lowered_targets import create_lowered_target


def create_target() -> Target:
    return create_lowered_target("ncnn", LOWERING_TARGET)
