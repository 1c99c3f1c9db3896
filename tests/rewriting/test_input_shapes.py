"""`fix_shapes`."""

import onnx
import pytest

import graphlab as gl
from graphlab import passes
from tests.support.builders import (
    assert_outputs_close,
    create_session,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

KV_CACHE = """(float[batch, length, 4] x, float[batch, past, 4] cache) => (y, present) {
    present = Concat<axis = 1>(cache, x)
    keys = Transpose<perm = [0, 2, 1]>(present)
    y = MatMul(x, keys) }"""
TWO_INPUTS = "(float[1, 1, H, W] x, float[1] gain) => (y) { c = Conv(x, w)  y = Mul(c, gain) }"


@pytest.mark.parametrize("sizes", [{"batch": 3}, {"image": (3, 3, 64, 64)}])
def test_fixed_size_reaches_the_output(cnn, sizes, tmp_path):
    model = gl.rewrite(cnn, passes.fix_shapes(sizes), inputs=gl.samples.image()).model
    model.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    (output,) = onnx.load(tmp_path / "m.onnx").graph.output
    assert output.type.tensor_type.shape.dim[0].dim_value == 3
    assert gl.run(model)["scores"].shape == (3, 10)


def test_default_sizes_are_those_of_the_example(cnn):
    model = gl.rewrite(gl.load(cnn, dims={"batch": 5}), "fix_shapes").model
    assert model.outputs["scores"].shape == (5, 10)


def test_invalid_sizes_are_refused(cnn):
    with expect_graphlab_error("Did you mean 'batch'"):
        gl.rewrite(cnn, passes.fix_shapes(batc=1))
    with expect_graphlab_error("'image' cannot be"):
        gl.rewrite(cnn, passes.fix_shapes(image=(1, 4, 64, 64)))


@pytest.mark.parametrize(
    ("text", "sizes", "message"),
    [
        (KV_CACHE, {"batch": 0}, "'batch' cannot be 0, because every input would be empty"),
        (
            KV_CACHE,
            {"length": 0, "past": 3},
            "'length' cannot be 0, because output 'y' would be empty",
        ),
        (TWO_INPUTS, {"x": (1, 1, 0, 0)}, "'H', 'W' cannot be 0, because the model could not run"),
    ],
)
def test_zero_size_that_makes_the_model_unusable_is_refused(text, sizes, message):
    proto = parse_model(text, w=make_random_array(1, 1, 3, 3))
    with expect_graphlab_error(message):
        gl.rewrite(proto, passes.fix_shapes(sizes), verify=False)


def test_empty_kv_cache_is_a_valid_size(tmp_path):
    proto = parse_model(KV_CACHE)
    path = tmp_path / "m.onnx"
    gl.rewrite(proto, passes.fix_shapes(batch=1, length=2, past=0)).model.save(path)
    feeds = {"x": make_random_array(1, 2, 4), "cache": make_random_array(1, 0, 4)}
    assert create_session(path).get_inputs()[1].shape == [1, 0, 4]
    assert_outputs_close(run_onnxruntime(path, feeds), run_onnxruntime(proto, feeds))
