"""How the outputs of a model are paired with those of its reference."""

import numpy as np
import pytest
from onnx import helper

import graphlab as gl
from tests.comparison.output_models import build_model, make_module

TWO_OUTPUT_BODY = "p = MatMul(x, w)  q = Sigmoid(p)"


@pytest.mark.parametrize(
    ("outputs", "body", "expected_reason"),
    [
        ("b, a", "a = MatMul(x, w)  b = Sigmoid(a)", "swapped"),
        ("a, b", "a = MatMul(x, w)  b = Identity(a)", "duplicates"),
        ("p", "p = MatMul(x, w)", "'q' is missing"),
        ("p, q, r", "p = MatMul(x, w)  q = Sigmoid(p)  r = Identity(q)", "duplicates"),
    ],
)
def test_outputs_pair_one_to_one(outputs, body, expected_reason):
    result = gl.diff(build_model(body, outputs), build_model(TWO_OUTPUT_BODY, "p, q"))
    assert result.status == "mismatch"
    assert expected_reason in result.reason
    assert "mismatch" in set(result.output_metrics["status"])


def test_only_swapped_outputs_are_a_layout_fault():
    reference = build_model(TWO_OUTPUT_BODY, "p, q")
    swapped_model = build_model("a = MatMul(x, w)  b = Sigmoid(a)", "b, a")
    incomplete_model = build_model("p = MatMul(x, w)", "p")
    assert {fault.kind for fault in gl.diff(swapped_model, reference).faults} == {"layout"}
    assert {fault.kind for fault in gl.diff(incomplete_model, reference).faults} == {"logic"}


def test_outputs_with_equal_names_pair_in_any_order():
    result = gl.diff(build_model(TWO_OUTPUT_BODY, "q, p"), build_model(TWO_OUTPUT_BODY, "p, q"))
    assert result.output_metrics["reference_output"].to_dict() == {"q": "q", "p": "p"}
    assert set(result.output_metrics["status"]) == {"match"}


def build_zip_map(labels, columns):
    body = "g = Gather<axis = 1>(x, columns)  y = Identity(g)"
    model = build_model(body, columns=np.array(columns))
    node = helper.make_node("ZipMap", ["g"], ["y"], domain="ai.onnx.ml", classlabels_strings=labels)
    model.graph.node[-1].CopyFrom(node)
    return model


def test_maps_are_compared_by_key():
    reference = build_zip_map(["dog", "cat"], [0, 1])
    scores_model = build_model("y = Gather<axis = 1>(x, c)", c=np.array([0, 1]))
    assert gl.diff(build_zip_map(["cat", "dog"], [1, 0]), reference).status == "match"
    assert gl.diff(scores_model, reference).status == "match"
    assert gl.diff(build_zip_map(["cat", "dog"], [0, 1]), reference).status == "mismatch"
    assert "has the keys" in gl.diff(build_zip_map(["dog", "cow"], [0, 1]), reference).reason


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        ("scores = Neg(x)  boxes = Relu(x)", "match"),
        ("boxes = Neg(x)  scores = Relu(x)", "mismatch"),
    ],
)
def test_outputs_pair_by_shared_keys(body, expected_status):
    reference = make_module(lambda x: {"boxes": x.relu(), "scores": x.neg(), "extra": x.abs()})
    model = build_model(f"{body}  aux = Abs(x)", "scores, boxes, aux")
    assert gl.diff(model, reference).status == expected_status


def test_auxiliary_outputs_of_a_module_are_optional_only_as_a_group():
    reference = make_module(lambda x: {"logits": x.relu(), "past_key_values": (x.neg(), x.abs())})
    without_cache = build_model("logits = Relu(x)", "logits")
    with_partial_cache = build_model("logits = Relu(x)  key = Neg(x)", "logits, key")
    assert gl.diff(without_cache, reference).status == "match"
    assert gl.diff(with_partial_cache, reference).status == "mismatch"


def test_auxiliary_outputs_of_an_onnx_model_are_required():
    body = "p = Relu(x)  hidden_states = Neg(x)"
    result = gl.diff(build_model(body, "p"), build_model(body, "p, hidden_states"))
    assert result.status == "mismatch"
