"""The `quantize` passes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphlab.deployment.mixed_precision.quantized_graph import CONVERSION_OPS
from graphlab.deployment.mixed_precision.quantizer_removal import PER_CHANNEL_OPSET
from graphlab.deployment.quantization.model_quantizer import ModelQuantizer
from graphlab.deployment.quantization.recipe import Recipe
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds, bind_inputs
from graphlab.formats.onnx import runtime_versions
from graphlab.formats.onnx.rules.catalog import SIMPLIFY_PASSES
from graphlab.formats.onnx.rules.external_passes import derive_steps, set_opset
from graphlab.model import Model
from graphlab.model.graph import walk_nodes
from graphlab.model.sources import Inputs
from graphlab.rewriting.op_selection import OpSelection
from graphlab.rewriting.pass_types import FunctionalPass, Pass, Step

_INT16_OPSET = 21
_SCOPE_METADATA_KEY = "pkg.torch.onnx.name_scopes"


def quantize(
    samples: Iterable[Inputs] | None = None,
    *,
    form: str = "qdq",
    per_channel: bool = True,
    activations: str = "uint8",
    weights: str | None = None,
    calibration: str = "minmax",
    smoothing: float | None = None,
    op_types: Iterable[str] | None = None,
    keep: Iterable[str] = (),
) -> list[Pass]:
    """Create the passes that simplify an ONNX model and quantize it to 8-bit weights.

    Args:
        samples: Real inputs to calibrate on. By default, those that the model was loaded with.
        form: "qdq" or "operator" for ranges from the samples, "dynamic" for ranges that are found
            at run time, or "weights" for float activations. The last two need no samples.
        per_channel: Whether each output channel of a weight gets its own scale.
        activations: "uint8", "int8", "uint16" or "int16", for ranges from the samples.
        weights: "int8", "uint8" or "int7". Products with the last two cannot saturate on any
            processor. The default is "uint8" for the dynamic form, and otherwise "int8".
        calibration: "minmax", "percentile" or "entropy".
        smoothing: The part of the outliers of each matrix product's input that its weights take,
            from 0 to 1. That needs samples; 0.5 splits them evenly. With it, each row of an
            embedding also gets its own scale.
        op_types: The op types to quantize. By default, all that the form supports.
        keep: The ops that stay in float: names, op types, or scope patterns such as "*/ffn/lin2".

    Returns:
        Passes for `gl.rewrite` or `History.apply`.

    Raises:
        GraphlabError: An option is unknown, or `samples` is a single set of inputs.
    """
    recipe = Recipe(
        form=form,
        per_channel=bool(per_channel),
        activations=activations,
        weights=weights or ("uint8" if form == "dynamic" else "int8"),
        calibration=calibration,
        smoothing=smoothing or None,
        op_types=None if op_types is None else OpSelection(op_types).selectors,
        keep=OpSelection(keep).selectors,
    )
    sample_list = None if samples is None else list_samples(samples)

    def quantize_model(model: Model) -> Model:
        model_samples = sample_list
        if model_samples is None:
            model_samples = [model.example_inputs] if model.example_inputs else []
        feeds_list = [bind_sample(model, sample) for sample in model_samples]
        return ModelQuantizer(model, feeds_list).quantize_model(recipe)

    preparation_passes = make_preparation_passes(recipe.has_16_bit_activations)
    return [*preparation_passes, make_quantize_pass(quantize_model)]


def make_preparation_passes(needs_16_bits: bool = False) -> list[Pass]:
    def reach_opset(model: Model) -> tuple[Model, list[Step]]:
        """Per-channel scales need opset 13, and 16-bit integers need opset 21.

        An opset that is too new for ONNX Runtime's quantized ops is lowered.
        """
        min_opset = _INT16_OPSET if needs_16_bits else PER_CHANNEL_OPSET
        return set_opset(_choose_opset(model, min_opset))[-1].function(model)

    return [*SIMPLIFY_PASSES, FunctionalPass(reach_opset)]


def make_quantize_pass(quantize_model: Callable[[Model], Model]) -> Pass:
    def quantize(model: Model) -> tuple[Model, list[Step]]:
        """Each tensor gets a scale and a zero point that span its values on the samples.

        real = scale * (integer - zero_point)
        """
        result = quantize_model(model)
        steps = derive_steps(model, result, "quantize")
        _drop_source_lines(result)
        # The steps cover the main graph, where nothing changes if all layers are in subgraphs.
        return result, steps or [_describe_subgraph_change(model, result)]

    return FunctionalPass(quantize, changes_results=True)


def list_samples(samples: Iterable[Inputs]) -> list[Any]:
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise GraphlabError("samples is a list of inputs. Put a single one in square brackets.")
    return list(samples)


def bind_sample(model: Model, sample: Any) -> Feeds:
    """Iterating over a stack of images yields each one without its batch axis, which is added."""
    if len(model.inputs) == 1:
        (input_type,) = model.inputs.values()
        if input_type.shape and getattr(sample, "ndim", None) == len(input_type.shape) - 1:
            sample = sample[None]
    return bind_inputs(model, sample)


def _choose_opset(model: Model, min_opset: int) -> int:
    opset = model.ir.opset_imports.get("", min_opset)
    # Calibration runs the model, and the result must load, so the new ops need kernels too.
    op_types = {node.op_type for node in walk_nodes(model.graph)}
    op_types |= {"QuantizeLinear", "DequantizeLinear"}
    max_opset = min(runtime_versions.get_max_opset_for_op(op_type, opset) for op_type in op_types)
    return max(min_opset, max_opset)


def _drop_source_lines(model: Model) -> None:
    """An exporter's stack trace takes a kilobyte, so an op that only converts keeps its scope."""
    for node in model.graph:
        if node.op_type in (*CONVERSION_OPS, "Cast", "Mul"):
            for key in node.metadata_props.keys() - {_SCOPE_METADATA_KEY}:
                del node.metadata_props[key]


def _describe_subgraph_change(before: Model, after: Model) -> Step:
    removed_names = [name for name in before.nodes if name not in after.nodes]
    added_names = [name for name in after.nodes if name not in before.nodes]
    return Step("quantize", removed_names, added_names, {})


QUANTIZE_PASSES = quantize()
