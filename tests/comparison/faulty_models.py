"""The sample CNN with injected faults, for the tests of tensor matching."""

import copy

import numpy as np
from onnx import helper, numpy_helper

import graphlab as gl

CNN = gl.samples.cnn()
IMAGE = gl.samples.image()
CONV_NAME = "/block.1/first/Conv"


def inject_fault(op_name=CONV_NAME, transform_weight=None, op_type=None, model=CNN, **attributes):
    """Return a copy of `model` in which one op has another weight, type or attribute."""
    model = copy.deepcopy(model)
    node = next(node for node in model.graph.node if node.name == op_name)
    node.op_type = op_type or node.op_type
    for tensor in model.graph.initializer:
        if transform_weight and tensor.name == node.input[1]:
            weight = np.float32(transform_weight(numpy_helper.to_array(tensor)))
            tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
    for attribute in node.attribute:
        if attribute.name in attributes:
            attribute.CopyFrom(helper.make_attribute(attribute.name, attributes[attribute.name]))
    return model


def list_faulty_ops(diff):
    return [fault.ops for fault in diff.faults]
