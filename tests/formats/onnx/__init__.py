"""Tests of `graphlab.formats.onnx`."""
