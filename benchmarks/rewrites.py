"""`gl.rewrite` compared with onnxsim, onnxslim and onnxscript.

The table has the remaining ops, the time, the memory, and the wrong results on random graphs. For
the first three, each tool loads, simplifies and saves in a subprocess, without its verification.
"""

import contextlib
import io
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import random_graphs
import synthetic
import zoo
from measurement import Row, measure_commands

# Tool name -> its import statement, and the statement that simplifies `source` into `target`.
TOOLS = {
    "graphlab": (
        "from graphlab import rewrite",
        "rewrite(source, verify=False).model.save(target)",
    ),
    "onnxsim": (
        "import onnx, onnxsim",
        "onnx.save(onnxsim.simplify(onnx.load(source), check_n=0)[0], target)",
    ),
    "onnxslim": ("import onnx, onnxslim", "onnx.save(onnxslim.slim(onnx.load(source)), target)"),
    "onnxscript": (
        "import onnx_ir as ir, onnxscript.optimizer",
        "ir.save(onnxscript.optimizer.optimize(ir.load(source)), target)",
    ),
}
TIMING_SCRIPT = """import sys, time
source, target = sys.argv[1:]
{import_statement}
start = time.perf_counter()
{simplify_statement}
print("\\nseconds", time.perf_counter() - start)"""
MODEL_NAMES = ["minilm", "ocr-cls", "ocr-det", "ocr-rec", "piper", "gpt2"]
BLOCK_COUNTS = (250, 2500)
RUN_COUNT = 3
OPSETS = (11, 13, 20)
TOLERANCE = 1e-3


class ToolMeasurement(NamedTuple):
    remaining_op_count: int
    simplify_seconds: float
    # Includes the start-up of the process.
    total_seconds: float
    peak_gigabytes: float


def measure_tool(tool: str, source: Path, target: Path) -> ToolMeasurement:
    """Return the medians of `RUN_COUNT` runs."""
    import_statement, simplify_statement = TOOLS[tool]
    script = TIMING_SCRIPT.format(
        import_statement=import_statement, simplify_statement=simplify_statement
    )
    samples = []
    for _ in range(RUN_COUNT):
        process = measure_commands([sys.executable, "-c", script, source, target])
        _, _, timing_text = process.output.rpartition("seconds ")
        simplify_seconds = float(timing_text.split()[0])
        samples.append([simplify_seconds, process.total_seconds, process.peak_gigabytes])
    op_count = sum(node.op_type != "Constant" for node in onnx.load(target).graph.node)
    return ToolMeasurement(op_count, *np.median(samples, axis=0))


def compute_outputs(path: Path, test_cases: list[zoo.Feeds]) -> list[np.ndarray]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Memory reuse relies on inferred shapes, which are wrong for some pooling ops.
    options.enable_mem_reuse = False
    session = ort.InferenceSession(path, options)
    outputs = []
    for feeds in test_cases:
        outputs += session.run(None, feeds)
    return outputs


def is_output_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    return np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE * np.abs(expected).max())


def is_rewrite_wrong(tool: str, source: Path, target: Path, test_cases: list[zoo.Feeds]) -> bool:
    """Return whether `tool` saves a model that fails or has different outputs."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec("\n".join(TOOLS[tool]), {"source": str(source), "target": str(target)})
    except Exception:
        return False  # A tool that raises an error produces no wrong model.
    expected_outputs = compute_outputs(source, test_cases)
    try:
        pairs = list(zip(compute_outputs(target, test_cases), expected_outputs, strict=True))
    except Exception:
        return True
    return not all(is_output_close(actual, expected) for actual, expected in pairs)


def count_wrong_rewrites(seeds: range, source: Path, target: Path) -> dict[str, int]:
    wrong_counts = dict.fromkeys(TOOLS, 0)
    ort.set_default_logger_severity(random_graphs.ONNXRUNTIME_FATAL_SEVERITY)
    logging.disable()
    for seed in seeds:
        proto = random_graphs.generate_random_graph(seed, OPSETS[seed % len(OPSETS)])
        onnx.save(proto, source)
        for tool in TOOLS:
            if is_rewrite_wrong(tool, source, target, random_graphs.generate_feeds(proto)):
                wrong_counts[tool] += 1
    logging.disable(logging.NOTSET)
    return wrong_counts


def make_row(label: str, cells_by_tool: Row) -> Row:
    return {"": label} | {tool: cells_by_tool.get(tool, "") for tool in TOOLS}


def generate_model_rows(target: Path) -> Iterator[Row]:
    """Yield a row for each real model, then the totals."""
    op_cells: dict[str, Row] = {name: {} for name in MODEL_NAMES}
    simplify_seconds = dict.fromkeys(TOOLS, 0.0)
    total_seconds = dict.fromkeys(TOOLS, 0.0)
    peak_gigabytes = dict.fromkeys(TOOLS, 0.0)
    for tool in TOOLS:
        for name in MODEL_NAMES:
            result = measure_tool(tool, zoo.MODELS[name](), target)
            cell = f"{result.remaining_op_count:,} in {result.simplify_seconds:.2f} s"
            op_cells[name][tool] = cell
            simplify_seconds[tool] += result.simplify_seconds
            total_seconds[tool] += result.total_seconds
            peak_gigabytes[tool] = max(peak_gigabytes[tool], result.peak_gigabytes)
    for name, cells in op_cells.items():
        yield make_row(f"{name}: ops left", cells)
    yield make_row("all six, s", simplify_seconds)
    yield make_row("all six with start-up, s", total_seconds)
    yield make_row("peak GB", peak_gigabytes)


def generate_rows(seeds: range = range(10_000, 10_500)) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "source.onnx")
        target = Path(directory, "target.onnx")
        yield from generate_model_rows(target)
        for block_count in BLOCK_COUNTS:
            onnx.save(synthetic.build_redundant_chain(block_count), source)
            seconds = measure_tool("graphlab", source, target).simplify_seconds
            op_count = synthetic.OPS_PER_REDUNDANT_BLOCK * block_count
            yield make_row(f"{op_count:,} ops, s", {"graphlab": seconds})
        wrong_counts = count_wrong_rewrites(seeds, source, target)
        yield make_row(f"wrong, of {len(seeds)} random graphs", wrong_counts)
