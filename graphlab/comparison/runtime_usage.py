"""What one comparison has asked of a runtime that runs only full graphs, and learnt about it."""

from dataclasses import dataclass


@dataclass
class RuntimeUsage:
    test_call_count: int = 0
    search_call_count: int = 0
    inferred_epsilon: float = 0.0
    """That of the narrow type which the runtime's tensors show, though it declares none."""
    searched_loss: float | None = None
    """The largest output error for which a search has run. None before the first search."""
    has_fault: bool = False
    is_interrupted: bool = False
