"""Run the sampling of a Resize on other data, to measure which pixels it reads."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering.op_params import RESIZE_REGION_OPSET
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import get_attributes
from graphlab.rewriting.pass_types import MatchFailure

_OPTIONAL_SCALES_OPSET = 13


class AxisTarget(NamedTuple):
    """What a Resize does to one axis."""

    input_size: int
    size_or_scale: Any
    """An int is the output size, and a float is the scale."""
    region: tuple[float, float] = (0.0, 1.0)


def run_resize(
    node: ir.Node, images: np.ndarray, height: AxisTarget, width: AxisTarget, context: OnnxContext
) -> np.ndarray:
    """Resize `images` of [1, channels, height, width] with the attributes of `node`.

    The result is 0 outside the region of interest.
    """
    attributes = get_attributes(node) | {"axes": None, "extrapolation_value": None}
    targets = [height.size_or_scale, width.size_or_scale]
    regions = [height.region, width.region]
    is_by_size = isinstance(width.size_or_scale, int)
    if attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        targets[:0] = images.shape[:2] if is_by_size else (1, 1)
        regions[:0] = [(0.0, 1.0)] * 2
    else:
        attributes["axes"] = [2, 3]

    region = np.array(regions, np.float32).T.ravel()
    arrays: list[np.ndarray | None]
    if context.opset < RESIZE_REGION_OPSET:
        arrays = [images, np.array(targets, np.float32)]
    elif is_by_size:
        scales = np.zeros(0, np.float32) if context.opset < _OPTIONAL_SCALES_OPSET else None
        arrays = [images, region, scales, np.array(targets, np.int64)]
    else:
        arrays = [images, region, np.array(targets, np.float32)]
    inputs = []
    for index, array in enumerate(arrays):
        inputs.append(None if array is None else ir.Value(name=f"input{index}"))
    probe_attributes = ir.convenience.convert_attributes(attributes)
    outputs = [ir.Value(name="resized")]
    probe_node = ir.Node("", "Resize", inputs, probe_attributes, outputs=outputs, name="probe")

    kernel = context.runtime.create_kernel(probe_node)
    try:
        return kernel(*(array for array in arrays if array is not None))[0]
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = context.runtime.describe_error(error)
        raise MatchFailure(f"its sampling cannot be computed: {cause}") from None
