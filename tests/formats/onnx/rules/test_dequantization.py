"""The pass "strip_quantization"."""

import numpy as np

import graphlab as gl
from tests.support.builders import parse_model


def test_relu_implied_by_the_quantized_range_is_restored():
    text = """(float[1, 2] x) => (float[1, 2] y) {
        k = DequantizeLinear(w, scale)  p = MatMul(x, k)
        q = QuantizeLinear(p, scale, zero)  y = DequantizeLinear(q, scale, zero) }"""
    weight = np.int8([[50, 0], [0, 50]])
    proto = parse_model(text, w=weight, scale=np.float32(0.02), zero=np.uint8(0))
    history = gl.rewrite(proto, "strip_quantization")
    assert list(history.model.ops["op"]) == ["MatMul", "Relu"]
    assert "on purpose" in history.unverified
    output = gl.run(history.model, np.float32([[-1, 1.005]]))["y"]
    np.testing.assert_allclose(output, [[0, 1.005]], rtol=1e-6)
