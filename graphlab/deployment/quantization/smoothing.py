"""Even out the magnitudes within a tensor that will get one scale. The float results stay.

A few channels of a transformer's activations, and a few rows of its embeddings, are far larger
than the rest, which leaves the rest few integer levels.

    x @ W = (x / s) @ (s * W), with a factor of s for each channel of x, as in SmoothQuant
    E[i] = (E / s)[i] * s[i], with a factor of s for each row of E
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from graphlab.deployment.graph_editor import GraphEditor, read_weight
from graphlab.deployment.mixed_precision.quantizer_removal import SMOOTHING_SUFFIX
from graphlab.deployment.quantization.calibration import Calibration
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, walk_nodes

_MAX_EXPONENT = 8
"""A channel that is nearly silent on the samples may not be on other inputs."""
_MIN_ROW_SIZE = 16
"""For shorter rows, a factor of 4 bytes each would add a quarter to the table."""


def smooth_embeddings(model: Model, kept_ops: set[str]) -> Model:
    """Scale each row of each embedding table to a largest magnitude of 1."""
    editor = GraphEditor(model)
    for node in list(walk_nodes(editor.graph)):
        if not is_embedding(node) or node.name in kept_ops:
            continue
        table, indices = node.inputs
        array = read_weight(table)
        factors = np.abs(array).max(axis=1, keepdims=True)
        if not np.isfinite(factors).all():
            continue
        factors[factors == 0] = 1
        inputs = [editor.add_weight(f"{node.name}{SMOOTHING_SUFFIX}", factors), indices]
        (row_factors,) = editor.insert_op(node, "Gather", inputs).outputs
        inputs = [editor.add_weight(_get_smoothed_name(table), array / factors), indices]
        lookup = editor.insert_op(node, "Gather", inputs)
        (rows,) = editor.insert_op(node, "Mul", [*lookup.outputs, row_factors]).outputs
        editor.replace_output(node.outputs[0], rows)
        editor.transfer_identity(node, lookup)
    return editor.finish_edits()


def is_embedding(node: ir.Node) -> bool:
    if node.domain or node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    table = get_constant_tensor(node.inputs[0])
    if table is None or not _is_own_matrix(node.inputs[0]):
        return False
    return table.shape.numpy()[1] >= _MIN_ROW_SIZE


def smooth_activations(
    model: Model, calibration: Calibration, strength: float, kept_ops: set[str]
) -> Model:
    """`strength`, from 0 to 1, is the part of each channel's magnitude that the weights take."""
    editor = GraphEditor(model)
    layers_by_input = defaultdict(list)
    for node in walk_nodes(editor.graph):
        if _is_linear_layer(node) and node.name not in kept_ops:
            layers_by_input[node.inputs[0], node.graph].append(node)
    maxima = calibration.measure_channel_maxima(str(x.name) for x, _ in layers_by_input if x)
    for (x, _), layers in layers_by_input.items():
        if x is not None and x.name in maxima and np.isfinite(maxima[x.name]).all():
            _smooth_layers(editor, layers, maxima[x.name], strength)
    return editor.finish_edits()


def _is_linear_layer(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return False
    return _is_own_matrix(node.inputs[1])


def _is_own_matrix(value: ir.Value | None) -> bool:
    """A weight that another op reads too would have to be stored twice."""
    tensor = get_constant_tensor(value)
    if value is None or tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return False
    return len(tensor.shape) == 2 and tensor.size > 0 and len(value.uses()) == 1


def _smooth_layers(
    editor: GraphEditor, layers: list[ir.Node], input_maxima: np.ndarray, strength: float
) -> None:
    """All of `layers` read the same input."""
    weight_maxima = np.max([_measure_row_maxima(layer) for layer in layers], axis=0)
    is_active = (input_maxima > 0) & (weight_maxima > 0)
    if not is_active.any():
        return
    exponents = np.zeros(len(input_maxima))
    exponents[is_active] = strength * np.log2(input_maxima[is_active])
    exponents[is_active] -= (1 - strength) * np.log2(weight_maxima[is_active])
    exponents[is_active] -= np.median(exponents[is_active])
    # With powers of two, the products are exactly as before.
    factors = np.exp2(exponents.round().clip(-_MAX_EXPONENT, _MAX_EXPONENT)).astype(np.float32)
    if (factors == 1).all():
        return
    x = layers[0].inputs[0]
    reciprocals = editor.add_weight(f"{layers[0].name}{SMOOTHING_SUFFIX}", 1 / factors)
    (smoothed_x,) = editor.insert_op(layers[0], "Mul", [x, reciprocals]).outputs
    for layer in layers:
        weight = layer.inputs[1]
        array = read_weight(weight) * np.expand_dims(factors, _get_output_axis(layer))
        layer.replace_input_with(0, smoothed_x)
        layer.replace_input_with(1, editor.add_weight(_get_smoothed_name(weight), array))


def _get_output_axis(layer: ir.Node) -> int:
    """The axis of the weight that has an index for each channel of the output."""
    return 0 if layer.attributes.get_int("transB") else 1


def _measure_row_maxima(layer: ir.Node) -> np.ndarray:
    return np.abs(read_weight(layer.inputs[1])).max(axis=_get_output_axis(layer))


def _get_smoothed_name(weight: ir.Value | None) -> str:
    assert weight is not None
    return f"{weight.name}_smoothed"
