"""Inputs, file builders and assertions that the tests of the PyTorch format share."""

import zipfile

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab.formats.torch import private_api
from tests.support.torch_models import Convolutional

_GENERATOR = torch.Generator().manual_seed(0)
MATRIX = torch.randn(3, 4, generator=_GENERATOR)
IMAGE = torch.randn(2, 3, 8, 8, generator=_GENERATOR)

PROGRAM_ENTRY = "models/model.json"


def flatten_to_arrays(tree):
    arrays = []
    for leaf in private_api.get_tree_leaves(tree):
        if leaf is not None:
            arrays.append(np.asarray(leaf.detach() if torch.is_tensor(leaf) else leaf))
    return arrays


def assert_trees_close(actual, expected):
    """The leaves of both have equal shapes and dtypes, and values within rounding error."""
    array_pairs = zip(flatten_to_arrays(actual), flatten_to_arrays(expected), strict=True)
    for actual_array, expected_array in array_pairs:
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-5, atol=1e-6, strict=True)


def assert_matches_module(model, module, inputs=MATRIX):
    assert_trees_close(gl.run(model, inputs), module(inputs))


def export_archive(directory, module=None, inputs=(IMAGE,), **export_options):
    """Save `module` as `directory`/model.pt2, and return that path."""
    if module is None:
        module = Convolutional().eval()
    path = directory / "model.pt2"
    torch.export.save(torch.export.export(module, inputs, **export_options), path)
    return path


def repack_archive(path, edit_entries, compression=zipfile.ZIP_STORED):
    """Copy an archive under another root directory. `edit_entries` mutates its dict of bytes."""
    with zipfile.ZipFile(path) as source:
        entries = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    edit_entries(entries)
    output_path = path.with_name("changed.zip")
    with zipfile.ZipFile(output_path, "w", compression) as output:
        for name, data in entries.items():
            output.writestr(f"any root/{name}", data)
    return output_path


def make_entry_replacer(entry_name, old_bytes, new_bytes):
    """An `edit_entries` function that replaces the first occurrence of `old_bytes`."""

    def replace_bytes(entries):
        assert old_bytes in entries[entry_name]
        entries[entry_name] = entries[entry_name].replace(old_bytes, new_bytes, 1)

    return replace_bytes


def save_state_dict(module, path):
    """Save in the format that the suffix of `path` selects, and return `path`."""
    if path.suffix == ".safetensors":
        # `save_model` keeps only one of each set of tied weights.
        pytest.importorskip("safetensors.torch").save_model(module, path)
    elif path.suffix == ".npz":
        np.savez(path, **{name: tensor.numpy() for name, tensor in module.state_dict().items()})
    else:
        torch.save(module.state_dict(), path)
    return path
