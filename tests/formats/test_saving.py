"""A save is atomic, overwrites no unrelated file, and leaves no stale file."""

import contextlib
import errno
import os
import re
import shutil
import signal
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.comparison.reproducers import save_reproducer
from graphlab.formats.onnx import writer
from graphlab.system.atomic_files import report_write_errors
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_dense_model,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

INPUT = make_random_array(1, 64)
SAVE_OPTIONS = {"m.onnx": {}, "m.param": {}, "m.c": {"side_file": True}, "m.py": {}, "m.pt2": {}}
MULTI_FILE_NAMES = ["m.onnx", "m.param", "m.c", "m.py"]


@pytest.fixture
def force_external_data(monkeypatch):
    """Every ONNX model is saved with a data file."""
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)


def build_model(file_name, seed=0):
    """A model that can be saved as `file_name`. Each `seed` gives other weights and shapes."""
    width = 64 + 8 * seed
    if file_name.endswith((".py", ".pt2")):
        torch = pytest.importorskip("torch", reason="the torch extra is not installed")
        return gl.load(torch.nn.Linear(width, width), make_random_array(1, width))
    model = gl.load(make_dense_model(seed, width), make_random_array(1, width))
    target = {"onnx": "onnx", "param": "ncnn", "c": "c"}[file_name.rpartition(".")[2]]
    return gl.convert(model, target, verify=False).model


def save_model(model, path):
    model.save(path, **SAVE_OPTIONS[path.name])


def read_directory(directory):
    return {
        path.name: path.read_bytes() if path.is_file() else None for path in directory.iterdir()
    }


@pytest.mark.parametrize("file_name", MULTI_FILE_NAMES)
def test_second_save_replaces_all_files(file_name, tmp_path, force_external_data):
    save_model(build_model(file_name), tmp_path / file_name)
    first_files = read_directory(tmp_path)
    save_model(build_model(file_name, seed=1), tmp_path / file_name)
    second_files = read_directory(tmp_path)
    assert len(second_files) == len(first_files) > 1
    assert set(first_files.values()).isdisjoint(second_files.values())


def test_second_save_replaces_the_header_of_c_with_integer_inputs(tmp_path):
    for index_count in (2, 3):
        text = f"(int64[{index_count}] i) => (y) {{ y = Gather(table, i) }}"
        model = parse_model(text, table=make_random_array(5, 4))
        gl.convert(model, "c", verify=False).model.save(tmp_path / "m.c")
    assert "_SIZE 12 " in (tmp_path / "m.h").read_text()


@pytest.mark.parametrize("has_earlier_save", [False, True])
@pytest.mark.parametrize("unrelated_name", ["m.bin", "m.h", "m.c.weights"])
def test_save_never_overwrites_unrelated_file(unrelated_name, has_earlier_save, tmp_path):
    path = tmp_path / ("m.param" if unrelated_name == "m.bin" else "m.c")
    if has_earlier_save:
        save_model(build_model(path.name), path)
    (tmp_path / unrelated_name).write_text("user data")
    files_before = read_directory(tmp_path)
    with expect_graphlab_error(f"would replace {unrelated_name}"):
        save_model(build_model(path.name, seed=1), path)
    assert read_directory(tmp_path) == files_before


def test_save_keeps_edited_header(tmp_path):
    model = build_model("m.c")
    model.save(tmp_path / "m.c")
    with (tmp_path / "m.h").open("a") as header:
        header.write("int my_function(void);\n")
    with expect_graphlab_error("would replace m.h"):
        model.save(tmp_path / "m.c")


def test_ncnn_save_keeps_onnx_external_data_of_equal_size(tmp_path):
    proto = parse_model(
        "(float[1, 2048] x) => (float[1, 2048] y) { y = Sub(w, x) }", w=make_random_array(1, 2048)
    )
    converted = gl.convert(proto, "ncnn", verify=False).model
    converted.save(tmp_path / "m.param")
    saved_size = (tmp_path / "m.bin").stat().st_size
    (tmp_path / "m.bin").unlink()
    source = parse_model(
        "(float[1, 2048] x) => (float[1, 2048] y) { y = Sub(w, x) }",
        w=make_random_array(1, 2048, seed=1),
    )
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    assert (tmp_path / "m.bin").stat().st_size == saved_size
    with expect_graphlab_error("would replace m.bin"):
        converted.save(tmp_path / "m.param")


def test_embedded_save_deletes_previous_data_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
        gl.load(make_dense_model()).save(tmp_path / "m.onnx")
    open_model = gl.load(tmp_path / "m.onnx")
    gl.load(make_dense_model(seed=1)).save(tmp_path / "m.onnx")
    assert os.listdir(tmp_path) == ["m.onnx"]
    assert_outputs_close(
        gl.run(open_model, INPUT), run_onnxruntime(make_dense_model(), {"x": INPUT})
    )


def test_save_keeps_data_files_of_other_models(tmp_path, force_external_data):
    (tmp_path / "m.onnx.data").write_text("user data")
    gl.load(make_dense_model()).save(tmp_path / "m.onnx")
    shutil.copy(tmp_path / "m.onnx", tmp_path / "backup.onnx")
    gl.load(make_dense_model(seed=1)).save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").read_text() == "user data"
    assert_outputs_close(
        run_onnxruntime(tmp_path / "backup.onnx", {"x": INPUT}),
        run_onnxruntime(make_dense_model(), {"x": INPUT}),
    )
    assert_outputs_close(
        run_onnxruntime(tmp_path / "m.onnx", {"x": INPUT}),
        run_onnxruntime(make_dense_model(seed=1), {"x": INPUT}),
    )


def test_save_keeps_weights_of_renamed_python_source(tmp_path):
    model = build_model("m.py")
    model.save(tmp_path / "m.py")
    (weights_path,) = tmp_path.glob("*.pt")
    (tmp_path / "m.py").rename(tmp_path / "backup.py")
    model.save(tmp_path / "m.py")  # the same weights need not be written again
    build_model("m.py", seed=1).save(tmp_path / "m.py")
    assert weights_path.is_file()
    assert len(list(tmp_path.glob("*.pt"))) == 2


@pytest.mark.parametrize("has_checksum", [True, False], ids=["current", "earlier release"])
def test_c_save_without_side_file_deletes_previous_side_file(has_checksum, tmp_path):
    model = build_model("m.c")
    path = tmp_path / "m.c"
    model.save(path, side_file=True)
    if not has_checksum:
        path.write_text(re.sub(r"/\* That file has the CRC-32.*\n", "", path.read_text()))
    model.save(path, side_file=False)
    assert sorted(os.listdir(tmp_path)) == ["m.c", "m.h"]


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), PermissionError(errno.EACCES, "Locked")], ids=repr
)
@pytest.mark.parametrize("is_after_rename", [False, True])
@pytest.mark.parametrize("file_name", MULTI_FILE_NAMES)
def test_failure_at_any_rename_leaves_complete_file_set(
    file_name, is_after_rename, error, tmp_path, monkeypatch, force_external_data
):
    old_model = build_model(file_name)
    new_model = build_model(file_name, seed=1)
    real_replace = os.replace

    def save_with_failure(directory, failing_index):
        """Whether the failure was reached."""
        directory.mkdir()
        save_model(old_model, directory / file_name)
        call_indices = iter(range(100))

        def replace_file(source, destination):
            is_failing = next(call_indices) == failing_index
            if is_after_rename or not is_failing:
                real_replace(source, destination)
            if is_failing:
                raise error

        with (
            monkeypatch.context() as patch,
            contextlib.suppress(KeyboardInterrupt, gl.GraphlabError),
        ):
            patch.setattr(os, "replace", replace_file)
            save_model(new_model, directory / file_name)
            return False
        return True

    save_model(old_model, tmp_path / file_name)
    old_files = read_directory(tmp_path)
    save_with_failure(tmp_path / "new", failing_index=None)
    new_files = read_directory(tmp_path / "new")
    index = 0
    while save_with_failure(tmp_path / str(index), index):
        assert read_directory(tmp_path / str(index)) in (old_files, new_files)
        index += 1
    assert index >= 2


def test_sigint_during_renames_is_deferred(tmp_path, monkeypatch):
    build_model("m.param").save(tmp_path / "m.param")
    new_model = build_model("m.param", seed=1)
    real_replace = os.replace

    def replace_file(source, destination):
        real_replace(source, destination)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace_file)
    with pytest.raises(KeyboardInterrupt):
        new_model.save(tmp_path / "m.param")
    assert sorted(os.listdir(tmp_path)) == ["m.bin", "m.param"]
    assert gl.load(tmp_path / "m.param").parameters == new_model.parameters


def test_concurrent_saves_leave_complete_file_set(tmp_path):
    models = [build_model("m.param", seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.save(tmp_path / "m.param"), models * 4))
    assert sorted(os.listdir(tmp_path)) == ["m.bin", "m.param"]
    assert gl.load(tmp_path / "m.param").parameters in {model.parameters for model in models}


def test_save_never_replaces_directory(tmp_path):
    (tmp_path / "m.param").mkdir()
    with expect_graphlab_error("it is a directory"):
        build_model("m.param").save(tmp_path / "m.param")
    assert os.listdir(tmp_path) == ["m.param"]


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Writes past the limit fail as they do on a full disk."""
    resource = pytest.importorskip("resource", reason="the limit is POSIX's")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("byte_count", [0, 10_000])
@pytest.mark.parametrize("file_name", SAVE_OPTIONS)
def test_full_disk_is_reported_and_keeps_previous_files(
    file_name, byte_count, tmp_path, force_external_data
):
    save_model(build_model(file_name), tmp_path / file_name)
    files_before = read_directory(tmp_path)
    model = build_model(file_name, seed=1)
    with (
        expect_graphlab_error(f"Cannot write .*{file_name}: the disk is full"),
        limit_file_size(byte_count),
    ):
        save_model(model, tmp_path / file_name)
    assert read_directory(tmp_path) == files_before


def test_numpy_short_write_is_reported_as_full_disk(tmp_path):
    with (
        expect_graphlab_error("the disk is full"),
        limit_file_size(10_000),
        report_write_errors(tmp_path),
    ):
        np.save(tmp_path / "x.npy", make_random_array(100_000))


@pytest.mark.skipif(sys.platform != "linux", reason="the compiler's messages are Linux's")
@pytest.mark.parametrize("operation", ["write the source", "compile", "weigh"])
def test_full_disk_is_reported_for_temporary_files(operation):
    tempfile.gettempdir()  # its first call writes a file to test each candidate directory
    # No other test compiles this graph, so the library is not cached.
    width = 11 + len(operation)
    proto = parse_model(
        f"(float[1, {width}] x) => (float[1, {width}] y) {{ y = MatMul(x, w) }}",
        w=make_random_array(width, width),
    )
    with (
        expect_graphlab_error("the disk is full"),
        limit_file_size(12_000 if operation == "compile" else 100),
    ):
        if operation == "weigh":
            gl.weigh(proto)
        else:
            gl.convert(proto, "c")


def save_op_reproducer(source, directory, op="c_op"):
    stepper = gl.step(source, INPUT).finish()
    subgraph = source.extract([op])
    inputs = {name: stepper[name] for name in subgraph.inputs}
    outputs = {name: stepper[name] for name in subgraph.outputs}
    return save_reproducer(subgraph, directory, inputs, outputs, source)


@pytest.mark.parametrize("has_manifest", [True, False], ids=["current", "earlier release"])
def test_reproducer_replaces_previous_reproducer(has_manifest, tmp_path):
    source = gl.load(make_dense_model())
    save_op_reproducer(source, tmp_path / "fault", "a_op")
    if not has_manifest:
        with zipfile.ZipFile(tmp_path / "fault/expected.npz", "a") as archive:
            archive.comment = b""
    path = save_op_reproducer(source, tmp_path / "fault")
    with (
        np.load(path.with_name("inputs.npz")) as inputs,
        np.load(path.with_name("expected.npz")) as expected,
    ):
        assert list(expected) == ["c"]
        assert_outputs_close(run_onnxruntime(path, dict(inputs)), dict(expected))
    assert len(os.listdir(path.parent)) == 3


@pytest.mark.parametrize("has_earlier_save", [False, True])
@pytest.mark.parametrize("unrelated_name", ["model.onnx", "inputs.npz", "expected.npz"])
def test_reproducer_never_overwrites_unrelated_file(unrelated_name, has_earlier_save, tmp_path):
    if has_earlier_save:
        save_op_reproducer(gl.load(make_dense_model()), tmp_path)
    (tmp_path / unrelated_name).write_text("user data")
    files_before = read_directory(tmp_path)
    with expect_graphlab_error("Choose an empty directory"):
        save_op_reproducer(gl.load(make_dense_model()), tmp_path)
    assert read_directory(tmp_path) == files_before


def test_reproducer_keeps_source_model_and_test_data(tmp_path):
    onnx.save(make_dense_model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=INPUT)
    np.savez(tmp_path / "expected.npz", **run_onnxruntime(make_dense_model(), {"x": INPUT}))
    with expect_graphlab_error("Choose an empty directory"):
        save_op_reproducer(gl.load(tmp_path / "model.onnx"), tmp_path)


def test_sample_detector_never_overwrites_other_model(tmp_path):
    gl.samples.paddle_detector(tmp_path)
    assert gl.load(gl.samples.paddle_detector(tmp_path)).parameters > 0
    (tmp_path / "inference.json").write_text("{}")
    with expect_graphlab_error("another model's inference.json"):
        gl.samples.paddle_detector(tmp_path)
