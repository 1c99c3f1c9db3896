"""Run a saved ncnn or C model as an app would: with the runtime alone, and without graphlab."""

import ctypes
import itertools
import math
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

type Arrays = dict[str, np.ndarray]

REDUCED_PRECISION_OPTIONS = (
    "use_fp16_packed",
    "use_fp16_storage",
    "use_fp16_arithmetic",
    "use_bf16_storage",
    "use_bf16_packed",
)
# The IDs of an Input layer's sizes, outermost first: c, d, h, w.
INPUT_SIZE_IDS = ("2", "11", "1", "0")
C_PARAMETER = re.compile(r"(\w[\w ]*?) \*(in|out)(\d+)")
C_DTYPES = {"float": np.float32}


def run_ncnn_file(
    path: Path, feed_sets: Sequence[Arrays], output_names: Sequence[str]
) -> list[list[np.ndarray] | None]:
    """The outputs for each set of feeds, or None if the Input layers declare other shapes."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    for option in REDUCED_PRECISION_OPTIONS:
        setattr(net.opt, option, False)
    assert net.load_param(str(path)) == 0
    assert net.load_model(str(path.with_suffix(".bin"))) == 0
    declared_shapes = read_ncnn_input_shapes(path)

    results = []
    for feeds in feed_sets:
        blobs = {name: make_blob(feeds[name], shape) for name, shape in declared_shapes.items()}
        if any(blob is None for blob in blobs.values()):
            results.append(None)
            continue
        extractor = net.create_extractor()
        for name, blob in blobs.items():
            extractor.input(name, ncnn.Mat(blob).clone())
        outputs = []
        for name in output_names:
            status, output = extractor.extract(name)
            assert status == 0, f"ncnn returned {status} for {name}"
            outputs.append(np.array(output))
        results.append(outputs)
    return results


def read_ncnn_input_shapes(path: Path) -> dict[str, list[int]]:
    """The shape of each Input layer, with 0 for a dynamic size."""
    shapes = {}
    for line in path.read_text().splitlines():
        if line.startswith("Input "):
            name, *columns = line.split()[4:]
            params = dict(column.split("=") for column in columns)
            shapes[name] = [int(params[key]) for key in INPUT_SIZE_IDS if key in params]
    return shapes


def make_blob(array: np.ndarray, declared_shape: list[int]) -> np.ndarray | None:
    """`array` in the declared rank: without axes of size 1, or with its outer axes merged."""
    shape = array.shape or (1,)
    excess_count = len(shape) - len(declared_shape)
    unit_axes = [axis for axis, size in enumerate(shape) if size == 1]
    candidates = []
    for removed_axes in itertools.combinations(unit_axes, max(excess_count, 0)):
        candidates.append([size for axis, size in enumerate(shape) if axis not in removed_axes])
    if len(declared_shape) == len(INPUT_SIZE_IDS) and declared_shape[0]:
        candidates.insert(0, [math.prod(shape[:-3]), *shape[-3:]])
    for candidate in candidates:
        size_pairs = zip(candidate, declared_shape, strict=True)
        if all(expected in (0, actual) for actual, expected in size_pairs):
            return np.ascontiguousarray(array.reshape(candidate))
    return None


def run_c_file(
    path: Path, feed_sets: Sequence[Arrays], output_names: Sequence[str]
) -> list[list[np.ndarray] | None]:
    """The flat outputs for each set of feeds, or None if the header declares other sizes."""
    library_path = path.with_suffix(".so")
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run(
        [*compiler, "-O0", "-pipe", "-shared", "-fPIC", path.name, "-o", library_path.name, "-lm"],
        cwd=path.parent,
        check=True,
    )
    run_net = ctypes.CDLL(str(library_path))[f"{path.stem}_run"]
    header = path.with_suffix(".h").read_text()
    declaration = re.search(rf"(?:void|int) {path.stem}_run\((.*?)\)", header, re.DOTALL)[1]
    buffers: dict[str, list[np.ndarray]] = {"in": [], "out": []}
    for c_type, direction, index in C_PARAMETER.findall(declaration.replace("const ", "")):
        size = int(re.search(rf"_{direction.upper()}{index}_SIZE (\d+)", header)[1])
        buffers[direction].append(np.zeros(size, C_DTYPES.get(c_type, c_type.removesuffix("_t"))))
    assert len(buffers["out"]) == len(output_names)

    results = []
    for feeds in feed_sets:
        if [array.size for array in feeds.values()] != [buffer.size for buffer in buffers["in"]]:
            results.append(None)
            continue
        for buffer, array in zip(buffers["in"], feeds.values(), strict=True):
            buffer[:] = array.ravel()
        run_net(*(ctypes.c_void_p(item.ctypes.data) for item in buffers["in"] + buffers["out"]))
        results.append([buffer.copy() for buffer in buffers["out"]])
    return results
