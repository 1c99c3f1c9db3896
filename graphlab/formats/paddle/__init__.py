"""Paddle: inference models in the JSON form of PIR, run on PyTorch or on Paddle itself."""

EXTENSIONS = {
    "formats": {"paddle": f"{__name__}.format:PADDLE"},
    "lowerings": {"paddle-to-torch": f"{__name__}.format:lower_to_torch"},
    "rewrite_contexts": {"paddle": f"{__name__}.context:PaddleContext"},
}
