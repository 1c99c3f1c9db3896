"""Seeded models of one ONNX op each, over its attributes, ranks, broadcasting and opsets.

The generators follow the ONNX specification, and know nothing of what a converter supports. A
variant is generated again only if ONNX Runtime rejects it, or if its output is empty.
"""

from op_variants import data_movement, elementwise, layers
from op_variants.builder import GENERATORS, Variant, generate_variant

__all__ = ["GENERATORS", "Variant", "data_movement", "elementwise", "generate_variant", "layers"]
