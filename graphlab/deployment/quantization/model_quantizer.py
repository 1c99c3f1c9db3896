"""Quantize one float model by any number of recipes, which share the calibration."""

import dataclasses
import string
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphlab.comparison.calibration_record import record_calibrated_ranges
from graphlab.deployment import recipe_metadata
from graphlab.deployment.graph_editor import GraphEditor
from graphlab.deployment.mixed_precision.float_source import FloatSource
from graphlab.deployment.mixed_precision.quantized_graph import DEQUANTIZE_OP, QuantizedGraph
from graphlab.deployment.mixed_precision.quantizer_removal import QuantizerRemover
from graphlab.deployment.quantization import exclusions, private_api
from graphlab.deployment.quantization.calibration import Calibration, Range
from graphlab.deployment.quantization.recipe import MATRIX_PRODUCT_OP_TYPES, Recipe
from graphlab.deployment.quantization.smoothing import smooth_activations, smooth_embeddings
from graphlab.deployment.quantization.subgraphs import SubgraphQuantizer
from graphlab.display import format_count
from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.execution.inputs import Feeds
from graphlab.formats.onnx import reader, writer
from graphlab.formats.onnx.rules.weights import merge_weights
from graphlab.formats.onnx.runtime_opsets import downgrade_for_runtime
from graphlab.model import LoadRequest, Model
from graphlab.model.graph import get_constant_tensor, get_output_values, walk_nodes
from graphlab.model.types import ELEMENT_TYPES
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.driver import RewriteDriver, copy_model
from graphlab.rewriting.op_selection import OpSelection
from graphlab.system.atomic_files import raise_if_disk_full

_MAX_CAUSE_LENGTH = 300
_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class ModelQuantizer:
    """`model` is simplified, and has an opset that suits the recipes.

    Raises:
        GraphlabError: `model` is quantized already.
    """

    def __init__(self, model: Model, feeds_list: Sequence[Feeds]) -> None:
        if is_quantized(model):
            raise GraphlabError(
                f"{model.name} is quantised already. Apply strip_quantization first."
            )
        self._selectable_model = model
        self.model = _make_names_unique(model)
        self._feeds_list = feeds_list

    def quantize_model(self, recipe: Recipe) -> Model:
        """Raises GraphlabError if `recipe` selects no op, or if ONNX Runtime's quantizer fails."""
        kept_ops = self.select_kept_ops(recipe.keep)
        quantizer = self
        if recipe.smoothing:
            quantizer = ModelQuantizer(self._smooth_model(recipe, kept_ops), self._feeds_list)
        smoothing_ops = quantizer.model.nodes.keys() - self.model.nodes.keys()
        result = quantizer._apply_recipe(recipe, kept_ops, smoothing_ops)
        recipe_metadata.record_recipe(result, recipe.describe_recipe(), recipe.get_options())
        return result

    def select_kept_ops(self, selectors: tuple[str, ...]) -> set[str]:
        """Simplification turns a MatMul with a bias into a Gemm, so "MatMul" selects those too."""
        selection = OpSelection([*selectors, "Gemm"] if "MatMul" in selectors else selectors)
        nodes = selection.select_nodes(self._selectable_model, onnx.defs.has)
        return {str(node.name) for node in nodes}

    @cached_property
    def _calibration(self) -> Calibration:
        if not self._feeds_list:
            raise GraphlabError(
                f"Quantising {self.model.name} needs real inputs. Use gl.passes.quantize(samples)."
            )
        return Calibration(self.model, self._feeds_list)

    @cached_property
    def _dtypes(self) -> dict[str, int]:
        """The element type of every tensor by name, or 0 if it is unknown."""
        return {
            str(value.name): int(ELEMENT_TYPES.get(tensor_type.dtype or "", 0))
            for value, tensor_type in self.model.types.items()
        }

    @cached_property
    def _float_names(self) -> set[str]:
        return {name for name, dtype in self._dtypes.items() if dtype in _FLOAT_TYPES}

    def _smooth_model(self, recipe: Recipe, kept_ops: set[str]) -> Model:
        model = self.model
        if recipe.smoothing and recipe.form != "weights":
            model = smooth_activations(model, self._calibration, recipe.smoothing, kept_ops)
        return smooth_embeddings(model, kept_ops)

    def _apply_recipe(self, recipe: Recipe, kept_ops: set[str], smoothing_ops: set[str]) -> Model:
        op_types = _choose_op_types(recipe)
        ranges = self._compute_ranges(recipe)
        excluded_ops = kept_ops | smoothing_ops | self._find_excluded_ops(recipe)
        notes = []
        if recipe.is_static:
            uncalibrated_ops = exclusions.find_uncalibrated_ops(
                self.model, ranges, self._float_names
            )
            excluded_ops |= uncalibrated_ops
            notes = self._describe_uncalibrated_ops(uncalibrated_ops - kept_ops, op_types)
        result = self._run_quantizer(recipe, op_types, excluded_ops, ranges)
        if not is_quantized(result):
            raise GraphlabError(
                f"{self.model.name} has no float op that form={recipe.form!r} quantises, outside "
                f"keep=. It quantises {format_names(op_types)}. {' '.join(notes)}".rstrip()
            )
        result = _compact_weights(result)
        if recipe.form != "dynamic":
            result = self._remove_extra_quantizers(result, recipe, kept_ops)
        if recipe.is_static:
            record_calibrated_ranges(result)
        return dataclasses.replace(result, notes=(*result.notes, *notes))

    def _compute_ranges(self, recipe: Recipe) -> dict[str, Range]:
        if recipe.is_static:
            ranges = self._calibration.compute_ranges(recipe.calibration)
            return {name: item for name, item in ranges.items() if np.isfinite(item).all()}
        # The "weights" form is the static one without its activations, so any ranges will do.
        ranges = {}
        for name in self._float_names:
            dtype = ir.DataType(self._dtypes[name]).numpy()
            ranges[name] = Range(dtype.type(-1), dtype.type(1))
        return ranges

    def _find_excluded_ops(self, recipe: Recipe) -> set[str]:
        names: set[str] = set()
        if recipe.form == "weights":
            names |= exclusions.find_ops_without_weights(self.model)
        if recipe.is_static:
            names |= exclusions.find_mask_ops(self.model, self._calibration.full_ranges)
            names |= exclusions.find_size_arithmetic_ops(self.model)
        if recipe.form == "operator":
            names |= exclusions.find_unfusable_activations(self.model)
        return names

    def _describe_uncalibrated_ops(self, names: set[str], op_types: list[str]) -> list[str]:
        nodes = [node for node in self.model.nodes.values() if node.name in names]
        nodes = [
            node
            for node in nodes
            if node.op_type in op_types and node.graph is not self.model.graph
        ]
        if not nodes:
            return []
        return [
            f"No sample reaches {format_count(len(nodes), 'op')} inside a branch or a loop, so "
            f"float is kept there: {format_names(node.name for node in nodes)}."
        ]

    def _run_quantizer(
        self, recipe: Recipe, op_types: list[str], excluded_ops: set[str], ranges: dict[str, Range]
    ) -> Model:
        if recipe.form == "dynamic":  # it first splits each Gemm into a MatMul and an Add
            excluded_ops = excluded_ops | {f"{name}_MatMul" for name in excluded_ops}

        def quantize_graph(proto: onnx.ModelProto) -> onnx.ModelProto:
            names = {name for node in proto.graph.node for name in (*node.input, *node.output)}
            own_ranges = {name: ranges[name] for name in names & ranges.keys()}
            return private_api.run_quantizer(proto, recipe, op_types, excluded_ops, own_ranges)

        quantizer = SubgraphQuantizer(quantize_graph, self._dtypes, self.model.nodes)
        proto = writer.serialize_model(downgrade_for_runtime(self.model.ir))
        try:
            proto = quantizer.quantize_model(proto)
        except Exception as error:  # the quantizer's errors share no base class
            raise_if_disk_full(str(error), Path(tempfile.gettempdir()))
            cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH].rstrip(".")
            raise GraphlabError(
                f"ONNX Runtime cannot quantise {self.model.name}: {cause}. "
                "Try other options, or keep=."
            ) from error
        result = reader.read_proto(proto, LoadRequest())
        _declare_custom_outputs(result, self.model)
        return self.model.replace_graph(result.ir)

    def _remove_extra_quantizers(self, model: Model, recipe: Recipe, kept_ops: set[str]) -> Model:
        """Between a DequantizeLinear and a QuantizeLinear, a session would quantize a kept op."""
        remover = QuantizerRemover(model, FloatSource(self.model, model))
        nodes = remover.model.nodes
        if recipe.form == "weights":
            for quantizer in remover.quantized_graph.find_quantizers().values():
                if quantizer.kind == "activation":
                    remover.restore_activation(quantizer.node)
        for name in [name for name in nodes if name in kept_ops]:
            remover.restore_inputs(nodes[name])
        return remover.finish_edits()


def is_quantized(model: Model) -> bool:
    graph = QuantizedGraph(model.graph)
    if graph.input_qparams or graph.output_qparams:
        return True
    return any(node.op_type == "DynamicQuantizeLSTM" for node in walk_nodes(model.graph))


def _choose_op_types(recipe: Recipe) -> list[str]:
    if recipe.form == "weights":
        supported_types = list(MATRIX_PRODUCT_OP_TYPES)
    else:
        supported_types = private_api.list_default_op_types(recipe.form)
    if recipe.op_types is None:
        return supported_types
    for op_type in recipe.op_types:
        if not onnx.defs.has(op_type):
            suggestion = format_name_suggestion(op_type, supported_types)
            raise GraphlabError(f"op_types= has {op_type!r}, which is no op type. {suggestion}")
    op_types = set(recipe.op_types)
    if op_types & {"MatMul", "Gemm"}:  # simplification and the quantizer turn one into the other
        op_types |= {"MatMul", "Gemm"}
    if "Conv" in op_types and recipe.is_static:  # these merge with the range of the Conv's output
        op_types |= {"Relu", "Clip"}
    return sorted(op_types.intersection(supported_types))


def _make_names_unique(model: Model) -> Model:
    """The quantizer copies a shared bias "b" to "b1", "b2" and so on, even if those names exist."""
    copy = copy_model(model)  # which renames the tensors of subgraphs
    output_stems: set[str] = set()
    for node in walk_nodes(copy.graph):
        output_stems.update(
            str(item.name).rstrip(string.digits) for item in get_output_values(node)
        )
    for name, value in list(copy.graph.initializers.items()):
        if len(value.uses()) > 1 and name.rstrip(string.digits) in output_stems:
            value.name = f"{name}_shared"
    return copy


def _declare_custom_outputs(result: Model, float_model: Model) -> None:
    """Only the file can tell the type of a custom op's output."""
    for name, node in float_model.nodes.items():
        if node.domain and name in result.nodes:
            for old_value, value in zip(node.outputs, result.nodes[name].outputs, strict=False):
                if value.name == old_value.name:
                    value.type = old_value.type
                    value.shape = old_value.shape


def _compact_weights(model: Model) -> Model:
    """Drop the zero points of biases, which must be 0, and store the weights of subgraphs once."""
    editor = GraphEditor(model)
    for node in walk_nodes(editor.graph):
        if node.op_type == DEQUANTIZE_OP:
            zero_point = get_constant_tensor(get_optional_input(node, 2))
            if zero_point is not None and zero_point.dtype == ir.DataType.INT32:
                node.resize_inputs(2)
    model = editor.finish_edits()
    if not any(model.graph.subgraphs()):
        return model
    driver = RewriteDriver(model)
    list(driver.apply_passes([merge_weights]))
    return model.replace_graph(driver.ir)
