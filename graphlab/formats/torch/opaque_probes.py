"""Learn what an opaque op does inside from more calls of it, on changed inputs."""

from collections.abc import Sequence

import torch

from graphlab.formats.torch.device import use_seed
from graphlab.formats.torch.module_state import has_equal_elements
from graphlab.formats.torch.opaque_call import OpaqueCall
from graphlab.formats.torch.precision import PRECISION_EPSILONS
from graphlab.formats.torch.uninitialized_memory import poison_storage

_STEP_SIZE = 2.0**-13
"""A relative change that float32 resolves well, and that is below the spacing of TF32."""
_MIN_NONLINEARITY = 0.1
"""The ratio of the second difference to the first is about 1 at TF32, and below 0.02 in float32."""
_MIN_RELATIVE_NOISE = 5e-6
"""A smaller second difference is float32's own rounding, however small the first one is."""


def find_scratch_indices(call: OpaqueCall, inputs: Sequence[torch.Tensor]) -> list[int]:
    """The module's own float tensors that `call` overwrites without reading them first."""
    scratch_indices = []
    for index in call.mutated_indices:
        if call.slots[index].is_argument or not inputs[index].is_floating_point():
            continue
        poisoned_inputs = list(inputs)
        poisoned_inputs[index] = poison_storage(inputs[index].clone())
        outputs = _run_call(call, poisoned_inputs)
        if outputs and all(map(has_equal_elements, outputs, _run_call(call, inputs), strict=False)):
            scratch_indices.append(index)
    return scratch_indices


def measure_machine_epsilon(call: OpaqueCall, inputs: Sequence[torch.Tensor]) -> float:
    """The spacing of TF32 if `call` rounds its float32 inputs, as `tl.dot` does, and otherwise 0.

    Over a small step d a smooth function is linear, so f(x + d) - 2 f(x) + f(x - d) is about zero.
    If it rounds x more coarsely than d, that is as large as f(x + d) - f(x - d).
    """
    steps = {}
    for index, (tensor, slot) in enumerate(zip(inputs, call.slots, strict=True)):
        if slot.is_argument and tensor.dtype == torch.float32:
            generator = torch.Generator(tensor.device).manual_seed(index)
            factors = tensor.new_empty(tensor.shape).uniform_(-1, 1, generator=generator)
            # An integer may be a count or an index.
            steps[index] = torch.where(tensor == tensor.round(), 0, tensor * factors * _STEP_SIZE)
    if not steps:
        return 0.0

    def run_shifted(direction: int) -> list[torch.Tensor]:
        shifted_inputs = list(inputs)
        for index, step in steps.items():
            shifted_inputs[index] = inputs[index] + direction * step
        return _run_call(call, shifted_inputs)

    output_triples = zip(run_shifted(-1), run_shifted(0), run_shifted(1), strict=False)
    has_rounding = any(_has_rounding_noise(*outputs) for outputs in output_triples)
    return PRECISION_EPSILONS["tf32"] if has_rounding else 0.0


def _has_rounding_noise(lower: torch.Tensor, middle: torch.Tensor, upper: torch.Tensor) -> bool:
    if middle.dtype != torch.float32:
        return False
    second_difference = _compute_norm((upper - middle) - (middle - lower))
    if second_difference <= _MIN_RELATIVE_NOISE * _compute_norm(middle):
        return False
    return second_difference > _MIN_NONLINEARITY * _compute_norm(upper - lower)


def _compute_norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0)))


def _run_call(call: OpaqueCall, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The outputs, or none if the call fails or gives other types than it did when recorded."""
    try:
        with use_seed(inputs[0].device, 0):
            outputs, summary = call.run_forward(call.copy_inputs(inputs))
    except Exception:  # the module's own code can raise anything
        return []
    return outputs if summary == call.result_summary else []
