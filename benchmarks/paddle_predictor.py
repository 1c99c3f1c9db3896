"""Paddle's CPU predictor, as a worker process in Paddle's environment.

The worker measures the time, so that inter-process communication is excluded.
"""

import functools
import time
from pathlib import Path

import numpy as np
from paddle import inference

THREAD_COUNT = 2


@functools.lru_cache(maxsize=1)
def create_predictor(directory: str, use_onednn: bool) -> inference.Predictor:
    program_path = Path(directory, "inference.json")
    weights_path = Path(directory, "inference.pdiparams")
    config = inference.Config(str(program_path), str(weights_path))
    config.set_cpu_math_library_num_threads(THREAD_COUNT)
    config.disable_glog_info()
    if use_onednn:
        config.enable_mkldnn()
    else:
        config.disable_mkldnn()
    return inference.create_predictor(config)


def run_predictor(directory: str, use_onednn: bool, input_path: str, output_path: str) -> float:
    """Save the output for the input, and return the seconds that the run took."""
    predictor = create_predictor(directory, use_onednn)
    x = np.load(input_path)
    start_time = time.perf_counter()
    predictor.get_input_handle("x").copy_from_cpu(x)
    predictor.run()
    output = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    seconds = time.perf_counter() - start_time
    np.save(output_path, output)
    return seconds
