"""Real models on OpenVINO in each precision, against ONNX Runtime."""

from collections.abc import Iterator

import zoo
from measurement import Row

import graphlab as gl

MODEL_NAMES = ("ocr-cls", "ocr-rec", "minilm")


def generate_rows(*names: str) -> Iterator[Row]:
    for name in names or MODEL_NAMES:
        reference = gl.load(zoo.MODELS[name](), zoo.generate_feeds(name))
        for precision in ("f32", "bf16"):
            model = reference.on("openvino", precision=precision)
            diff = gl.diff(model, reference, vary_inputs=False)
            yield {
                "model": name,
                "requested": precision,
                "status": diff.status,
                "output error": diff.output_error,
                "faults": "; ".join(map(repr, diff.faults)),
                "notes": ". ".join(diff.notes),
            }
