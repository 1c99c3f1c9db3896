"""The shared pipeline that lowers ONNX to other formats."""
