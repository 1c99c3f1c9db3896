"""Definitions of aten ops in terms of others, where the ONNX exporter's are wrong or missing.

A decomposition takes every argument of its op's schema. It returns `NotImplemented` for the
variants that the exporter handles, and uses no in-place ops. `benchmarks/aten_variants` finds the
variants that need one.
"""

from graphlab.formats.torch.decompositions import (
    complex_numbers,
    division,
    elementwise,
    extrema,
    indexing,
    layers,
    linear_algebra,
    pooling,
    recurrent_layers,
    reductions,
    resampling,
    signals,
    special_functions,
)
from graphlab.formats.torch.decompositions.table import extend_table

__all__ = [
    "complex_numbers",
    "division",
    "elementwise",
    "extend_table",
    "extrema",
    "indexing",
    "layers",
    "linear_algebra",
    "pooling",
    "recurrent_layers",
    "reductions",
    "resampling",
    "signals",
    "special_functions",
]
