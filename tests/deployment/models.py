"""Small models with the structures that make quantization hard, and a plain-runtime oracle."""

import numpy as np
import onnxruntime as ort

from tests.support.builders import make_random_array, parse_model

WIDTH = 32


def make_weight(*shape, seed):
    return (np.random.default_rng(seed).standard_normal(shape) / shape[0] ** 0.5).astype("f")


def make_transformer(fill_value=-3.4e38, outlier_scale=1):
    """A block with an embedding and a padding mask. Two inputs of lin2 have `outlier_scale`."""
    text = f"""(int64[1, length] ids, float[1, length] mask) => (float[1, length, {WIDTH}] y) {{
        embedded = Gather(table, ids)  x = LayerNormalization(embedded, gamma, beta)
        query = MatMul(x, wq)  keys = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(query, keys)
        padding = Sub(one, mask)  bias = Mul(padding, fill)  masked = Add(scores, bias)
        attention = Softmax(masked)  mixed = MatMul(attention, x)
        ["/block/ffn/lin1/MatMul"] hidden = MatMul(mixed, w1)
        active = Relu(hidden)
        ["/block/ffn/lin2/MatMul"] y = MatMul(active, w2) }}"""
    channel_scales = np.ones(WIDTH, "f")
    channel_scales[:2] = outlier_scale
    return parse_model(
        text,
        table=make_weight(50, WIDTH, seed=0),
        gamma=1 + make_weight(WIDTH, seed=1),
        beta=make_weight(WIDTH, seed=2),
        wq=make_weight(WIDTH, WIDTH, seed=3) / 6,
        w1=make_weight(WIDTH, WIDTH, seed=4) * channel_scales,
        w2=make_weight(WIDTH, WIDTH, seed=5) / channel_scales[:, None],
        one=np.float32(1),
        fill=np.float32(fill_value),
    )


def make_sentence(length, padding_length=0):
    mask = np.ones((1, length), "f")
    mask[0, length - padding_length :] = 0
    return {"ids": np.random.default_rng(length).integers(50, size=(1, length)), "mask": mask}


def make_control_flow_model():
    """A Loop around an If. The main graph and both branches share a weight."""
    text = f"""(float[4, {WIDTH}] x, bool c) => (float[4, {WIDTH}] y) {{
        first = MatMul(x, w)
        y = Loop(count, true, first) <body = body (int64 i, bool go, float[4, {WIDTH}] state)
            => (bool again, float[4, {WIDTH}] next) {{
            again = Identity(go)
            branch = If(c) <
                then_branch = t () => (float[4, {WIDTH}] a) {{ a = MatMul(state, w) }},
                else_branch = e () => (float[4, {WIDTH}] b) {{
                    k = MatMul(state, v)  r = Relu(k)  b = MatMul(r, w) }}>
            next = Add(branch, first) }}> }}"""
    weights = {"w": make_weight(WIDTH, WIDTH, seed=1), "v": make_weight(WIDTH, WIDTH, seed=2)}
    return parse_model(text, count=np.int64(2), true=np.array(True), **weights)


def make_branch_inputs(condition):
    return {"x": make_random_array(4, WIDTH), "c": np.array(condition)}


def open_saved_model(model, directory):
    """A default session of plain ONNX Runtime on the saved file of a `gl.Model`, or on a proto."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if hasattr(model, "SerializeToString"):
        return ort.InferenceSession(model.SerializeToString(), options)
    model.save(directory / "saved.onnx")
    return ort.InferenceSession(directory / "saved.onnx", options)


def measure_saved_error(model, original, feeds, directory):
    """The relative L2 error of the first output."""
    actual = open_saved_model(model, directory).run(None, feeds)[0]
    expected = open_saved_model(original, directory).run(None, feeds)[0]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
