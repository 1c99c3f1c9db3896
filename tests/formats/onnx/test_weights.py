"""Each way in which an ONNX file can store a weight."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphlab as gl
from graphlab.formats.onnx import wire_format
from tests.support.builders import (
    assert_outputs_close,
    make_dense_model,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
)
def test_extended_dtype_loads_runs_and_saves(dtype, tmp_path):
    weight = (np.arange(20001) % 9 - 4).astype(dtype)
    proto = parse_model("() => (y, z) { y = Cast<to = 1>(w)  z = CastLike(y, w) }", 25, w=weight)
    onnx.save(proto, tmp_path / "m.onnx")
    model = gl.load(tmp_path / "m.onnx")
    assert model.tensors.loc["w", "dtype"] == np.dtype(dtype).name
    model.save(tmp_path / "copy.onnx")
    for outputs in (gl.run(model), gl.run(tmp_path / "copy.onnx")):
        assert outputs["y"].tolist() == weight.astype(float).tolist()
        assert outputs["z"].dtype == dtype
        assert (outputs["z"] == weight).all()


def test_weights_are_not_inputs_in_ir_version_3():
    text = "(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    proto = parse_model(text, 7, w=make_random_array(2))
    proto.ir_version = 3
    model = gl.load(proto)
    assert list(model.inputs) == ["x"]
    assert_outputs_close(gl.run(model, make_random_array(2)), {"y": 2 * make_random_array(2)})


def test_sparse_weight_is_densified():
    proto = parse_model("(float[4] x) => (y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([5]), "w")
    indices = numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    assert gl.run(proto, np.zeros(4, np.float32))["y"].tolist() == [0, 0, 5, 0]


def move_weights_to_float_data(graph):
    for tensor in graph.initializer:
        tensor.float_data.extend(numpy_helper.to_array(tensor).ravel())
        tensor.ClearField("raw_data")


def move_weights_to_constant_ops(graph):
    while graph.initializer:
        tensor = graph.initializer.pop()
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))


@pytest.mark.parametrize("storage", ["raw", "floats", "constant", "one file", "many files"])
def test_weights_load_from_each_storage(storage, tmp_path):
    proto = make_dense_model()
    feeds = {"x": make_random_array(2, 64)}
    expected = run_onnxruntime(proto, feeds)
    if storage == "floats":
        move_weights_to_float_data(proto.graph)
    elif storage == "constant":
        move_weights_to_constant_ops(proto.graph)
    path = tmp_path / "模型 one.ONNX"
    onnx.save(
        proto,
        path,
        format="protobuf",
        save_as_external_data="file" in storage,
        all_tensors_to_one_file=storage == "one file",
    )
    gl.load(tmp_path).save(tmp_path / "copy.onnx")
    assert_outputs_close(gl.run(path, feeds["x"]), expected)
    assert_outputs_close(run_onnxruntime(tmp_path / "copy.onnx", feeds), expected)


def test_single_file_over_2_gb_loads_without_reading_weights(tmp_path):
    size = 2**31 + 4096
    tensor = TensorProto(name="w", data_type=TensorProto.UINT8, dims=[size])
    initializer_header = wire_format.encode_initializer_header(tensor, size)
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.write(parse_model("() => (y) { y = Identity(w) }").SerializeToString())
        file.write(wire_format.encode_graph_header(len(initializer_header) + size))
        file.write(initializer_header)
        file.truncate(file.tell() + size)  # a sparse file, which takes no disk space
    assert gl.load(tmp_path / "huge.onnx").outputs["y"] == ("uint8", (size,))


def test_large_weight_with_an_explicit_default_location_loads(tmp_path):
    """`onnx.load` leaves that field on each tensor that it has read from a data file."""
    weight = make_random_array(wire_format.MAX_INLINE_BYTES)
    proto = parse_model("() => (y) { y = Neg(w) }", w=weight)
    proto.graph.initializer[0].data_location = TensorProto.DEFAULT
    onnx.save(proto, tmp_path / "model.onnx")
    np.testing.assert_array_equal(gl.run(tmp_path / "model.onnx")["y"], -weight)
