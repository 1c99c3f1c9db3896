"""ONNX shape inference, one op at a time, in two modes.

- `sound.ShapeAnalysis` reports only what holds for every input. Rewrite rules depend on it.
- `best_effort.infer_types` gives the shapes that are displayed. It trusts the example inputs and
  the shapes that the file declares, and assumes that `x[:3]` has three elements.

Both run on `driver.ShapeDriver` and take their rules from the table in `shape_rules`. This module
imports neither, because the best-effort mode needs a library that is slow to import.
"""
