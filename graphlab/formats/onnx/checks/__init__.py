"""The checks of ONNX models behind `gl.check`, by topic. `checker.py` lists them."""
