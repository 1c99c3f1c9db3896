"""Compare a model with a reference: outputs decide the status, and tensors locate the faults."""

from graphlab.comparison.compare import diff
from graphlab.comparison.fault import Fault
from graphlab.comparison.result import Diff

__all__ = ["Diff", "Fault", "diff"]
