"""Which recipes the search tries, and in which order.

All of them store the same 8-bit weights, so their sizes are usually close. Those that compute with
integers come first, because they run faster. The weights are uint8, since ONNX Runtime's products
of uint8 by int8 saturate on some processors, and a budget must hold on all.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from graphlab.deployment.quantization.recipe import MATRIX_PRODUCT_OP_TYPES, Recipe
from graphlab.deployment.quantization.smoothing import is_embedding
from graphlab.deployment.tuning.trial import Trial
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, walk_nodes

FLOAT32_BYTES = 4
NEAR_MIN_SIZE_RATIO = 1.1
"""Scales, biases and ops take about this much beyond the 8-bit weights, in any recipe."""

_SMOOTHING_STRENGTH = 0.5
_BYTES_PER_QUANTIZED_ACTIVATION = 400
"""Two ops, a scale and a zero point, with their names."""
_MAX_NEGLIGIBLE_BYTES = 32_000
_MAX_MINOR_SHARE = 0.02
"""Layers with a smaller share of the weights do not decide which recipes suit a model."""
_MAX_ERROR_RATIO_AFTER_CLIPPING = 0.9


def list_recipes(model: Model, forms: Collection[str], keep: tuple[str, ...]) -> list[Recipe]:
    def create_recipe(form: str, **options: Any) -> Recipe:
        return Recipe(form, weights="uint8", keep=keep, **options)

    min_bytes = _MAX_MINOR_SHARE * count_weight_bytes(model)
    has_convolutions = count_weight_bytes(model, ("Conv", "ConvTranspose")) > min_bytes
    has_linear_layers = count_weight_bytes(model, ("MatMul", "Gemm")) > min_bytes
    static_recipes = []
    for form in ("qdq", "operator"):
        products = create_recipe(form, op_types=MATRIX_PRODUCT_OP_TYPES)
        static_recipes += [create_recipe(form), products]
        if has_linear_layers:
            static_recipes.append(dataclasses.replace(products, smoothing=_SMOOTHING_STRENGTH))
        for calibration in ("percentile", "entropy"):
            static_recipes.append(dataclasses.replace(products, calibration=calibration))
    dynamic_recipes = [create_recipe("dynamic")]
    if has_linear_layers:
        dynamic_recipes.append(create_recipe("dynamic", smoothing=_SMOOTHING_STRENGTH))
    if not has_convolutions:
        recipes = [*dynamic_recipes, *static_recipes]
    elif has_linear_layers or set(forms) == {"dynamic"}:
        recipes = [*static_recipes, *dynamic_recipes]
    else:  # the dynamic form leaves convolutions in float
        recipes = static_recipes
    has_embeddings = any(map(is_embedding, walk_nodes(model.graph)))
    weights_only = create_recipe(
        "weights", smoothing=_SMOOTHING_STRENGTH if has_embeddings else None
    )
    recipes.insert(0 if _has_many_small_layers(model) else len(recipes), weights_only)
    return [recipe for recipe in recipes if recipe.form in forms]


def _has_many_small_layers(model: Model) -> bool:
    """Whether the ops that quantize activations would make the file much larger."""
    added_bytes = _BYTES_PER_QUANTIZED_ACTIVATION * len(model.nodes)
    quantized_bytes = count_weight_bytes(model) / FLOAT32_BYTES
    return added_bytes > max(_MAX_NEGLIGIBLE_BYTES, (NEAR_MIN_SIZE_RATIO - 1) * quantized_bytes)


def is_hopeless(recipe: Recipe, trials: Mapping[Recipe, Trial]) -> bool:
    """Whether the earlier `trials` show that `recipe` would be no smaller and no more accurate."""
    tried_forms = [trial.recipe.form for trial in trials.values() if trial.evaluation]
    if recipe.is_static and "dynamic" in tried_forms:
        return True  # one range for all samples is no tighter than a range for each
    if recipe.calibration == "entropy":
        clipped = trials.get(dataclasses.replace(recipe, calibration="percentile"))
        unclipped = trials.get(dataclasses.replace(recipe, calibration="minmax"))
        if clipped and unclipped:
            return not clipped.error < _MAX_ERROR_RATIO_AFTER_CLIPPING * unclipped.error
    return False


def count_weight_bytes(model: Model, op_types: Collection[str] | None = None) -> int:
    """The bytes of the float matrices and kernels that ops of `op_types`, or any ops, read."""
    bytes_by_value = {}
    for node in walk_nodes(model.graph):
        if op_types is not None and node.op_type not in op_types:
            continue
        for value in node.inputs:
            tensor = get_constant_tensor(value)
            if tensor is not None and tensor.dtype.is_floating_point() and len(tensor.shape) > 1:
                bytes_by_value[value] = tensor.nbytes
    return sum(bytes_by_value.values())
