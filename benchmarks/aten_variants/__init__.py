"""A seeded sweep of PyTorch's ops and their options, converted to ONNX.

    python benchmarks/run.py aten_variants                  # every group
    python benchmarks/run.py aten_variants:pooling,dynamic  # one group, with dynamic dimensions
    python benchmarks/run.py aten_variants:save             # and update docs/coverage_aten.json

A case is right if ONNX Runtime, on the saved file, reproduces eager PyTorch on other inputs than
the example. graphlab's own verification is off, so "wrong" counts what it would have to catch.
Each case that is not right is logged with its reason.
"""

from aten_variants.sweep import generate_rows

__all__ = ["generate_rows"]
