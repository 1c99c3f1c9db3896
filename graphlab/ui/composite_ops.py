"""Recognise the activations and normalisations that exporters write as several ops."""

from typing import NamedTuple

from graphlab.model.traits import Category
from graphlab.ui.dataflow import Dataflow, Fork

SCALING_FUNCTIONS = frozenset({"mul", "div", "scale"})
CLIP_FUNCTIONS = frozenset({"clip", "relu6", "hard_tanh"})
AFFINE_FUNCTIONS = SCALING_FUNCTIONS | {"add", "cast"}

_MAX_COMPOSITE_LENGTH = 10
_MAX_AFFINE_OP_COUNT = 3
"""A normalisation ends in a scale and a bias, and possibly a cast."""
_POINTWISE_CATEGORIES = frozenset({Category.ELEMENTWISE, Category.ACTIVATION})
_NORMALIZATION_CATEGORIES = frozenset({Category.ELEMENTWISE, Category.REDUCTION})
# x · (1 + erf(x / √2)) / 2
_GELU_OP_COUNT = 5
# x · clip(x + 3, 0, 6) / 6
_HARD_SWISH_OP_COUNT = 4


class Block(NamedTuple):
    """The ops from `start` up to but excluding `stop`."""

    label: str
    start: int
    stop: int

    @property
    def op_count(self) -> int:
        return self.stop - self.start


def find_composite_ops(flow: Dataflow) -> dict[int, Block]:
    """Each one multiplies a tensor by a function of that tensor. The keys are their starts."""
    composites = {}
    for join, function in enumerate(flow.functions):
        if function not in SCALING_FUNCTIONS or len(flow.sources[join]) != 2:
            continue
        fork = flow.find_fork(join, _MAX_COMPOSITE_LENGTH)
        if fork is None or not fork.ops:
            continue
        # The branches of a gated unit read different parts of their source.
        if fork.source >= 0 and flow.functions[fork.source] in ("split", "unbind"):
            continue
        block = _match_activation(flow, fork, join) or _match_normalization(flow, fork, join)
        if block is not None:
            composites[block.start] = block
    return composites


def _match_activation(flow: Dataflow, fork: Fork, join: int) -> Block | None:
    ops = fork.ops
    if not flow.collect_categories(ops) <= _POINTWISE_CATEGORIES:
        return None
    functions = flow.collect_functions(ops)
    expected_op_count = 0
    if "erf" in functions:
        label, expected_op_count = "GELU", _GELU_OP_COUNT
    elif functions == {"softplus", "tanh"}:
        label = "Mish"
    elif functions >= {"tanh", "add"}:
        label = "GELU"
    elif functions == {"sigmoid"} and len(ops) == 1:
        label = "SiLU"
    elif functions == {"hard_sigmoid"} and len(ops) == 1:
        label = "HardSwish"
    elif "add" in functions and not functions.isdisjoint(CLIP_FUNCTIONS):
        label, expected_op_count = "HardSwish", _HARD_SWISH_OP_COUNT
    else:
        return None
    missing_op_count = expected_op_count - len(ops) - 1
    stop = extend_chain(flow, join + 1, SCALING_FUNCTIONS, missing_op_count)
    return Block(label, min(ops), stop)


def _match_normalization(flow: Dataflow, fork: Fork, join: int) -> Block | None:
    """Match x / sqrt(mean(x²) + ε), which is a LayerNorm if x has just been centred."""
    ops = fork.ops
    functions = flow.collect_functions(ops)
    if not flow.collect_categories(ops) <= _NORMALIZATION_CATEGORIES:
        return None
    if "reduce_mean" not in functions or functions.isdisjoint(("sqrt", "rsqrt")):
        return None
    start = min(ops)
    label = "LayerNorm" if "sub" in functions else "RMSNorm"
    if fork.source >= 0 and flow.functions[fork.source] == "sub":
        mean = flow.sources[fork.source][-1] if flow.sources[fork.source] else -1
        if mean >= 0 and flow.functions[mean] == "reduce_mean":
            label, start = "LayerNorm", mean
    stop = extend_chain(flow, join + 1, AFFINE_FUNCTIONS, _MAX_AFFINE_OP_COUNT)
    return Block(label, start, stop)


def extend_chain(flow: Dataflow, stop: int, functions: frozenset[str], max_op_count: int) -> int:
    """Move `stop` past the ops of `functions` that alone read their predecessor."""
    for _ in range(max_op_count):
        if not continues_chain(flow, stop) or flow.functions[stop] not in functions:
            break
        stop += 1
    return stop


def continues_chain(flow: Dataflow, op: int) -> bool:
    """Whether `op` is the only consumer of the op before it, and reads no other op."""
    return op < len(flow) and flow.sources[op] == [op - 1] and flow.consumers[op - 1] == [op]
