"""The private call into onnx-ir does what its public one does."""

import onnx_ir as ir

from graphlab.rewriting.private_api import replace_input


def test_replacing_inputs_of_a_wide_op_updates_the_uses():
    old_value, new_value = ir.Value(name="old"), ir.Value(name="new")
    node = ir.Node("", "Concat", [old_value] * 100)
    replace_input(node, 3, new_value)
    replace_input(node, 99, None)
    assert node.inputs == (*[old_value] * 3, new_value, *[old_value] * 95, None)
    assert [use.idx for use in new_value.uses()] == [3]
    assert {use.idx for use in old_value.uses()} == set(range(99)) - {3}
