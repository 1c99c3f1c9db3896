"""A rewrite rule for the toy dialect."""

import graphlab as gl


@gl.rule("toy.gain", format="Toy")
def remove_unit_scale(node, context):
    """x * 1 = x"""
    gl.require(node.attributes["factor"].value == 1, "its factor is not 1")
    return node.inputs[0]
