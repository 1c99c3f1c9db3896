"""`gl.plan_memory`."""

from graphlab.formats.c.arena import MemoryPlan
from graphlab.model.sources import Inputs, ModelSource
from graphlab.rewriting.conversion import convert


def plan_memory(model: ModelSource, inputs: Inputs | None = None) -> MemoryPlan:
    """Plan where the generated C keeps each tensor.

    Args:
        model: Anything that `gl.load` opens. It is converted to C first, without verification.
        inputs: Example inputs, which fix the sizes of dynamic dimensions.

    Returns:
        The offset and lifetime of each buffer, and the size of the arena.

    Raises:
        GraphlabError: The model cannot be converted to C.
    """
    c_model = convert(model, "c", inputs=inputs, verify=False).model
    return MemoryPlan(c_model.graph, c_model.name)
