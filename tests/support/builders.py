"""Model builders, and ONNX Runtime as the oracle for their outputs."""

import subprocess

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import graphlab as gl
import graphlab.formats.onnx  # turns ONNX Runtime's telemetry off before it is imported
from tests.support.paths import REPOSITORY_ROOT

SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="the shared data directory is absent"
)

# Folding may add small constants, but must not expand one into a large tensor.
MAX_GROWTH_BYTES = 20_000


def parse_model(text, opset=18, **weights):
    """Parse ONNX's text format. Each op is named after its first output, as in 'y_op'."""
    imports = f'"": {opset}, "local": 1, "acme": 1, "ai.onnx.ml": 3, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> model {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(data), name) for name, data in weights.items()
    )
    for node in model.graph.node:
        node.name = node.name or f"{node.output[0]}_op"
    return model


def make_random_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def make_dense_model(seed=0, width=64):
    """Return three dense layers, with weights large enough to stay on disk."""
    text = f"""(float[n, {width}] x) => (float[n, {width}] y) {{
        a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Tanh(c)  y = MatMul(d, w3) }}"""
    weights = {
        f"w{layer}": make_random_array(width, width, seed=10 * seed + layer) / 8
        for layer in (1, 2, 3)
    }
    return parse_model(text, **weights)


def create_session(model):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    return ort.InferenceSession(model, options)


def run_onnxruntime(model, feeds):
    session = create_session(model)
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, feeds), strict=True))


def assert_outputs_close(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype)
        peak = np.abs(np.nan_to_num(array.astype(float), posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance * peak)


def expect_graphlab_error(match):
    return pytest.raises(gl.GraphlabError, match=match)


def download_or_skip(download):
    """Return the result of `download`, or skip the test if it fails for lack of a network."""
    try:
        return download()
    except (OSError, ImportError, subprocess.CalledProcessError) as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def rewrite_and_verify(proto, feeds, directory, passes="simplify"):
    """Rewrite `proto`, check the saved file with ONNX Runtime, and return its op types.

    graphlab's own verification is off. `feeds` is one set of inputs, or a list of sets.
    """
    original_bytes = proto.SerializeToString()
    path = directory / "after.onnx"
    gl.rewrite(proto, passes, verify=False).model.save(path)
    rewritten = onnx.load(path)
    onnx.checker.check_model(rewritten, full_check=True)
    assert rewritten.graph.input == proto.graph.input
    assert rewritten.graph.output == proto.graph.output
    assert rewritten.opset_import[0] == proto.opset_import[0]
    assert rewritten.ByteSize() < proto.ByteSize() + MAX_GROWTH_BYTES
    assert proto.SerializeToString() == original_bytes
    feed_sets = feeds if isinstance(feeds, list) else [feeds]
    for feed_set in feed_sets:
        assert_outputs_close(run_onnxruntime(rewritten, feed_set), run_onnxruntime(proto, feed_set))
    return [node.op_type for node in rewritten.graph.node]
