"""Reading .pt2 archives: without torch, in any encoding, and when they are corrupt."""

import contextlib
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import graphlab as gl
from tests.support import torch_models as models
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import (
    MATRIX,
    PROGRAM_ENTRY,
    assert_matches_module,
    export_archive,
    make_entry_replacer,
    repack_archive,
)

WEIGHT_CONFIG_ENTRY = "data/weights/model_weights_config.json"
INVALID_JSON_VALUES = [None, -1, "x", [], {}, 2**70]
DESCENT_PROBABILITY = 0.9
"""High enough that most corruptions reach a single argument of a node."""


@pytest.fixture(scope="module")
def archive_bytes(tmp_path_factory):
    return export_archive(tmp_path_factory.mktemp("archive")).read_bytes()


@pytest.fixture
def archive_path(archive_bytes, tmp_path):
    path = tmp_path / "model.pt2"
    path.write_bytes(archive_bytes)
    return path


def test_viewing_an_archive_imports_no_torch_and_keeps_scopes_and_source_lines(archive_path):
    path = archive_path.rename(archive_path.with_name("any.name"))
    code = f"""import sys; sys.modules["torch"] = None
import graphlab as gl
model = gl.load({str(path)!r})
assert model.to_networkx().nodes["conv2d"]["scope"] == "stem/0" and list(model.inputs) == ["x"]
assert model.format.get_source_line(model.get_node("conv2d")).endswith("x = self.stem(x)")
gl.explore(model).to_html()
print("viewed")
gl.run(model)"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "viewed" in process.stdout, process.stderr
    assert 'pip install "jupyter-graphlab[torch]"' in process.stderr.splitlines()[-1]


class SharedStorage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        storage = torch.randn(6, 6)
        self.base = torch.nn.Parameter(storage)
        self.strided_view = torch.nn.Parameter(storage[1:5, 2:].T)
        self.register_buffer("bfloat16_bias", torch.randn(4).bfloat16(), persistent=False)

    def forward(self, x):
        return x @ self.strided_view + self.bfloat16_bias + self.base.sum()


def convert_to_big_endian(entries):
    entries["byteorder"] = b"big"
    for name, data in entries.items():
        if "/weight_" in name:
            entries[name] = np.frombuffer(data, np.uint32).byteswap().tobytes()
        elif "/tensor_" in name:
            entries[name] = np.frombuffer(data, np.uint16).byteswap().tobytes()


def test_strided_shared_and_bfloat16_weights_are_read_in_any_encoding(tmp_path):
    module = SharedStorage()
    path = export_archive(tmp_path, module, (MATRIX,))
    assert_matches_module(path, module)
    assert_matches_module(repack_archive(path, convert_to_big_endian, zipfile.ZIP_DEFLATED), module)


def convert_to_aot_inductor(entries):
    entries["data/aotinductor/model/model.so"] = entries.pop(PROGRAM_ENTRY)


@pytest.mark.parametrize(
    ("edit_entries", "expected_message"),
    [
        (convert_to_aot_inductor, "AOTInductor"),
        (make_entry_replacer(PROGRAM_ENTRY, b'"major": 8', b'"major": 9'), "schema version 9"),
        (make_entry_replacer(PROGRAM_ENTRY, b'"nodes"', b'"other"'), "damaged.*nodes"),
        (
            make_entry_replacer(PROGRAM_ENTRY, b'"as_ints": [1, 1]', b'"as_sym_ints": [1, 1]'),
            "damaged.*as_sym_int",
        ),
        (
            make_entry_replacer(PROGRAM_ENTRY, b'"as_ints": [1, 1]', b'"as_optional_tensor": 1'),
            "damaged.*single key",
        ),
        (
            make_entry_replacer(WEIGHT_CONFIG_ENTRY, b'"use_pickle": false', b'"use_pickle": true'),
            "pickled",
        ),
        (
            make_entry_replacer(
                WEIGHT_CONFIG_ENTRY, b'"strides": [{"as_int": 27}', b'"strides": [{"as_int": 99}'
            ),
            "outside its storage",
        ),
        (dict.clear, "not an ONNX model|zip"),
    ],
)
def test_an_invalid_archive_is_rejected(edit_entries, expected_message, archive_path):
    with expect_graphlab_error(expected_message):
        gl.load(repack_archive(archive_path, edit_entries))


def test_a_checkpoint_is_rejected(tmp_path):
    torch.save(models.Convolutional().state_dict(), tmp_path / "weights.pt")
    with expect_graphlab_error("checkpoint"):
        gl.load(tmp_path / "weights.pt")


def test_a_corrupt_weight_fails_its_checksum(archive_path, archive_bytes):
    with zipfile.ZipFile(archive_path) as archive:
        weight_bytes = archive.read("model/data/weights/weight_0")
    archive_path.write_bytes(archive_bytes.replace(weight_bytes, weight_bytes[::-1]))
    with expect_graphlab_error("weight_0.*damaged"):
        gl.run(archive_path)


def test_a_truncated_archive_is_rejected(archive_path, archive_bytes):
    archive_path.write_bytes(archive_bytes[:5000])
    with expect_graphlab_error("truncated"):
        gl.load(archive_path)


def choose_random_key(container, rng):
    if isinstance(container, dict):
        return rng.choice(list(container))
    return rng.integers(len(container))


def corrupt_random_item(container, rng):
    """Replace one item, at a random depth of a JSON `container`, by an invalid value."""
    key = choose_random_key(container, rng)
    item = container[key]
    if isinstance(item, dict | list) and item and rng.random() < DESCENT_PROBABILITY:
        corrupt_random_item(item, rng)
    else:
        container[key] = INVALID_JSON_VALUES[rng.integers(len(INVALID_JSON_VALUES))]


def test_a_corrupt_program_gives_a_model_or_a_graphlab_error(tmp_path):
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    path = export_archive(tmp_path, models.ControlFlow(), (MATRIX,), dynamic_shapes=dynamic_shapes)
    rng = np.random.default_rng(0)

    def corrupt_program(entries):
        program = json.loads(entries[PROGRAM_ENTRY])
        corrupt_random_item(program["graph_module"], rng)
        entries[PROGRAM_ENTRY] = json.dumps(program).encode()

    loaded_count = 0
    for _ in range(300):
        with contextlib.suppress(gl.GraphlabError):
            model = gl.load(repack_archive(path, corrupt_program))
            if len(model.to_networkx()) == len(model.ops):
                loaded_count += 1
            gl.explore(model).close()
    assert loaded_count > 30
