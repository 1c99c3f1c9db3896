"""Conversion to ncnn compared with pnnx: time, layer count, error, and latency in ncnn."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle_weights
import zoo
from measurement import Row, compute_relative_error, measure_interleaved_ms, measure_seconds
from plain_runtimes import REDUCED_PRECISION_OPTIONS

import graphlab as gl

# A model with a smaller input runs several times per round, so that a round is long enough to time.
SMALL_INPUT_SIZE = 50_000
SMALL_INPUT_CALL_COUNT = 20


class ConversionCase(NamedTuple):
    name: str
    source: Path
    # The same model in a format that pnnx reads, or None if there is none.
    pnnx_source: Path | None
    x: np.ndarray


def convert_with_pnnx(source: Path, *shapes: tuple[int, ...]) -> Path:
    """Return the .ncnn.param file that pnnx writes for a TorchScript or ONNX file."""
    executable = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    command = [executable, source.name]
    for option, shape in zip(("inputshape", "inputshape2"), shapes, strict=False):
        dims = ",".join(str(dim) for dim in shape)
        command.append(f"{option}=[{dims}]")
    command.append("fp16=0")
    subprocess.run(command, cwd=source.parent, capture_output=True, check=True)
    return source.with_suffix(".ncnn.param")


def make_ncnn_runner(path: Path) -> Callable[..., list[np.ndarray]]:
    """Return a runner of the full graph with ncnn's optimised kernels, in float32."""
    import ncnn

    net = ncnn.Net()
    for option in REDUCED_PRECISION_OPTIONS:
        setattr(net.opt, option, False)
    assert net.load_param(str(path)) == 0
    assert net.load_model(str(path.with_suffix(".bin"))) == 0

    def run_net(*inputs: np.ndarray) -> list[np.ndarray]:
        extractor = net.create_extractor()
        for name, array in zip(net.input_names(), inputs, strict=True):
            extractor.input(name, ncnn.Mat(array).clone())
        return [np.array(extractor.extract(name)[1]) for name in net.output_names()]

    return run_net


def generate_text_image(height: int, width: int) -> np.ndarray:
    """Return lines of dark strokes on white. On noise, a text detector's output is nearly zero."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:height, :width]
    blocks = rng.random((height // 4, width // 2))
    is_stroke = blocks.repeat(4, axis=0).repeat(2, axis=1) < 0.4
    is_in_line = (y % 48 > 14) & (y % 48 < 34)
    is_in_word = x % 160 > 16
    is_in_character = x % 16 > 3
    gray_image = np.where(is_stroke & is_in_line & is_in_word & is_in_character, -1, 1)
    return np.repeat(gray_image[None, None], 3, axis=1).astype(np.float32)


def generate_cases(directory: Path) -> Iterator[ConversionCase]:
    import torch
    import transformers
    from pytorch import FirstOutput

    vit = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    x = zoo.generate_feeds("resnet50")["x"]
    modules = {"resnet50": zoo.load_module("resnet50"), "vit": FirstOutput(vit)}
    for name, module in modules.items():
        archive_path = directory / f"{name}.pt2"
        torchscript_path = directory / f"{name}.pt"
        example = torch.from_numpy(x)
        with warnings.catch_warnings(action="ignore"):
            torch.export.save(torch.export.export(module, (example,)), archive_path)
            torch.jit._trace.trace(module, example).save(torchscript_path)
        yield ConversionCase(name, archive_path, torchscript_path, x)

    for name in ("ocr-cls", "ocr-det", "ocr-rec"):
        path = directory / f"{name.removeprefix('ocr-')}.onnx"
        shutil.copyfile(zoo.MODELS[name](), path)
        yield ConversionCase(name, path, path, generate_text_image(*zoo.IMAGE_SIZES[name]))

    if paddle_weights.PROGRAM_DIRECTORY.is_dir():
        name = "PP-OCRv5_server_det"
        model_directory = paddle_weights.create_model_directory(name, directory)
        yield ConversionCase(name, model_directory, None, generate_text_image(320, 320))


def read_layer_count(param_path: Path) -> int:
    """Return the layer count, which follows the magic number in a .param file."""
    return int(param_path.read_text().split()[1])


def compute_flat_output(path: Path, x: np.ndarray) -> np.ndarray:
    outputs = gl.run(path, x)
    return next(iter(outputs.values())).ravel()


def measure_converted_models(case: ConversionCase, paths: list[Path]) -> dict[str, list[float]]:
    """Return column name -> one value for each of the .param files in `paths`."""
    runners = [make_ncnn_runner(path) for path in paths]
    expected = compute_flat_output(case.source, case.x)
    blob = case.x[0]  # ncnn's blobs have no batch axis.
    graphlab_outputs = [compute_flat_output(path, case.x) for path in paths]
    ncnn_outputs = [runner(blob)[0].ravel() for runner in runners]
    candidates = [partial(runner, blob) for runner in runners]
    call_count = SMALL_INPUT_CALL_COUNT if case.x.size < SMALL_INPUT_SIZE else 1
    return {
        "layers": [read_layer_count(path) for path in paths],
        "error": [compute_relative_error(actual, expected) for actual in graphlab_outputs],
        "error, fast kernels": [
            compute_relative_error(actual, expected) for actual in ncnn_outputs
        ],
        "ms": measure_interleaved_ms(*candidates, round_count=15, calls_per_round=call_count),
    }


def measure_case(case: ConversionCase, output_path: Path) -> Row:
    row: Row = {"model": case.name}
    command = [sys.executable, "-m", "graphlab.cli", "convert", case.source, output_path]
    row["command s, verified"] = measure_seconds(
        lambda: subprocess.run(command, capture_output=True, check=True)
    )
    row["gl.convert s, unverified"] = measure_seconds(
        lambda: gl.convert(case.source, "ncnn", verify=False).model.save(output_path)
    )
    paths = [output_path]
    if case.pnnx_source is None:
        row["pnnx s"] = np.nan
    else:
        row["pnnx s"] = measure_seconds(lambda: convert_with_pnnx(case.pnnx_source, case.x.shape))
        paths.append(case.pnnx_source.with_suffix(".ncnn.param"))
    for column, values in measure_converted_models(case, paths).items():
        row[column] = values[0]
        row[f"pnnx {column}"] = np.nan if case.pnnx_source is None else values[1]
    return row


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for case in generate_cases(Path(directory)):
            yield measure_case(case, Path(directory, "converted.param"))
