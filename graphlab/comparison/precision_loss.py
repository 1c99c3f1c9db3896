"""Name the layers in which a float16 or bfloat16 model loses most against its original."""

import math
from collections.abc import Iterable

from graphlab.comparison.precision import Precision
from graphlab.comparison.result import TensorRow
from graphlab.model import Model

_MAX_LISTED_LAYERS = 3


def describe_largest_losses(model: Model, reference: Model, rows: Iterable[TensorRow]) -> list[str]:
    """Return a note, unless the sides differ by quantization or no tensor differs.

    A layer's loss is the largest error of its own ops, on the reference's values as their inputs.
    """
    precision = Precision.from_graphs([model, reference])
    if precision.is_quantized or not precision.is_lossy:
        return []
    losses: dict[str, float] = {}
    for row in rows:
        node = model.nodes.get(row.op)
        if node is None or not 0 < row.rel_l2 < math.inf:
            continue
        layer_name = model.format.get_scope(node) or row.op
        losses[layer_name] = max(losses.get(layer_name, 0), row.rel_l2)
    layer_names = sorted(losses, key=losses.__getitem__, reverse=True)[:_MAX_LISTED_LAYERS]
    if not layer_names:
        return []
    descriptions = ", ".join(f"{name!r} ({losses[name]:.2g})" for name in layer_names)
    return [f"The layers that lose most, by their own relative error: {descriptions}"]
