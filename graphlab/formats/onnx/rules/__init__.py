"""Rewrite rules and passes for ONNX graphs."""
