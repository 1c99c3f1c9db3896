"""Run benchmarks and print each as a Markdown table: python benchmarks/run.py [NAME ...]

`exports:PATTERN,PATTERN` runs only the matching cases of that benchmark.
"""

import importlib
import os
import re
import sys
from collections.abc import Iterable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

MISSING_VALUE = re.compile(r"\bnan\b")
# Benchmark name -> the module that defines its `generate_rows`.
BENCHMARK_MODULES = {
    "onnx_models": "onnx_models",
    "conformance": "conformance",
    "pytorch": "pytorch",
    "gpu": "gpu_models",
    "paddle_ocr": "paddle_ocr",
    "ncnn_models": "ncnn_models",
    "tflite": "tflite_models",
    "openvino": "openvino_models",
    "op_sweep": "op_sweep",
    "faults": "faults",
    "root_causes": "root_causes",
    "cause_timing": "cause_timing",
    "exports": "exports",
    "architectures": "architectures",
    "aten_variants": "aten_variants",
    "rewrites": "rewrites",
    "quantisation": "quantisation",
    "plain_c": "generated_c",
    "c_roofline": "c_roofline",
    "against_polygraphy": "polygraphy_comparison",
    "black_box": "black_box",
    "against_netron": "netron_comparison",
    "against_nncf": "nncf_comparison",
    "double_click": "double_click",
    "everything": "job_matrix",
    "decoders": "decoders",
    "lessons": "lessons",
}


def format_cell(cell: str | float) -> str:
    if isinstance(cell, str | int):
        text = str(cell)
    elif cell >= 1000:
        text = f"{cell:,.0f}"
    else:
        text = f"{cell:.3g}"
    return MISSING_VALUE.sub("", text)


def format_row(cells: Iterable[str | float]) -> str:
    return "| " + " | ".join(format_cell(cell) for cell in cells) + " |"


def print_benchmark(argument: str) -> None:
    """Run the benchmark NAME or NAME:PATTERN,PATTERN. A change of columns starts a new table."""
    name, _, selection = argument.partition(":")
    patterns = selection.split(",") if selection else []
    print(f"\n{name}")
    module = importlib.import_module(BENCHMARK_MODULES.get(name, name))
    columns = None
    for row in module.generate_rows(*patterns):
        if list(row) != columns:
            columns = list(row)
            print()
            print(format_row(columns))
            print(format_row(["---"] * len(columns)))
        print(format_row(row.values()), flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:] or BENCHMARK_MODULES:
        print_benchmark(argument)
