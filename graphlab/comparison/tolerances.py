"""The statuses of the output comparison, and the thresholds that decide between them."""

from typing import NamedTuple

# Statuses

MATCH = "match"
LOSSY = "lossy"
MISMATCH = "mismatch"
INCONCLUSIVE = "inconclusive"
SKIPPED = "skipped"
"""For a test case only: its inputs were rejected, or its outputs prove nothing."""

SEVERITY = {SKIPPED: 0, MATCH: 1, LOSSY: 2, INCONCLUSIVE: 3, MISMATCH: 4}

# Precision

FLOAT32_EPSILON = 2.0**-23
FLOAT64_EPSILON = 2.0**-52
QUANTIZATION_EPSILON = 2.0**-6
"""The relative spacing of an 8-bit value that uses a quarter of its range."""

# The tolerance of each group of an output's elements


class Tolerance(NamedTuple):
    """A group may deviate by `base_tolerance` times its RMS plus `noise_margin` times its noise."""

    base_tolerance: float
    noise_margin: float


# The smaller a group, the more its error and its noise vary by chance.
OUTPUT_TOLERANCE = Tolerance(1e-5, 10)
SLICE_TOLERANCE = Tolerance(1e-4, 30)
ELEMENT_TOLERANCE = Tolerance(1e-3, 100)
FAULTY_OP_TOLERANCE = Tolerance(0, 3)
"""For an output downstream of an op that is already known to differ by more than rounding."""

MIN_SLICE_SIZE = 8
"""A smaller group may be near zero by chance, so the lower quartile of its peers is its floor."""
MAX_SCALE_FLOOR = 1.0
"""Caps that floor for a group's RMS, so that a majority of huge values hides no small one."""
MAX_NOISE_FLOOR = 8 * FLOAT32_EPSILON
"""Caps that floor for a group's noise, for the same reason."""
CANCELLATION_ULPS = 8
"""Where terms cancel or a variant shrinks an output, this many ULPs of its usual size remain."""

# Measuring the noise

PERTURBATION_ULPS = 2
"""How far two correct implementations of one op may differ."""
APPROXIMATION_ERROR = PERTURBATION_ULPS * FLOAT32_EPSILON
"""The absolute error of a function such as sigmoid, however small its result is."""
MIN_NOISE_RUNS = 2
"""One run with independent rounding errors, and one with correlated ones."""
MIN_NOISE_SAMPLES = 8
"""Runs times elements. With fewer, the noise of a small output may be zero by chance."""
MAX_NOISE_RUNS = 10
"""Bounds the time for an error that stays just above its tolerance."""
MAX_TOLERANCE_RATIO = 300
"""More runs do not explain an error of this many times its tolerance."""
MAX_FAULTY_TOLERANCE_RATIO = 3
"""The same limit if an op is known to differ, after which the output's tolerance is smaller."""
MAX_NOISE_ERROR = 0.05
"""If noise explains a larger relative error, the model is too unstable to prove a match."""
CANCELLATION_ERROR = 0.01
"""An error below this fraction of the inputs' RMS is a cancellation's residue, not instability."""

# Ties and thresholds

BOUNDARY_WIDTH = 1e-5
"""Rounding may decide between values that are this close, relative to their size."""
BOUNDARY_ULPS = 4
"""The same width in a narrow dtype, where each of two values has `PERTURBATION_ULPS` of error."""
MIN_BOUNDARY_RUNS = 4
"""Two pairs of opposite shifts. If they change no element, none depends on a tie."""
MAX_BOUNDARY_RUNS = 16
"""A tie among many values has more outcomes than a few runs show."""
JUMP_FACTOR = 100
"""An element that moves by this many boundary widths has jumped, and not followed the shift."""
MAX_JUMP_THRESHOLD = 0.1
"""A relative change of this size is a jump at any precision."""

# Lossy results

DEFAULT_OUTPUT_TOLERANCE = 0.1
"""The relative L2 error up to which a lossy result is ok."""
CORRUPTED_SLICE_ERROR = 0.5
"""A slice with a larger relative error is corrupted, if it also meets one of the next two."""
CORRUPTED_SLICE_ERROR_RATIO = 10
"""A slice whose error is this many times the typical one is an outlier."""
CORRUPTED_SLICE_SCALE_RATIO = 30
"""A slice this many times smaller than the output does not show in the output's error."""
MIN_SIGNIFICANT_RMS = 0.1
"""Values of this size matter beside any neighbors, as scores do beside box coordinates."""
MAX_LOSS_GROWTH = 3
"""A loss varies by less between inputs. More suggests a fault in a variant or in a later call."""
MIN_SUSPICIOUS_LOSS = 0.01
"""A variant with a smaller loss does not justify the time of tensor matching."""

# Ops and outputs that differ

MIN_HIDDEN_FAULT_ERROR = 1e-3
"""An op with a larger error could change a discrete output on other inputs."""
MIN_DISCRETE_FAULT_ERROR = 0.5
"""Ties make a few indices differ. A larger error in them is a fault."""
MAX_INNER_TENSOR_ERROR = 1e-4
"""Up to this error, an extra output equals an inner tensor, whose noise is not measured."""
MAX_SAME_VALUES_ERROR = 1e-4
"""Up to this error, an output holds the values of another, which it does not by chance."""

# Random ops

MAX_RANDOM_OP_ERROR = 1e-3
"""Up to this error, the inputs or the outputs of two random ops are equal but for rounding."""
KOLMOGOROV_SMIRNOV_FACTOR = 3.8
"""The CDFs of two samples of n values differ by this over sqrt(n) once in a million times."""
