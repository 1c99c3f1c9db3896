"""How much of a quantized match's error the next ops may inherit."""

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.matching_tolerances import BASE_QUANTIZED_TOLERANCE, MIN_UNEXPLAINED_ERROR
from graphlab.comparison.tensor_matcher import TensorMatcher

_MAX_NEIGHBOR_DISTANCE_RATIO = 2
"""A reference tensor within this many times the error may be the true counterpart."""
_NEIGHBOR_AMPLIFICATION = 4
"""The next op, such as a softmax, may amplify the difference between two such tensors."""


def estimate_retained_error(matcher: TensorMatcher, value: ir.Value) -> float:
    """Return the relative L2 error that the matched `value` may have in the rest of the run.

    The reference's data has replaced it. That removes its error, unless it is quantized again, or
    the match confuses two similar tensors, such as those before and after a small bias.
    """
    tensor_match = matcher.matches[value]
    error = tensor_match.errors.rel_l2
    if not np.isfinite(error):
        return 0.0
    # Dumps may lack the true counterpart, and a fine rounding error is not worth the search.
    is_dump = matcher.reference.model is None
    if is_dump or error <= BASE_QUANTIZED_TOLERANCE / 2 or not matcher.is_replaceable(value):
        return error
    tensor = tensor_match.reference_tensor
    expected = tensor.load_array()
    retained_error = MIN_UNEXPLAINED_ERROR
    requantized = matcher.get_array(value) if matcher.cache.get_qparams(value) else None
    if requantized is not None:
        expected_in_layout = tensor_match.layout.to_model_layout(expected, requantized.shape)
        retained_error += metrics.measure_errors(requantized, expected_in_layout).rel_l2
    max_distance = _MAX_NEIGHBOR_DISTANCE_RATIO * error
    for neighbor in matcher.reference.find_nearest_tensors(expected, max_distance, tensor.index):
        if not neighbor.reference_tensor.is_matched:
            retained_error = max(retained_error, _NEIGHBOR_AMPLIFICATION * neighbor.distance)
    return min(error, retained_error)
