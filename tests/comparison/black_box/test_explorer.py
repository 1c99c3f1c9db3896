"""A model on a black box in the Explorer, which cannot step it."""

from faulty_runtime import Bug, FaultyRuntime

import graphlab as gl
from graphlab.ui.tensor_panel import summarize_tensor
from tests.comparison.black_box.support import INPUT, InProcessRunner, build_network


def test_the_tensor_tab_shows_the_values_of_a_fault():
    model = gl.load(build_network(1), INPUT)
    runner = InProcessRunner(FaultyRuntime([Bug("scale", ["active0_op"], factor=100)]))
    explorer = gl.explore(model.on(runner), reference=model)
    (fault,) = explorer.diff.faults
    analysis = explorer.workspace.analysis
    summary = summarize_tensor(analysis, "active0", {}, as_integers=False).result
    assert summary["comparison"]["rel_l2"] == "99"
    assert analysis.get_reference_tensor("active0", INPUT.shape) is fault.expected
