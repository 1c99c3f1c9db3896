"""The target "c" of `gl.check`."""

from graphlab.compatibility.targets import Target
from graphlab.formats.c.lowering import LOWERING_TARGET
from graphlab.formats.onnx.checks.lowered_targets import create_lowered_target


def create_target() -> Target:
    return create_lowered_target("c", LOWERING_TARGET, float16=False)
