"""The float16 pass, checked by ONNX Runtime on inputs that the pass has not seen."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

CONSTANTS = {
    "w": make_random_array(4, 4, seed=1) / 2,
    "causal": np.tri(8, dtype="f"),
    "zero": np.float32(0),
    "one": np.float32(1),
    "ten": np.float32(10),
    "nine": np.float32(9),
    "tiny": np.float32(1e-9),
    "lowest": np.finfo("f").min,
    "lowest_float16": np.float32(-65504),
    "thousand": np.float32(1000),
    "integer_fill": np.int64(-(10**9)),
    "shape": np.int64([8, 8]),
}
MASKS = {
    "mul": "bias = Mul(drop, lowest)  masked = Add(scores, bias)",
    "where": "masked = Where(is_kept, scores, lowest)",
    "where_bias": "bias = Where(is_kept, zero, lowest)  masked = Add(scores, bias)",
    "two_factors": "a = Mul(drop, thousand)  bias = Mul(a, thousand)  masked = Sub(scores, bias)",
    "two_masks": "bias = Mul(drop, lowest_float16)  a = Add(scores, bias)  masked = Add(a, bias)",
    "power": "fill = Pow(ten, nine)  bias = Mul(drop, fill)  masked = Sub(scores, bias)",
    "division": "bias = Div(drop, tiny)  masked = Sub(scores, bias)",
    "cast": "fill = Cast<to=1>(integer_fill)  masked = Where(is_kept, scores, fill)",
    "filled": """fill = ConstantOfShape<value = float[1] {-1e30}>(shape)
        masked = Where(is_kept, scores, fill)""",
    "moved": """a = Expand(lowest, shape)  b = Transpose(a)  bias = Mul(b, drop)
        masked = Add(scores, bias)""",
    "branch": """masked_scores = Identity(scores)  flag = Greater(one, zero)  bias = If(flag) <
        then_branch = t () => (float[8,8] a) { a = Mul(drop, lowest) },
        else_branch = e () => (float[8,8] b) { b = Identity(drop) }>
        masked = Add(masked_scores, bias)""",
    "input": "masked = Add(scores, additive)",
}


def convert_to_float16(proto):
    """The converted message, and the type in which each op reads its first input."""
    model = gl.rewrite(proto, "float16", verify=False).model
    dtypes = {node.name: model.types[node.inputs[0]].dtype for node in model.graph}
    return ir.to_proto(model.ir), dtypes


def test_interface_stays_float32_and_weights_shrink(tmp_path):
    original = gl.samples.cnn()
    history = gl.rewrite(original, ["simplify", "float16"])
    assert history.verified
    history.model.save(tmp_path / "half.onnx")
    converted = onnx.load(tmp_path / "half.onnx")
    onnx.checker.check_model(converted, full_check=True)
    assert converted.graph.output == original.graph.output
    assert converted.ByteSize() < 0.6 * original.ByteSize()
    assert list(history.model.ops["op"]).count("Cast") == 2


def test_excluded_op_and_tiny_constant_stay_float32():
    text = """(float[1, 2] x) => (float[1, 2] y) {
        p = MatMul(x, w)  a = Abs(p)  s = Add(a, tiny)  y = Div(p, s) }"""
    proto = parse_model(text, w=make_random_array(2, 2), tiny=np.float32(1e-12))
    model = gl.rewrite(proto, gl.passes.float16(keep="Div")).model
    assert gl.run(model, np.zeros((1, 2), "f"))["y"].tolist() == [[0, 0]]


@pytest.mark.parametrize("case", MASKS)
def test_fill_value_of_a_mask_stays_finite(case):
    text = f"""(float[8,4] x, int64[1,8] mask, float[8,8] additive) => (float[8,4] y) {{
        padding = Cast<to=1>(mask)  keep = Mul(padding, causal)  drop = Sub(one, keep)
        is_kept = Greater(keep, zero)
        q = MatMul(x, w)  k = Transpose(q)  scores = MatMul(q, k)
        {MASKS[case]}
        probabilities = Softmax(masked)  y = MatMul(probabilities, q) }}"""
    proto = parse_model(text, **CONSTANTS)
    converted, dtypes = convert_to_float16(proto)
    assert (dtypes["scores_op"], dtypes["probabilities_op"]) == ("float16", "float32")
    assert dtypes["y_op"] == "float16" or case == "branch"  # no type is proven after an If
    for mask in ([0, 0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0]):
        additive = (1 - CONSTANTS["causal"] * np.float32(mask)) * CONSTANTS["lowest"]
        feeds = {"x": make_random_array(8, 4), "mask": np.int64([mask]), "additive": additive}
        assert_outputs_close(
            run_onnxruntime(converted, feeds), run_onnxruntime(proto, feeds), tolerance=2e-2
        )


def test_softmax_without_a_mask_is_converted():
    text = "(float[8,4] x) => (float[8,4] y) { a = MatMul(x, w)  b = Mul(a, ten)  y = Softmax(b) }"
    assert convert_to_float16(parse_model(text, **CONSTANTS))[1]["y_op"] == "float16"


@pytest.mark.parametrize("guard", ["Add(size, tiny)", "Max(size, tiny)", "Clip(size, tiny)"])
def test_epsilon_in_a_divisor_does_not_underflow(guard):
    text = f"""(float[8,4] x) => (float[8,4] y) {{
        a = MatMul(x, w)  size = Abs(a)  safe = {guard}  y = Div(a, safe) }}"""
    converted, dtypes = convert_to_float16(parse_model(text, **CONSTANTS))
    assert (dtypes["a_op"], dtypes["y_op"]) == ("float16", "float32")
    assert not run_onnxruntime(converted, {"x": np.zeros((8, 4), "f")})["y"].any()


def test_bit_cast_keeps_its_float32_input():
    text = "(float[8,4] x) => (int32[8,4] y) { a = MatMul(x, w)  y = BitCast<to=6>(a) }"
    assert convert_to_float16(parse_model(text, 26, **CONSTANTS))[1]["y_op"] == "float32"
