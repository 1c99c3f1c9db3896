"""PP-OCRv5 with seeded weights, compared with Paddle's CPU predictor: error and latency."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
import paddle_weights
from measurement import Row

import graphlab as gl
from graphlab.errors import WorkerCrashError
from graphlab.formats.paddle.environment import find_python_executable
from graphlab.system.worker_process import WorkerProcess

INPUT_SHAPES = {
    "korean_PP-OCRv5_mobile_rec": (1, 3, 48, 320),
    "PP-OCRv5_mobile_det": (1, 3, 960, 960),
    "PP-OCRv5_server_det": (1, 3, 960, 960),
}
INPUT_COUNT = 12
OUTPUT_NAME = "fetch_name_0"
# PaddleOCR classifies a pixel as text if its probability is above this value.
MASK_THRESHOLD = 0.3
# A runtime's threads spin after a call, and would slow down the next runtime.
COOLDOWN_SECONDS = 0.2

Runner = Callable[[np.ndarray], np.ndarray]
# Returns the output and the elapsed seconds.
TimedRunner = Callable[[np.ndarray], tuple[np.ndarray, float]]

_PREDICTOR = WorkerProcess(
    Path(__file__).with_name("paddle_predictor.py"), "Paddle", find_python_executable()
)


def make_paddle_runner(directory: Path, use_onednn: bool) -> TimedRunner:
    input_path = directory / "input.npy"
    output_path = directory / "output.npy"

    def run_paddle(x: np.ndarray) -> tuple[np.ndarray, float]:
        np.save(input_path, x)
        seconds = _PREDICTOR.call_function(
            "run_predictor", str(directory), use_onednn, str(input_path), str(output_path)
        )
        return np.load(output_path), seconds

    return run_paddle


def add_timer(runner: Runner) -> TimedRunner:
    def run_with_timer(x: np.ndarray) -> tuple[np.ndarray, float]:
        start_time = time.perf_counter()
        output = runner(x)
        return output, time.perf_counter() - start_time

    return run_with_timer


def run_in_float64(directory: Path, x: np.ndarray) -> np.ndarray:
    """Run the program in float64, as the reference for the rounding error of both runtimes."""
    text = (directory / "inference.json").read_text()
    program_path = directory / "float64.json"
    program_path.write_text(text.replace("t_f32", "t_f64").replace('"float32"', '"float64"'))
    weights = paddle_weights.generate_weights(program_path)
    float64_weights = {name: array.astype(np.float64) for name, array in weights.items()}
    np.savez(program_path.with_suffix(".npz"), **float64_weights)
    return gl.run(gl.load(program_path), x.astype(np.float64))[OUTPUT_NAME]


def run_interleaved(
    runners: dict[str, TimedRunner], inputs: list[np.ndarray]
) -> tuple[dict[str, list[np.ndarray]], dict[str, list[float]]]:
    """Return the outputs and the latencies in milliseconds, by the name of the runner."""
    outputs = {name: [] for name in runners}
    latencies_ms = {name: [] for name in runners}
    for x in inputs:
        for name, runner in runners.items():
            time.sleep(COOLDOWN_SECONDS)
            output, seconds = runner(x)
            outputs[name].append(output)
            latencies_ms[name].append(1000 * seconds)
    return outputs, latencies_ms


def compare_outputs(
    actual: np.ndarray, expected: np.ndarray, inputs: list[np.ndarray], directory: Path
) -> Row:
    """Compare graphlab's outputs with Paddle's. The first axis of each indexes `inputs`."""
    errors = np.abs(actual - expected).reshape(len(inputs), -1).max(axis=1)
    worst_index = int(errors.argmax())
    float64_output = run_in_float64(directory, inputs[worst_index])
    precise_model = gl.load(directory / "inference.json").on("torch", float64_sums=True)
    precise_output = gl.run(precise_model, inputs[worst_index])[OUTPUT_NAME]
    mask_mismatches = (actual > MASK_THRESHOLD) != (expected > MASK_THRESHOLD)
    return {
        "largest error": errors.max(),
        "with float64_sums": np.abs(precise_output - expected[worst_index]).max(),
        "graphlab against float64": np.abs(actual[worst_index] - float64_output).max(),
        "Paddle against float64": np.abs(expected[worst_index] - float64_output).max(),
        "mask pixels that differ": int(mask_mismatches.sum()),
    }


def measure_model(directory: Path, shape: tuple[int, ...]) -> Row:
    inputs = [
        np.random.default_rng(seed).standard_normal(shape, np.float32)
        for seed in range(INPUT_COUNT)
    ]
    model = gl.load(directory / "inference.json")
    onnx_path = directory / "converted.onnx"
    start_time = time.perf_counter()
    gl.convert(model, "onnx", verify=False).apply("simplify").model.save(onnx_path)
    row: Row = {"model": directory.name, "convert s": time.perf_counter() - start_time}

    session = ort.InferenceSession(onnx_path)
    run_paddle = make_paddle_runner(directory, use_onednn=True)
    try:
        run_paddle(inputs[0])
    except RuntimeError, WorkerCrashError:
        # oneDNN, Paddle's default, fails on some of Paddle's own models.
        run_paddle = make_paddle_runner(directory, use_onednn=False)
        row["model"] += " (no oneDNN)"
    runners: dict[str, TimedRunner] = {
        "Paddle": run_paddle,
        "op by op": add_timer(lambda x: gl.run(model, x)[OUTPUT_NAME]),
        "converted": add_timer(lambda x: session.run(None, {"x": x})[0]),
    }

    warmup_outputs = {name: runner(inputs[0])[0] for name, runner in runners.items()}
    outputs, latencies_ms = run_interleaved(runners, inputs)
    for name, samples in latencies_ms.items():
        median = np.median(samples)
        p90 = np.percentile(samples, 90)
        row[f"{name} ms, median and p90"] = f"{median:,.0f}, {p90:,.0f}"

    actual = np.array(outputs["op by op"])
    expected = np.array(outputs["Paddle"])
    row |= compare_outputs(actual, expected, inputs, directory)
    row["repeats exactly"] = str(np.array_equal(warmup_outputs["op by op"], actual[0]))
    return row


def generate_rows() -> Iterator[Row]:
    if not paddle_weights.PROGRAM_DIRECTORY.is_dir():
        return
    with tempfile.TemporaryDirectory() as directory:
        for name, shape in INPUT_SHAPES.items():
            model_directory = paddle_weights.create_model_directory(name, Path(directory))
            yield measure_model(model_directory, shape)
