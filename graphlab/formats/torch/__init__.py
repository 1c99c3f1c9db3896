"""PyTorch: modules, exported programs and TorchScript, as graphs of aten ops."""

EXTENSIONS = {
    "formats": {"torch": f"{__name__}.format:PYTORCH"},
    "module_adapters": {"torch": f"{__name__}.module_adapter:ADAPTER"},
    "lowerings": {"torch-to-onnx": f"{__name__}.format:lower_to_onnx"},
    "rewrite_contexts": {"torch": f"{__name__}.context:TorchContext"},
    "targets": {"qnnpack": f"{__name__}.qnnpack:create_target"},
}
