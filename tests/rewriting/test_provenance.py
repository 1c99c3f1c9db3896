"""Each new op records the ops that it came from."""

import pickle

import pytest
import torch

import graphlab as gl
from graphlab import passes
from graphlab.rewriting.provenance import MAX_SOURCE_OPS, PROVENANCE_KEY, map_ops_to_original
from tests.support.builders import make_random_array, parse_model


def trace_history(history):
    return map_ops_to_original(history.original, history.stages)


@pytest.fixture
def dense_model():
    text = """(float[1, 2] x) => (float[1, 2] y) {
        p = MatMul(x, w)  s = Add(p, b)  m = Mul(s, b)  y = Relu(m) }"""
    return gl.load(parse_model(text, w=make_random_array(2, 2), b=make_random_array(2)))


def test_unchanged_model_maps_to_itself(dense_model):
    sources = trace_history(gl.rewrite(dense_model, []))
    assert sources == {name: (name,) for name in dense_model.nodes}


@pytest.mark.parametrize("selected_passes", [["simplify"], ["fuse_matmul_add", "fold_scale"]])
def test_sources_compose_within_and_across_stages(dense_model, selected_passes):
    history = gl.rewrite(dense_model, [], verify=False)
    for selected_pass in selected_passes:
        history.apply(selected_pass)
    assert trace_history(history) == {"Gemm": ("s_op", "p_op", "m_op"), "y_op": ("y_op",)}
    assert trace_history(history.undo())["Gemm"] == ("s_op", "p_op")
    assert not any(node.meta for node in dense_model.graph)


def test_records_of_an_earlier_history_are_ignored(dense_model):
    simplified = gl.rewrite(dense_model, verify=False).model
    history = gl.rewrite(simplified, passes.add_output("Gemm"), verify=False)
    assert trace_history(history)["Gemm"] == ("Gemm",)


def test_external_pass_records_its_sources(cnn):
    sources = trace_history(gl.rewrite(cnn, passes.onnxruntime("extended"), verify=False))
    stem_ops = {"/stem/Conv", "/stem/BatchNormalization", "/stem/Relu"}
    assert any(stem_ops <= set(names) for names in sources.values())


@pytest.mark.parametrize("target", ["onnx", "ncnn", "c"])
def test_every_lowered_op_has_a_source(target):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval()
    history = gl.convert(module, target, inputs=make_random_array(1, 3, 8, 8), verify=False)
    sources = trace_history(history)
    assert sources.keys() == history.model.nodes.keys()
    assert set().union(*sources.values()) == history.original.nodes.keys()


def test_records_are_pickled_but_not_saved(dense_model, tmp_path):
    model = gl.rewrite(dense_model, verify=False).model
    unpickled = pickle.loads(pickle.dumps(model))
    assert unpickled.get_node("Gemm").meta[PROVENANCE_KEY] == ("s_op", "p_op", "m_op")
    model.save(tmp_path / "model.onnx")
    assert b"p_op" not in (tmp_path / "model.onnx").read_bytes().replace(b"p_op_", b"")


def test_source_count_is_limited():
    ops = " ".join(f"t{index + 1} = Transpose(t{index})" for index in range(2 * MAX_SOURCE_OPS))
    proto = parse_model(f"(float[2, 3] t0) => (t{2 * MAX_SOURCE_OPS}) {{ {ops} }}")
    (sources,) = trace_history(gl.rewrite(proto, "merge_transposes", verify=False)).values()
    assert len(sources) == MAX_SOURCE_OPS
