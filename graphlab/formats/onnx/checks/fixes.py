"""The fixes that several checks propose. Each is created only once the driver asks for it."""

import functools
import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from graphlab.compatibility.findings import Fix
from graphlab.compatibility.targets import Target
from graphlab.errors import GraphlabError
from graphlab.execution import prepare_model_and_feeds
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext
from graphlab.formats.onnx.checks.dtype_support import find_unsupported_dtype
from graphlab.formats.onnx.rules import casting
from graphlab.formats.onnx.rules.catalog import SIMPLIFY_PASSES
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.external_passes import set_opset
from graphlab.model import TensorType
from graphlab.model.types import UNKNOWN_DIM
from graphlab.rewriting.input_shapes import fix_shapes

_FUSED_OP_TYPES = {
    "recognize_hard_swish": ("HardSwish", "HardSigmoid"),
    "recognize_gelu": ("Gelu",),
    "recognize_layer_norm": ("LayerNormalization",),
    "recognize_rms_norm": ("RMSNormalization",),
    "fuse_matmul_add": ("Gemm",),
}
"""The rules of "simplify" that create other op types than those that they replace."""


def create_named_fix(context: OnnxCheckContext, *pass_names: str) -> Fix:
    return context.create_fix(", ".join(pass_names), *pass_names)


def propose_simplify_fixes(context: OnnxCheckContext) -> Iterator[Fix]:
    """All of "simplify", and then without the rules that create an op which the target lacks."""
    yield create_named_fix(context, "simplify")
    target = context.target
    if target is None or target.ops is None or target.try_lowering is not None:
        return
    excluded_names = [
        name for name, op_types in _FUSED_OP_TYPES.items() if not set(op_types) <= set(target.ops)
    ]
    if excluded_names:
        passes = [item for item in SIMPLIFY_PASSES if item.name not in excluded_names]
        yield context.create_fix(f"simplify without {', '.join(excluded_names)}", passes)


def create_strip_quantization_fix(context: OnnxCheckContext) -> Fix:
    return context.create_fix("strip_quantization", "strip_quantization", is_optional=True)


def create_opset_fix(context: OnnxCheckContext, opset: int) -> Fix:
    return context.create_fix(f"set_opset({opset})", set_opset(opset))


def propose_cast_fixes(context: OnnxCheckContext) -> Iterator[Fix]:
    """Casts around the ops that lack a kernel: first to types that hold every value."""
    target = context.target
    is_supported: casting.SupportTest = casting.is_supported_by_runtime
    if not context.targets_installed_runtime:
        if target is None or not target.dtypes:
            return
        is_supported = functools.partial(_is_dtype_listed, target)
    # The types inside a function are known only once it is inlined.
    first_passes = ["inline_function", "remove_unused"] if context.model.ir.functions else []
    for arguments, exact in (("", True), ("(exact=False)", False)):
        rule = casting.cast_unsupported_types(exact, is_supported=is_supported)
        label = ", ".join([*first_passes, f"{rule.name}{arguments}"])
        yield context.create_fix(label, *first_passes, rule)


def _is_dtype_listed(
    target: Target, node: ir.Node, dtypes: casting.InputDtypes, context: OnnxContext
) -> bool:
    """No Cast may create a uint8 tensor, which some targets take only as an input or an output."""
    original_dtypes = map(context.get_element_type, node.inputs)
    if ir.DataType.UINT8 in set(dtypes).difference(original_dtypes):
        return False
    return find_unsupported_dtype(node, dtypes, target) is None


def propose_shape_fixes(context: OnnxCheckContext) -> Iterator[Fix]:
    """At most one fix, which gives dynamic inputs the example's shapes, or else the defaults."""
    try:
        input_types = context.model_without_example.inputs
        dynamic_names = [name for name in input_types if input_types[name].size is None]
        if not dynamic_names:
            return
        _, feeds = prepare_model_and_feeds(context.model)
    except GraphlabError:  # no inputs can be generated
        return
    shapes = {}
    for name in dynamic_names:
        if hasattr(feeds.get(name), "shape"):
            shapes[name] = feeds[name].shape
    if not shapes:
        return
    label = f"fix_shapes({_format_shape_argument(shapes, input_types)}), simplify"
    yield context.create_fix(label, fix_shapes(shapes), "simplify", is_optional=True)


def _format_shape_argument(
    shapes: Mapping[str, tuple[int, ...]], input_types: Mapping[str, TensorType]
) -> str:
    """The shorter of `shapes` and the equivalent sizes by dimension name.

    A label shows the sizes because the user may need others.
    """
    declared_dims: list[int | str] = []
    for name in shapes:
        declared_dims += input_types[name].shape or [UNKNOWN_DIM]
    if UNKNOWN_DIM in declared_dims:
        return str(shapes)
    sizes = itertools.chain.from_iterable(shapes.values())
    sizes_by_dim = {}
    for dim, size in zip(declared_dims, sizes, strict=False):
        if isinstance(dim, str):
            sizes_by_dim[dim] = size
    return min(str(sizes_by_dim), str(shapes), key=len)
