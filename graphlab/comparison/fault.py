"""One fault that `gl.diff` found."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphlab.comparison.causes import CauseKind
from graphlab.comparison.metrics import INCOMPARABLE_METRICS, ErrorMetrics
from graphlab.comparison.reproducers import save_reproducer
from graphlab.display import render_html_summary
from graphlab.errors import format_names
from graphlab.model import Model
from graphlab.model.arrays import to_host
from graphlab.system.paths import expand_path

if TYPE_CHECKING:
    from graphlab.rewriting.pass_types import Pass

_MAX_LISTED_OPS = 4
"""In the one-line summary of a fault."""


@dataclass(repr=False, eq=False)
class Fault:
    """One independent difference between a model and its reference."""

    ops: list[str]
    """The smallest set of ops to which the fault can be localized, in execution order."""
    cause: str
    tensor: str
    """The name of the tensor in which the fault shows."""
    reference: str
    """The reference's name for that tensor."""
    errors: ErrorMetrics
    source: str | None
    """The line of the user's code, if the model or the reference records it."""
    actual: np.ndarray
    expected: np.ndarray
    slice_inputs: dict[str, Any] = field(default_factory=dict)
    slice_ops: list[str] = field(default_factory=list)
    """The ops that compute `actual` from `slice_inputs`. Empty if the full model is needed."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """The model's inputs that expose the fault."""
    test_case: str = ""
    """The row of `Diff.test_cases` that has those inputs."""
    sample: int = 0
    model: Model | None = None
    is_deployment_only: bool = False
    """Whether only the run of the full graph is wrong, while the ops agree one at a time."""
    cause_kind: CauseKind = CauseKind.LOGIC
    is_clipping: bool = False
    """Whether the quantization range of an activation is too narrow for these inputs."""
    call_stack: tuple[str, ...] = ()
    """The names of the ops whose bodies hold the last of `ops`, the outermost first."""
    iteration: tuple[int, ...] = ()
    """Where it first shows: the decode step, if there are any, then each loop's iteration."""
    decode_step: int | None = None
    slice_model: Model | None = None
    """The graph that has `slice_ops`, if that is not `model` but one unrolled run of it."""
    fix: "Pass | None" = None
    """The edit that makes the faulty ops give the reference's values, for `gl.rewrite`."""
    remedy: str | None = None
    """What to change at `ops`, or at `source`, also where there can be no `fix`."""
    ruled_out: list[str] = field(default_factory=list)
    """If the cause is unknown, the kinds of mistake that were tried in vain."""
    mistake: str | None = None
    """The cause without names, which is equal for the faults of one finding."""
    _output_error: float = field(default=math.nan, init=False)
    _measure_output_error: Callable[[], float] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.actual = to_host(self.actual)
        self.expected = to_host(self.expected)

    @property
    def output_error(self) -> float:
        """The relative L2 error of the worst output if this were the only fault, or NaN if unknown.

        Among several faults, the first access runs the reference once.
        """
        if self._measure_output_error is not None:
            self.output_error = self._measure_output_error()
        return self._output_error

    @output_error.setter
    def output_error(self, error: float) -> None:
        self._output_error = error
        self._measure_output_error = None

    def defer_output_error(self, measure_error: Callable[[], float]) -> None:
        """Call `measure_error` when `output_error` is first read."""
        self._measure_output_error = measure_error

    def __getstate__(self) -> dict[str, Any]:
        """A deferred measurement holds kernels, which cannot be pickled."""
        return vars(self) | {"_output_error": self.output_error, "_measure_output_error": None}

    @property
    def kind(self) -> str:
        """The cause's family: "layout", "precision", "quantisation", or "logic" for all else."""
        return self.cause_kind.value

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a minimal model that reproduces the fault, with inputs.npz and expected.npz.

        Args:
            folder: The output directory. It is created if it does not exist.

        Returns:
            The path of the model file.

        Raises:
            GraphlabError: The model cannot be written, or it would replace a file that does not
                belong to an earlier reproducer.
        """
        assert self.model is not None
        model = self.model
        inputs = self.inputs
        if self.slice_ops:
            inputs = self.slice_inputs
            example_arrays = inputs | {self.tensor: self.actual}
            graph = self.slice_model or model
            model = graph.extract(self.slice_ops, outputs=[self.tensor], like=example_arrays)
        directory = expand_path(folder)
        return save_reproducer(model, directory, inputs, {self.tensor: self.expected}, self.model)

    def describe_frame(self) -> str:
        """Text such as " in 'loop', iteration 3", which is empty for one run of the main graph."""
        text = f" in {self.call_stack[-1]!r}" if self.call_stack else ""
        loop_iteration = self.iteration if self.decode_step is None else self.iteration[1:]
        if loop_iteration:
            text += f", iteration {', '.join(map(str, loop_iteration))}"
        if self.decode_step is not None:
            text += f" at decode step {self.decode_step}"
        return text

    def __repr__(self) -> str:
        text = self.cause
        if self.ops:
            text = f"{format_names(self.ops, _MAX_LISTED_OPS)}{self.describe_frame()}: {text}"
        if self.errors != INCOMPARABLE_METRICS:
            text += f" (relative error {self.errors.rel_l2:.2g}"
            if math.isfinite(self.output_error):
                text += f", {self.output_error:.2g} at the output"
            text += ")"
        if self.source:
            text += f" [{self.source}]"
        if self.ruled_out:
            text += f". Ruled out: {', '.join(self.ruled_out)}"
        elif self.remedy and self.fix is None:
            text += f". To fix it, {self.remedy}"
        return text

    def _repr_html_(self) -> str:
        ops = ", ".join(self.ops) + self.describe_frame()
        lines = [f"ops: {ops}", f"test case: {self.test_case}"]
        if self.reference:
            lines.append(
                f"tensor {self.tensor} against {self.reference}, "
                f"worst at index {self.errors.worst_index}"
            )
        if self.source:
            lines.append(self.source)
        if self.remedy:
            lines.append(f"to fix it, {self.remedy}")
        if self.ruled_out:
            lines.append(f"ruled out: {', '.join(self.ruled_out)}")
        return render_html_summary(self.cause, lines)
