"""Tests of `graphlab.formats.onnx.rules`."""
