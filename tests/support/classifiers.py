"""A tiny classifier, labelled samples for it, and copies that round their input."""

import numpy as np

from tests.support.builders import make_random_array, parse_model, run_onnxruntime

_WEIGHT = make_random_array(16, 4, seed=100)
SAMPLES = [make_random_array(1, 16, seed=seed) for seed in range(30)]
LABELS = [int((sample @ _WEIGHT).argmax()) for sample in SAMPLES]
LABELS[0] = (LABELS[0] + 1) % 4  # so that the reference is not perfect


def make_rounding_classifier(step, gain=1, limit=None):
    """The input is quantized with the scale `step`, or clipped at `limit`, or else unchanged."""
    weights = {"w": gain * _WEIGHT}
    first_ops = "a = Identity(x)"
    if step is not None:
        weights |= {"s": np.float32(step), "z": np.int16(0)}
        first_ops = "q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)"
    elif limit is not None:
        weights["limit"] = np.float32(limit)
        first_ops = "a = Min(x, limit)"
    text = f"(float[1, 16] x) => (float[1, 4] y) {{ {first_ops}  y = MatMul(a, w) }}"
    return parse_model(text, opset=21, **weights)


REFERENCE = make_rounding_classifier(None)


def compute_accuracy(model):
    predictions = [run_onnxruntime(model, {"x": sample})["y"].argmax() for sample in SAMPLES]
    return np.mean(np.equal(predictions, LABELS))
