"""`graphlab diff` compared with Polygraphy's check of every tensor, including process start-up.

Both compare a model with its onnxslim output, which is valid, on the same inputs.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zoo
from measurement import ProcessMeasurement, Row, measure_commands

BIN_DIRECTORY = Path(sys.executable).parent


def measure_graphlab(
    model_path: Path, reference_path: Path, feeds: zoo.Feeds
) -> ProcessMeasurement:
    inputs_path = model_path.with_name("inputs.npz")
    np.savez(inputs_path, **feeds)
    executable = BIN_DIRECTORY / "graphlab"
    return measure_commands(
        [executable, "diff", model_path, reference_path, "--inputs", inputs_path]
    )


def measure_polygraphy(
    model_path: Path, reference_path: Path, feeds: zoo.Feeds
) -> ProcessMeasurement:
    from polygraphy.json import save_json

    inputs_path = model_path.with_name("inputs.json")
    outputs_path = model_path.with_name("outputs.json")
    save_json([feeds], str(inputs_path))
    executable = BIN_DIRECTORY / "polygraphy"
    options = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", inputs_path]
    return measure_commands(
        [executable, "run", reference_path, *options, "--save-outputs", outputs_path],
        [executable, "run", model_path, *options, "--load-outputs", outputs_path],
    )


def measure_model(name: str, feeds: zoo.Feeds, directory: Path) -> Row:
    reference_path = zoo.MODELS[name]()
    model_path = directory / "slim.onnx"
    command = [BIN_DIRECTORY / "onnxslim", reference_path, model_path]
    subprocess.run(command, check=True, capture_output=True)
    graphlab = measure_graphlab(model_path, reference_path, feeds)
    polygraphy = measure_polygraphy(model_path, reference_path, feeds)
    return {
        "model": name,
        "graphlab s": graphlab.total_seconds,
        "Polygraphy s": polygraphy.total_seconds,
        "faster": polygraphy.total_seconds / graphlab.total_seconds,
        "graphlab GB": graphlab.peak_gigabytes,
        "Polygraphy GB": polygraphy.peak_gigabytes,
        "memory ratio": graphlab.peak_gigabytes / polygraphy.peak_gigabytes,
        "graphlab says": re.findall(r"(\w+): output error", graphlab.output)[0],
        "test cases": re.findall(r"(\d+) test cases? compared", graphlab.output)[0],
        "Polygraphy alarms": polygraphy.output.count("FAILED | Output"),
    }


def generate_rows() -> Iterator[Row]:
    image = np.random.default_rng(0).standard_normal((1, 3, 960, 960), dtype=np.float32)
    feeds_by_model = {"gpt2": zoo.generate_feeds("gpt2"), "ocr-det": {"x": image}}
    for name, feeds in feeds_by_model.items():
        with tempfile.TemporaryDirectory() as directory:
            yield measure_model(name, feeds, Path(directory))
