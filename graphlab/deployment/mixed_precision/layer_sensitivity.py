"""`gl.sensitivity`: which weights and activations of a low-precision model cause its error."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab import plots
from graphlab.comparison import metrics
from graphlab.comparison.feeds import adapt_feeds, is_module, resolve_model_and_feeds
from graphlab.comparison.opening import load_beside_reference
from graphlab.deployment.mixed_precision.float_source import FloatSource
from graphlab.deployment.mixed_precision.passes import make_keep_float_pass
from graphlab.deployment.mixed_precision.quantized_graph import QuantizedGraph
from graphlab.display import format_count, iterate_with_progress, render_html_summary
from graphlab.errors import GraphlabError
from graphlab.execution import load, profile
from graphlab.execution.inputs import Feeds
from graphlab.execution.loading import attach_example_inputs
from graphlab.execution.running import compute_outputs
from graphlab.formats.onnx.format import ONNX
from graphlab.formats.onnx.rules import precision
from graphlab.model import Model
from graphlab.model.repository import resolve_source
from graphlab.model.sources import Inputs, ModelSource
from graphlab.rewriting.history import History
from graphlab.rewriting.op_selection import OpSelection

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

type LayerRestorer = Callable[[list[str]], History]
"""Returns the rewrite that keeps the named rows in float32."""


class _Row(NamedTuple):
    op: str
    kind: str


_TRADEOFF_LAYER_COUNTS = (1, 2, 3, 5, 8, 13, 21, 34, 55)
"""Dense at the start, since the first few layers usually cause most of the error."""
_MIN_EXPLAINED_SHARE = 0.9
_TEXT_SUMMARY_ROW_COUNT = 3
_HTML_SUMMARY_ROW_COUNT = 10


def sensitivity(
    model: ModelSource,
    original: ModelSource,
    inputs: Inputs | None = None,
    *,
    samples: Iterable[Inputs] | None = None,
) -> Sensitivity:
    """Rank weights and activations by how far the output error falls if each stays in float32.

    Args:
        model: A quantized or float16 ONNX model.
        original: The float32 model that it was made from.
        inputs: One set of inputs. By default, a model's example inputs, or generated ones.
        samples: Several sets of inputs, instead of `inputs`.

    Returns:
        The ranking, and the rewrites that keep its first rows in float32.

    Raises:
        GraphlabError: `model` has no such layers, `samples` is empty, or the inputs do not fit.
    """
    input_sets = [inputs] if samples is None else list(samples)
    if not input_sets:
        raise GraphlabError("samples= is empty. Give at least one set of inputs.")
    resolved_original = resolve_source(original)
    original = resolved_original.source if is_module(resolved_original.source) else load(original)
    loaded_model, first_feeds = resolve_model_and_feeds(model, original, input_sets[0], None)
    feeds_list = [first_feeds]
    for sample in input_sets[1:]:
        _, feeds = resolve_model_and_feeds(loaded_model, original, sample, None)
        feeds_list.append(feeds)
    loaded_model = attach_example_inputs(loaded_model, first_feeds)
    if not isinstance(original, Model):
        original = load_beside_reference(resolved_original, loaded_model, None)
    return Sensitivity(loaded_model, original, feeds_list)


class Sensitivity:
    """A ranking of quantizers. An error is the RMS relative L2 error of all outputs and samples.

    Attributes:
        error: The error of the model as it is.
        residual_error: The error that remains with every row in float32.
        table: A row per quantizer, by decreasing `gain`. `kind` is "weight" or "activation", `op`
            is the type of its layer, and `error` is the model's if it stays in float32. `share` is
            the part of the squared error that then goes away.
    """

    def __init__(self, model: Model, original: Model, feeds_list: Sequence[Feeds]) -> None:
        import pandas as pd

        self.model = model
        self._feeds_list = feeds_list
        original_feeds_list = [adapt_feeds(feeds, original) for feeds in feeds_list]
        self._expected_outputs = [compute_outputs(original, feeds) for feeds in original_feeds_list]
        original = attach_example_inputs(original, original_feeds_list[0])
        rows, self._restore_layers = _find_rows(model, original)
        self.error = self._measure_error(model)
        self.residual_error = self._measure_error(self._restore_layers(list(rows)).model)
        errors = np.zeros(len(rows))
        for index, name in enumerate(iterate_with_progress(rows, "Trying quantisers")):
            errors[index] = self._measure_error(self._restore_layers([name]).model)
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="layer"))
        table["error"] = errors
        table["gain"] = self.error - errors
        table["share"] = 1 - np.square(errors / self.error) if self.error else 0.0
        self.table = table.sort_values("gain", ascending=False, kind="stable")

    @property
    def explained_share(self) -> float:
        """The part of `error`, from 0 to 1, that goes away with every row in float32."""
        return max(1 - self.residual_error / self.error, 0.0) if self.error else 1.0

    def keep(self, layers: int | Iterable[str]) -> History:
        """Keep some weights and activations in float32.

        Args:
            layers: A count of rows from the top of `table`, or what `keep_float` takes.

        Returns:
            The history of the rewrite, whose `model` is the result.
        """
        names = self.table.index[:layers] if isinstance(layers, int | np.integer) else layers
        return self._restore_layers(list(OpSelection(names).selectors))

    @functools.cached_property
    def tradeoff(self) -> "pd.DataFrame":
        """Error and latency for each count of layers in float32, with ONNX Runtime's fusions."""
        import pandas as pd

        layer_count = len(self.table)
        partial_counts = [count for count in _TRADEOFF_LAYER_COUNTS if count < layer_count]
        counts = sorted({0, *partial_counts, layer_count})
        rows = []
        for count in iterate_with_progress(counts, "Timing"):
            model = self.keep(count).model
            error = self._measure_error(model)
            rows.append((error, profile(model.on("onnxruntime", optimization="all")).total_ms))
        return pd.DataFrame(rows, pd.Index(counts, name="layers in float"), ["error", "median_ms"])

    def plot(self) -> "Figure":
        """Plot `tradeoff`: the error against the latency."""
        title = f"{self.model.name}: the first layers of the ranking in float"
        return plots.plot_tradeoff(self.tradeoff, title)

    def _measure_error(self, model: Model) -> float:
        errors = []
        for feeds, expected_outputs in zip(self._feeds_list, self._expected_outputs, strict=True):
            ordered_outputs = list(expected_outputs.values())
            for index, (name, actual) in enumerate(compute_outputs(model, feeds).items()):
                # An output that the original names differently is paired by its index.
                positional_match = ordered_outputs[min(index, len(ordered_outputs) - 1)]
                expected = expected_outputs.get(name, positional_match)
                errors.append(metrics.measure_errors(actual, expected).rel_l2)
        return math.sqrt(np.mean(np.square(errors)))

    def _format_title(self) -> str:
        kind_counts = self.table["kind"].value_counts().items()
        sources = " and ".join(format_count(count, str(kind)) for kind, count in kind_counts)
        return f"{self.model.name}: output error {self.error:.3g}, from {sources}"

    def _format_coverage(self) -> str:
        text = (
            f"The rows explain {self.explained_share:.0%} of it: "
            f"{self.residual_error:.2g} remains with all of them in float."
        )
        if self.explained_share < _MIN_EXPLAINED_SHARE:
            text += " The rest comes from other ops, which gl.diff finds."
        return text

    def __repr__(self) -> str:
        lines = [self._format_title(), self._format_coverage()]
        for layer, error in self.table["error"].head(_TEXT_SUMMARY_ROW_COUNT).items():
            lines.append(f"{error:.3g} with {layer} in float")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        top_rows = self.table.head(_HTML_SUMMARY_ROW_COUNT)
        return render_html_summary(self._format_title(), [self._format_coverage()], top_rows)


def _find_rows(model: Model, original: Model) -> tuple[dict[str, _Row], LayerRestorer]:
    """What can be kept in float32, by name, and the function that keeps it so."""
    if model.format.key == ONNX.key and (rows := _find_quantizer_rows(model)):
        return rows, _make_quantized_restorer(model, original)
    float16_nodes = [node for node in model.graph if _has_float16_output(model, node)]
    rows = {
        str(node.name): _Row(node.op_type, "layer")
        for node in float16_nodes
        if node.op_type in precision.COMPUTE_INTENSIVE_OPS and node.name in original.nodes
    }
    if rows and original.format.key == ONNX.key:
        return rows, _make_float16_restorer(model, original, set(float16_nodes))
    raise GraphlabError(
        f"{model.name} is not ONNX with quantised or float16 layers, so none can be taken back to "
        "float. Apply gl.passes.quantize to the float model, or read each layer's own error in "
        "gl.diff(model, original).table."
    )


def _find_quantizer_rows(model: Model) -> dict[str, _Row]:
    rows = {}
    for name, quantizer in QuantizedGraph(model.graph).find_quantizers().items():
        layer = quantizer.layer
        rows[name] = _Row("input" if layer is None else layer.op_type, quantizer.kind)
    return rows


def _has_float16_output(model: Model, node: ir.Node) -> bool:
    return any(model.types[value].dtype == "float16" for value in node.outputs)


def _make_quantized_restorer(model: Model, original: Model) -> LayerRestorer:
    source = FloatSource(original, model)

    def restore_layers(names: list[str]) -> History:
        return History(model, verify=False).apply(make_keep_float_pass(names, lambda _: source))

    return restore_layers


def _make_float16_restorer(
    model: Model, original: Model, float16_nodes: set[ir.Node]
) -> LayerRestorer:
    """Converts `original` again, except for the ops that `model` already has in float32."""
    shared_names = [name for name in original.nodes if name in model.nodes]
    float32_names = [name for name in shared_names if model.nodes[name] not in float16_nodes]

    def restore_layers(names: list[str]) -> History:
        return History(original, verify=False).apply(precision.float16([*float32_names, *names]))

    return restore_layers
