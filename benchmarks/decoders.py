"""`gl.diff` over 16 decode steps of SmolLM2-135M-Instruct, against two plain greedy loops.

The models are built by onnxruntime-genai, which must be installed, unless GRAPHLAB_DECODER_PREFIX
names built ones: PREFIX-fp32 and PREFIX-int4. Each measurement is a process of its own.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
from measurement import Row, measure_commands

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
STEP_COUNT = 16
PRECISIONS = ("fp32", "int4")
FAULTY_OP = "/model/layers.7/attn/GroupQueryAttention"
PAST_KEY_INPUT = 3


def miswire_cache(node: onnx.NodeProto) -> None:
    node.input[PAST_KEY_INPUT] = "past_key_values.6.key"


def interleave_rotary_embedding(node: onnx.NodeProto) -> None:
    (attribute,) = (item for item in node.attribute if item.name == "rotary_interleaved")
    attribute.i = 1


FAULTS = {"miswired cache": miswire_cache, "rotary_interleaved": interleave_rotary_embedding}


def build_model(precision: str, output_directory: Path) -> Path:
    if prefix := os.environ.get("GRAPHLAB_DECODER_PREFIX"):
        return Path(f"{prefix}-{precision}")
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL_NAME]
    command += ["-p", precision, "-e", "cpu", "-o", precision, "--extra_options", "hf_token=false"]
    subprocess.run(command, cwd=output_directory, check=True, capture_output=True)
    return output_directory / precision


@contextlib.contextmanager
def inject_fault(directory: Path, edit_node: Callable[[onnx.NodeProto], None]) -> Iterator[Path]:
    """Yield a copy of the model in `directory`, in which `edit_node` has changed `FAULTY_OP`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_directory = shutil.copytree(directory, Path(temporary_directory, "model"))
        proto = onnx.load(directory / "model.onnx", load_external_data=False)
        edit_node(next(node for node in proto.graph.node if node.name == FAULTY_OP))
        (copy_directory / "model.onnx").write_bytes(proto.SerializeToString())
        yield copy_directory


def run_plain_loops(directory: str) -> dict[str, Any]:
    """Generate with each model on its own, without graphlab."""
    import onnxruntime
    import torch
    import transformers

    input_ids = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)(PROMPT)["input_ids"]
    module = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    sequence = module.generate(
        torch.tensor([input_ids]),
        do_sample=False,
        min_new_tokens=STEP_COUNT,
        max_new_tokens=STEP_COUNT,
    )
    reference_tokens = sequence[0, len(input_ids) :].tolist()

    session = onnxruntime.InferenceSession(Path(directory, "model.onnx"))
    cache_names = [value.name for value in session.get_inputs() if "past" in value.name]
    present_names = [name.replace("past_key_values", "present") for name in cache_names]
    empty_shape = (1, module.config.num_key_value_heads, 0, module.config.head_dim)
    cache = [np.zeros(empty_shape, np.float32)] * len(cache_names)
    tokens: list[int] = []
    for step in range(STEP_COUNT):
        feeds = dict(zip(cache_names, cache, strict=True))
        feeds["input_ids"] = np.array([tokens[-1:] or input_ids])
        feeds["attention_mask"] = np.ones((1, len(input_ids) + step), np.int64)
        logits, *cache = session.run(["logits", *present_names], feeds)
        tokens.append(int(logits[0, -1].argmax()))
    steps = (step for step in range(STEP_COUNT) if tokens[step] != reference_tokens[step])
    return {"first other token": next(steps, None)}


def run_diff(directory: str) -> dict[str, Any]:
    import graphlab as gl

    diff = gl.diff(directory, f"hf://{MODEL_NAME}", PROMPT, decode_steps=STEP_COUNT)
    return {
        "status": diff.status,
        "faults": [repr(fault) for fault in diff.faults],
        "first other token": diff.first_token_mismatch_index,
    }


def measure_cpu_seconds() -> float:
    """That of this process and of its running children, such as ONNX Runtime's worker."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


def run_job(job_name: str, directory: str) -> None:
    """Print the result of one job. The libraries that both jobs need are imported before it."""
    import onnxruntime  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

    import_seconds = measure_cpu_seconds()
    start_time = time.perf_counter()
    result = {"plain": run_plain_loops, "diff": run_diff}[job_name](directory)
    result["s"] = time.perf_counter() - start_time
    result["CPU s"] = measure_cpu_seconds() - import_seconds
    result["import CPU s"] = import_seconds
    print("\n" + json.dumps(result))


def measure_job(job_name: str, directory: Path) -> dict[str, Any]:
    measurement = measure_commands([sys.executable, __file__, job_name, directory])
    (line,) = (line for line in measurement.output.splitlines() if line.startswith("{"))
    return json.loads(line) | {"peak GB": measurement.peak_gigabytes}


def make_row(name: str, result: dict[str, Any]) -> Row:
    return {
        "job": name,
        "status": result.get("status", ""),
        "first other token": str(result["first other token"]),
        **{column: result[column] for column in ("s", "CPU s", "import CPU s", "peak GB")},
        "faults": "; ".join(result.get("faults", ())),
    }


def generate_rows(*patterns: str) -> Iterator[Row]:
    def is_selected(name: str) -> bool:
        return not patterns or any(pattern in name for pattern in patterns)

    with tempfile.TemporaryDirectory() as temporary_directory:
        for precision in PRECISIONS:
            directory = build_model(precision, Path(temporary_directory))
            for job_name in ("plain", "diff"):
                if is_selected(name := f"{precision} {job_name}"):
                    yield make_row(name, measure_job(job_name, directory))
            for fault_name, edit_node in FAULTS.items():
                if is_selected(name := f"{precision} {fault_name}"):
                    with inject_fault(directory, edit_node) as faulty_directory:
                        yield make_row(name, measure_job("diff", faulty_directory))


if __name__ == "__main__":
    run_job(*sys.argv[1:])
