"""The seconds of every job on every format, through each interface, at two model sizes."""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from measurement import Row, measure_seconds
from ncnn_models import convert_with_pnnx

import graphlab as gl
from graphlab.formats.paddle.environment import find_python_executable

BLOCK_COUNTS = (50, 500)
INPUT_SHAPE = (1, 16, 16, 16)
# 36 weights of 67 MB exceed protobuf's limit of 2 GB.
LARGE_MODEL_LAYER_COUNT = 36
LARGE_MODEL_WIDTH = 4096
JOB_NAMES = ("open", "step", "profile", "diff", "rewrite", "save")
UNSUPPORTED_JOBS = {"ncnn": {"rewrite"}, "pnnx": {"rewrite", "save"}, "Paddle": {"save"}}

Job = Callable[[], object]


class Block(torch.nn.Module):
    """Four ops: convolution, batch norm, addition and tanh."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.norm = torch.nn.BatchNorm2d(16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x + self.norm(self.conv(x)))


# Runs in Paddle's environment, with the block count and the output path as its arguments.
PADDLE_EXPORT_SCRIPT = """
import sys

import paddle

class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = paddle.nn.Conv2D(16, 16, 3, padding=1, bias_attr=False)
        self.norm = paddle.nn.BatchNorm2D(16)

    def forward(self, x):
        return paddle.tanh(x + self.norm(self.conv(x)))

block_count = int(sys.argv[1])
network = paddle.nn.Sequential(*(Block() for _ in range(block_count)))
network.eval()
paddle.jit.save(network, sys.argv[2], [paddle.static.InputSpec([1, 16, 16, 16])])
"""


def export_all_formats(block_count: int, directory: Path) -> dict[str, Path]:
    """Write a chain of blocks with the native exporter of each format."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(Block() for _ in range(block_count))).eval()
    example = (torch.randn(INPUT_SHAPE),)
    torch.onnx.export(
        network, example, directory / "m.onnx", dynamo=False, do_constant_folding=False
    )
    torch.export.save(torch.export.export(network, example), directory / "m.pt2")
    torch.jit._trace.trace(network, example).save(directory / "traced.pt")
    ncnn_path = convert_with_pnnx(directory / "traced.pt", INPUT_SHAPE)
    arguments = ["-c", PADDLE_EXPORT_SCRIPT, str(block_count), directory / "paddle"]
    subprocess.run([find_python_executable(), *arguments], check=True, capture_output=True)
    return {
        "ONNX": directory / "m.onnx",
        "PyTorch": directory / "m.pt2",
        "Paddle": directory / "paddle.json",
        "pnnx": directory / "traced.pnnx.param",
        "ncnn": ncnn_path,
    }


def write_large_model(directory: Path) -> Path:
    rng = np.random.default_rng(0)
    width = LARGE_MODEL_WIDTH
    tape = ir.tape.Tape()
    x = ir.val("x", ir.DataType.FLOAT, [1, width])
    y = x
    for index in range(LARGE_MODEL_LAYER_COUNT):
        array = rng.standard_normal((width, width), np.float32) / np.float32(math.sqrt(width))
        weight = tape.initializer(ir.tensor(array, name=f"w{index}"))
        y = tape.op("MatMul", [y, weight])
        y = tape.op("Identity", [y])
        y = tape.op("Tanh", [y])
    y.type = x.type
    y.shape = x.shape
    graph = ir.Graph(
        [x],
        [y],
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": 17},
        name="large",
    )
    path = directory / "large.onnx"
    ir.save(ir.Model(graph, ir_version=onnx.IR_VERSION_2023_5_5), path, external_data="large.data")
    return path


def measure_jobs(jobs: dict[str, Job], enabled_jobs: set[str]) -> Row:
    """Time the jobs whose names are in `enabled_jobs`. The other cells are empty."""
    row = dict.fromkeys(JOB_NAMES, math.nan)
    for name, job in jobs.items():
        if name in enabled_jobs:
            row[name] = measure_seconds(job)
    return row


def measure_api(path: Path, input_path: Path, enabled_jobs: set[str]) -> Row:
    model = gl.load(path, input_path)
    jobs = {
        "open": lambda: gl.load(path, input_path).to_networkx(),
        "step": lambda: gl.step(model).seek_position(len(model.graph)),
        "profile": lambda: gl.profile(model),
        "diff": lambda: gl.diff(model, path),
        "rewrite": lambda: gl.rewrite(gl.convert(model, "onnx").model),
        "save": lambda: model.save(input_path.with_name(f"saved{model.format.suffix}")),
    }
    return measure_jobs(jobs, enabled_jobs)


def measure_widget(path: Path, input_path: Path, enabled_jobs: set[str]) -> Row:
    """Time the kernel only. `netron_comparison` includes the browser."""
    explorer = gl.explore(path, input_path, path)
    jobs = {
        "open": lambda: gl.explore(path, input_path).close(),
        "step": lambda: explorer.set_trait("position", len(explorer.model.graph)),
        "profile": lambda: explorer.set_trait("overlay", "latency"),
        "diff": lambda: explorer.set_trait("overlay", "error"),
        "rewrite": explorer.apply,
        "save": lambda: explorer.save(input_path.with_name("saved.html")),
    }
    # The widget saves HTML, which every format supports.
    row = measure_jobs(jobs, enabled_jobs | {"save"})
    explorer.close()
    return row


def make_python_job(*arguments: str | Path) -> Job:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def make_cli_job(*arguments: str | Path) -> Job:
    return make_python_job("-m", "graphlab.cli", *arguments)


def measure_cli(path: Path, input_path: Path, enabled_jobs: set[str]) -> Row:
    """Time each command with its start-up. `graphlab simplify` also saves the model."""
    output_path = input_path.with_name("simplified.onnx")
    jobs = {
        "diff": make_cli_job("diff", path, path, "--inputs", input_path),
        "rewrite": make_cli_job("simplify", path, output_path, "--inputs", input_path),
    }
    return measure_jobs(jobs, enabled_jobs)


def generate_format_rows(format_name: str, path: Path, shape: tuple[int, ...]) -> Iterator[Row]:
    input_path = path.with_name("x.npy")
    np.save(input_path, np.random.default_rng(0).standard_normal(shape, np.float32))
    enabled_jobs = set(JOB_NAMES) - UNSUPPORTED_JOBS.get(format_name, set())
    op_count = len(gl.load(path, input_path).graph)
    interfaces = {"API": measure_api, "widget": measure_widget, "shell": measure_cli}
    for interface, measure_interface in interfaces.items():
        row = {"format": format_name, "ops": op_count, "through": interface}
        yield row | measure_interface(path, input_path, enabled_jobs)


def generate_rows() -> Iterator[Row]:
    startup_jobs = {
        "import graphlab": make_python_job("-c", "import graphlab"),
        "graphlab --help": make_cli_job("--help"),
    }
    for name, job in startup_jobs.items():
        row = {"format": f"`{name}`", "ops": "", "through": "shell"}
        yield row | measure_jobs({"open": job}, {"open"})
    for block_count in BLOCK_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            for format_name, path in export_all_formats(block_count, Path(directory)).items():
                yield from generate_format_rows(format_name, path, INPUT_SHAPE)
    with tempfile.TemporaryDirectory() as directory:
        path = write_large_model(Path(directory))
        yield from generate_format_rows("ONNX, 2.4 GB", path, (1, LARGE_MODEL_WIDTH))
