"""Runs in a worker process, so that a crash of ONNX Runtime is the outcome of one case."""

import numpy as np
import onnxruntime

FATAL_SEVERITY = 4


def run_model(serialized_model: bytes, arrays: list[np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_SEVERITY
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(serialized_model, options)
    names = [declared.name for declared in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))
