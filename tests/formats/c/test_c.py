"""Generating C, and checking ports that were written by hand."""

import ctypes
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import zoo
from random_layers import generate_random_network

import graphlab as gl
from graphlab.cli import main
from tests.support.builders import (
    assert_outputs_close,
    download_or_skip,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

CNN = gl.samples.cnn()
IMAGE = gl.samples.image()


@pytest.fixture(scope="module")
def history():
    return gl.convert(CNN, "c", inputs=IMAGE)


@pytest.fixture(scope="module")
def merged_networks():
    """Many random networks in one graph, so that one build tests them all."""
    merged = None
    feeds = {}
    for seed in range(260):
        proto, (case, _) = generate_random_network(seed, static_shape=True)
        if any(node.op_type == "RNN" for node in proto.graph.node):
            continue  # With random weights it is chaotic, so any two runtimes diverge.
        try:
            gl.convert(proto, "c", verify=False)
        except gl.GraphlabError:
            continue
        proto = onnx.compose.add_prefix(proto, f"{seed}_")
        feeds[f"{seed}_x"] = case["x"]
        if merged is None:
            merged = onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import)
        merged.graph.MergeFrom(proto.graph)
    assert len(feeds) > 220
    return gl.convert(merged, "c", verify=False).model, feeds, run_onnxruntime(merged, feeds)


def generate_main_source(sizes, input_count):
    """Return a program that reads the inputs from stdin and writes the outputs to stdout.

    Each array has a heap block of exactly its size, so the sanitizer detects any overflow.
    """
    count = len(sizes)
    arguments = ", ".join(f"a[{index}]" for index in range(count))
    return f"""#include <stdio.h>\n#include <stdlib.h>\n#include "net.h"
        int main(void) {{
            size_t sizes[] = {{{", ".join(map(str, sizes))}}}; float *a[{count}]; int i, bad = 0;
            for (i = 0; i < {count}; i++) a[i] = (float *)malloc(4 * sizes[i]);
            for (i = 0; i < {input_count}; i++) bad |= fread(a[i], 4, sizes[i], stdin) != sizes[i];
            for (i = 0; i < 2; i++) net_run({arguments});
            for (i = {input_count}; i < {count}; i++) fwrite(a[i], 4, sizes[i], stdout);
            for (i = 0; i < {count}; i++) free(a[i]);
            return bad; }}"""


def compile_and_run(directory, inputs, expected_outputs, command):
    """Build net.c as an executable with the compiler `command`, and return its flat outputs."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    sizes = [array.size for array in (*inputs, *expected_outputs)]
    (directory / "main.c").write_text(generate_main_source(sizes, len(inputs)))
    sources = [directory / "net.c", directory / "main.c"]
    executable = directory / "main"
    subprocess.run(
        [*command, "-Wall", "-Wextra", "-Werror", *sources, "-o", executable, "-lm"], check=True
    )
    input_bytes = b"".join(array.tobytes() for array in inputs)
    output_bytes = subprocess.check_output([executable], input=input_bytes)
    output_offsets = np.cumsum(sizes[len(inputs) : -1])
    return np.split(np.frombuffer(output_bytes, np.float32), output_offsets)


SANITIZER_FLAGS = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("gcc -O3", marks=pytest.mark.extended),
        pytest.param("clang -O3 -march=native", marks=pytest.mark.extended),
        f"gcc {SANITIZER_FLAGS} -march=native",
        f"gcc {SANITIZER_FLAGS}",
    ],
)
def test_every_kernel_compiles_without_warnings_and_matches_onnxruntime(
    command, merged_networks, tmp_path
):
    model, feeds, expected = merged_networks
    model.save(tmp_path / "net.c", side_file=True)
    outputs = compile_and_run(tmp_path, feeds.values(), expected.values(), command.split())
    for actual, (name, array) in zip(outputs, expected.items(), strict=True):
        tolerance = 1e-5 * max(np.abs(array).max(), 0.1)
        np.testing.assert_allclose(actual, array.ravel(), 0, tolerance, err_msg=name)


def test_saved_files_are_self_contained_and_link_with_cpp(history, tmp_path):
    history.model.save(tmp_path / "net.c")
    assert sorted(os.listdir(tmp_path)) == ["net.c", "net.h"]
    assert "void net_run(const float *in0, float *out0);" in (tmp_path / "net.h").read_text()
    (tmp_path / "app.cpp").write_text(
        '#include "net.h"\nfloat x[NET_IN0_SIZE], y[NET_OUT0_SIZE];\n'
        'extern "C" float *first() { net_run(x, y); return y; }'
    )
    subprocess.run(
        "cc -O3 -shared -fPIC -Werror net.c app.cpp -o net.so -lm".split(), cwd=tmp_path, check=True
    )
    assert "alloc" not in subprocess.check_output(["nm", "-u", tmp_path / "net.so"], text=True)
    first = ctypes.CDLL(tmp_path / "net.so").first
    first.restype = ctypes.POINTER(ctypes.c_float * 10)
    np.testing.assert_allclose(first().contents, gl.run(CNN, 0 * IMAGE)["scores"][0], rtol=1e-5)


def test_each_optimization_is_a_step_and_intermediate_models_run(history):
    rules = [step.rule for step in history.steps]
    expected = """fold_batch_norm choose_layout fuse_residual fuse_activation pack_weights
        specialise_on_shapes block_for_registers apply_winograd"""
    assert set(expected.split()) <= set(rules)
    assert history.verified
    assert all(step.source_pass.explanation for step in history.steps)
    intermediate = history.after(rules.index("pack_weights") + 3)
    assert {"conv", "conv_plain"} <= set(intermediate.ops["op"])
    assert_outputs_close(gl.run(intermediate), gl.run(CNN, IMAGE))


def test_a_c_model_steps_profiles_and_diffs(history):
    model = history.model
    stepper = gl.step(model).run_to("/stem/Conv")
    assert stepper["/stem/Conv"].shape == (1, 32, 32, 24)
    result = gl.diff(model, CNN)
    assert result.ok
    assert set(result.table["status"]) == {"ok"}
    (fault,) = gl.diff(model, gl.samples.cnn(broken=True)).faults
    assert fault.ops == ["/block.1/second/Conv"]
    assert "winograd" in gl.profile(model).by_type.index


def test_buffers_with_overlapping_lifetimes_have_disjoint_addresses(merged_networks, history):
    for model in (merged_networks[0], history.model):
        plan = gl.plan_memory(model)
        offset, size, first, last = plan.table.to_numpy().T[..., None]
        end = offset + size
        lifetimes_overlap = (first <= last.T) & (last >= first.T)
        addresses_overlap = (offset < end.T) & (end > offset.T)
        # Each buffer overlaps only itself.
        assert (lifetimes_overlap & addresses_overlap).sum() == len(size)
        assert end.max() == plan.arena_bytes <= 1.15 * plan.lower_bound
    assert plan.lower_bound == 3 * 32 * 32 * 24 * 4
    assert len(plan.plot().data) == 3


@pytest.mark.extended
def test_weigh_compares_runtimes_on_the_ocr_classifier(tmp_path):
    path = download_or_skip(zoo.MODELS["ocr-cls"])
    options = gl.weigh(path, zoo.generate_feeds("ocr-cls"))
    assert list(options.table.index[-3:]) == ["onnxruntime all", "ncnn", "c"]
    assert options.table["error"].max() < 1e-5
    assert options.table["shipped_mb"].idxmin() == "c"
    assert options.plot().data


def test_model_names_cannot_inject_code(tmp_path):
    proto = parse_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=make_random_array(4))
    hostile_name = '*/ #error x \\\n#error y ??/\n/* $(touch z) %s " 名'
    proto.graph.name = proto.graph.node[0].name = hostile_name
    path = tmp_path / "3 模型-v2.c"
    gl.convert(onnx.compose.add_prefix(proto, hostile_name), "c", verify=False).model.save(path)
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-fsyntax-only", path, path.with_suffix(".h")], check=True
    )
    assert "void net_3_v2_run(" in path.read_text() and "#error" not in path.read_text()


def test_conversion_errors_name_their_remedy(history, tmp_path, monkeypatch, capsys):
    with expect_graphlab_error("fixed shapes.*fix_shapes"):
        gl.convert(CNN, "c")
    unsupported_model = parse_model(
        "(float[n] x) => (float[n] y) { r = Relu(x)  a = Hardmax(r)  y = Bernoulli(a) }"
    )
    codes = {finding.ops[0]: finding.code for finding in gl.check(unsupported_model, "c").findings}
    assert codes == {"r_op": "dynamic-shape", "a_op": "unsupported-op", "y_op": "unsupported-op"}
    monkeypatch.setenv("CC", "no-such-compiler")
    onnx.save(CNN, tmp_path / "m.onnx")
    paths = [str(tmp_path / "m.onnx"), str(tmp_path / "net.c")]
    assert main(["convert", *paths, "--shape", "batch=1"]) == 1
    assert "Unverified: No C compiler" in capsys.readouterr().out
    with expect_graphlab_error("Install gcc or clang"):
        gl.run(gl.convert(CNN, "c", inputs=IMAGE).model)


PORT_SOURCE = """#include <math.h>
#include "graphlab_dump.h"
int main(void) {
    static float x[6][8], w[8][8], a[6][8], b[6][8], y[6][8];
    if (!fread(x, sizeof x, 1, stdin) || !fread(w, sizeof w, 1, stdin)) return 1;
    for (int i = 0; i < 6; i++) for (int j = 0; j < 8; j++) {
        for (int k = 0; k < 8; k++) a[i][j] += x[i][k] * w[k][j];
        b[i][j] = tanhf(a[i][j]);
        y[i][j] = b[i][j] * x[i][j];
    }
    return GRAPHLAB_DUMP("dumps/x.npy", *x, 6, 8) || GRAPHLAB_DUMP("dumps/1.npy", *a, 6, 8)
        || GRAPHLAB_DUMP("dumps/2.npy", *b, 6, 8) || GRAPHLAB_DUMP("dumps/3.npy", *y, 6, 8);
}"""


@pytest.mark.parametrize(
    ("correct_code", "faulty_code", "op", "category"),
    [
        ("", "", None, None),
        ("w[k][j]", "w[j][k]", "a_op", "layout"),
        ("x[i][k] *", "((float *)x)[k * 6 + i] *", "a_op", "layout"),
        ("tanhf(a[i][j])", "roundf(700 * tanhf(a[i][j])) / 700", "b_op", "precision"),
        ("k < 8", "k < 7", "a_op", "logic"),
    ],
)
def test_faults_in_a_manual_port_are_classified(correct_code, faulty_code, op, category, tmp_path):
    x = make_random_array(6, 8)
    w = make_random_array(8, 8, seed=1) / 3
    model = parse_model(
        "(float[6, 8] x) => (float[6, 8] y) { a = MatMul(x, w)  b = Tanh(a)  y = Mul(b, x) }", w=w
    )
    gl.save_dump_header(tmp_path)
    (tmp_path / "dumps").mkdir()
    (tmp_path / "port.c").write_text(PORT_SOURCE.replace(correct_code, faulty_code))
    subprocess.run("cc -Wall -Werror port.c -o port -lm".split(), cwd=tmp_path, check=True)
    subprocess.run("./port", cwd=tmp_path, input=x.tobytes() + w.tobytes(), check=True)
    faults = gl.diff(model, tmp_path / "dumps").faults
    expected = [([op], category)] if op else []
    assert [(fault.ops, fault.kind) for fault in faults] == expected
    assert all(fault.cause.startswith(category) for fault in faults)


def test_isnan_and_where_replace_nan():
    text = "(float[2, 9] x) => (float[2, 9] y) { s = Sqrt(x)  n = IsNaN(s)  y = Where(n, k, s) }"
    x = make_random_array(2, 9)
    model = parse_model(text, k=np.float32(7))
    (y,) = gl.run(gl.convert(model, "c").model, x).values()
    np.testing.assert_allclose(y, np.where(x < 0, 7, np.sqrt(np.abs(x))), 1e-6)
