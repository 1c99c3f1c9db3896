"""ONNX: its reader and writer, ONNX Runtime, rewrite rules, checks and shared lowering code."""

import os

# ONNX Runtime reports usage over the network unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

EXTENSIONS = {
    "formats": {"onnx": f"{__name__}.format:ONNX"},
    "passes": {"onnx": f"{__name__}.rules.catalog:PASSES"},
    "pass_presets": {"onnx": f"{__name__}.rules.presets:PRESETS"},
    "rewrite_contexts": {"onnx": f"{__name__}.rules.context:OnnxContext"},
    "checkers": {"onnx": f"{__name__}.checks.checker:CHECKER"},
    "targets": {
        "onnxruntime": f"{__name__}.checks.targets:create_onnxruntime_target",
        "tensorrt": f"{__name__}.checks.tensorrt:create_tensorrt_target",
    },
}
