"""Run a graph op by op, with an `OpHook` that changes its tensors."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.execution.program import (
    FrameInputs,
    Instruction,
    Program,
    create_main_frame,
    execute_frame,
)
from graphlab.model import Kernel, Model, OpRuntime
from graphlab.model.arrays import is_array
from graphlab.model.op_hooks import OpHook
from graphlab.model.traits import Category, OpTraits
from graphlab.model.types import is_float

_MAX_HOOKED_FRAMES = 1000
"""A longer loop runs as one op, since a hook makes each op many times slower."""


def run_with_hook(model: Model, feeds: Mapping[str, Any], hook: OpHook) -> dict[str, Any]:
    """Return the outputs of `model` by name, with `hook` applied to each op."""
    program = Program.from_model(model)
    frame = create_main_frame(program, feeds)
    results = _run_hooked_frame(frame, hook, data_values=set(frame.arguments))
    results_by_value = dict(zip(program.output_values, results, strict=True))
    to_array = program.runtime.to_array
    return {name: to_array(results_by_value[value]) for name, value in program.outputs.items()}


def _run_hooked_frame(frame: FrameInputs, hook: OpHook, data_values: set[ir.Value]) -> list[Any]:
    """`data_values` starts with the arguments of `frame` that are data, and grows."""
    program = frame.program
    instructions = []
    for instruction in program.compute_instructions:
        traits = program.dialect.get_traits(instruction.node)
        if traits.category is not Category.SHAPE and not data_values.isdisjoint(instruction.inputs):
            data_values.update(instruction.outputs)
        # A replaced tensor would not share memory with the views that an in-place op mutates.
        if not program.aliased_values.isdisjoint(instruction.outputs):
            instructions.append(instruction)
            continue
        hooked_kernel = _HookedKernel(program.runtime, instruction, traits, hook, data_values)
        kernel: Kernel = hooked_kernel
        if instruction in program.control_flows:
            kernel = functools.partial(_run_hooked_bodies, program, hooked_kernel)
        instructions.append(dataclasses.replace(instruction, kernel=kernel))
    return execute_frame(frame, instructions)


def _run_hooked_bodies(program: Program, kernel: _HookedKernel, *arguments: Any) -> Sequence[Any]:
    """Apply the hook of `kernel` to the ops inside its instruction, or else to that as a whole."""
    instruction = kernel.instruction
    outer_data_values = kernel.data_values.intersection(instruction.inputs)

    def run_frame(frame: FrameInputs) -> list[Any]:
        body_inputs = frame.program.graph.inputs if outer_data_values else ()
        return _run_hooked_frame(frame, kernel.hook, outer_data_values.union(body_inputs))

    outputs = program.execute_frames(instruction, arguments, run_frame, _MAX_HOOKED_FRAMES)
    return kernel(*arguments) if outputs is None else outputs


@dataclasses.dataclass
class _HookedKernel:
    runtime: OpRuntime
    instruction: Instruction
    traits: OpTraits
    hook: OpHook
    data_values: set[ir.Value]
    """The values that are computed from the data of the feeds, and not only from their shapes."""

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        input_arrays = self._read_data_inputs(arguments)
        transformed_arguments = list(arguments)
        for index, array in input_arrays.items():
            replacement = self.hook.transform_input(self.traits, index, array)
            if replacement is not array:
                value = self.instruction.inputs[index]
                transformed_arguments[index] = self.runtime.from_array(replacement, value)
        results = self.instruction.kernel(*transformed_arguments)
        return self._transform_results(results, list(input_arrays.values()))

    def _read_data_inputs(self, arguments: Sequence[Any]) -> dict[int, np.ndarray]:
        """Return the float and signed integer data tensors in `arguments`, by index."""
        arrays = {}
        for index, value in enumerate(self.instruction.inputs):
            if value not in self.data_values:
                continue
            array = self.runtime.to_array(arguments[index])
            if is_array(array) and (is_float(array.dtype) or array.dtype.kind == "i"):
                arrays[index] = array
        return arrays

    def _transform_results(
        self, results: Sequence[Any], input_arrays: list[np.ndarray]
    ) -> list[Any]:
        transformed_results = list(results)
        for index, value in enumerate(self.instruction.outputs):
            array = self.runtime.to_array(transformed_results[index])
            if not is_array(array) or not is_float(array.dtype):
                continue
            is_data = value in self.data_values
            replacement = self.hook.transform_output(self.traits, input_arrays, array, is_data)
            if replacement is not array:
                transformed_results[index] = self.runtime.from_array(replacement, value)
        return transformed_results
