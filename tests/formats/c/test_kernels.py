"""The kernels that have fast paths, at sizes that take each path, against ONNX Runtime."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.c.calls import BINARY_OPS, KERNELS, UNARY_OPS
from graphlab.formats.c.source import read_kernel_file
from tests.formats.c.test_c import SANITIZER_FLAGS, compile_and_run
from tests.support.builders import make_random_array, parse_model, run_onnxruntime

# The op with its attributes, the input's shape, and the weight's.
CONVOLUTIONS = [
    ("Conv<pads = [1, 1, 1, 1]>", (1, 16, 16, 16), (16, 16, 3, 3)),
    ("Conv<pads = [0, 2, 1, 0]>", (2, 9, 11, 14), (70, 9, 3, 3)),
    ("Conv", (1, 88, 27, 23), (88, 88, 3, 3)),
    ("Conv<pads = [1, 1, 1, 1], strides = [2, 2]>", (2, 3, 5, 61), (20, 3, 3, 3)),
    ("Conv<pads = [4, 0, 4, 0], dilations = [2, 1]>", (1, 2, 3, 30), (5, 2, 2, 3)),
    ("Conv", (1, 800, 5, 13), (70, 800, 1, 1)),
    ("Conv<group = 2>", (1, 6, 3, 11), (140, 3, 1, 1)),
    ("Conv<group = 37, pads = [1, 1, 1, 1]>", (1, 37, 3, 29), (37, 1, 3, 3)),
    ("Conv<group = 16, pads = [2, 2, 2, 2], strides = [2, 2]>", (1, 16, 4, 45), (16, 1, 5, 5)),
    ("ConvTranspose<strides = [2, 3], pads = [1, 1, 0, 2]>", (2, 5, 3, 19), (5, 18, 3, 4)),
]
SAMPLING_OPTIONS = list(
    itertools.product(["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"], [0, 1])
)


@pytest.fixture(scope="module")
def network():
    """Returns the C model, its inputs and the expected outputs."""
    feeds = {"image": make_random_array(2, 5, 4, 3), "grid": make_random_array(2, 3, 7, 2, seed=1)}
    weights = {}
    statements = []
    for index, (op, input_shape, weight_shape) in enumerate(CONVOLUTIONS):
        feeds[f"x{index}"] = make_random_array(*input_shape, seed=index)
        weights[f"w{index}"] = make_random_array(*weight_shape, seed=100 + index)
        weights[f"v{index}"] = make_random_array(*weight_shape, seed=200 + index)
        activation = "HardSwish" if index % 2 else "Relu"
        statements.append(
            f"""a{index} = {op}(x{index}, w{index})  b{index} = {op}(x{index}, v{index})
                c{index} = Add(a{index}, b{index})  y{index} = {activation}(c{index})"""
        )
    for index, (mode, padding, aligns) in enumerate(SAMPLING_OPTIONS, len(statements)):
        options = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {aligns}'
        statements.append(f"y{index} = GridSample<{options}>(image, grid)")
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
    outputs = ", ".join(f"float[?, ?, ?, ?] y{index}" for index in range(len(statements)))
    proto = parse_model(f"({inputs}) => ({outputs}) {{ {' '.join(statements)} }}", **weights)
    return gl.convert(proto, "c", verify=False).model, feeds, run_onnxruntime(proto, feeds)


def test_dense_3x3_convolutions_use_winograd(network):
    assert list(network[0].ops["op"]).count("winograd") == 6


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O1 -march=native",
        pytest.param("clang -O3 -march=native", marks=pytest.mark.extended),
        pytest.param("gcc -O3", marks=pytest.mark.extended),
        pytest.param(f"gcc {SANITIZER_FLAGS} -march=native", marks=pytest.mark.extended),
        pytest.param(f"gcc {SANITIZER_FLAGS}", marks=pytest.mark.extended),
    ],
)
def test_fast_paths_match_onnxruntime(command, network, tmp_path):
    model, feeds, expected = network
    model.save(tmp_path / "net.c", side_file=True)
    outputs = compile_and_run(tmp_path, feeds.values(), expected.values(), command.split())
    for actual, (name, array) in zip(outputs, expected.items(), strict=True):
        np.testing.assert_allclose(
            actual, array.ravel(), 0, 1e-5 * np.abs(array).max(), err_msg=name
        )


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_all_kernel_files_compile_together_without_warnings(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    file_stems = ["vectors"]
    for kernel in KERNELS.values():
        file_stems += kernel.file_stems
    file_stems.append("bands")
    limits = [f"#define MAX_{name} 16" for name in ("TAPS", "TILES", "PATCH_ROWS", "HIDDEN")]
    macro_calls = [f"UNARY({name})" for name in UNARY_OPS]
    macro_calls += [f"BINARY({name})" for name in BINARY_OPS]
    macro_calls += ["RECURRENT(lstm, LSTM)", "FROM_INTEGERS(int8_t)", "TO_INTEGERS(uint64_t)"]
    texts = map(read_kernel_file, dict.fromkeys(file_stems))
    path = tmp_path / "all.c"
    path.write_text("\n".join([*limits, "static float zeros[16];", *texts, *macro_calls]))
    subprocess.run([compiler, "-Wall", "-Wextra", "-Werror", "-fsyntax-only", path], check=True)
