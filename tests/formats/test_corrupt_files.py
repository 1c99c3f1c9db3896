"""Corrupt and oversized files of every format, and unusual paths."""

import json
import random
import subprocess
import sys

import onnx
import pytest

import graphlab as gl
from graphlab.formats.onnx.wire_format import encode_graph_header
from graphlab.system import source_files
from tests.support.builders import make_dense_model
from tests.support.fuzzing import FUZZ_TARGETS, corrupt_bytes, try_load_model

TRIAL_COUNTS = [500, pytest.param(10_000, marks=pytest.mark.extended)]
EXCESSIVE_OP_COUNT = 1_000_001

RUN_WITH_RESOURCE_LIMITS = """
import resource, sys
import graphlab as gl

gl.run(gl.samples.cnn())
resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (25, 25))
for name in sys.argv[1:]:
    try:
        print(name, "ran", list(gl.run(name)))
    except gl.GraphlabError as error:
        print(error)
"""


@pytest.mark.parametrize("trial_count", TRIAL_COUNTS)
@pytest.mark.parametrize("target_name", FUZZ_TARGETS)
def test_corrupt_file_loads_or_raises_graphlab_error(
    target_name, trial_count, tmp_path, monkeypatch
):
    # Skip the delay that makes a later modification of the file detectable.
    monkeypatch.setattr(source_files, "_CLOCK_TICK_SECONDS", 0)
    target = FUZZ_TARGETS[target_name]()
    assert try_load_model(target.write_files(target.valid_bytes, tmp_path))
    rng = random.Random(0)
    loaded_count = 0
    for _ in range(trial_count):
        path = target.write_files(corrupt_bytes(target.valid_bytes, rng), tmp_path)
        if try_load_model(path):
            loaded_count += 1
    assert 0 < loaded_count < trial_count


def build_onnx_with_oversized_weight():
    proto = make_dense_model()
    weight = onnx.TensorProto(name="w1", data_type=1, dims=[2**20, 2**20], raw_data=bytes(4))
    proto.graph.initializer[0].CopyFrom(weight)
    return proto.SerializeToString()


def build_onnx_with_excessive_ops():
    """Protobuf merges a second graph field into the first."""
    empty_nodes = b"\x0a\x00" * 2**20
    graph_field = encode_graph_header(len(empty_nodes)) + empty_nodes
    return make_dense_model().SerializeToString() + graph_field


def build_pir_with_excessive_ops():
    block = {"ops": [{}] * EXCESSIVE_OP_COUNT}
    document = {"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [block]}]}}
    return json.dumps(document).encode()


def build_ncnn_param(layer):
    return f"7767517\n2 2\nInput x 0 1 x 0=8 1=8 2=1\n{layer}\n".encode()


def write_pt2_with_excessive_ops(directory):
    target = FUZZ_TARGETS["pt2-json"]()
    program = json.loads(target.valid_bytes)
    empty_node = {"target": "", "inputs": [], "outputs": [], "metadata": {}}
    program["graph_module"]["graph"]["nodes"] = [empty_node] * EXCESSIVE_OP_COUNT
    return target.write_files(json.dumps(program).encode(), directory)


def write_oversized_files(directory):
    """Return the name of each file, with a part of its expected error message."""
    nested_expression = "+(" * 10**5
    cases = [
        ("weight.onnx", build_onnx_with_oversized_weight(), "needs 4,398,046,511,104 bytes"),
        ("many.onnx", build_onnx_with_excessive_ops(), "1,000,000 ops"),
        ("many.json", build_pir_with_excessive_ops(), "1,000,000 ops"),
        ("deep.json", b'{"base_code":' + b"[" * 10**6, "damaged"),
        ("many.param", b"7767517\n2000000 1\n", "1,000,000"),
        ("weight.param", build_ncnn_param("InnerProduct f 1 1 x y 0=2 2=2000000000"), "truncated"),
        ("result.param", build_ncnn_param("Interp f 1 1 x y 0=1 3=900000 4=900000"), "too large"),
        (
            "deep.param",
            build_ncnn_param(f'Reshape f 1 1 x y 6="{nested_expression}"'),
            "are over 100 deep",
        ),
    ]
    (directory / "weight.bin").write_bytes(bytes(64))
    expected_messages = {}
    for name, contents, expected_message in cases:
        (directory / name).write_bytes(contents)
        expected_messages[name] = expected_message
    expected_messages[write_pt2_with_excessive_ops(directory).name] = "1,000,000 ops"
    return expected_messages


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits are Linux's")
def test_oversized_file_is_rejected_within_memory_and_time_limits(tmp_path):
    expected_messages = write_oversized_files(tmp_path)
    command = [sys.executable, "-c", RUN_WITH_RESOURCE_LIMITS, *expected_messages]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    for line, (name, expected_message) in zip(lines, expected_messages.items(), strict=True):
        assert name in line
        assert expected_message in line


@pytest.mark.parametrize("target_name", ["onnx", "pt2", "pir", "ncnn", "pnnx", "tflite"])
def test_path_with_spaces_chinese_and_upper_case_loads(target_name, tmp_path):
    directory = tmp_path / "我的 模型"
    directory.mkdir()

    def make_unusual_path(path):
        return directory / f"模 型{path.name.removeprefix('m').upper()}"

    target = FUZZ_TARGETS[target_name]()
    model_path = target.write_files(target.valid_bytes, directory)
    original_model = gl.load(model_path)
    expected_ops = original_model.ops
    for path in list(directory.iterdir()):
        path.rename(make_unusual_path(path))
    for source in (directory, make_unusual_path(model_path)):
        model = gl.load(source)
        assert model.ops.equals(expected_ops)
        assert not model.notes
