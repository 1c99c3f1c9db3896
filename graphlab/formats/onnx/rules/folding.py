"""Rules that compute constants and static shapes ahead of time."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import (
    MAX_SHAPE_TENSOR_SIZE,
    SymbolicData,
    get_symbolic_elements,
    is_static,
)
from graphlab.model.graph import (
    create_weight,
    get_constant_tensor,
    get_output_values,
    get_subgraphs,
    has_single_consumer,
    is_constant_op,
)
from graphlab.rewriting.pass_types import MatchFailure, RuleResult, require, rule

SHAPE_OPS = (
    "Shape",
    "Size",
    "Gather",
    "Slice",
    "Concat",
    "Cast",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Equal",
    "Where",
)
UNBOUNDED_OUTPUT_OPS = frozenset(
    "ConstantOfShape Expand Tile Range Pad Resize Upsample OneHot".split()
)
"""Small inputs can give these ops an output that exhausts the memory."""

# The special dimensions of a Reshape's target.
_COPIED_DIM = 0
_INFERRED_DIM = -1


@rule
def fold_constants(node: ir.Node, context: OnnxContext) -> RuleResult:
    """An op that reads only constants has a constant result, which can be stored as a weight.

    ONNX Runtime computes it, as it would have on every run. An op stays if its result would
    enlarge the file.
    """
    inputs = [value for value in node.inputs if value is not None]
    require(all(map(context.is_constant, inputs)), "an input is not a constant")
    outputs = get_output_values(node)
    has_graph_output = any(value.is_graph_output() for value in outputs)
    require(outputs and not has_graph_output, "it makes an output")
    stored_tensor = get_constant_tensor(outputs[0]) if is_constant_op(node) else None
    if stored_tensor is not None:
        return create_weight(None, stored_tensor)
    require(
        not get_subgraphs(node) and not node.domain,
        "it is control flow or a custom op, which may do anything",
    )
    require(not context.is_random(node), "it draws new numbers on each run")
    require(not is_quantization_op(node), "runtimes look for it to choose their integer kernels")

    max_bytes = _count_freed_bytes(inputs) + context.max_growth_bytes
    element_counts = [context.get_element_count(value) for value in outputs]
    if node.op_type in UNBOUNDED_OUTPUT_OPS:
        require(None not in element_counts, "the size of its result is not known")
    # Each element takes at least a byte, so this declines a huge result without computing it.
    require(sum(filter(None, element_counts)) <= max_bytes, "its result would enlarge the model")
    arrays = evaluate_constant_node(node, context)
    byte_count = sum(array.nbytes for array in arrays)
    require(byte_count <= max_bytes, "its result would enlarge the model")
    array_by_output = dict(zip(outputs, arrays, strict=False))
    return [array_by_output.get(value) for value in node.outputs]


def is_quantization_op(node: ir.Node) -> bool:
    """Whether `node` quantizes or dequantizes."""
    return "quantize" in node.op_type.lower()


def _count_freed_bytes(inputs: Sequence[ir.Value]) -> int:
    """The size of the constants that are removed together with their only consumer."""
    byte_count = 0
    for value in set(inputs):
        tensor = get_constant_tensor(value)
        if tensor is not None and has_single_consumer(value):
            byte_count += tensor.nbytes
    return byte_count


def evaluate_constant_node(node: ir.Node, context: OnnxContext) -> list[np.ndarray]:
    """The outputs of an op whose inputs are constants. Declines if its kernel fails."""
    inputs = [context.array(value) for value in node.inputs if value is not None]
    return run_kernel(node, inputs, context)


def run_kernel(
    node: ir.Node, inputs: Sequence[np.ndarray], context: OnnxContext
) -> list[np.ndarray]:
    """The outputs of `node` for `inputs`. Declines if its kernel fails."""
    try:
        arrays = context.runtime.create_kernel(node)(*inputs)
    except GraphlabError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        reason = context.runtime.describe_error(error)
        raise MatchFailure(f"it cannot be computed: {reason}") from None
    require(all(isinstance(array, np.ndarray) for array in arrays), "its result is not a tensor")
    return list(arrays)


@rule(*SHAPE_OPS)
def fold_shapes(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A static dimension is a constant, even if other dimensions of that tensor are dynamic.

    Shape(x)[1] = 3        for x of shape [batch, 3, height, width]
    """
    return context.get_static_data(node.outputs[0])


@rule(*SHAPE_OPS)
def reuse_shapes(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Dimensions that are provably equal need be read only once, from either tensor.

    Shape(Relu(x))[0] = Shape(x)[0]
    """
    (output,) = node.outputs
    require(None not in context.get_symbolic_data(output), "an entry is not known")
    info = context.shape_analysis[output]
    key = (node.graph, info.dtype, info.shape, info.symbolic_data)
    first_node = context.iteration_cache.setdefault(key, node)
    is_duplicate = first_node is not node and first_node.graph is node.graph
    require(is_duplicate, "no earlier tensor holds the same sizes")
    return first_node.outputs[0]


@rule("Reshape")
def fold_reshape_target(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A Reshape can copy a dimension from its input, written 0, and infer one, written -1.

        Reshape(x, [Shape(x)[0], Shape(x)[1], 12, 32]) = Reshape(x, [0, 0, 12, 32])

    The ops that computed the target are then unused.
    """
    x, target = node.inputs
    require(not context.is_constant(target), "its target is a constant already")
    return create_reshape(node, x, resolve_reshape_target(node, context), context)


def resolve_reshape_target(reshape: ir.Node, context: OnnxContext) -> SymbolicData:
    """The target of a Reshape, with the input's dimension for each 0. None is an unknown one."""
    x, target = reshape.inputs
    dims = None if target is None else get_symbolic_elements(context.shape_analysis[target])
    if dims is None:
        raise MatchFailure(
            f"the length of its target is not known, or over {MAX_SHAPE_TENSOR_SIZE}"
        )
    if _COPIED_DIM not in dims or reshape.attributes.get_int("allowzero"):
        return dims
    input_shape = context.shape(x)
    return tuple(input_shape[axis] if dim == _COPIED_DIM else dim for axis, dim in enumerate(dims))


def create_reshape(
    node: ir.Node, x: ir.Value | None, dims: SymbolicData, context: OnnxContext
) -> ir.Value:
    """A Reshape of `x` to `dims` with a constant target, which replaces `node`."""
    require(0 not in dims, "the tensor is empty")
    input_shape = context.get_shape(x) or ()
    target = list(dims)
    for axis, (dim, input_dim) in enumerate(zip(dims, input_shape, strict=False)):
        if isinstance(dim, str) and dim == input_dim:
            target[axis] = _COPIED_DIM
    if not is_static(target):
        # Beside a dimension that may be zero at run time, a new -1 would be 0 / 0.
        dynamic_dims = [dim for dim in target if not isinstance(dim, int) or dim < 1]
        require(len(dynamic_dims) == 1, "several sizes are known only at run time")
        target = [dim if isinstance(dim, int) else _INFERRED_DIM for dim in target]
    if node.op_type == "Reshape":
        return context.like(node, x, np.array(target, np.int64), allowzero=None)
    return context.op("Reshape", x, np.array(target, np.int64))
