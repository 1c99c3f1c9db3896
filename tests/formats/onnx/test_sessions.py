"""The classification of ONNX Runtime's error messages."""

import numpy as np
import pytest

import graphlab as gl
from graphlab.errors import FailureCause
from tests.support.builders import parse_model


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        ("acme.Mystery(x)", "float", FailureCause.OTHER),
        ("Tan(x)", "double", FailureCause.MISSING_KERNEL),
        ("Reshape(x, shape)", "float", FailureCause.INPUTS),
    ],
)
def test_a_failed_op_gives_its_cause(op, dtype, expected):
    proto = parse_model(f"({dtype}[n] x) => (y) {{ y = {op} }}", shape=np.int64([5]))
    with pytest.raises(gl.GraphlabError) as error_info:
        gl.step(proto, [1.0, 2.0]).finish()
    assert error_info.value.cause is expected
