"""The decomposition of Resize.

Every mode is linear and separable. So the weights along one axis are measured, by resizing an
identity matrix in ONNX Runtime, and no mode's formula is repeated here.
"""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.lowering.resize_probe import AxisTarget, run_resize
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import require, rule

_FIRST_SPATIAL_AXIS = 2
_MAX_TAP_COUNT = 4
"""With more input pixels for each output pixel, a MatMul replaces the Gathers."""
_MAX_PROBE_ELEMENTS = 2**26
_DOUBLED_PIXEL = {float: AxisTarget(1, 2.0), int: AxisTarget(1, 2)}
"""The probe's other axis. ONNX Runtime would skip a Resize that keeps the shape."""


@rule("Resize")
def decompose_resize(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Along each axis in turn, an output pixel is a weighted sum of a few input pixels."""
    builder = OpBuilder(context)
    builder.require_float32(node.inputs[0])
    rank = context.rank(node.inputs[0])
    targets = _parse_targets(node, context)
    matrices = {axis: _measure_weights(node, axis, targets, context) for axis in targets}
    x = context.op("Identity", node.inputs[0])
    if all(len(matrix) == matrix.shape[1] for matrix in matrices.values()):
        return x  # as in ONNX Runtime

    is_inside = np.ones([1] * rank, bool)
    for axis, matrix in matrices.items():
        if not np.array_equal(matrix, np.eye(matrix.shape[1])):
            x = _apply_weights(x, matrix, axis, rank, builder)
            is_inside = is_inside & _align_with_axis(matrix.any(axis=1), axis, rank)
    fill_value = node.attributes.get_float("extrapolation_value", 0.0)
    if node.attributes.get_int("antialias") and not is_inside.all():
        # With the channels last, ONNX Runtime fills other pixels than the standard does.
        require(min(matrices) >= _FIRST_SPATIAL_AXIS, "it extrapolates with the channels last")
    if fill_value and not is_inside.all():
        x = context.op("Add", x, np.where(is_inside, 0, fill_value).astype(np.float32))
    return x


def _parse_targets(node: ir.Node, context: OnnxContext) -> dict[int, AxisTarget]:
    """The target of each axis that the op may change."""
    shape = context.shape(node.inputs[0])
    listed_axes = [
        axis % len(shape) for axis in node.attributes.get_ints("axes") or range(len(shape))
    ]
    target_value, is_by_size = op_params.get_resize_target(node, context)
    requested = (
        context.get_symbolic_data(target_value)
        if is_by_size
        else context.array(target_value).tolist()
    )
    regions = [(0.0, 1.0)] * len(listed_axes)
    if node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        regions = list(map(tuple, context.array(node.inputs[1]).reshape(2, -1).T.tolist()))

    targets = {}
    for axis, target, region in zip(listed_axes, requested, regions, strict=True):
        size = shape[axis]
        is_unchanged = target == (size if is_by_size else 1) and region == (0, 1)
        if not is_unchanged or _keeps_aspect_ratio(node):
            require(
                isinstance(size, int) and isinstance(target, int | float), "its sizes are dynamic"
            )
            targets[axis] = AxisTarget(int(size), target, region)
    return targets


def _keeps_aspect_ratio(node: ir.Node) -> bool:
    return node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"


def _measure_weights(
    node: ir.Node, axis: int, targets: dict[int, AxisTarget], context: OnnxContext
) -> np.ndarray:
    """A matrix of [output size, input size]. A row of zeros lies outside the region of interest."""
    target = targets[axis]
    other_target = _DOUBLED_PIXEL[type(target.size_or_scale)]
    if _keeps_aspect_ratio(node):  # the axis with the extreme ratio sets the scale of all
        select = (
            min if node.attributes.get_string("keep_aspect_ratio_policy") == "not_larger" else max
        )
        other_target = select(
            targets.values(), key=lambda item: item.size_or_scale / item.input_size
        )
        other_target = other_target._replace(region=(0.0, 1.0))
    size = target.input_size
    require(size * size * other_target.input_size <= _MAX_PROBE_ELEMENTS, "its axis is too long")
    identity = np.eye(size, dtype=np.float32)[None, :, None, :]
    images = np.repeat(identity, other_target.input_size, axis=2)
    resized = run_resize(node, images, other_target, target, context)
    return resized[0, :, resized.shape[2] // 2].T


def _apply_weights(
    x: ir.Value, matrix: np.ndarray, axis: int, rank: int, builder: OpBuilder
) -> ir.Value:
    tap_count = max(np.count_nonzero(matrix, axis=1).max(), 1)
    if tap_count > _MAX_TAP_COUNT:
        axis_order = list(range(rank))
        axis_order[axis], axis_order[-1] = axis_order[-1], axis_order[axis]
        product = builder.create_op("MatMul", builder.transpose_tensor(x, axis_order), matrix.T)
        return builder.transpose_tensor(product, axis_order)

    terms = []
    tap_indices = np.argsort(-np.abs(matrix), axis=1, kind="stable")[:, :tap_count]
    for indices in tap_indices.T:
        weights = matrix[np.arange(len(matrix)), indices]
        # A tap without weight repeats the first, so that it reads no unrelated pixel.
        term = builder.gather_axis(x, axis, np.where(weights == 0, tap_indices[:, 0], indices))
        if (weights != 1).any():
            term = builder.create_op("Mul", term, _align_with_axis(weights, axis, rank))
        terms.append(term)
    return builder.combine_tensors("Add", terms)


def _align_with_axis(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape(-1, *[1] * (rank - axis - 1))
