"""Doc strings and metadata survive loading, rewriting and saving."""

import pickle

import numpy as np
import onnx
import pytest
from google.protobuf.message import Message
from onnx import helper, numpy_helper

import graphlab as gl
from graphlab.formats.onnx import writer
from graphlab.model.annotations import restore_annotations
from tests.support.builders import (
    assert_outputs_close,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

X = make_random_array(2, 64)


def iterate_annotatable(message, path="model"):
    """Each message that can have a doc string, with a path that ignores the order of siblings."""
    if "doc_string" in message.DESCRIPTOR.fields_by_name:
        yield path, message
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        children = [value] if isinstance(value, Message) else value
        for child in children:
            child_path = f"{path}/{field.name}:{getattr(child, 'name', '')}"
            yield from iterate_annotatable(child, child_path)


def collect_annotations(proto):
    annotations = {}
    for path, message in iterate_annotatable(proto):
        if message.doc_string:
            entries = [(entry.key, entry.value) for entry in getattr(message, "metadata_props", ())]
            annotations[path] = (message.doc_string, entries)
    return annotations


def annotate_all_messages(proto):
    for path, message in list(iterate_annotatable(proto)):
        message.doc_string = f"about {path}"
        if hasattr(message, "metadata_props"):
            message.metadata_props.add(key="path", value=path)
    return proto


def build_annotated_model():
    text = """(float[2, 64] x, bool flag) => (float[2, 64] y) {
        a = MatMul(x, large)  b = Add(a, small)  k = Constant()  c = MatMul(b, k)
        d = local.Double(c)
        y = If(flag) <
            then_branch = yes () => (float[2, 64] p) { [p_op] p = Relu(d) },
            else_branch = no () => (float[2, 64] q) { [q_op] q = Softmax<axis = 1>(d) }> }
        <domain: "local", opset_import: ["": 18]> Double(u) => (v) { [v_op] v = Add(u, u) }"""
    proto = parse_model(text, large=make_random_array(64, 64), small=make_random_array(64))
    proto.graph.node[2].attribute.append(
        helper.make_attribute("value", numpy_helper.from_array(make_random_array(64, 64), "k"))
    )
    for name, shape in {"a": [2, 64], "large": [64, 64], "small": [64]}.items():
        proto.graph.value_info.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        )
    return annotate_all_messages(proto)


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("load_method", ["proto", "file", "pickle", "rewrite"])
def test_every_annotation_is_saved_once(load_method, is_external, tmp_path, monkeypatch):
    if is_external:
        monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
    proto = build_annotated_model()
    onnx.save(proto, tmp_path / "in.onnx")
    model = gl.load(proto if load_method == "proto" else tmp_path / "in.onnx")
    if load_method == "rewrite":
        model = gl.rewrite(model, gl.passes.replace_weight("small", make_random_array(64))).model
    if load_method == "pickle":
        model = pickle.loads(pickle.dumps(model))
    model.save(tmp_path / "out.onnx")
    actual = collect_annotations(onnx.load(tmp_path / "out.onnx"))
    expected = collect_annotations(proto)
    if load_method == "pickle":  # a tensor attribute is sent to a worker without its name
        expected = {
            path.replace("/t:k", "/t:"): annotation for path, annotation in expected.items()
        }
    assert actual == expected
    feeds = {"x": X, "flag": np.array(True)}
    assert_outputs_close(
        run_onnxruntime(tmp_path / "out.onnx", feeds), run_onnxruntime(proto, feeds)
    )


def test_extracted_model_keeps_the_annotations(tmp_path):
    gl.load(build_annotated_model()).extract(["a_op"]).save(tmp_path / "part.onnx")
    annotations = collect_annotations(onnx.load(tmp_path / "part.onnx"))
    graph_path = "model/graph:model"
    assert {
        "model",
        graph_path,
        f"{graph_path}/node:a_op",
        f"{graph_path}/initializer:large",
    } <= annotations.keys()


@pytest.mark.parametrize(
    "passes",
    ["simplify", "float16", gl.passes.set_opset(21), gl.passes.onnxruntime("basic")],
    ids=["simplify", "float16", "set_opset", "onnxruntime"],
)
def test_annotations_are_restored_after_a_pass(passes, tmp_path):
    text = """(float[2, 64] x) => (float[2, 64] y) {
        a = Gemm(x, w)  i = Identity(a)  b = Mul(i, s)  y = Softmax<axis = 1>(b) }"""
    proto = annotate_all_messages(
        parse_model(text, w=make_random_array(64, 64), s=make_random_array(64))
    )
    original = gl.load(proto)
    rewritten = gl.rewrite(original, passes, verify=False).model
    restore_annotations(original.ir, rewritten.ir)
    rewritten.save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    expected = collect_annotations(proto)
    surviving_paths = {
        path
        for path, _ in iterate_annotatable(saved)
        if path in expected and "attribute" not in path
    }
    actual = collect_annotations(saved)
    assert len(surviving_paths) >= 5
    for path in surviving_paths:
        assert actual.get(path) == expected[path], path
