"""Importing this package registers every case.

A cache key covers the source of a case's own function and of `exports.networks`, so shared code
belongs there.
"""

from exports.cases import (
    broken_exporters,
    broken_ports,
    broken_precision,
    broken_tracing,
    correct_interfaces,
    correct_numerics,
    correct_precision,
)

__all__ = [
    "broken_exporters",
    "broken_ports",
    "broken_precision",
    "broken_tracing",
    "correct_interfaces",
    "correct_numerics",
    "correct_precision",
]
