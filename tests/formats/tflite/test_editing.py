"""Editing and saving .tflite files. The plain interpreter runs each saved file."""

import pickle
import zipfile

import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.tflite import writer
from tests.support.builders import expect_graphlab_error, make_random_array
from tests.support.tflite_files import (
    CONV_WEIGHTS,
    FileBuilder,
    build_conv_file,
    build_sparse_file,
    create_interpreter,
    run_interpreter,
    schema,
)

IMAGE = make_random_array(2, 10, 12, 3)


def run_saved_model(model, directory, *inputs):
    model.save(directory / "saved.tflite")
    return run_interpreter(directory / "saved.tflite", inputs)


def apply_edit(path, edit):
    return gl.rewrite(path, edit).model


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_attribute_edit_equals_a_file_built_that_way(dtype, tmp_path):
    edit = gl.passes.set_attribute("net/conv1/Relu", "fused_activation_function", "NONE")
    model = apply_edit(build_conv_file(dtype).write_file(tmp_path), edit)
    image = (IMAGE * 10).astype(dtype)
    expected = run_interpreter(build_conv_file(dtype, activation=0).write_file(tmp_path), [image])
    np.testing.assert_array_equal(run_saved_model(model, tmp_path, image), expected)
    np.testing.assert_array_equal(gl.run(model, image)["features"], expected[0])


def test_attribute_edit_updates_the_shapes(tmp_path):
    edit = gl.passes.set_attribute("net/conv1/Relu", "stride_w", 2)
    model = apply_edit(build_conv_file().write_file(tmp_path), edit)
    assert str(model.outputs["features"]) == "float32[?, 8, 4, 4]"
    assert run_saved_model(model, tmp_path, IMAGE)[0].shape == (2, 8, 4, 4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("strides", 2, "no attribute 'strides'. Did you mean"),
        ("padding", "FULL", "padding takes 'SAME', 'VALID', not 'FULL'"),
        ("stride_w", 2**40, "does not fit its field"),
    ],
)
def test_invalid_attribute_is_rejected(name, value, message, tmp_path):
    path = build_conv_file().write_file(tmp_path)
    with expect_graphlab_error(message):
        apply_edit(path, gl.passes.set_attribute("net/conv1/Relu", name, value))


def test_replaced_sparse_weight_gets_a_new_pattern(tmp_path):
    builder, dense = build_sparse_file()
    new_weight = dense[::-1]
    model = apply_edit(builder.write_file(tmp_path), gl.passes.replace_weight("w", new_weight))
    x = make_random_array(2, 8)
    np.testing.assert_allclose(run_saved_model(model, tmp_path, x)[0], x @ new_weight.T, atol=1e-5)


def test_added_output_is_in_the_signature(tmp_path):
    model = apply_edit(
        build_conv_file().write_file(tmp_path), gl.passes.add_output("net/conv1/Relu")
    )
    model.save(tmp_path / "saved.tflite")
    outputs = create_interpreter(tmp_path / "saved.tflite").get_signature_runner()(image=IMAGE)
    assert {name: array.shape[-1] for name, array in outputs.items()} == {
        "features": 4,
        "net/conv1/Relu": 8,
    }


def test_rule_creates_ops(tmp_path):
    @gl.rule("tfl.CONV_2D", format="tflite")
    def split_activation(node, context):
        """A fused ReLU becomes an op of its own."""
        gl.require(node.attributes["fused_activation_function"].value == "RELU", "it has no ReLU")
        return context.op("RELU", context.like(node, fused_activation_function="NONE"))

    path = build_conv_file().write_file(tmp_path)
    model = apply_edit(path, split_activation)
    assert model.ops["op"].tolist() == ["CONV_2D", "RELU", "CONV_2D"]
    expected = run_interpreter(path, [IMAGE])
    np.testing.assert_allclose(run_saved_model(model, tmp_path, IMAGE), expected, atol=1e-5)


def test_save_keeps_other_signatures_metadata_and_associated_files(tmp_path):
    builder = FileBuilder()
    for key, op_type in [("add", "ADD"), ("multiply", "MUL")]:
        if builder.subgraph.operators:
            builder.add_subgraph()
        operands = [builder.add_input("x", [8]), builder.add_weight("w", CONV_WEIGHTS["b1"])]
        builder.set_outputs(builder.add_op(op_type, operands, builder.add_tensor("y", [8])))
        builder.add_signature(key, ["a"], ["b"])
    builder.table.buffers.append(schema.BufferT(list(b"1.5.0")))
    builder.table.metadata = [schema.MetadataT("min_runtime_version", 3)]
    path = builder.write_file(tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    assert "signature 'add'. The file also has 'multiply'" in repr(gl.load(path))

    model = pickle.loads(pickle.dumps(gl.load(path, signature="multiply")))
    model = apply_edit(model, gl.passes.replace_weight("w", np.full(8, 2)))
    model.save(path)
    interpreter = create_interpreter(path)
    x = make_random_array(8)
    np.testing.assert_array_equal(interpreter.get_signature_runner("multiply")(a=x)["b"], x * 2)
    sum_array = interpreter.get_signature_runner("add")(a=x)["b"]
    np.testing.assert_array_equal(sum_array, x + CONV_WEIGHTS["b1"])
    table = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    assert table.buffers[table.metadata[0].buffer].data.tobytes() == b"1.5.0"
    assert table.subgraphs[0].operators[0].opcodeIndex == 0
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"cat\ndog"


def test_weights_above_the_flatbuffer_limit_are_appended(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    path = build_conv_file().write_file(tmp_path)
    expected = run_interpreter(path, [IMAGE])
    np.testing.assert_array_equal(run_saved_model(gl.load(path), tmp_path, IMAGE), expected)
    saved_path = tmp_path / "saved.tflite"
    assert schema.ModelT.InitFromPackedBuf(saved_path.read_bytes()).buffers[1].offset > 1
    np.testing.assert_array_equal(gl.run(saved_path, IMAGE)["features"], expected[0])
