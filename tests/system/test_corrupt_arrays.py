"""Corrupt .npz files, as inputs and as weights."""

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab.formats.torch.state_dicts import load_weights
from tests.support.builders import make_dense_model, make_random_array

MUTATION_COUNT = 150


def count_rejected_mutations(path, read_file):
    """Invert one byte of `path` at a time. Any error but GraphlabError fails the test."""
    original = path.read_bytes()
    rejected_count = 0
    for offset in np.random.default_rng(0).choice(len(original), MUTATION_COUNT):
        mutated = bytearray(original)
        mutated[offset] ^= 0xFF
        path.write_bytes(mutated)
        try:
            read_file()
        except gl.GraphlabError:
            rejected_count += 1
    return rejected_count


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
def test_corrupt_inputs_raise_graphlab_error(save_arrays, tmp_path):
    model = gl.load(make_dense_model(width=4))
    path = tmp_path / "inputs.npz"
    save_arrays(path, x=make_random_array(1, 4))
    assert count_rejected_mutations(path, lambda: gl.run(model, path)) > MUTATION_COUNT / 3


def test_corrupt_paddle_weights_raise_graphlab_error(tmp_path):
    directory = gl.samples.paddle_detector(tmp_path)
    path = directory / "inference.npz"
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez_compressed(path, **arrays)
    assert count_rejected_mutations(path, lambda: gl.load(directory)) > MUTATION_COUNT / 3


def test_corrupt_pytorch_weights_raise_graphlab_error(tmp_path):
    path = tmp_path / "weights.npz"
    np.savez_compressed(path, weight=np.eye(8, dtype=np.float32))
    module = torch.nn.Linear(8, 8, bias=False)
    rejected_count = count_rejected_mutations(path, lambda: load_weights(module, "m", path, False))
    assert rejected_count > MUTATION_COUNT / 3
