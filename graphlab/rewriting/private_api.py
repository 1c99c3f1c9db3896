"""The one private call into onnx-ir."""

import onnx_ir as ir

_MIN_WIDE_INPUT_COUNT = 64
"""With fewer inputs, the public call is fast enough."""


def replace_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Like `node.replace_input_with`, which loops over all inputs in Python on each call.

    Rewriting every input of a Concat with 10,000 of them would take a hundred million iterations.
    """
    if len(node.inputs) < _MIN_WIDE_INPUT_COUNT or getattr(node, "device_configurations", None):
        node.replace_input_with(index, value)
        return
    inputs = list(node.inputs)
    if (old_value := inputs[index]) is not None:
        old_value._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)
    inputs[index] = value
    node._inputs = tuple(inputs)
