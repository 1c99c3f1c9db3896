"""Run NNCF's accuracy-aware quantization on one job of nncf_comparison.py, in NNCF's environment.

It prints the CPU seconds of the call. Before the search it saves NNCF's fully quantized model,
whose size is a lower bound if the CPU limit ends the process.
"""

import copy
import os
import pickle
import resource
import sys
import time
from pathlib import Path
from typing import Any

os.environ["NNCF_CI"] = "1"  # turns its telemetry off

import nncf
import numpy as np
import onnx
import onnxruntime as ort
from measurement import score_output
from nncf.onnx.graph.passes import compress_quantize_weights_transformation


class SingleThreadSession(ort.InferenceSession):
    """Threads that spin would count as NNCF's CPU time."""

    def __init__(self, model: Any, sess_options: Any = None, **arguments: Any) -> None:
        options = sess_options or ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        super().__init__(model, options, **arguments)


def main(job_path: str, output_path: str, max_cpu_seconds: str) -> None:
    job = pickle.loads(Path(job_path).read_bytes())
    ort.InferenceSession = SingleThreadSession
    model = onnx.load(job["model_path"])
    items = list(zip(job["samples"], job["labels"] or job["reference_outputs"], strict=True))
    excluded_seconds = []

    def validate_model(candidate: onnx.ModelProto, dataset: Any) -> tuple[float, list[float]]:
        is_quantized = any(node.op_type == "QuantizeLinear" for node in candidate.graph.node)
        if is_quantized and not excluded_seconds:
            start_time = time.process_time()
            compressed = copy.deepcopy(candidate)
            compress_quantize_weights_transformation(compressed)
            onnx.save(compressed, output_path)
            excluded_seconds.append(time.process_time() - start_time)
        session = SingleThreadSession(candidate.SerializeToString())
        scores = [score_output(session.run(None, feeds)[0], label) for feeds, label in dataset]
        return float(np.mean(scores)), scores

    start_time = time.process_time()
    cpu_limit = int(start_time + float(max_cpu_seconds)) + 10  # for the excluded seconds
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_limit, cpu_limit))
    dataset = nncf.Dataset(items, lambda item: item[0])
    result = nncf.quantize_with_accuracy_control(
        model,
        dataset,
        dataset,
        validate_model,
        max_drop=job["max_drop"],
        model_type=nncf.ModelType.TRANSFORMER if job["is_transformer"] else None,
    )
    seconds = time.process_time() - start_time - sum(excluded_seconds)
    onnx.save(result, output_path)
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
