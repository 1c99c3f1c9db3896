"""Custom ops, whose kernels are in the app that registers them."""

from collections.abc import Iterable

import onnx_ir as ir

from graphlab.errors import format_names
from graphlab.formats.tflite.records import CUSTOM_DOMAIN, get_op_record
from graphlab.model.graph import walk_nodes

_REGISTERED_OP_TYPES = frozenset(
    {"AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess"}
)
_XNNPACK_OP_TYPES = frozenset(
    {
        "Convolution2DTransposeBias",
        "MaxPoolingWithArgmax2D",
        "MaxUnpooling2D",
        "odml.scaled_dot_product_attention",
    }
)
"""The default delegate implements these, although the interpreter itself does not."""
_MAX_OPTIONS_BYTES = 4096


def describe_missing_kernels(nodes: Iterable[ir.Node], has_xnnpack: bool = True) -> str | None:
    """A message that names the custom ops which LiteRT cannot run, if `nodes` have any."""
    known_op_types = _REGISTERED_OP_TYPES | (_XNNPACK_OP_TYPES if has_xnnpack else set())
    missing_nodes = [
        node
        for node in walk_nodes(nodes)
        if node.domain == CUSTOM_DOMAIN and node.op_type not in known_op_types
    ]
    if not missing_nodes:
        return None
    first_node = missing_nodes[0]
    message = f"LiteRT has no kernel for the custom op {first_node.op_type!r}"
    other_op_types = {node.op_type for node in missing_nodes} - {first_node.op_type}
    if other_op_types:
        message += f", nor for {format_names(sorted(other_op_types))}"
    remedy = "Step as far as that op, or cut out a part with model.extract."
    if first_node.op_type in _XNNPACK_OP_TYPES:
        remedy = 'Use kernels="xnnpack".'
    return f"{message}, so the model runs only up to op {first_node.name!r}. {remedy}"


def describe_custom_options(node: ir.Node) -> str:
    """The scalar options of `node`, if they are a FlexBuffer map, as they are by convention."""
    from flatbuffers import flexbuffers

    data = get_op_record(node).custom_options
    if not data:
        return ""
    fallback = f"Its options are {len(data):,} bytes in a format of its own."
    if len(data) > _MAX_OPTIONS_BYTES:
        return fallback
    try:
        options = flexbuffers.GetRoot(data).AsMap
        assignments = []
        for index in range(min(len(options), len(data))):
            item = options.Values[index]
            text = repr(item.Value) if item.IsNumeric or item.IsBool or item.IsString else "…"
            assignments.append(f"{options.Keys[index].AsKey}={text}")
    except Exception:  # the parser verifies nothing, so other data raises errors of any class
        return fallback
    return f"Its options are {', '.join(assignments)}."
