"""The thresholds that several modules of the op-by-op tensor matching share.

A tolerance is a relative L2 error, unless its name has another unit. The limits of the output
comparison are in `tolerances`.
"""

from graphlab.comparison.tolerances import FLOAT32_EPSILON

FLOAT8_EPSILON = 2.0**-3
"""The relative spacing of float8 numbers with three significand bits."""

FLOAT32_BASE_TOLERANCE = 5 * FLOAT32_EPSILON
"""Covers the few roundings of any float32 op, so that most tensors need no noise measurement."""

NEAR_MATCH_DISTANCE = 1e-2
"""Two tensors whose samples are this close are not so by chance."""
UNRELATED_DISTANCE = 1
"""A tensor at this distance is no closer to the reference than a tensor of zeros."""

MIN_HYPOTHESIS_TOLERANCE = 3e-6
"""A correct hypothesis may leave this error, since it computes the result in another way."""

BASE_QUANTIZED_TOLERANCE = 0.03
"""The error that rounding to eight bits explains without a noise measurement."""
MAX_QUANTIZED_TOLERANCE = 0.3
"""The largest error that a quantized op may inherit from its inputs."""
MIN_UNEXPLAINED_ERROR = 0.005
"""The error that a layer with coarse weights may keep when their rounding is accounted for."""
MAX_RMS_ERROR_STEPS = 0.75
"""The RMS error of a quantized tensor, in quantization steps. Runtimes round in several ways."""
QUANTIZATION_NOISE_MARGIN = 3
"""The factor by which an op's error may exceed its measured quantization noise."""

INHERITED_ERROR_MARGIN = 2
"""The factor by which an op may amplify the error with which one of its inputs was matched."""

MAX_PARAMETER_SIZE = 4
"""A tensor with at most this many elements may be a scale, an exponent or a shape, not data."""

NOISE_PATTERN_LENGTH = 4099
"""Noise repeats with this period, to save time. It is prime, so it aligns with no axis."""

MAX_LOOKAHEAD_OPS = 24
"""The ops within which matching must resume. It covers a decomposed normalization or GELU."""
