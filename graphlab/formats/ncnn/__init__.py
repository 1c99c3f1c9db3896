"""ncnn: .param and .bin files, their runtime, and the lowering from ONNX."""

EXTENSIONS = {
    "formats": {"ncnn": f"{__name__}.format:NCNN"},
    "rewrite_contexts": {"ncnn": f"{__name__}.context:NcnnContext"},
    "lowerings": {"onnx-to-ncnn": f"{__name__}.conversion:lower_to_ncnn"},
    "targets": {"ncnn": f"{__name__}.target:create_target"},
}
