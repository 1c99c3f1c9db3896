"""`gl.tune_quantization` beside NNCF's `quantize_with_accuracy_control`.

Both get the same samples and budget, and one thread. Plain ONNX Runtime then scores each saved
file on samples that neither has seen. $GRAPHLAB_NNCF_PYTHON is a Python with nncf, onnx and
onnxruntime; without it, only graphlab is measured.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
import psutil
import zoo
from measurement import Row, score_output
from sentiment import read_sentences

import graphlab as gl

MAX_DROP = 0.01
TUNING_SAMPLE_COUNT = 300
MAX_NNCF_CPU_SECONDS = float(os.environ.get("GRAPHLAB_NNCF_CPU_SECONDS", 600))
SST2_REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT_IMAGE_COUNT = 1300


class Task(NamedTuple):
    model_path: Path
    samples: list[zoo.Feeds]
    # Without labels, the metric is cosine similarity with the float model's output.
    labels: list[int] | None
    is_transformer: bool


def tokenize_sentences(repository: str, input_names: list[str]) -> list[zoo.Feeds]:
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(str(zoo.download_from_hub(repository, "vocab.txt")))
    samples = []
    for text in read_sentences()[0]:
        ids = np.array([tokenizer.encode(text).ids])
        arrays = (ids, np.ones_like(ids), np.zeros_like(ids))
        samples.append(dict(zip(input_names, arrays, strict=False)))
    return samples


def export_sst2() -> Path:
    path = zoo.CACHE_DIRECTORY / "distilbert-sst2.onnx"
    if not path.exists():
        import torch
        import transformers

        module = transformers.AutoModelForSequenceClassification.from_pretrained(SST2_REPOSITORY)
        ids = torch.arange(1000, 1016).reshape(2, 8)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        shapes = {name: {0: "batch", 1: "length"} for name in inputs}
        program = torch.onnx.export(module.eval(), kwargs=inputs, dynamic_shapes=shapes)
        program.save(path, external_data=False)
    return path


def create_sst2_task() -> Task:
    samples = tokenize_sentences(SST2_REPOSITORY, ["input_ids", "attention_mask"])
    return Task(export_sst2(), samples, read_sentences()[1], is_transformer=True)


def create_minilm_task() -> Task:
    input_names = ["input_ids", "attention_mask", "token_type_ids"]
    samples = tokenize_sentences("sentence-transformers/all-MiniLM-L6-v2", input_names)
    return Task(zoo.MODELS["minilm"](), samples, None, is_transformer=True)


def create_text_direction_task() -> Task:
    """PP-OCR's MobileNetV3 tells whether a rendered line of text is upside down."""
    from PIL import Image, ImageDraw, ImageFont

    rng = np.random.default_rng(0)
    texts = read_sentences()[0]
    height, width = zoo.IMAGE_SIZES["ocr-cls"]
    samples = []
    labels = rng.integers(2, size=TEXT_IMAGE_COUNT).tolist()
    for label in labels:
        image = Image.new("RGB", (width, height), tuple(rng.integers(150, 256, 3).tolist()))
        font = ImageFont.load_default(int(rng.integers(22, 38)))
        text = texts[rng.integers(len(texts))][rng.integers(8) :]
        color = tuple(rng.integers(0, 110, 3).tolist())
        ImageDraw.Draw(image).text((2, height // 2), text, color, font, anchor="lm")
        pixels = np.asarray(image.rotate(180 * label)) + rng.normal(0, 6, (height, width, 3))
        samples.append({"x": np.float32(pixels / 127.5 - 1).transpose(2, 0, 1)[None].copy()})
    return Task(zoo.MODELS["ocr-cls"](), samples, labels, is_transformer=False)


TASKS: dict[str, Callable[[], Task]] = {
    "distilbert-sst2": create_sst2_task,
    "minilm": create_minilm_task,
    "ocr-cls": create_text_direction_task,
}


def run_plain_session(path: Path, samples: list[zoo.Feeds]) -> list[np.ndarray]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    return [session.run(None, feeds)[0] for feeds in samples]


def compute_mean_score(outputs: list[np.ndarray], labels: list[Any]) -> float:
    return float(np.mean(list(map(score_output, outputs, labels, strict=True))))


def measure_cpu_seconds() -> float:
    """Of this process and of its live workers."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children()))


def run_graphlab(job: dict[str, Any], output_path: Path) -> str:
    """Return the CPU seconds."""
    tune_quantization = gl.tune_quantization  # imports are timed on neither side
    start_seconds = measure_cpu_seconds()
    model = gl.load(job["model_path"]).on("onnxruntime", threads=1)
    result = tune_quantization(model, job["samples"], job["labels"], max_drop=MAX_DROP)
    seconds = measure_cpu_seconds() - start_seconds
    result.model.save(output_path)
    print(result, result.trials.drop(columns="reason").to_string(), sep="\n", file=sys.stderr)
    return f"{seconds:.1f}"


def run_nncf(job: dict[str, Any], output_path: Path) -> str:
    """Return the CPU seconds, or a lower bound."""
    job_path = output_path.with_suffix(".pickle")
    job_path.write_bytes(pickle.dumps(job))
    worker_path = Path(__file__).with_name("nncf_worker.py")
    command = [os.environ["GRAPHLAB_NNCF_PYTHON"], worker_path, job_path, output_path]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [*command, str(MAX_NNCF_CPU_SECONDS)], env=environment, stdout=subprocess.PIPE, text=True
    )
    print(process.stdout, file=sys.stderr)
    if process.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        return f"over {MAX_NNCF_CPU_SECONDS:.0f}"
    return "failed" if process.returncode else f"{float(process.stdout.split()[-1]):.1f}"


def compare_tools(name: str, task: Task, tools: list[str], directory: Path) -> Iterator[Row]:
    """If NNCF does not finish, its row describes the fully quantized model that it started from."""
    count = TUNING_SAMPLE_COUNT
    reference_outputs = run_plain_session(task.model_path, task.samples)
    job = task._asdict() | {
        "model_path": str(task.model_path),
        "samples": task.samples[:count],
        "labels": task.labels and task.labels[:count],
        "reference_outputs": reference_outputs[:count],
        "max_drop": MAX_DROP,
    }
    unseen_labels = (task.labels or reference_outputs)[count:]
    float_score = compute_mean_score(reference_outputs[count:], unseen_labels)
    for tool in tools:
        path = directory / f"{name}-{tool}.onnx"
        seconds = (run_nncf if tool == "nncf" else run_graphlab)(job, path)
        row = {"model": name, "tool": tool, "CPU s": seconds}
        if path.exists():
            outputs = run_plain_session(path, task.samples[count:])
            score = compute_mean_score(outputs, unseen_labels)
            row |= {"MB": f"{path.stat().st_size / 1e6:.3f}", "unseen samples": len(outputs)}
            row |= {"float score": f"{float_score:.4f}", "drop": f"{float_score - score:.4f}"}
        yield row


def generate_rows(*patterns: str) -> Iterator[Row]:
    """`patterns` are names of tasks, or of one tool."""
    tools = ["graphlab", "nncf"] if os.environ.get("GRAPHLAB_NNCF_PYTHON") else ["graphlab"]
    tools = [tool for tool in tools if tool in patterns] or tools
    with tempfile.TemporaryDirectory() as directory:
        for name in [name for name in TASKS if name in patterns] or TASKS:
            yield from compare_tools(name, TASKS[name](), tools, Path(directory))
