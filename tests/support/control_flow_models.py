"""ONNX models with bodies or state, and ways to break them."""

import numpy as np
import onnx

from tests.support.builders import create_session, make_random_array, parse_model

WIDTH = 6

BRANCH = """(float[2, 6] x) => (float[2, 6] y) {
    total = ReduceSum<keepdims = 0>(x)
    is_positive = Greater(total, zero)
    branch = If(is_positive) <
        then_branch = a () => (float[2, 6] p) {
            projected = MatMul(x, w1)  activated = Tanh(projected)  p = MatMul(activated, w2) },
        else_branch = b () => (float[2, 6] q) {
            other = MatMul(x, w2)  gated = Sigmoid(other)  q = MatMul(gated, w1) }>
    y = Softplus(branch) }"""

RECURRENCE = """(float[2, 6] x) => (float[2, 6] y, float[n, 2, 6] history) {
    last, history = Loop(count, , x) <body = b (int64 i, bool go, float[2, 6] state)
        => (bool on, float[2, 6] next, float[2, 6] row) {
        on = Identity(go)
        mixed = MatMul(state, w1)  shifted = Add(mixed, x)  next = Tanh(shifted)
        row = MatMul(next, w2) }>
    y = Softplus(last) }"""

NESTED = """(float[2, 6] x) => (float[2, 6] y) {
    y = Loop(count, , x) <body = b (int64 i, bool go, float[2, 6] state)
        => (bool on, float[2, 6] next) {
        on = Identity(go)
        is_late = Greater(i, one)
        chosen = If(is_late) <
            then_branch = a () => (float[2, 6] late) {
                late = Loop(two, , state) <body = c (int64 j, bool more, float[2, 6] inner)
                    => (bool again, float[2, 6] squashed) {
                    again = Identity(more)  product = MatMul(inner, w2)
                    squashed = Tanh(product) }> },
            else_branch = d () => (float[2, 6] early) { early = Sin(state) }>
        next = MatMul(chosen, w1) }> }"""

SCAN = """(float[6] x, float[6, 4] items) => (float[6] y, float[6, 4] history) {
    y, history = Scan(x, items) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[6] state, float[6] item) => (float[6] next, float[6] row) {
        mixed = MatMul(state, w1)  shifted = Add(mixed, item)  next = Tanh(shifted)
        row = MatMul(next, w2) }> }"""

FUNCTIONS = """(float[2, 6] x) => (float[2, 6] y) {
    first = local.Block<slope = 0.25>(x, w1)
    y = local.Block<slope = 0.5>(first, w2) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Block <slope> (input, weight, limit) => (output) {
        product = MatMul(input, weight)
        leaky = LeakyRelu<alpha: float = @slope>(product)
        clipped = Clip(leaky, limit)
        output = local.Squash(clipped) }
    <domain: "local", opset_import: ["": 18]>
    Squash (a) => (b) { b = Tanh(a) }"""

STREAM = """(float[1, 6] chunk, float[1, 6] memory) => (float[1, 6] y, float[1, 6] carry) {
    recalled = MatMul(memory, w1)  bent = Tanh(recalled)
    mixed = Add(bent, chunk)  carry = Sin(mixed)  y = MatMul(carry, w2) }"""

VOCABULARY_SIZE = 24
_ATTENTION_LAYER = """
    q{i} = MatMul(h{i}, wq{i})  k{i} = MatMul(h{i}, wk{i})  v{i} = MatMul(h{i}, wv{i})
    "present.{i}.key" = Concat<axis = 2>("past_key_values.{i}.key", k{i})
    "present.{i}.value" = Concat<axis = 2>("past_key_values.{i}.value", v{i})
    kt{i} = Transpose<perm = [0, 1, 3, 2]>("present.{i}.key")
    s{i} = MatMul(q{i}, kt{i})  m{i} = Add(s{i}, bias)  p{i} = Softmax(m{i})
    a{i} = MatMul(p{i}, "present.{i}.value")  h{j} = Add(h{i}, a{i})"""
_CACHE_KEYS = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]

DECODER = f"""(int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids,
    {", ".join(f'float[b, 1, past, 6] "past_key_values.{key}"' for key in _CACHE_KEYS)})
    => (float[b, n, 24] logits,
    {", ".join(f'float[b, 1, t, 6] "present.{key}"' for key in _CACHE_KEYS)}) {{
    words = Gather(word_table, input_ids)  positions = Gather(position_table, position_ids)
    embedded = Add(words, positions)  h0 = Unsqueeze(embedded, axis1)
    ranks = CumSum(attention_mask, one)  key_ranks = Unsqueeze(ranks, axes12)
    limits = Add(position_ids, one)  query_ranks = Unsqueeze(limits, axes13)
    is_hidden = Greater(key_ranks, query_ranks)  bias = Where(is_hidden, fill, zero)
    {_ATTENTION_LAYER.format(i=0, j=1)} {_ATTENTION_LAYER.format(i=1, j=2)}
    hidden = Squeeze(h2, axis1)  logits = MatMul(hidden, head) }}"""


def build_model(text, old="", new="", **weights):
    """Parse `text` with `old` replaced by `new`. Each op is named as in 'y_op', also in bodies."""
    assert old in text
    text = text.replace(old, new, 1)
    constants = {
        "zero": np.float32(0),
        "fill": np.float32(-1e9),
        "one": np.int64(1),
        "two": np.int64(2),
        "count": np.int64(4),
        "axis1": np.array([1]),
        "axes12": np.array([1, 2]),
        "axes13": np.array([1, 3]),
        "word_table": make_random_array(VOCABULARY_SIZE, WIDTH, seed=30),
        "position_table": make_random_array(32, WIDTH, seed=31),
        "head": make_random_array(WIDTH, VOCABULARY_SIZE, seed=32),
    }
    for seed, name in enumerate(["w1", "w2", "wq0", "wk0", "wv0", "wq1", "wk1", "wv1"], start=1):
        constants[name] = make_random_array(WIDTH, WIDTH, seed=seed) / 2
    used_constants = {name: data for name, data in constants.items() if name in text}
    model = parse_model(text, **used_constants | weights)
    for graph in (model.graph, *model.functions):
        _name_ops(graph)
    return model


def _name_ops(graph):
    for node in graph.node:
        node.name = f"{node.output[0]}_op"
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _name_ops(attribute.g)


def get_weights(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def make_prompt(token_ids):
    """The feeds of the first step of `DECODER`."""
    input_ids = np.array(token_ids)
    batch_size, length = input_ids.shape
    feeds = {
        "input_ids": input_ids,
        "attention_mask": np.ones_like(input_ids),
        "position_ids": np.tile(np.arange(length), (batch_size, 1)),
    }
    for key in _CACHE_KEYS:
        feeds[f"past_key_values.{key}"] = np.zeros((batch_size, 1, 0, WIDTH), np.float32)
    return feeds


def generate_greedily(proto, token_ids, step_count):
    """The last position's logits at each step, from ONNX Runtime on the whole sequence."""
    session = create_session(proto)
    token_ids = np.array(token_ids)
    all_logits = []
    for _ in range(step_count):
        logits = session.run(["logits"], make_prompt(token_ids))[0][:, -1]
        all_logits.append(logits)
        token_ids = np.concatenate([token_ids, logits.argmax(-1)[:, None]], axis=1)
    return all_logits
