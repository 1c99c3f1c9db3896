"""Find the quantizers of an ONNX model, rank them by their error, and remove chosen ones."""
