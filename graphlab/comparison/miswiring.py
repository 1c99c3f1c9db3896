"""Find the counterpart of an op that reads the wrong one of two tensors, such as a gate's two.

That counterpart does not follow the op's own input in the reference, so no other search tries it.
"""

from typing import TYPE_CHECKING

import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.matching_tolerances import MAX_LOOKAHEAD_OPS
from graphlab.comparison.reference import Reference, ReferenceTensor
from graphlab.comparison.substitute_search import Substitute

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher


def find_miswired_counterpart(matcher: TensorMatcher, value: ir.Value) -> Substitute | None:
    """Return the unmatched tensor that `value` would equal if its op read another input."""
    model_slice = matcher.build_slice(value)
    if len(model_slice.instructions) != 1 or value not in matcher.informative_values:
        return None
    if model_slice.get_traits(model_slice.nodes[0]).is_data_movement:
        return None  # that would match the other input itself
    for source in model_slice.input_values:
        source_match = matcher.matches.get(source)
        if source_match is None or source not in matcher.informative_values:
            continue
        data = matcher.cache.get_array(source)
        for tensor in _list_unread_neighbors(matcher.reference, source_match.reference_tensor):
            array = source_match.layout.to_model_layout(tensor.load_array(), data.shape)
            result = model_slice.compute_result({source: array.astype(data.dtype)})
            if result is None or not metrics.is_informative(result):
                continue
            tensor_match = matcher.find_match(result, model_slice)
            if tensor_match is None or not tensor_match.is_within_tolerance:
                continue
            if not tensor_match.reference_tensor.is_matched:
                return Substitute(tensor_match.reference_tensor, tensor_match.layout)
    return None


def _list_unread_neighbors(reference: Reference, tensor: ReferenceTensor) -> list[ReferenceTensor]:
    """Return the matched tensors like `tensor` from which no matched tensor is computed."""
    start = max(tensor.index - MAX_LOOKAHEAD_OPS, 0)
    neighbors = []
    for other in reference.tensors[start : tensor.index + MAX_LOOKAHEAD_OPS]:
        if other is tensor or other.shape != tensor.shape or not other.is_matched:
            continue
        outputs = (value for item in reference.get_consumers(other) for value in item.outputs)
        results = list(filter(None, map(reference.tensors_by_value.get, outputs)))
        if results and not any(result.is_matched for result in results):
            neighbors.append(other)
    return neighbors
