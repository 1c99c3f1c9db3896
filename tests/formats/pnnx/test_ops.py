"""The ops whose parameters pnnx writes in another form than PyTorch takes."""

import numpy as np
import pytest

import graphlab as gl

torch = pytest.importorskip("torch")
F = torch.nn.functional
NO_SELECTION = 2**31 - 1


def assign_slice(x):
    y = x.clone()
    y[:, 1:3] = x[:, :2]
    return y


def assign_masked(x):
    y = x.clone()
    y[x > 0.5] = 2
    return y


# Each case is the lines of a graph from operand 0 to operand 9, and the same in PyTorch.
CASES = {
    "adaptive_function": (
        "F.adaptive_avg_pool2d a 1 1 0 9 output_size=(0,1) $input=0",
        lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
    ),
    "adaptive_module": (
        "nn.AdaptiveMaxPool2d a 1 1 0 9 output_size=(2,0) return_indices=False",
        lambda x: F.adaptive_max_pool2d(x, (2, None)),
    ),
    "upsample": (
        "nn.Upsample a 1 1 0 9 mode=nearest scale_factor=(2.0,2.0) size=None",
        lambda x: F.interpolate(x, scale_factor=2),
    ),
    "slice_assignment": (
        """Tensor.slice a 1 1 0 1 dim=1 end=2 start=0 step=1 $input=0
        Tensor.slice_copy b 2 1 0 1 9 dim=1 end=3 start=1 step=1 $self=0 $src=1""",
        assign_slice,
    ),
    "slice_with_computed_end": (
        f"""pnnx.Expression a 1 1 0 1 expr=sub(size(@0,3),2)
        pnnx.SliceIndexes b 1 1 1 2 indexes=(0,@0)
        Tensor.slice c 2 1 0 2 9 dims=(1,3) selects=(2,{NO_SELECTION}) """
        "starts=(0,1) steps=(0,2) $ends=2",
        lambda x: x[:, 2, :, 1:4:2],
    ),
    "function_without_brackets": (
        "pnnx.Expression a 1 1 0 9 expr=mul(log1p,add(@0,1),2)",
        lambda x: torch.log1p(x + 1) * 2,
    ),
    "unpacked_tuple": (
        """nn.AdaptiveMaxPool2d a 1 1 0 1 output_size=(2,2) return_indices=True
        prim::TupleUnpack b 1 2 1 2 9""",
        lambda x: F.adaptive_max_pool2d(x, 2, return_indices=True)[1],
    ),
    "index_list": ("Tensor.index a 1 1 0 9 expr=[None,[0,2]]", lambda x: x[:, [0, 2]]),
    "masked_assignment": (
        """torch.gt a 1 1 0 1 other=0.5 $input=0
        pnnx.Expression b 1 1 1 2 expr=[@0]
        Tensor.index_put c 2 1 0 2 9 accumulate=False values=2.0 $input=0 $indices=2""",
        assign_masked,
    ),
    "reshape_with_copied_size": (
        "Tensor.reshape a 1 1 0 9 shape=(0,0,-1) $input=0",
        lambda x: x.reshape(1, 4, -1),
    ),
    "unsqueeze_twice": (
        "torch.unsqueeze a 1 1 0 9 dim=(1,-1) $input=0",
        lambda x: x[:, None, ..., None],
    ),
    "product_over_two_axes": (
        "torch.prod a 1 1 0 9 dim=(1,-1) keepdim=False $input=0",
        lambda x: x.prod(-1).prod(1),
    ),
    "reflection_with_value": (
        "F.pad a 1 1 0 9 mode=reflect pad=(1,2,0,1) value=1.0 $input=0",
        lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_pytorch(name, tmp_path):
    text, compute_expected = CASES[name]
    lines = ["pnnx.Input in 0 1 0 #0=(1,4,4,6)f32", *text.splitlines(), "pnnx.Output out 1 0 9"]
    path = tmp_path / "m.pnnx.param"
    path.write_text("\n".join(["7767517", f"{len(lines)} {len(lines) - 1}", *lines, ""]))
    x = torch.rand(1, 4, 4, 6, generator=torch.Generator().manual_seed(0))
    (actual,) = gl.run(path, x.numpy()).values()
    np.testing.assert_allclose(actual, compute_expected(x).numpy(), rtol=1e-5, strict=True)
