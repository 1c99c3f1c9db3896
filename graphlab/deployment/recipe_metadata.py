"""How a model was quantized, as JSON in its ONNX metadata, so that the saved file keeps it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from graphlab.display import format_count
from graphlab.model import Model

METADATA_KEY = "graphlab.quantization"


def record_recipe(model: Model, description: str, options: Mapping[str, Any]) -> None:
    """Mutate the new `model`. `options` are the arguments of `quantize`."""
    model.ir.metadata_props[METADATA_KEY] = json.dumps(
        {"description": description, "options": options}
    )


def record_float_tensors(model: Model, names: Sequence[str]) -> None:
    """Add the arguments of `keep_float` to the record of the new `model`, if it has a valid one."""
    try:
        record = json.loads(model.ir.metadata_props[METADATA_KEY])
        record["keep_float"] = [*record.get("keep_float", []), *names]
        record["description"] += f", then {format_count(len(names), 'tensor')} in float"
    except KeyError, ValueError, TypeError, AttributeError:
        return
    model.ir.metadata_props[METADATA_KEY] = json.dumps(record)
