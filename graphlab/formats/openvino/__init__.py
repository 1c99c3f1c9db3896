"""OpenVINO, as a runtime and a target for ONNX models.

Only `worker.py` imports the library, in a process of its own, where its telemetry is blocked.
"""

EXTENSIONS = {
    "runtimes": {"openvino": f"{__name__}.runtime:OpenVinoRuntime"},
    "targets": {"openvino": f"{__name__}.target:create_target"},
}
