"""Reading .param and .bin files."""

import json
import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.bin_file import encode_buffer
from graphlab.formats.ncnn.buffers import get_layer_buffers
from tests.formats.ncnn.small_model import (
    IMAGE,
    KERNEL,
    PARAM_TEXT,
    assert_small_model_output,
    write_small_model,
)
from tests.support.builders import (
    SHARED_DIRECTORY,
    expect_graphlab_error,
    make_random_array,
    needs_shared,
)

FLOAT32_TAG = struct.pack("<I", 0x0002C056)
FLOAT16_TAG = struct.pack("<I", 0x01306B47)
LOOKUP_TABLE_TAG = struct.pack("<I", 1)
MAX_RUN_PARAMETERS = 10**7


def test_parameters_have_names_and_blobs_have_shapes(tmp_path):
    model = gl.load(write_small_model(tmp_path))
    attributes = model.to_networkx().nodes["conv"]["attributes"]
    assert attributes["kernel_w"] == 3
    assert attributes["activation_params"] == [0, 6]
    assert list(model.ops["shape"]) == [(5, 6, 8), (5,), (2,)]
    pixel_count = 6 * 8
    fused_clip_flops = 5 * pixel_count
    assert model.ops["flops"]["conv"] == 2 * KERNEL.size * pixel_count + fused_clip_flops
    documentation = model.format.get_op_documentation(model, model.get_node("conv"))
    assert "activation_type 3 is clip" in documentation.text


def test_bin_path_and_directory_resolve_to_the_param_file(tmp_path):
    write_small_model(tmp_path)
    assert gl.load(tmp_path / "m.bin").name == "m.param"
    assert gl.load(tmp_path).name == "m.param"


def test_pickled_model_gives_the_same_output(tmp_path):
    model = gl.load(write_small_model(tmp_path))
    restored_model = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(gl.run(restored_model)["y"], gl.run(model)["y"])


def test_loading_imports_neither_ncnn_nor_torch(tmp_path):
    path = write_small_model(tmp_path)
    code = f"import graphlab as gl, sys; gl.load({str(path)!r}).ops"
    code += "; print({'ncnn', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_float32_float16_and_lookup_table_encodings_are_decoded(tmp_path):
    table = make_random_array(256)
    indices = np.arange(KERNEL.size, dtype=np.uint8)
    float16_kernel = KERNEL.astype(np.float16)
    table_kernel = table[indices].reshape(KERNEL.shape)
    for kernel_buffer, kernel in [
        (FLOAT32_TAG + KERNEL.tobytes(), KERNEL),
        (FLOAT16_TAG + float16_kernel.tobytes(), float16_kernel),
        (LOOKUP_TABLE_TAG + table.tobytes() + indices.tobytes(), table_kernel),
    ]:
        model = gl.load(write_small_model(tmp_path, kernel_buffer=kernel_buffer))
        np.testing.assert_array_equal(gl.step(model)["conv.weight"], kernel)
        assert_small_model_output(gl.run(model, IMAGE)["y"], kernel)


@pytest.mark.parametrize(
    "param_text",
    [
        pytest.param(PARAM_TEXT.replace("\n", "\r\n"), id="crlf"),
        pytest.param("\ufeff" + PARAM_TEXT.replace("\n", " \n\n"), id="bom_and_blank_lines"),
        pytest.param(PARAM_TEXT.strip(), id="no_final_newline"),
    ],
)
def test_whitespace_variants_are_accepted(param_text, tmp_path):
    assert_small_model_output(gl.run(write_small_model(tmp_path, param_text), IMAGE)["y"])


def test_truncated_param_file_is_rejected(tmp_path):
    for length in range(1, PARAM_TEXT.index("2=10")):
        with expect_graphlab_error("m.param"):
            gl.load(write_small_model(tmp_path, PARAM_TEXT[:length]))


def test_bin_file_of_the_wrong_size_is_rejected(tmp_path):
    path = write_small_model(tmp_path)
    valid_bytes = path.with_suffix(".bin").read_bytes()
    for corrupt_bytes, cause in [
        (valid_bytes[:-8], "truncated.*within layer 'fc'"),
        (b"", "truncated"),
        (valid_bytes * 2, "another model"),
    ]:
        path.with_suffix(".bin").write_bytes(corrupt_bytes)
        with expect_graphlab_error(cause):
            gl.load(path)


def test_model_without_bin_file_loads_but_cannot_run_or_be_saved(tmp_path):
    path = write_small_model(tmp_path)
    path.with_suffix(".bin").unlink()
    assert gl.load(path).parameters == 150
    with expect_graphlab_error(r"m\.bin is missing"):
        gl.run(path)
    with expect_graphlab_error(r"m\.bin is missing"):
        gl.load(path).save(tmp_path / "copy.param")
    assert os.listdir(tmp_path) == ["m.param"]


@pytest.mark.parametrize("layer_type", ["ConvolutionLike", "InnerProductV2"])
def test_a_custom_layer_may_start_with_the_name_of_a_built_in_one(layer_type, tmp_path):
    model = gl.load(write_small_model(tmp_path, PARAM_TEXT.replace("Pooling", layer_type)))
    assert model.ops.loc["pool", "op"] == layer_type
    np.testing.assert_array_equal(gl.step(model)["conv.weight"], KERNEL)


def test_weights_after_a_custom_layer_with_weights_are_unavailable(tmp_path):
    path = write_small_model(tmp_path, PARAM_TEXT.replace("Pooling", "CustomPooling"))
    with path.with_suffix(".bin").open("ab") as file:
        file.write(bytes(8))
    model = gl.load(path)
    assert "Custom layer 'pool' (CustomPooling) seems to have weights" in model.notes[0]
    np.testing.assert_array_equal(gl.step(model)["conv.weight"], KERNEL)
    with expect_graphlab_error("Step only as far as that layer"):
        model.graph.initializers["fc.weight"].const_value.numpy()


@needs_shared
def test_parameter_names_match_ncnn_documentation():
    reference = json.loads((SHARED_DIRECTORY / "data/ncnn/ncnn_param_ids.json").read_text())
    for layer_type, parameters in reference.items():
        expected_names = {int(key): name for key, (name, _) in parameters.items()}
        assert expected_names.items() <= layers.get_parameter_names(layer_type).items(), layer_type


def write_random_weights(model, path):
    with path.open("wb") as file:
        for node in model.graph:
            for buffer in get_layer_buffers(node):
                fan_in = np.prod(buffer.shape[1:])
                weight = make_random_array(*buffer.shape) / np.float32(fan_in**0.5)
                if "scale" in buffer.role:
                    weight = abs(weight) + 20
                file.write(encode_buffer(buffer, weight))


@needs_shared
@pytest.mark.parametrize(
    "name", ["mobilenet_v3", "squeezenet_int8", "yolov4-tiny", "vision_transformer", "qwen3"]
)
def test_published_graph_loads_and_its_inferred_shapes_match_a_run(name, tmp_path):
    (path,) = (SHARED_DIRECTORY / "data/ncnn").glob(f"{name}*.param")
    model = gl.load(path)
    layer_columns = [line.split() for line in path.read_text().splitlines()[2:]]
    expected_names = [columns[1] for columns in layer_columns if columns[0] != "Input"]
    assert list(model.to_networkx()) == expected_names

    if model.parameters < MAX_RUN_PARAMETERS:
        write_random_weights(model, tmp_path / "random.bin")
        stepper = gl.step(gl.load(path, weights=tmp_path / "random.bin")).finish()
        for blob_name, shape in model.tensors["shape"].items():
            assert "?" in shape or stepper[blob_name].shape == shape
