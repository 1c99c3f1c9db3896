"""The records in which the diff asks for the cause of a fault, and an analysis returns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint

if TYPE_CHECKING:
    from graphlab.comparison.backward_slices import BackwardSlice
    from graphlab.comparison.fault import Fault
    from graphlab.comparison.result import Diff
    from graphlab.comparison.tensor_comparator import TensorMatch
    from graphlab.comparison.tensor_matcher import TensorMatcher
    from graphlab.rewriting.pass_types import Pass
    from graphlab.root_causes.repair import FixHistory

UNKNOWN = "unknown"
"""A cause that no test has confirmed starts with this word."""


class CauseKind(StrEnum):
    """The family of a cause. The values are those of `Fault.kind`."""

    LAYOUT = "layout"
    """The right values are in the wrong order."""
    PRECISION = "precision"
    QUANTIZATION = "quantisation"
    LOGIC = "logic"
    """Every other cause, and an unknown one."""


class Cause(NamedTuple):
    kind: CauseKind
    message: str
    is_clipping: bool = False
    """Whether the quantization range of an activation is too narrow for these inputs."""

    def with_subject(self, subject: str) -> Cause:
        """Return this cause, whose message is a predicate, with `subject` before that."""
        return self._replace(message=f"{subject} {self.message}")


class RootCause(NamedTuple):
    """A cause that a test has confirmed, with the ops that the test points at."""

    cause: Cause
    faulty_nodes: tuple[ir.Node, ...] = ()
    """Empty if the test does not narrow down the ops."""
    mistake: str | None = None
    """The cause without the names of ops and tensors."""
    remedy: str | None = None
    source: str | None = None
    fix: Pass | None = None
    ruled_out: tuple[str, ...] = ()


class FaultSite(NamedTuple):
    """A faulty tensor, and the ops that compute it in the model and in the reference."""

    actual: np.ndarray
    expected: np.ndarray
    """In the model's layout, and in the shape of `actual` if the sizes are equal."""
    tensor_match: TensorMatch
    model_slice: BackwardSlice
    reference_slice: BackwardSlice | None
    """None if the reference is dumped tensors."""
    suspect_nodes: list[ir.Node]
    """The ops of `model_slice` that no matching tensor has validated."""


class Recheck(NamedTuple):
    """How to compare an edited copy of `model` in the way that a diff compared `model`."""

    model: Model
    compare_model: Callable[[Model], Diff]


class CauseFinder(ABC):
    """Explains and fixes faults. It needs passes, so it is in a higher layer than the diff."""

    @abstractmethod
    def __init__(self, matcher: TensorMatcher) -> None:
        """One instance serves all faults that `matcher` has found."""

    @abstractmethod
    def find_root_causes(self, sites: Sequence[FaultSite]) -> list[tuple[FaultSite, RootCause]]:
        """Explain `sites`. Those that one mistake causes may be replaced by one larger site."""

    @staticmethod
    @abstractmethod
    def apply_fixes(diff: Diff, recheck: Recheck, faults: Iterable[Fault] | None) -> FixHistory: ...


def load_cause_finder() -> type[CauseFinder]:
    return ExtensionPoint[type[CauseFinder]]("cause_finders", "cause finder").load("search")
