"""The passes that `gl.check` offers as fixes, judged by ONNX Runtime on the saved file."""

import math

import numpy as np
import onnx
import pytest

import graphlab as gl
from tests.support.builders import (
    create_session,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)
from tests.support.graph_builder import (
    GraphBuilder,
    assert_same_outputs,
    count_ops,
    parametrize_seeds,
    save_rewritten_model,
)

NUMPY_FUNCTIONS = {
    "Where": lambda a, b: np.where([True, False, True], a, b),
    "Max": np.maximum,
    "Add": np.add,
    "Mul": np.multiply,
    "Greater": np.greater,
    "MatMul": np.matmul,
    "Relu": lambda a: np.maximum(a, 0),
    "Trilu": np.triu,
    "Atan": np.arctan,
    "Cosh": np.cosh,
}
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float64".split()


@pytest.mark.parametrize("op_type", NUMPY_FUNCTIONS)
def test_casts_give_every_valid_dtype_a_kernel(op_type, tmp_path):
    rng = np.random.default_rng(0)
    input_count = 1 if op_type in ("Relu", "Trilu", "Atan", "Cosh") else 2
    allowed_types = onnx.defs.get_schema(op_type, 18).inputs[int(op_type == "Where")].types
    for dtype in DTYPES:
        if f"tensor({dtype.replace('float64', 'double')})" not in allowed_types:
            continue
        builder = GraphBuilder()
        names = [builder.add_input(dtype, [3, 3]) for _ in range(input_count)]
        condition = [np.array([True, False, True])] if op_type == "Where" else []
        proto = builder.build_model(builder.add_op(op_type, *condition, *names))
        rule = gl.passes.cast_unsupported_types(exact=False)
        rewritten = save_rewritten_model(proto, rule, tmp_path)
        low = 0 if dtype.startswith(("u", "b")) else -3
        feeds = {name: rng.integers(low, 4, (3, 3)).astype(dtype) for name in names}
        (actual,) = run_onnxruntime(rewritten, feeds).values()
        expected = NUMPY_FUNCTIONS[op_type](*feeds.values())
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_exact_casts_do_not_narrow_float64():
    proto = parse_model("(double[2] x) => (double[2] y) { y = Atan(x) }")
    assert gl.rewrite(proto, "cast_unsupported_types", verify=False).steps == []


def add_quantized_pair(builder, rng, x):
    """Add a Quantize and a Dequantize with a random range, and return the result and the step."""
    dtype = rng.choice([np.uint8, np.int8])
    limits = np.iinfo(dtype)
    zero_point = dtype(limits.min + rng.choice([0, 128, rng.integers(256)]))
    scale = np.float32(rng.uniform(0.005, 0.03))
    quantized = builder.add_op("QuantizeLinear", x, scale, zero_point)
    return builder.add_op("DequantizeLinear", quantized, scale, zero_point), scale


@parametrize_seeds(8, 80)
def test_symmetric_quantization_keeps_each_range_and_satisfies_tensorrt(seed, tmp_path):
    rng = np.random.default_rng(seed)
    builder = GraphBuilder(int(rng.choice([13, 19])))
    activation, step = add_quantized_pair(builder, rng, builder.add_input(np.float32, [200], "x"))
    axis = int(rng.integers(-2, 2))
    shape = (3,) if rng.integers(2) else ()
    scale = rng.uniform(0.01, 0.02, shape).astype(np.float32)
    levels = rng.integers(256, size=(3, 3), dtype=np.uint8)
    zero_point = rng.integers(256, size=shape, dtype=np.uint8)
    weight = builder.add_op("DequantizeLinear", levels, scale, zero_point, axis=axis)
    bias = builder.add_op("DequantizeLinear", np.int32([100_000, -7]), np.float32(1e-4))
    proto = builder.build_model(activation, weight, builder.add_op("Neg", bias))

    rewritten = save_rewritten_model(proto, "symmetric_quantization", tmp_path)
    assert gl.check(rewritten, "tensorrt").ok
    feeds = {"x": 4 * make_random_array(200, seed=seed)}  # many are beyond the range
    actual_outputs = run_onnxruntime(rewritten, feeds).values()
    expected_outputs = run_onnxruntime(proto, feeds).values()
    # The old and the new rounding each add half a step, and the new step is up to twice the old.
    tolerances = (1.51 * step, 1.01 * scale.max(), 0)
    for actual, expected, atol in zip(actual_outputs, expected_outputs, tolerances, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


@parametrize_seeds(4, 30)
def test_lowercase_einsum_keeps_the_order_of_axes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    first, second, third = rng.choice(list("ABYZ" if seed % 2 else "ABab"), 3, replace=False)
    equation = f"{first}{second},{second}{third}" + ("" if seed % 2 else f"->{third}{first}")
    text = f'(float[3, 3] x) => (float[3, 3] y) {{ y = Einsum<equation = "{equation}">(x, w) }}'
    proto = parse_model(text, w=make_random_array(3, 3, seed=1))
    rewritten = save_rewritten_model(proto, "lowercase_einsum", tmp_path)
    assert rewritten.graph.node[0].attribute[0].s.islower()
    x = make_random_array(3, 3)
    expected = np.einsum(equation, x, make_random_array(3, 3, seed=1))
    np.testing.assert_allclose(run_onnxruntime(rewritten, {"x": x})["y"], expected, atol=1e-5)


def test_erfc_of_tf2onnx_is_fixed(tmp_path):
    report = gl.check(parse_model("(float[9] x) => (float[9] y) { y = Erfc(x) }"))
    report.fix(verify=False).model.save(tmp_path / "fixed.onnx")
    x = make_random_array(9)
    actual = run_onnxruntime(str(tmp_path / "fixed.onnx"), {"x": x})["y"]
    np.testing.assert_allclose(actual, [math.erfc(element) for element in x], atol=1e-6)


SELECTED_BRANCH = """(float[2] x, int64 rate) => (float[2] y) { is_wide = Equal(rate, wide)
    y = If(is_wide) <then_branch = t () => (p) { p = Relu(x) },
                     else_branch = e () => (q) { q = Neg(x) }> }"""


@pytest.mark.parametrize("rate", [8000, 16000])
def test_a_pinned_input_selects_its_branch(rate, tmp_path):
    proto = parse_model(SELECTED_BRANCH, wide=np.int64(16000))
    history = gl.rewrite(proto, [gl.passes.pin_inputs(rate=rate), "simplify"])
    assert history.save(tmp_path / "pinned.onnx").verified
    assert count_ops(onnx.load(tmp_path / "pinned.onnx").graph, "If") == 0
    x = make_random_array(2)
    actual = run_onnxruntime(str(tmp_path / "pinned.onnx"), {"x": x})["y"]
    np.testing.assert_equal(actual, run_onnxruntime(proto, {"x": x, "rate": np.array(rate)})["y"])


@pytest.mark.parametrize(
    ("values", "message"),
    [({"rat": 1}, "Did you mean 'rate'"), ({"rate": 0.5}, "int64"), ({"rate": [1, 2]}, "shape")],
)
def test_pin_inputs_rejects_wrong_data(values, message):
    with expect_graphlab_error(message):
        gl.rewrite(parse_model(SELECTED_BRANCH, wide=np.int64(1)), gl.passes.pin_inputs(values))


def test_freeze_initializers_keeps_a_weight_that_is_fed(tmp_path):
    text = "(float[2] x, float[2] a, float[2] b) => (float[2] y) { s = Add(x, a)  y = Mul(s, b) }"
    proto = parse_model(text, a=make_random_array(2), b=make_random_array(2, seed=1))
    feeds = {"x": make_random_array(2), "b": np.float32([5, 7])}
    rewritten = save_rewritten_model(gl.load(proto, feeds), "freeze_initializers", tmp_path)
    assert [item.name for item in create_session(rewritten).get_overridable_initializers()] == ["b"]
    assert_same_outputs(rewritten, proto, feeds)


@pytest.mark.parametrize("scales", [(0.6, 0.7), (0.6, 1.7), (1.3, 1.7)])
@pytest.mark.parametrize("is_computed", [False, True])
def test_set_opset_keeps_the_rounding_of_an_opset_10_resize(scales, is_computed, tmp_path):
    text = f"""(float[1, 1, 26, 11] x) => (float[1, 1, ?, ?] y) {{
        computed = Abs(stored)  y = Resize(x, {"computed" if is_computed else "stored"}) }}"""
    proto = parse_model(text, 10, stored=np.float32([1, 1, *scales]))
    rewritten = save_rewritten_model(proto, gl.passes.set_opset(18), tmp_path)
    assert_same_outputs(rewritten, proto, {"x": make_random_array(1, 1, 26, 11)})


def test_a_size_on_which_onnx_and_its_runtime_differ_is_not_folded(tmp_path):
    text = """(float[1, 1, 3, 3] x) => (int64[4] y) { c = ConvTranspose<auto_pad = "SAME_UPPER",
        strides = [2, 2], output_padding = [0, 1]>(x, w)  s = Shape(c)  y = Abs(s) }"""
    proto = parse_model(text, w=make_random_array(1, 4, 3, 5))
    rewritten = save_rewritten_model(proto, "simplify", tmp_path)
    assert_same_outputs(rewritten, proto, {"x": make_random_array(1, 1, 3, 3)})
