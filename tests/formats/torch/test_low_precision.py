"""float16 and bfloat16 modules against their float32 originals."""

import copy

import pytest

import graphlab as gl

torch = pytest.importorskip("torch")


def create_module():
    """`norm` subtracts a large offset, and so amplifies the rounding error of its input."""
    torch.manual_seed(0)
    module = torch.nn.Sequential()
    module.first = torch.nn.Linear(32, 32)
    module.norm = torch.nn.LayerNorm(32)
    module.last = torch.nn.Linear(32, 32)
    module.first.bias.data += 8
    return module.eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_module_is_lossy_and_names_its_worst_layer(dtype):
    module = create_module()
    diff = gl.diff(copy.deepcopy(module).to(dtype), module, torch.randn(4, 32))
    assert diff.status == "lossy", diff
    assert diff.ok
    assert "lose most, by their own relative error: 'norm'" in repr(diff)


def test_fault_in_a_narrow_module_is_a_mismatch():
    module = create_module()
    narrow_module = copy.deepcopy(module).bfloat16()
    narrow_module.last.bias.data.zero_()
    assert (
        gl.diff(narrow_module, module, torch.randn(4, 32), vary_inputs=False).status == "mismatch"
    )
