"""The order of the search. The first edit that is confirmed gives the cause.

The reference's own values come first, since they are evidence. Then come single edits from a short
list, and last the edits with numbers that are solved for, which could stand in for simpler ones.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.hypotheses import (
    attention,
    functions,
    inputs,
    insertions,
    normalization,
    parameters,
    precision,
    recurrent,
    replacements,
    resampling,
    rotary,
    weights,
    wiring,
)
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side


class Family(NamedTuple):
    propose: Callable[[Problem, Side], Iterator[Hypothesis]]
    topic: str
    """What is ruled out if all families of this topic end without a result."""
    edits_reference: bool = False
    """Whether it edits the reference to give the model's tensor, and not the other way around."""


_INPUT = "the form of the input"
_PARAMETERS = "an attribute or a constant"
_WEIGHTS = "a rearranged or rescaled weight"
_FUNCTIONS = "another function"
_WIRING = "a swapped or wrong input"
_EXTRA_OPS = "an extra op"
_MISSING_OPS = "a missing op"
_CONVENTIONS = "another convention of the layer"
_PRECISION = "too narrow a type"

FAMILIES = (
    Family(inputs.propose_dumped_inputs, _INPUT),
    Family(rotary.propose_rotary_pairings, _CONVENTIONS),
    Family(rotary.propose_rotary_bases, _CONVENTIONS),
    Family(attention.propose_head_groupings, _CONVENTIONS),
    Family(attention.propose_masks, _CONVENTIONS),
    Family(wiring.propose_swapped_inputs, _WIRING),
    Family(weights.propose_reference_weights, _WEIGHTS),
    Family(normalization.propose_normalizations, _CONVENTIONS),
    Family(parameters.propose_reference_values, _PARAMETERS),
    Family(parameters.propose_choices, _PARAMETERS),
    Family(precision.propose_wider_types, _PRECISION),
    Family(functions.propose_functions, _FUNCTIONS),
    Family(wiring.propose_extra_inputs, _WIRING),
    Family(wiring.propose_extra_ops, _EXTRA_OPS),
    Family(wiring.propose_extra_ops, _MISSING_OPS, edits_reference=True),
    Family(functions.propose_op_types, _FUNCTIONS),
    Family(functions.propose_moved_functions, _FUNCTIONS),
    Family(wiring.propose_other_tensors, _WIRING),
    Family(inputs.propose_preprocessing, _INPUT),
    Family(recurrent.propose_recurrent_conventions, _CONVENTIONS),
    Family(recurrent.propose_translated_weights, _WEIGHTS),
    Family(weights.propose_folded_weights, _WEIGHTS),
    Family(parameters.propose_solved_numbers, _PARAMETERS),
    Family(parameters.propose_nearby_values, _PARAMETERS),
    Family(wiring.propose_extra_inputs, _WIRING, edits_reference=True),
    Family(wiring.propose_ignored_tensors, _WIRING, edits_reference=True),
    Family(parameters.propose_choices, _PARAMETERS, edits_reference=True),
    Family(functions.propose_op_types, _FUNCTIONS, edits_reference=True),
    Family(parameters.propose_solved_numbers, _PARAMETERS, edits_reference=True),
    Family(parameters.propose_nearby_values, _PARAMETERS, edits_reference=True),
    Family(weights.propose_scaled_weights, _WEIGHTS),
    Family(weights.propose_rearranged_weights, _WEIGHTS),
    Family(parameters.propose_pairs, _PARAMETERS),
    Family(resampling.propose_resize_conventions, _CONVENTIONS),
    Family(functions.propose_inner_functions, _FUNCTIONS),
    Family(insertions.propose_reference_steps, _MISSING_OPS),
    Family(weights.propose_solved_channels, _WEIGHTS),
    Family(insertions.propose_final_steps, _MISSING_OPS),
    Family(inputs.propose_input_layouts, _INPUT),
    Family(insertions.propose_inner_steps, _MISSING_OPS),
    Family(replacements.propose_reference_ops, _FUNCTIONS),
)

WIDE_FAMILIES = (
    Family(rotary.propose_rotary_pairings, _CONVENTIONS),
    Family(rotary.propose_rotary_bases, _CONVENTIONS),
    Family(normalization.propose_normalizations, _CONVENTIONS),
    Family(precision.propose_wider_types, _PRECISION),
    Family(functions.propose_functions, _FUNCTIONS),
    Family(wiring.propose_swapped_inputs, _WIRING),
    Family(wiring.propose_extra_ops, _EXTRA_OPS),
    Family(wiring.propose_extra_ops, _MISSING_OPS, edits_reference=True),
    Family(functions.propose_moved_functions, _FUNCTIONS),
    Family(wiring.propose_other_tensors, _WIRING),
)
"""For a site around several faults, these edit a group of ops as a whole."""

FIX_FAMILIES = (
    Family(insertions.propose_reference_steps, _MISSING_OPS),
    Family(weights.propose_solved_channels, _WEIGHTS),
    Family(insertions.propose_final_steps, _MISSING_OPS),
    Family(resampling.propose_resize_conventions, _CONVENTIONS),
    Family(insertions.propose_inner_steps, _MISSING_OPS),
)
"""Where an edit of the reference gives the cause, these look for the matching edit of the model."""
