"""`gl.convert`."""

from graphlab.execution import load
from graphlab.model.reading import find_module_format
from graphlab.model.sources import Inputs, ModelSource
from graphlab.rewriting.history import History
from graphlab.rewriting.lowerings import lower_model


def convert(
    model: ModelSource, to: str, *, inputs: Inputs | None = None, verify: bool = True
) -> History:
    """Lower a model to another format, through each format in between, with a step for each op.

    Args:
        model: Anything that `gl.load` opens.
        to: The key of the target format, which is its name in lower case or its package's name.
        inputs: Example inputs, for tracing a module and for verification.
        verify: Whether to run the result and compare its outputs with the original's.

    Returns:
        A history whose `model` is the converted model.

    Raises:
        UnsupportedConversionError: The target format lacks one of the model's ops.
        GraphlabError: No lowering leads to `to`, or verification finds a mismatch.
    """
    original = load(model, inputs)
    history = History(original, verify=verify)
    stages = lower_model(original, to)
    if find_module_format(model) is None:
        return history.append_stages(stages)
    # The reference is the live module, since tracing may already have changed its behaviour.
    return history.append_stages(stages, model, inputs)
