"""Adapting feeds to an ncnn model, and rejecting those that do not fit."""

import numpy as np
import pytest
import torch

import graphlab as gl
from tests.formats.ncnn.small_model import IMAGE, assert_small_model_output, write_small_model
from tests.support.builders import expect_graphlab_error, make_random_array


def test_feed_may_have_a_batch_axis_any_strides_and_another_size(tmp_path):
    model = gl.load(write_small_model(tmp_path))
    batch = IMAGE[None]
    for inputs in (batch, np.asfortranarray(IMAGE), torch.tensor(batch), {"data": batch}):
        assert_small_model_output(gl.run(model, inputs)["y"])
    wide_image = make_random_array(3, 9, 20)
    assert_small_model_output(gl.run(model, wide_image)["y"], image=wide_image)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (make_random_array(4, 6, 8), "'conv' .* takes 3 channels, but gets 4"),
        (make_random_array(1, 1, 6, 8), "takes 3 channels, but gets 1"),
        (make_random_array(6, 8, 3), "channels last"),
        (make_random_array(1, 6, 8, 3), "channels last"),
        (make_random_array(2, 3, 6, 8), "one sample at a time"),
        (make_random_array(6, 8), r"takes a blob of \[c, h, w\]"),
        (IMAGE.astype(float), "must have type float32"),
    ],
)
def test_invalid_feed_is_rejected_before_it_reaches_ncnn(image, cause, tmp_path):
    with expect_graphlab_error(cause):
        gl.run(write_small_model(tmp_path), image)


def test_input_sizes_in_a_third_party_file_are_only_hints(tmp_path):
    path = tmp_path / "other.param"
    path.write_text("7767517\n2 2\nInput x 0 1 x 0=8 1=8 2=3\nReLU relu 1 1 x y\n")
    assert gl.run(path, make_random_array(3, 4, 16))["y"].shape == (3, 4, 16)
