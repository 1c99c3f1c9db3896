"""One candidate of the search, with its results."""

import math
from dataclasses import dataclass

from graphlab.deployment.quantization.recipe import Recipe
from graphlab.deployment.tuning.evaluation import Evaluation
from graphlab.display import format_count
from graphlab.rewriting.history import History


@dataclass(eq=False)
class Trial:
    recipe: Recipe
    float_tensors: tuple[str, ...] = ()
    """The quantizers that were removed afterwards, as `keep_float` names them."""
    history: History | None = None
    """It ends with the candidate. None once that cannot be selected, to free its weights."""
    evaluation: Evaluation | None = None
    """On the search samples. None if the candidate could not be built or run."""
    held_out_evaluation: Evaluation | None = None
    failure_message: str = ""

    @property
    def description(self) -> str:
        description = self.recipe.describe_recipe()
        if self.float_tensors:
            description += f", {format_count(len(self.float_tensors), 'tensor')} in float"
        return description

    @property
    def error(self) -> float:
        return self.evaluation.error if self.evaluation else math.inf

    @property
    def size_bytes(self) -> float:
        return self.evaluation.size_bytes if self.evaluation else math.inf

    def is_within_budget(self, max_drop: float) -> bool:
        """Whether it is on the search samples, and on the held-out ones if it has run on them."""
        if self.held_out_evaluation and not self.held_out_evaluation.is_within_budget(max_drop):
            return False
        return self.evaluation is not None and self.evaluation.is_within_budget(max_drop)

    def get_status(self, max_drop: float) -> str:
        if self.evaluation is None:
            return "failed"
        if not self.evaluation.is_complete:
            return "stopped early"
        if not self.evaluation.is_within_budget(max_drop):
            return "over budget"
        return "within budget" if self.is_within_budget(max_drop) else "over budget when held out"
