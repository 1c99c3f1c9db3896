"""The installed ONNX Runtime as a target."""

import functools

from graphlab.compatibility.targets import Target
from graphlab.formats.onnx import probing, runtime_versions


@functools.cache
def create_onnxruntime_target() -> Target:
    """The installed runtime is probed for each op, so there is no list of ops."""
    return Target(
        "onnxruntime",
        opsets=(1, runtime_versions.get_max_opset()),
        version=probing.ONNXRUNTIME_VERSION,
        max_ir_version=runtime_versions.get_max_ir_version(),
    )
