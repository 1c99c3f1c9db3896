"""Loading the file that `weights=` names into a module."""

import zipfile

import pytest
import torch

import graphlab as gl
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import MATRIX, assert_matches_module, save_state_dict
from tests.support.torch_models import trace_module


def build_tied_module(seed):
    torch.manual_seed(seed)
    module = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    ).eval()
    module[2].weight = module[0].weight
    module[1].running_mean.normal_()
    return module


def assert_weights_rejected(weights, expected_message):
    with expect_graphlab_error(expected_message):
        gl.load(torch.nn.Linear(4, 2), MATRIX, weights=weights)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_weights_are_loaded_into_a_copy_of_the_module(suffix, device, tmp_path):
    trained_module = build_tied_module(seed=1)
    weights_path = save_state_dict(trained_module, tmp_path / f"w{suffix}")
    with torch.device(device):
        module = build_tied_module(seed=0)
    model = gl.load(module, MATRIX, weights=weights_path, trusted=suffix == ".pt")
    assert_matches_module(model, trained_module)
    if device == "meta":
        assert module[0].weight.is_meta
    else:
        assert torch.equal(module[0].weight, build_tied_module(seed=0)[0].weight)


def test_a_checkpoint_may_hold_a_buffer_that_is_no_longer_persistent(tmp_path):
    trained_module = build_tied_module(seed=1)
    weights_path = save_state_dict(trained_module, tmp_path / "w.npz")
    module = build_tied_module(seed=0)
    module[1].register_buffer("running_mean", torch.zeros(4), persistent=False)
    assert_matches_module(gl.load(module, MATRIX, weights=weights_path), trained_module)


def test_weights_are_loaded_into_torchscript(tmp_path):
    trained_module = torch.nn.Linear(4, 2)
    weights_path = save_state_dict(trained_module, tmp_path / "w.npz")
    trace_module(torch.nn.Linear(4, 2), MATRIX).save(tmp_path / "m.pt")
    model = gl.load(tmp_path / "m.pt", MATRIX, weights=weights_path, trusted=True)
    assert_matches_module(model, trained_module)


@pytest.mark.parametrize(
    ("other_module", "expected_message"),
    [
        (torch.nn.Linear(4, 2, bias=False), "it lacks 'bias'"),
        (torch.nn.BatchNorm1d(2), "the module has no 'running_mean'"),
        (torch.nn.Linear(4, 3), "size mismatch"),
    ],
)
def test_the_weights_of_another_module_are_rejected(other_module, expected_message, tmp_path):
    assert_weights_rejected(save_state_dict(other_module, tmp_path / "w.npz"), expected_message)


def test_an_untrusted_pickle_is_rejected(tmp_path):
    weights_path = save_state_dict(torch.nn.Linear(4, 2), tmp_path / "w.pt")
    assert_weights_rejected(weights_path, "can run code.*trusted=True")


def test_a_truncated_safetensors_file_is_rejected(tmp_path):
    weights_path = save_state_dict(torch.nn.Linear(4, 2), tmp_path / "w.safetensors")
    weights_path.write_bytes(weights_path.read_bytes()[:-4])
    assert_weights_rejected(weights_path, "damaged or truncated")


def test_an_npz_entry_without_a_header_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("weight.npy", b"not an array")
    assert_weights_rejected(tmp_path / "w.npz", "damaged or truncated.*'weight'")


def test_anything_but_the_path_of_a_state_dict_is_rejected(tmp_path):
    (tmp_path / "text.txt").write_text("some words")
    assert_weights_rejected(tmp_path / "text.txt", "not a state dict")
    assert_weights_rejected(tmp_path / "absent.npz", "no such file")
    assert_weights_rejected(torch.nn.Linear(4, 2).state_dict(), "takes the path of a file")
