"""Recognise the usual blocks of a network from its ops' traits, so in every dialect."""

from collections.abc import Iterator

from graphlab.model.traits import Category, OpTraits
from graphlab.ui.composite_ops import (
    AFFINE_FUNCTIONS,
    CLIP_FUNCTIONS,
    SCALING_FUNCTIONS,
    Block,
    continues_chain,
    extend_chain,
    find_composite_ops,
)
from graphlab.ui.dataflow import Dataflow, Fork

ATTENTION = "attention"
FEED_FORWARD = "feed-forward"
SQUEEZE_EXCITE = "squeeze-excite"
RESIDUAL_BLOCK = "residual block"
RESIDUAL_ATTENTION = "residual attention"
RESIDUAL_FEED_FORWARD = "residual feed-forward"
PARALLEL_BRANCHES = "parallel branches"
TERM_SEPARATOR = " + "

_MAX_BLOCK_LENGTH = 160
"""A longer edge, as in a feature pyramid, is not the skip connection of one block."""
_MAX_FEED_FORWARD_LENGTH = 32
_MAX_GLUE_OP_COUNT = 6
"""The reshapes, casts, scales and biases between two ops that identify a block."""
_MAX_CHAIN_TERMS = 3
_MAX_CONCATENATED_BRANCHES = 8
_MIN_MEMBER_FRACTION = 0.6
"""A block is a range of ops, so it also holds any unrelated ops that run amid its own."""

_NO_OP_FUNCTIONS = frozenset({"identity", "dropout", "copy"})
_LAYOUT_FUNCTIONS = _NO_OP_FUNCTIONS | {"reshape", "transpose", "flatten", "squeeze", "unsqueeze"}
_BIAS_FUNCTIONS = AFFINE_FUNCTIONS | _NO_OP_FUNCTIONS
_MASKING_FUNCTIONS = _LAYOUT_FUNCTIONS | CLIP_FUNCTIONS | {"cast", "maximum"}
_PROJECTION_GLUE_FUNCTIONS = _LAYOUT_FUNCTIONS | {"dynamic_quantize", "mul"}
_SHORTCUT_FUNCTIONS = _LAYOUT_FUNCTIONS | {"pad", "slice", "average_pool", "max_pool", "batch_norm"}
_GATE_FUNCTIONS = CLIP_FUNCTIONS | {"sigmoid", "hard_sigmoid"}
_TERM_CATEGORIES = (Category.NORMALIZATION, Category.ACTIVATION)
_COMPOUND_LAYER_CATEGORIES = (Category.ATTENTION, Category.RECURRENT)
_LAYER_CATEGORIES = (Category.CONVOLUTION, Category.MATRIX_PRODUCT, *_COMPOUND_LAYER_CATEGORIES)
_NON_FEED_FORWARD_CATEGORIES = frozenset(
    {Category.CONVOLUTION, Category.ATTENTION, Category.NORMALIZATION}
    | {Category.POOLING, Category.REDUCTION, Category.RECURRENT}
)
_IRREGULAR_WORDS = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "prelu": "PReLU",
    "gelu": "GELU",
    "silu": "SiLU",
    "elu": "ELU",
    "glu": "GLU",
    "rms": "RMS",
    "matmul": "MatMul",
}


def find_blocks(flow: Dataflow) -> list[Block]:
    """Every known block of two or more ops. Blocks may nest and overlap."""
    return [block for block in _BlockFinder(flow).find_blocks() if block.op_count > 1]


def format_function_name(function: str) -> str:
    """'batch_norm' gives 'BatchNorm'."""
    return "".join(_IRREGULAR_WORDS.get(word, word.capitalize()) for word in function.split("_"))


class _BlockFinder:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._composites = find_composite_ops(flow)
        self._norm_ends = {
            block.stop - 1 for block in self._composites.values() if "Norm" in block.label
        }
        """The last op of each composite normalisation."""
        self._inner_blocks: list[Block] = []
        """The attention and feed-forward blocks, after which a residual block is named."""

    def find_blocks(self) -> Iterator[Block]:
        flow = self._flow
        yield from self._composites.values()
        for op, traits in enumerate(flow.traits):
            block = None
            if flow.is_weighted_layer(op):
                yield self._match_layer_chain(op)
                block = self._match_feed_forward(op)
            elif traits.category in (Category.MATRIX_PRODUCT, Category.ATTENTION):
                block = self._match_attention(op)
            elif len(flow.sources[op]) > 1 and (join_block := self._match_join(op)):
                yield join_block
            if block is not None:
                self._inner_blocks.append(block)
                yield block

    # A layer with its normalisation and activation

    def _match_layer_chain(self, layer: int) -> Block:
        flow = self._flow
        terms = _list_terms(flow.traits[layer])
        stop = self._skip_bias(layer + 1)
        has_bias = "add" in flow.functions[layer:stop]
        if has_bias and terms == ["MatMul"]:
            terms = ["Linear"]
        while len(terms) < _MAX_CHAIN_TERMS and (term := self._match_next_term(stop)):
            terms.append(term.label)
            stop = self._skip_bias(term.stop)
        if len(terms) == 1 and terms != ["Linear"]:
            if not has_bias:
                return Block(terms[0], layer, layer + 1)
            terms.append("bias")
        return Block(TERM_SEPARATOR.join(terms), layer, stop)

    def _skip_bias(self, stop: int) -> int:
        return extend_chain(self._flow, stop, _BIAS_FUNCTIONS, _MAX_GLUE_OP_COUNT)

    def _match_next_term(self, stop: int) -> Block | None:
        """The normalisation or activation that alone reads the op before `stop`."""
        flow = self._flow
        # ncnn copies a tensor that a composite op reads twice.
        start = stop + 1 if stop < len(flow) and flow.traits[stop].is_fan_out else stop
        if composite := self._composites.get(start):
            consumers = flow.consumers[stop - 1]
            return composite if consumers and max(consumers) < composite.stop else None
        if continues_chain(flow, stop) and flow.traits[stop].category in _TERM_CATEGORIES:
            return Block(format_function_name(flow.functions[stop]), stop, stop + 1)
        return None

    # The two halves of a transformer layer

    def _match_feed_forward(self, last_layer: int) -> Block | None:
        """Match one or two parallel linear layers, an activation, and a last linear layer."""
        flow = self._flow
        if flow.traits[last_layer].category is not Category.MATRIX_PRODUCT:
            return None
        ops = flow.slice_backward(last_layer, self._is_layer_or_norm, _MAX_FEED_FORWARD_LENGTH)
        layers = [op for op in ops if self._is_layer(op)]
        if not layers or not all(map(flow.is_weighted_layer, layers)):
            return None
        # The scale of a dynamically quantised layer comes from before that layer.
        ops = {op for op in ops if op >= min(layers)}
        categories = flow.collect_categories(ops)
        has_fused_activation = any(flow.traits[layer].fused_functions for layer in layers)
        if Category.ACTIVATION not in categories and not has_fused_activation:
            return None
        if not categories.isdisjoint(_NON_FEED_FORWARD_CATEGORIES):
            return None
        stop = self._skip_rescaling(last_layer)
        next_term = self._match_next_term(stop)
        if next_term is not None and "Norm" not in next_term.label:  # a deeper perceptron
            return None
        return _create_block(FEED_FORWARD, {*ops, last_layer}, min(layers), stop)

    def _match_attention(self, last_product: int) -> Block | None:
        """Match softmax(Q·Kᵀ)·V or a fused attention op, with the projections around it."""
        flow = self._flow
        if flow.functions[last_product] == "projected_attention":
            return Block(ATTENTION, last_product, last_product + 1)
        if flow.traits[last_product].category is not Category.ATTENTION:
            ops = flow.slice_backward(last_product, self._is_layer, _MAX_BLOCK_LENGTH)
            if "softmax" not in flow.collect_functions(ops):
                return None
            if all(flow.is_weighted_layer(op) for op in ops if self._is_layer(op)):
                return None
        ops = flow.slice_backward(last_product, self._is_attention_input, _MAX_BLOCK_LENGTH)
        ops -= self._norm_ends
        first_op = min(ops, default=last_product)
        start = last_product
        while start > first_op and (start - 1 in ops or self._is_copy(start - 1)):
            start -= 1
        return Block(ATTENTION, start, self._skip_projection(last_product + 1))

    def _skip_projection(self, stop: int) -> int:
        """The index after the layer that follows `stop`, if only glue ops precede that layer."""
        flow = self._flow
        for op in range(stop, min(len(flow), stop + _MAX_GLUE_OP_COUNT)):
            if flow.is_weighted_layer(op):
                return self._skip_rescaling(op)
            if flow.functions[op] not in _PROJECTION_GLUE_FUNCTIONS:
                break
        return stop

    def _skip_rescaling(self, layer: int) -> int:
        """The index after the bias of `layer`, and after any rescaling of its integer result."""
        flow = self._flow
        stop = self._skip_bias(layer + 1)
        if flow.traits[layer].is_quantized:
            max_stop = min(len(flow), stop + _MAX_GLUE_OP_COUNT)
            while stop < max_stop and flow.functions[stop] in SCALING_FUNCTIONS:
                stop += 1
        return self._skip_bias(stop)

    def _is_layer(self, op: int) -> bool:
        return self._flow.traits[op].category in _LAYER_CATEGORIES

    def _is_layer_or_norm(self, op: int) -> bool:
        is_norm = self._flow.traits[op].category is Category.NORMALIZATION or op in self._norm_ends
        return is_norm or self._is_layer(op)

    def _is_attention_input(self, op: int) -> bool:
        return self._flow.is_weighted_layer(op) or op in self._norm_ends

    def _is_copy(self, op: int) -> bool:
        traits = self._flow.traits[op]
        return traits.is_fan_out or traits.is_data_movement

    # Blocks in which branches join

    def _match_join(self, join: int) -> Block | None:
        flow = self._flow
        branch_count = len(flow.sources[join])
        match flow.functions[join]:
            case "add" | "add_n" if branch_count == 2:
                match_fork = self._match_residual_block
            case "mul" | "scale" if branch_count == 2:
                match_fork = self._match_squeeze_excite
            case "concat" if branch_count <= _MAX_CONCATENATED_BRANCHES:
                match_fork = self._match_parallel_branches
            case _:
                return None
        fork = flow.find_fork(join, _MAX_BLOCK_LENGTH)
        block = match_fork(fork, join) if fork is not None and fork.ops else None
        if block is None:
            return None
        has_fan_out = block.start > 0 and flow.traits[block.start - 1].is_fan_out
        start = block.start - 1 if has_fan_out else block.start
        stop = extend_chain(flow, block.stop, _NO_OP_FUNCTIONS, _MAX_GLUE_OP_COUNT)
        return Block(block.label, start, stop)

    def _match_residual_block(self, fork: Fork, join: int) -> Block | None:
        flow = self._flow
        shortcut, body = sorted(fork.branches, key=self._count_layers)
        shortcut_layer_count = self._count_layers(shortcut)
        if shortcut_layer_count > 1 or self._count_layers(body) <= shortcut_layer_count:
            return None
        if shortcut_layer_count == 0:
            if not flow.collect_functions(shortcut) <= _SHORTCUT_FUNCTIONS:
                return None
        elif Category.RESAMPLING in flow.collect_categories(body):  # a feature pyramid
            return None
        if self._adds_attention_mask(join):
            return None
        stop = extend_chain(flow, join + 1, _NO_OP_FUNCTIONS, _MAX_GLUE_OP_COUNT)
        term = self._match_next_term(stop)
        # A block that normalises its input does not also normalise its output.
        if term is not None and not ("Norm" in term.label and self._starts_with_norm(body)):
            stop = term.stop
        block = _create_block(RESIDUAL_BLOCK, {*fork.ops, join}, min(fork.ops), stop)
        return block and block._replace(label=self._name_residual_block(block, body))

    def _adds_attention_mask(self, join: int) -> bool:
        """Every layer reads the mask, so it looks like a shortcut around the previous layer."""
        flow = self._flow
        stop = extend_chain(flow, join + 1, _MASKING_FUNCTIONS, _MAX_GLUE_OP_COUNT)
        last_consumers = flow.consumers[stop - 1]
        return "softmax" in flow.collect_functions(last_consumers)

    def _starts_with_norm(self, body: set[int]) -> bool:
        for op in range(min(body), min(filter(self._is_layer, body))):
            composite = self._composites.get(op)
            if composite is not None and "Norm" in composite.label:
                return True
            if self._flow.traits[op].category is Category.NORMALIZATION:
                return True
        return False

    def _name_residual_block(self, block: Block, body: set[int]) -> str:
        inner_blocks = []
        for inner_block in reversed(self._inner_blocks):
            if inner_block.stop <= block.start:
                break
            inner_blocks.append(inner_block)
        labels = [inner_block.label for inner_block in inner_blocks]
        if labels == [ATTENTION]:
            return RESIDUAL_ATTENTION
        has_convolution = Category.CONVOLUTION in self._flow.collect_categories(body)
        if labels == [FEED_FORWARD] and not has_convolution:
            return RESIDUAL_FEED_FORWARD
        return RESIDUAL_BLOCK

    def _match_squeeze_excite(self, fork: Fork, join: int) -> Block | None:
        """Match x · gate(layers(pool(x)))."""
        flow = self._flow
        shortcut, body = sorted(fork.branches, key=len)
        functions = flow.collect_functions(body)
        for op in body:
            functions.update(flow.traits[op].fused_functions)
        pools = [op for op in body if _is_pool(flow.traits[op])]
        layers = [op for op in body if self._is_layer(op)]
        if shortcut or not pools or not layers or functions.isdisjoint(_GATE_FUNCTIONS):
            return None
        if min(layers) < min(pools):
            return None
        return _create_block(SQUEEZE_EXCITE, {*body, join}, min(body), join + 1)

    def _match_parallel_branches(self, fork: Fork, join: int) -> Block | None:
        """Match an Inception module, or the expansion of a Fire module."""
        layer_counts = [self._count_layers(branch) for branch in fork.branches]
        are_disjoint = sum(map(len, fork.branches)) == len(fork.ops)
        if not are_disjoint or sum(count > 0 for count in layer_counts) < 2:
            return None
        if Category.RESAMPLING in self._flow.collect_categories(fork.ops):
            return None
        return _create_block(PARALLEL_BRANCHES, {*fork.ops, join}, min(fork.ops), join + 1)

    def _count_layers(self, ops: set[int]) -> int:
        """A product of two activations has no weights, so it does not count."""
        flow = self._flow
        return sum(
            flow.is_weighted_layer(op) or flow.traits[op].category in _COMPOUND_LAYER_CATEGORIES
            for op in ops
        )


def _create_block(label: str, ops: set[int], start: int, stop: int) -> Block | None:
    """Returns None if too many ops other than `ops` lie between `start` and the last of `ops`."""
    member_count = sum(op >= start for op in ops)
    if member_count < _MIN_MEMBER_FRACTION * (max(ops) + 1 - start):
        return None
    return Block(label, start, stop)


def _list_terms(traits: OpTraits) -> list[str]:
    return list(map(format_function_name, (traits.function, *traits.fused_functions)))


def _is_pool(traits: OpTraits) -> bool:
    return traits.category is Category.POOLING or traits.function == "reduce_mean"
