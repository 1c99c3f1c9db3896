"""Generated C: its source, its compiled runtime, and the lowering from ONNX."""

EXTENSIONS = {
    "formats": {"c": f"{__name__}.format:GENERATED_C"},
    "rewrite_contexts": {"c": f"{__name__}.context:CContext"},
    "lowerings": {"onnx-to-c": f"{__name__}.conversion:lower_to_c"},
    "targets": {"c": f"{__name__}.target:create_target"},
}
