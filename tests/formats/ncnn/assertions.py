"""Convert a model to ncnn, and compare the result with ONNX Runtime."""

import numpy as np
from ncnn_models import make_ncnn_runner

import graphlab as gl
from tests.support.builders import run_onnxruntime


def convert_and_save(proto, directory):
    path = directory / "model.param"
    gl.convert(proto, "ncnn", verify=False).model.save(path)
    return path


def assert_close(actual, expected):
    """Compare arrays without their axes of size 1, relative to the largest expected element."""
    assert actual.squeeze().shape == expected.squeeze().shape
    tolerance = 2e-5 * max(np.abs(expected).max(), 0.1)
    np.testing.assert_allclose(actual.squeeze(), expected.squeeze(), rtol=0, atol=tolerance)


def assert_matches_onnxruntime(path, proto, feeds, has_batch=True):
    """Run the file at `path` in ncnn itself, without graphlab's runtime."""
    (expected,) = run_onnxruntime(proto, feeds).values()
    blobs = [array[0] if has_batch else array for array in feeds.values()]
    (actual,) = make_ncnn_runner(path)(*blobs)
    assert actual.squeeze().shape == expected.squeeze().shape
    np.testing.assert_allclose(actual.squeeze(), expected.squeeze(), rtol=1e-4, atol=1e-5)
