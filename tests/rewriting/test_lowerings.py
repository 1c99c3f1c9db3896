"""Conversions as shortest paths over the registered lowerings."""

import pytest

import graphlab as gl
from graphlab.errors import UnsupportedConversionError
from graphlab.rewriting import lowerings
from tests.support.builders import expect_graphlab_error, parse_model


@pytest.mark.parametrize(
    ("format_key", "expected_keys"),
    [
        ("paddle", ["torch", "onnx", "ncnn", "c"]),
        ("torch", ["onnx", "ncnn", "c"]),
        ("onnx", ["ncnn", "c"]),
        ("ncnn", []),
    ],
)
def test_targets_are_listed_nearest_first(format_key, expected_keys):
    assert lowerings.find_conversion_targets(format_key) == expected_keys


def test_all_target_keys_are_listed():
    assert lowerings.list_target_keys() == ["torch", "onnx", "ncnn", "c"]


def test_installed_edges_extend_the_graph_without_being_imported(monkeypatch):
    for name in ("ncnn-to-toy", "toy-to-onnx"):
        monkeypatch.setitem(lowerings.LOWERINGS._installed_references, name, "absent:lower")
    assert lowerings.find_conversion_targets("onnx") == ["ncnn", "c", "toy"]
    assert lowerings.find_conversion_targets("toy") == ["onnx", "ncnn", "c"]


def test_conversion_to_the_same_format_has_no_steps(cnn):
    assert gl.convert(cnn, "ONNX").model is cnn


def test_unreachable_target_lists_the_edges(cnn):
    with expect_graphlab_error("to 'torch'. Paddle goes to 'torch', .* ONNX to 'ncnn' or 'c'"):
        gl.convert(cnn, "torch")


@pytest.mark.parametrize("target", ["ncnn", "c"])
def test_unsupported_ops_are_named_as_in_the_original(target):
    # "simplify" replaces the CastLike by a Cast of another name.
    text = """(float[1, 4] x, string[1, 4] k) => (y, z) {
        m = acme.Mystery(x)  y = Relu(m)  z = CastLike(x, k) }"""
    with pytest.raises(UnsupportedConversionError, match=r"has no acme\.Mystery") as error_info:
        gl.convert(parse_model(text), target)
    assert error_info.value.op_names == ["m_op", "z_op"]


@pytest.mark.parametrize("target", ["ncnn", "c"])
def test_ops_that_share_a_reason_are_grouped(target):
    text = """(float[1, 4] x, int64[4] p, int64[4] q) => (y, z) { y = Pad(x, p)  z = Pad(x, q) }"""
    with expect_graphlab_error("has Pad, but .*: 'y_op', 'z_op'"):
        gl.convert(parse_model(text), target)
