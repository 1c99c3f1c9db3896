"""The attribute domains, alternative op types and canonical functions of ONNX."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from graphlab.formats.onnx.dialect import DIALECT
from graphlab.formats.onnx.opsets import convert_opset
from graphlab.model import Model
from graphlab.model.graph import get_attributes
from graphlab.model.traits import Category
from graphlab.rewriting.op_catalog import AttributeDomain, OpCatalog

if TYPE_CHECKING:
    from graphlab.formats.onnx.rules.context import OnnxContext

_AttributeType = onnx.defs.OpSchema.AttrType
_ELEMENT_TYPES = {
    _AttributeType.INT: int,
    _AttributeType.INTS: int,
    _AttributeType.FLOAT: float,
    _AttributeType.STRING: str,
}
_FLAGS = frozenset(
    """align_corners allowzero antialias ceil_mode count_include_pad do_rotary exclude_outside
    exclusive fmod input_forget interleaved is_causal keepdims largest linear_before_reset
    noop_with_empty_axes reverse rotary_interleaved select_last_index smooth_softmax sorted transA
    transB transBatchA transBatchB unidirectional upper""".split()
)
_SKIPPED_ATTRIBUTES = frozenset("momentum saturate seed stash_type to training_mode".split())
"""These have no effect on inference, or choose an element type."""
_CHOICES = {
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "approximate": "none tanh",
    "coordinate_transformation_mode": "half_pixel pytorch_half_pixel align_corners asymmetric "
    "half_pixel_symmetric",
    "nearest_mode": "floor round_prefer_floor round_prefer_ceil ceil",
    "padding_mode": "zeros border reflection",
    "reduction": "none add mul max min",
    "BitShift direction": "LEFT RIGHT",
    "direction": "forward reverse",
    "DepthToSpace mode": "DCR CRD",
    "GridSample mode": "linear bilinear nearest cubic bicubic",
    "Pad mode": "constant reflect edge wrap",
    "Resize mode": "nearest linear cubic",
    "Upsample mode": "nearest linear",
    "RoiAlign mode": "avg max",
    "RoiAlign coordinate_transformation_mode": "half_pixel output_half_pixel",
}
"""By "<op type> <attribute>", or by the attribute alone."""
_CONTRIB_DEFAULTS: dict[str, dict[str, Any]] = {
    "Attention": {"unidirectional": 0, "scale": 0.0},
    "MultiHeadAttention": {"unidirectional": 0, "scale": 0.0},
    "GroupQueryAttention": {"do_rotary": 0, "rotary_interleaved": 0, "scale": 0.0},
    "RotaryEmbedding": {"interleaved": 0},
}
"""The onnx package has no schemas for ONNX Runtime's own ops."""
_GATE_NAMES = {
    "LSTM": ("input", "output", "forget", "cell"),
    "GRU": ("update", "reset", "new"),
}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_RECURRENT_ACTIVATIONS = ("Tanh", "Relu", "Sigmoid", "HardSigmoid")
_RETYPED_CATEGORIES = (Category.POOLING, Category.REDUCTION, Category.SELECTION)
_CLIP_INPUTS_OPSET = 11
_AXES_INPUT_OPSET = 18
"""From this opset on, ReduceMean and ReduceMax take their axes as an input."""
_SOFTMAX_AXIS_OPSET = 13
"""Before this opset, Softmax works on all axes from `axis` on."""


class OnnxCatalog(OpCatalog):
    context: OnnxContext

    def get_attribute_domains(self, node: ir.Node) -> dict[str, AttributeDomain]:
        stated_values = get_attributes(node)
        element_types: dict[str, type] = {}
        if schema := self._find_schema(node):
            values = {}
            for name, definition in schema.attributes.items():
                if definition.type in _ELEMENT_TYPES:
                    values[name] = stated_values.get(name, _read_default(definition))
                    element_types[name] = _ELEMENT_TYPES[definition.type]
        else:
            values = _CONTRIB_DEFAULTS.get(node.op_type, {}) | stated_values
        domains = {}
        for name, value in values.items():
            element_type = element_types.get(name, type(value))
            choices = _list_choices(node.op_type, name)
            is_number = element_type in (int, float) and name not in _SKIPPED_ATTRIBUTES
            if choices or is_number:
                domains[name] = AttributeDomain(value, element_type, choices)
        if node.op_type in _DEFAULT_ACTIVATIONS and not node.domain:
            domains["activations"] = _get_activation_domain(node.op_type, stated_values)
        return domains

    def get_input_name(self, node: ir.Node, index: int) -> str | None:
        parameter = self._find_parameter(node, index)
        return parameter.name if parameter else None

    def is_optional_input(self, node: ir.Node, index: int) -> bool:
        parameter = self._find_parameter(node, index)
        optional = onnx.defs.OpSchema.FormalParameterOption.Optional
        return parameter is not None and parameter.option == optional

    def get_gate_names(self, node: ir.Node) -> Sequence[str]:
        return _GATE_NAMES.get(node.op_type, ())

    def list_alternative_op_types(self, node: ir.Node) -> list[str]:
        category = DIALECT.get_traits(node).category
        if node.domain or category not in _RETYPED_CATEGORIES or len(node.outputs) != 1:
            return []
        op_types = []
        for op_type in _list_standard_op_types():
            is_alternative = DIALECT.get_traits_by_op_type(op_type).category is category
            if not is_alternative or not onnx.defs.has(op_type, self.context.opset):
                continue
            schema = onnx.defs.get_schema(op_type, self.context.opset)
            required_names = {name for name, item in schema.attributes.items() if item.required}
            takes_inputs = schema.min_input <= len(node.inputs) <= schema.max_input
            if takes_inputs and required_names <= node.attributes.keys():
                op_types.append(op_type)
        return [op_type for op_type in op_types if op_type != node.op_type]

    def create_alternative(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None]
    ) -> ir.Value:
        known_names = onnx.defs.get_schema(op_type, self.context.opset).attributes
        attributes = {name: item for name, item in node.attributes.items() if name in known_names}
        return self.context.op(op_type, *inputs, **attributes)

    def create_function(
        self,
        function: str,
        operands: Sequence[ir.Value],
        dtype: np.dtype[Any],
        settings: Mapping[str, Any],
    ) -> ir.Value:
        context = self.context
        op_types = _index_op_types(context.opset)
        x = operands[0]
        match function:
            case "cast":
                return context.op("Cast", x, to=int(ir.DataType.from_numpy(dtype)))
            case "clip" if context.opset >= _CLIP_INPUTS_OPSET:
                return context.op("Clip", x, *(np.array(item, dtype) for item in settings.values()))
            case "trilu":
                return context.op("Trilu", x, np.array(settings["diagonal"], np.int64))
            case "unsqueeze":
                return context.create_unsqueeze(x, [settings["axis"]])
            case "flip":
                start, end, step = -1, np.iinfo(np.int64).min, -1
                arguments = [np.array([item]) for item in (start, end, settings["axis"], step)]
                return context.op("Slice", x, *arguments)
            case "full_like":
                fill_value = np.array(settings["value"], dtype)
                return context.op("Expand", fill_value, context.op("Shape", x))
            case "reduce_mean" | "reduce_max":
                op_type = op_types[function]
                if context.opset < _AXES_INPUT_OPSET:
                    return context.op(op_type, x, axes=[settings["axis"]])
                return context.op(op_type, x, np.array([settings["axis"]], np.int64))
            case "softmax" | "log_softmax" if context.opset < _SOFTMAX_AXIS_OPSET:
                if settings["axis"] != -1:
                    return super().create_function(function, operands, dtype, settings)
            case "mod" | "fmod":
                return context.op("Mod", *operands, fmod=int(function == "fmod"))
        if function not in op_types:
            return super().create_function(function, operands, dtype, settings)
        return context.op(op_types[function], *operands, **settings)

    def adapt_model(self, model: Model) -> Model:
        if model.ir.opset_imports.get("") == self.context.opset:
            return model
        return model.replace_graph(convert_opset(model, self.context.opset))

    def _find_schema(self, node: ir.Node) -> onnx.defs.OpSchema | None:
        opset = self.context.model.ir.opset_imports.get(node.domain, 0)
        if not onnx.defs.has(node.op_type, opset, node.domain):
            return None
        return onnx.defs.get_schema(node.op_type, opset, node.domain)

    def _find_parameter(
        self, node: ir.Node, index: int
    ) -> onnx.defs.OpSchema.FormalParameter | None:
        schema = self._find_schema(node)
        if schema is None or index >= len(schema.inputs):
            return None
        return schema.inputs[index]


def _read_default(definition: onnx.defs.OpSchema.Attribute) -> Any:
    if not definition.default_value.name:
        return None
    value = onnx.helper.get_attribute_value(definition.default_value)
    return value.decode() if isinstance(value, bytes) else value


def _list_choices(op_type: str, name: str) -> Sequence[Any]:
    if name in _FLAGS:
        return (0, 1)
    return (_CHOICES.get(f"{op_type} {name}") or _CHOICES.get(name, "")).split()


def _get_activation_domain(op_type: str, attributes: Mapping[str, Any]) -> AttributeDomain:
    """The choices replace one function by another, in every gate and direction that has it."""
    direction_count = 2 if attributes.get("direction") == "bidirectional" else 1
    defaults = _DEFAULT_ACTIVATIONS[op_type] * direction_count
    activations = attributes.get("activations", defaults)
    choices = [defaults]
    for old_name in dict.fromkeys(activations):
        for new_name in _RECURRENT_ACTIVATIONS:
            choices.append([new_name if name == old_name else name for name in activations])
    return AttributeDomain(activations, str, choices)


@functools.cache
def _list_standard_op_types() -> list[str]:
    return sorted(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)


@functools.cache
def _index_op_types(opset: int) -> dict[str, str]:
    """The standard op of each canonical function. Of several, that with the shortest name."""
    op_types = {}
    for op_type in sorted(_list_standard_op_types(), key=len, reverse=True):
        if onnx.defs.has(op_type, opset):
            op_types[DIALECT.get_traits_by_op_type(op_type).function] = op_type
    return op_types
