"""The ncnn net under construction, and the shape of the blob that holds each tensor.

An ONNX Reshape emits no layer, and its output maps to its input's blob. Each rule materializes its
inputs in the shape that its layer takes, which emits a Reshape layer only if the blob's differs.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn import writer
from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.format import NCNN
from graphlab.formats.ncnn.input_shapes import set_shape_hint
from graphlab.formats.ncnn.layers import DOMAIN
from graphlab.formats.ncnn.lowering import integers, views
from graphlab.formats.ncnn.lowering.formulas import Formula
from graphlab.formats.ncnn.lowering.views import Shape, View
from graphlab.formats.ncnn.shapes.blob_shape import (
    AXIS_NAMES_BY_RANK,
    MAX_RANK,
    get_sizes_by_axis_name,
    to_blob_shape,
)
from graphlab.formats.ncnn.shapes.data_movement import COPIED_SIZE, INFERRED_SIZE
from graphlab.formats.onnx.lowering.lowerer import Blob, Lowerer
from graphlab.formats.onnx.shape_inference.value_info import INDEX_TYPES, SymbolicDim, is_static
from graphlab.model import Model
from graphlab.rewriting.pass_types import MatchFailure, NamedMatchFailure, Rule, require

Params = dict[str, Any]
"""A layer's parameters by name."""
Weights = Iterable[np.ndarray | None]
"""A layer's weights in the order of its buffers. None stands for an optional one that is absent."""

_MAX_EXPRESSION_LENGTH = 240
"""ncnn reads at most 255 characters of a string parameter."""
_MAX_EXPRESSION_BLOBS = 10
"""An expression refers to an input blob by a single digit."""
_EXPRESSION_TOO_LONG = "the arithmetic on its sizes is too long"


class NetBuilder(Lowerer):
    """What the rules use to emit layers. A `value` is an ONNX tensor, and a blob is ncnn's."""

    format = NCNN
    domain = DOMAIN

    def __init__(self, model: Model, rules: Sequence[Rule]) -> None:
        self.dim_formulas: dict[SymbolicDim, Formula] = {}
        """How to compute the dynamic sizes that no blob has yet."""
        self.index_limits: dict[ir.Value, int] = {}
        """For each int32 input, the number of rows of the table that it indexes."""
        self._first_blob_by_dim: dict[SymbolicDim, Blob] = {}
        self._emit_cached_reshape = functools.cache(self._emit_reshape)
        self._emit_cached_floats = functools.cache(self._emit_floats)
        super().__init__(model, rules)

    # The hooks of `Lowerer`

    def lower_input(self, value: ir.Value) -> Blob:
        shape = self.get_view_shape(value, views.get_input_view(self.shape(value)))
        blob = ir.Value(type=ir.TensorType(ir.DataType.FLOAT))
        if value.is_graph_input() and self.has_index_type(value) and len(shape) == 1:
            if limit := integers.find_index_limit(value, self._source_model.example_inputs or {}):
                blob.dtype = ir.DataType.INT32
                self.index_limits[blob] = limit
        set_shape_hint(blob, to_blob_shape(shape), is_strict=True)
        return Blob(blob, shape)

    def lower_output(self, value: ir.Value) -> ir.Value:
        blob = self.materialize_view(value, views.get_output_view(self.shape(value)))
        if blob.producer() is None or blob in self.outputs:  # it already has another name
            return self.emit_layer("Noop", blob)
        return blob

    def list_notes(self) -> list[str]:
        return [
            f"Input {blob.name!r} takes only indices from 0 to {limit - 1}. gl.run rejects others, "
            "and plain ncnn clamps them. To use negative ones, convert with such an example."
            for blob, limit in self.index_limits.items()
            if blob.is_graph_input()
        ]

    def map_value(self, value: ir.Value, blob: Blob) -> None:
        super().map_value(value, blob)
        for size in blob.shape:
            self._first_blob_by_dim.setdefault(size, blob)

    def sanitize_name(self, name: str) -> str:
        return writer.sanitize_name(name)

    # Emitting layers

    def emit_layer(
        self, layer_type: str, *blobs: ir.Value, weights: Weights = (), **params: Any
    ) -> ir.Value:
        """Emit a layer that has one output, and return that blob."""
        return self.emit_multi_output_layer(layer_type, blobs, 1, weights, **params)[0]

    def emit_multi_output_layer(
        self,
        layer_type: str,
        blobs: Sequence[ir.Value],
        output_count: int,
        weights: Weights = (),
        **params: Any,
    ) -> list[ir.Value]:
        """Emit a layer, and return its output blobs."""
        attributes = ir.convenience.convert_attributes(params)
        buffers = get_layer_buffers(ir.Node(DOMAIN, layer_type, [], attributes))
        arrays = [array for array in weights if array is not None]
        inputs = list(blobs)
        for buffer, array in zip(buffers, arrays, strict=True):
            inputs.append(self.create_layer_weight(buffer.role, np.reshape(array, buffer.shape)))
        return list(self.emit_node(layer_type, inputs, params, output_count).outputs)

    def emit_op_layer(self, layer_type: str, node: ir.Node, view: View, **params: Any) -> Blob:
        """Lower `node` to one layer, whose input and output blobs both have the axes of `view`."""
        input_blob = self.materialize_view(node.inputs[0], view)
        return self.wrap_output(node, self.emit_layer(layer_type, input_blob, **params), view)

    def emit_elementwise_layer(
        self, layer_type: str, value: ir.Value | None, **params: Any
    ) -> Blob:
        """Emit a layer that accepts the blob of `value` in any shape."""
        blob = self.materialize_blob(value)
        return Blob(self.emit_layer(layer_type, blob.value, **params), blob.shape)

    def emit_constant(self, array: np.ndarray, shape: Shape) -> ir.Value:
        sizes: Params = get_sizes_by_axis_name(shape)
        return self.emit_layer("MemoryData", weights=[array], **sizes)

    def emit_embedding(self, table: np.ndarray, indices: Blob) -> Blob:
        """The rows of `table` at the int32 vector `indices`."""
        row_size = table[0].size
        output = self.emit_layer(
            "Embed",
            indices.value,
            weights=[table],
            num_output=row_size,
            input_dim=len(table),
            weight_data_size=table.size,
        )
        return Blob(output, (*indices.shape, row_size))

    def _emit_floats(self, indices: Blob) -> Blob:
        """An int32 input as floats, by a lookup in a table that holds its own indices."""
        return self.emit_embedding(np.arange(self.index_limits[indices.value]), indices)

    def wrap_output(self, node: ir.Node, blob: ir.Value, view: View) -> Blob:
        """Pair `blob` with its shape, which is `view` of the first output of `node`."""
        return Blob(blob, self.get_view_shape(node.outputs[0], view))

    # Choosing views

    def choose_axes(self, value: ir.Value | None, required_axes: Collection[int] = ()) -> list[int]:
        """A view that has `required_axes`, and if possible needs no Reshape of the current blob."""
        shape = self.shape(value)
        axes = None
        if value in self.value_map:
            axes = views.match_blob_axes(self.value_map[value].shape, shape)
        if not axes:
            axes = views.get_default_axes(shape)
        return views.limit_rank(sorted({*axes, *required_axes}), shape, required_axes)

    def choose_view(self, value: ir.Value | None, axis: int) -> tuple[View, int]:
        """A view for an op that works along `axis`, and the index of that axis in the view."""
        rank = self.rank(value)
        positive_axis = axis % rank
        negative_axis = positive_axis - rank
        try:
            axes = self.choose_axes(value, [negative_axis])
        except MatchFailure:  # there are too many axes
            return views.merge_axes_around(positive_axis, rank), 1
        return axes, axes.index(negative_axis)

    def choose_multi_axis_view(
        self, value: ir.Value | None, axes: Sequence[int]
    ) -> tuple[View, list[int]]:
        """A view for an op that works along the negative `axes`, and their indices in the view."""
        if len(axes) == 1:
            view, index = self.choose_view(value, axes[0])
            return view, [index]
        view_axes = self.choose_axes(value, axes)
        return view_axes, [view_axes.index(axis) for axis in axes]

    def choose_channels_first_axes(self, value: ir.Value | None) -> list[int]:
        """All axes but the first, which must be a batch of size 1."""
        shape = self.shape(value)
        views.require_single_sample(shape[0])
        axes = list(range(1 - len(shape), 0))
        views.require_blob_rank(axes)
        return axes

    def get_view_shape(self, value: ir.Value | None, view: View) -> Shape:
        return views.compute_view_shape(self.shape(value), view)

    # Materializing tensors as blobs

    def has_index_type(self, value: ir.Value) -> bool:
        return self.shape_analysis[value].dtype in INDEX_TYPES

    def require_supported_type(self, value: ir.Value | None) -> None:
        integers.require_supported_type(value, self._current_op.op_type, self)

    def get_mapped_blob(self, value: ir.Value | None) -> Blob:
        """The blob that currently holds `value`."""
        if value not in self.value_map:
            raise NamedMatchFailure(
                "the shape of {name} is not stated, or has over four axes and dynamic sizes", value
            )
        return self.value_map[value]

    def materialize_blob(self, value: ir.Value | None) -> Blob:
        """A tensor as a blob of any shape."""
        if value in self.value_map:
            shape = self.value_map[value].shape
        else:
            rank = self.rank(value)
            view: View
            try:
                view = self.choose_axes(value)
            except MatchFailure:  # there are too many axes
                view = views.merge_axes_around(rank - 1, rank)
            shape = self.get_view_shape(value, view)
        return Blob(self.materialize_shape(value, shape), shape)

    def materialize_view(self, value: ir.Value | None, view: View) -> ir.Value:
        """A tensor as a blob that has the axes of `view`."""
        return self.materialize_shape(value, self.get_view_shape(value, view))

    def materialize_shape(self, value: ir.Value | None, shape: Shape) -> ir.Value:
        """A tensor as a blob of `shape`."""
        self.require_supported_type(value)
        require(0 not in shape, "a blob cannot be empty")
        if self.is_constant(value):
            return self.emit_constant(self.array(value), shape)
        return self.reshape_blob(self.get_mapped_blob(value), shape)

    def reshape_blob(self, blob: Blob, shape: Shape) -> ir.Value:
        if blob.value in self.index_limits:
            blob = self._emit_cached_floats(blob)
        # A blob without a shape is the placeholder for the output of an unsupported op.
        if blob.shape == shape or not blob.shape:
            return blob.value
        return self._emit_cached_reshape(blob, shape)

    def _emit_reshape(self, blob: Blob, shape: Shape) -> ir.Value:
        """Each dynamic size is copied from the input, inferred, or else computed by a formula."""
        input_sizes = get_sizes_by_axis_name(blob.shape)
        sizes: Params = get_sizes_by_axis_name(shape)
        if len(blob.shape) == MAX_RANK > len(shape):
            del input_sizes["c"]  # ncnn would copy the number of packs of channels
        unresolved_axes = []
        for axis_name, size in get_sizes_by_axis_name(shape).items():
            if not isinstance(size, str):
                continue
            if input_sizes.get(axis_name) == size:
                sizes[axis_name] = COPIED_SIZE
            else:
                unresolved_axes.append(axis_name)
        if unresolved_axes:
            # Only one size can be inferred, so prefer one that no formula could compute.
            inferred_axis = min(unresolved_axes, key=lambda name: self.is_computable(sizes[name]))
            sizes[inferred_axis] = INFERRED_SIZE
        if is_static(list(sizes.values())):
            return self.emit_layer("Reshape", blob.value, **sizes)

        formulas = []
        for size, dim in zip(sizes.values(), shape, strict=True):
            formulas.append(dim if size == COPIED_SIZE else size)
        blobs = [blob]
        expression = self.format_formulas(formulas[::-1], blobs)  # the innermost axis comes first
        return self.emit_layer("Reshape", *(item.value for item in blobs), shape_expr=expression)

    # Size expressions

    def format_formulas(self, formulas: Sequence[Formula], blobs: list[Blob]) -> str:
        """`formulas` in ncnn's syntax, as in `*(1w,2),1h`.

        `blobs` are the layer's inputs. Any other blob whose size a formula reads is appended.
        """
        text = ",".join(self._format_formula(formula, blobs) for formula in formulas)
        require(len(text) <= _MAX_EXPRESSION_LENGTH, _EXPRESSION_TOO_LONG)
        require(len(blobs) <= _MAX_EXPRESSION_BLOBS, _EXPRESSION_TOO_LONG)
        return text

    def _format_formula(self, formula: Formula, blobs: list[Blob]) -> str:
        if isinstance(formula, str):
            return self._format_dim(formula, blobs)
        if not isinstance(formula, tuple):
            return str(formula)
        function_name, *arguments = formula
        argument_texts = [self._format_formula(argument, blobs) for argument in arguments]
        text = f"{function_name}({','.join(argument_texts)})"
        # Shared subformulas can expand exponentially, so the length is checked at every level.
        require(len(text) <= _MAX_EXPRESSION_LENGTH, _EXPRESSION_TOO_LONG)
        return text

    def _format_dim(self, dim: str, blobs: list[Blob]) -> str:
        blob = next((item for item in blobs if dim in item.shape), None)
        if blob is None:
            if dim in self.dim_formulas:
                return self._format_formula(self.dim_formulas[dim], blobs)
            if views.PRODUCT_SIGN in dim:
                return self._format_formula(("*", *dim.split(views.PRODUCT_SIGN, 1)), blobs)
            if dim.isdecimal():  # a factor of a product
                return dim
            if dim not in self._first_blob_by_dim:
                raise MatchFailure("one of its sizes cannot be computed from the inputs")
            blob = self._first_blob_by_dim[dim]
            blobs.append(blob)
        axis_name = AXIS_NAMES_BY_RANK[len(blob.shape)][blob.shape.index(dim)]
        return f"{blobs.index(blob)}{axis_name}"

    def is_computable(self, dim: SymbolicDim) -> bool:
        if dim in self._first_blob_by_dim or dim in self.dim_formulas or str(dim).isdecimal():
            return True
        factors = str(dim).split(views.PRODUCT_SIGN)
        return len(factors) > 1 and all(map(self.is_computable, factors))
