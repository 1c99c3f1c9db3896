"""Run quantized ops without the saturation that some kernels have in uint8 by int8 products."""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphlab.comparison.backward_slices import BackwardSlice

MAX_REMAINING_ERROR = 0.7
"""If a larger fraction of an op's error remains without saturation, that is not the main cause."""
_UINT8_OFFSET = 128
"""Added to a weight and to its zero point, it changes the type but not the real values."""


def find_saturating_nodes(model_slice: BackwardSlice) -> list[ir.Node]:
    runtime = model_slice.cache.program.runtime
    return [node for node in model_slice.nodes if runtime.get_saturating_inputs(node)]


def run_without_saturation(model_slice: BackwardSlice) -> np.ndarray | None:
    """Return the result with each int8 weight converted to uint8, or None if there is none."""
    cache = model_slice.cache
    runtime = cache.program.runtime
    unsigned_arrays = {}
    for node in model_slice.nodes:
        inputs = dict(enumerate(node.inputs))
        values = [inputs.get(index) for index in runtime.get_saturating_inputs(node)]
        if None in values:  # an omitted zero point cannot be shifted
            continue
        for value in values:
            if value is not None and cache[value].dtype == np.int8:
                shifted_array = cache[value].astype(np.int16) + _UINT8_OFFSET
                unsigned_arrays[value] = np.asarray(shifted_array, np.uint8)
    if not unsigned_arrays:
        return None
    # A kernel is specialized to the dtypes of its first call, so new ones are needed.
    instructions = [
        dataclasses.replace(instruction, kernel=runtime.create_kernel(instruction.node))
        for instruction in model_slice.instructions
    ]
    return model_slice.compute_result(unsigned_arrays, instructions)
