"""Quantize an ONNX model with ONNX Runtime's quantizer."""
