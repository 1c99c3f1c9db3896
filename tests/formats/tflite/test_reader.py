"""Opening .tflite files: names, traits, signatures, and errors."""

import sys

import ml_dtypes
import numpy as np
import pytest
from flatbuffers import flexbuffers
from hypothesis import given, settings
from hypothesis import strategies as st

import graphlab as gl
from graphlab.formats.tflite import sparsity
from graphlab.formats.tflite.schema import load_schema
from graphlab.model.graph import get_attributes
from graphlab.ui.details import get_op_details
from tests.support.builders import expect_graphlab_error, make_dense_model
from tests.support.tflite_files import (
    FileBuilder,
    build_conv_file,
    build_loop_file,
    build_sparse_file,
    schema,
)


def test_graph_has_signature_names_attributes_and_costs(tmp_path):
    path = build_conv_file().write_file(tmp_path, "model.bin")
    model = gl.load(path)
    assert {name: str(dtype) for name, dtype in model.outputs.items()} == {
        "features": "float32[?, 8, 10, 4]"
    }
    node = model.get_node("net/conv1/Relu")
    attributes = get_attributes(node)
    assert (attributes["padding"], attributes["stride_w"]) == ("SAME", 1)
    assert model.format.get_caption(node) == "RELU"
    assert model.parameters == 8 * 27 + 8 + 4 * 72 + 4
    ops = gl.load(path, np.zeros((1, 10, 12, 3), np.float32)).ops
    assert ops["scope"].tolist() == ["net/conv1", "net"]
    assert ops["flops"].tolist() == [960 * (2 * 27 + 1), 320 * 2 * 72]


@pytest.mark.parametrize(
    ("op_type", "table", "input_shapes", "output_shape", "multiply_adds"),
    [
        ("DEPTHWISE_CONV_2D", None, [[1, 5, 5, 4], [1, 3, 2, 8]], [1, 3, 4, 8], 96 * 6),
        ("CONV_3D", None, [[1, 2, 2, 2, 3], [2, 2, 2, 3, 5]], [1, 1, 1, 1, 5], 5 * 24),
        ("TRANSPOSE_CONV", None, [[4], [5, 2, 2, 3], [1, 4, 4, 3]], [1, 8, 8, 5], 48 * 20),
        ("FULLY_CONNECTED", None, [[2, 3, 4], [5, 12]], [2, 5], 10 * 12),
        ("BATCH_MATMUL", "BatchMatMul", [[2, 7, 3], [2, 7, 5]], [2, 3, 5], 30 * 7),
    ],
)
def test_flops_follow_channels_last_weights(
    op_type, table, input_shapes, output_shape, multiply_adds, tmp_path
):
    builder = FileBuilder()
    inputs = [builder.add_input(f"x{index}", shape) for index, shape in enumerate(input_shapes)]
    fields = {"adjX": True} if table else {}
    output = builder.add_tensor("y", output_shape)
    builder.set_outputs(builder.add_op(op_type, inputs, output, table, **fields))
    assert gl.load(builder.write_file(tmp_path)).ops["flops"].tolist() == [2 * multiply_adds]


def test_scope_omits_the_package_of_a_module_class(tmp_path):
    builder = FileBuilder()
    name = "my.models.Net/torch.nn.modules.conv.Conv2d_stem/abs;"
    builder.set_outputs(
        builder.add_op("ABS", [builder.add_input("x", [2])], builder.add_tensor(name, [2]))
    )
    assert gl.load(builder.write_file(tmp_path)).ops["scope"].tolist() == ["Net/Conv2d_stem"]


def test_only_integer_tensors_are_quantized(tmp_path):
    half_model = gl.load(build_conv_file(weight_dtype="float16").write_file(tmp_path))
    assert not any(half_model.dialect.get_traits(node).is_quantized for node in half_model.graph)
    hybrid_model = gl.load(build_conv_file(weight_dtype="int8").write_file(tmp_path))
    assert hybrid_model.dialect.get_traits(hybrid_model.graph[0]).is_dynamically_quantized
    table = hybrid_model.quantization_table
    assert table.describe_qparams(hybrid_model.get_value("w1")) == "per channel, axis 0"


def test_sparse_weight_is_shown_dense(tmp_path):
    builder, dense = build_sparse_file()
    weight = gl.load(builder.write_file(tmp_path)).get_value("w")
    np.testing.assert_array_equal(weight.const_value.numpy(), dense)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(order=st.permutations(range(3)), sparse_levels=st.tuples(*[st.booleans()] * 4))
def test_sparse_compression_round_trips(order, sparse_levels):
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((3, 4, 6)) * (rng.random((3, 4, 6)) < 0.1)
    layout = sparsity.SparseLayout((*order, 3), (2,), (2,), (*sparse_levels[:3], False))
    elements, parameters = sparsity.compress_array(dense, layout)
    np.testing.assert_array_equal(
        sparsity.decompress_array(elements, parameters, dense.shape), dense
    )


def test_int4_weight_is_unpacked_low_bits_first(tmp_path):
    builder = FileBuilder()
    packed = np.array([0xF1, 0x07], np.uint8)
    weight = builder.add_weight("w", packed, shape=[3], dtype="int4", scale=0.5)
    builder.set_outputs(builder.add_op("DEQUANTIZE", [weight], builder.add_tensor("y", [3])))
    array = gl.load(builder.write_file(tmp_path)).get_value("w").const_value.numpy()
    assert array.dtype == ml_dtypes.int4
    assert array.astype(int).tolist() == [1, -1, 7]


def test_custom_op_opens_and_names_the_op_that_cannot_run(tmp_path):
    builder = FileBuilder()
    x = builder.add_input("x", [4])
    x = builder.add_op("ABS", [x], builder.add_tensor("magnitude", [4]))
    builder.set_outputs(builder.add_op("FlexErf", [x], builder.add_tensor("y", [4])))
    builder.subgraph.operators[-1].customOptions = list(flexbuffers.Dumps({"alpha": 2}))
    model = gl.load(builder.write_file(tmp_path))
    assert "no kernel for the custom op 'FlexErf'" in repr(model)
    assert "alpha=2" in get_op_details(model, model.get_node("y"))["doc"]
    for runtime in ("litert", "litert-graph"):
        with expect_graphlab_error("m.tflite.*custom op 'FlexErf'.*up to op 'y'"):
            gl.run(model.on(runtime))
    inputs = np.array([-1, 2, -3, 4], np.float32)
    assert gl.run(model.extract(["magnitude"]), inputs)["magnitude"].tolist() == [1, 2, 3, 4]


def test_signature_must_exist(tmp_path):
    with expect_graphlab_error("no signature 'serving'. Did you mean 'serving_default'"):
        gl.load(build_conv_file().write_file(tmp_path), signature="serving")
    with expect_graphlab_error("has no signatures to choose from"):
        gl.load(make_dense_model(), signature="serving")


def set_field(table, **fields):
    vars(table).update(fields)


CORRUPTIONS = {
    "refers to tensor 99": lambda file: set_field(file.subgraphs[0].operators[0], inputs=[99]),
    "refers to opcode 9": lambda file: set_field(file.subgraphs[0].operators[0], opcodeIndex=9),
    "has 4 bytes, and shape": lambda file: set_field(file.subgraphs[0].tensors[2], shape=[2**30]),
    "element type 99": lambda file: set_field(file.subgraphs[0].tensors[0], type=99),
    "is defined twice": lambda file: set_field(file.subgraphs[0].operators[0], outputs=[0]),
    "calls itself": lambda file: set_field(
        file.subgraphs[0].operators[0].builtinOptions, bodySubgraphIndex=0
    ),
    "ends after the file": lambda file: set_field(file.buffers[1], data=None, offset=8, size=2**40),
    "schema version is 2": lambda file: set_field(file, version=2),
    "refers to subgraph 0": lambda file: set_field(file, subgraphs=[]),
}


@pytest.mark.parametrize("reason", CORRUPTIONS)
def test_corrupt_file_error_gives_the_reason(reason, tmp_path):
    builder = build_loop_file()
    CORRUPTIONS[reason](builder.table)
    with expect_graphlab_error(f"m.tflite is not a valid TFLite file: .*{reason}"):
        gl.load(builder.write_file(tmp_path))


def test_truncated_or_foreign_contents_are_rejected(tmp_path):
    path = build_conv_file().write_file(tmp_path)
    path.write_bytes(path.read_bytes()[:500])
    with expect_graphlab_error("as in a truncated file"):
        gl.load(path)
    path.write_bytes(b"some other contents")
    with expect_graphlab_error("lacks the identifier TFL3"):
        gl.load(path)


def test_weight_without_data_leaves_the_graph_viewable(tmp_path):
    builder = build_conv_file()
    builder.table.buffers[1] = schema.BufferT()
    model = gl.load(builder.write_file(tmp_path))
    assert len(model.ops) == 2
    with expect_graphlab_error("can only be viewed. Tensor 'w1' has no data"):
        gl.run(model)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    path = build_conv_file().write_file(tmp_path)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    monkeypatch.setattr("graphlab.formats.tflite.reader.load_schema", load_schema.__wrapped__)
    with expect_graphlab_error(r"jupyter-graphlab\[litert\]"):
        gl.load(path)
