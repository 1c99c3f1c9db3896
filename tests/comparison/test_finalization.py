"""The notes that a diff gets after its last test case."""

import numpy as np
import pytest

import graphlab as gl
from graphlab.comparison.finalization import finalize_diff
from tests.support.builders import parse_model


@pytest.mark.parametrize("role", ["model", "reference"])
def test_a_training_mode_note_names_its_side_if_only_one_side_has_a_graph(role):
    text = "(float[8] x) => (y) { y = Dropout(x, ratio, is_training) }"
    model = gl.load(parse_model(text, ratio=np.float32(0.5), is_training=np.True_))
    diff = gl.Diff("model", "reference")
    finalize_diff(diff, {role: model})
    assert diff.notes == [f"The {role} has an active Dropout, as in training mode: 'y_op'"]
