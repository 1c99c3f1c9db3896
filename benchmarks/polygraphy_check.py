"""The --check command of `polygraphy debug reduce`: it exits with 1 if a subgraph goes wrong.

python polygraphy_check.py SPEC.json MODEL TENSORS.npz
"""

import sys

import numpy as np
import onnx
from faulty_runtime import FaultyRuntime, run_onnxruntime

if __name__ == "__main__":
    spec_path, model_path, tensors_path = sys.argv[1:]
    model = onnx.load(model_path)
    with np.load(tensors_path) as tensors:
        inputs = {value.name: tensors[value.name] for value in model.graph.input}
    actual = FaultyRuntime.load_spec(spec_path)(model_path, inputs)
    for name, expected in run_onnxruntime(model, inputs).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-5)
