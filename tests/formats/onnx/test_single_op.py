"""Which ops count as random, for the runtime and for the rewrite rules."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphlab as gl
from graphlab.formats.onnx import single_op
from tests.support.builders import parse_model


def test_random_standard_ops_are_found_by_their_traits():
    model = gl.load(parse_model("(float[2] x) => (y) { y = Relu(x) }")).ir
    nodes = [ir.Node(schema.domain, schema.name, []) for schema in onnx.defs.get_all_schemas()]
    assert {node.op_type for node in nodes if single_op.is_random(model, node)} == {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Dropout(x)", False),
        ("Dropout(x, ratio)", False),
        ("Dropout(x, ratio, training_mode)", True),
        ("com.microsoft.BiasDropout(x, x, x)", False),
        ("RandomUniformLike(x)", True),
    ],
)
def test_random_op_has_no_signature(op, expected):
    text = f"(float[2] x) => (y) {{ y = {op} }}"
    model = gl.load(parse_model(text, ratio=np.float32(0.5), training_mode=np.array(False))).ir
    assert single_op.is_random(model, model.graph[0]) == expected
    assert (single_op.compute_op_signature(model, model.graph[0]) is None) == expected
