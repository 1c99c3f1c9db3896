"""The `keep_float` pass, which takes parts of a quantized ONNX model back to float."""

from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir

from graphlab.comparison.feeds import is_module, resolve_model_and_feeds
from graphlab.deployment import recipe_metadata
from graphlab.deployment.mixed_precision.float_source import FloatSource
from graphlab.deployment.mixed_precision.quantized_graph import QuantizedGraph
from graphlab.deployment.mixed_precision.quantizer_removal import remove_quantizers
from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution import load
from graphlab.model import Model
from graphlab.model.sources import ModelSource
from graphlab.rewriting.op_selection import OpSelection
from graphlab.rewriting.pass_types import FunctionalPass, Pass, Step


def keep_float(ops: Iterable[str], original: ModelSource) -> Pass:
    """Create the pass that removes quantizers from a model, of weights and of activations.

    Args:
        ops: Rows of `gl.sensitivity`'s table. An op type, a scope pattern such as "*/ffn/lin2" or
            the name of another op stands for the weights and the outputs of those ops.
        original: The float model that was quantized, which has the weights.

    Returns:
        A pass for `gl.rewrite` or `History.apply`. It raises GraphlabError if an item of `ops`
        matches no quantizer, or if `original` has no weight that matches a layer's.
    """

    def load_source(model: Model) -> FloatSource:
        if is_module(original):
            return FloatSource(resolve_model_and_feeds(original, model, None, None)[0], model)
        return FloatSource(load(original), model)

    return make_keep_float_pass(OpSelection(ops).selectors, load_source)


def make_keep_float_pass(
    selectors: Iterable[str], get_source: Callable[[Model], FloatSource]
) -> Pass:
    def keep_float(model: Model) -> tuple[Model, list[Step]]:
        """An activation is no longer rounded.

        A layer gets its float weights back, and reads its input from before quantization.
        """
        names = _select_quantizers(model, selectors)
        if not names:
            return model, []
        result = remove_quantizers(model, names, get_source(model))
        recipe_metadata.record_float_tensors(result, names)
        return result, [_describe_change(model, result)]

    return FunctionalPass(keep_float, changes_results=True)


def _select_quantizers(model: Model, selectors: Iterable[str]) -> list[str]:
    quantizers = QuantizedGraph(model.graph).find_quantizers()
    names = [selector for selector in selectors if selector in quantizers]
    selection = OpSelection([selector for selector in selectors if selector not in quantizers])
    matched_selectors: set[str] = set()
    for name, quantizer in quantizers.items():
        if matches := selection.find_selectors(quantizer.layer or quantizer.node, model):
            names.append(name)
            matched_selectors |= matches
    for selector in selection.selectors:
        if selector not in matched_selectors and not (names and onnx.defs.has(selector)):
            suggestion = format_name_suggestion(selector, quantizers)
            raise GraphlabError(
                f"{model.name} has no quantised layer {selector!r}, and no such activation. "
                f"{suggestion}"
            )
    return list(dict.fromkeys(names))


def _describe_change(before: Model, after: Model) -> Step:
    def get_signature(node: ir.Node | None) -> object:
        return node and (node.op_type, [value and value.name for value in node.inputs])

    def find_changed_names(model: Model, other_model: Model) -> list[str]:
        return [
            name
            for name, node in model.nodes.items()
            if get_signature(node) != get_signature(other_model.nodes.get(name))
        ]

    removed_names = find_changed_names(before, after)
    return Step("keep_float", removed_names, find_changed_names(after, before), {})
