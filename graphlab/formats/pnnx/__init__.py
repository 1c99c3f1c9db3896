"""pnnx: the intermediate graph between PyTorch and ncnn, run on PyTorch."""

EXTENSIONS = {
    "formats": {"pnnx": f"{__name__}.format:PNNX"},
    "rewrite_contexts": {"pnnx": f"{__name__}.context:PnnxContext"},
}
