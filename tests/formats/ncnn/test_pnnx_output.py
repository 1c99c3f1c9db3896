"""The .ncnn.param and .pnnx.param files that the pnnx converter writes."""

import warnings

import pytest
from ncnn_models import convert_with_pnnx
from torch.jit import _trace

import graphlab as gl
from tests.support.builders import expect_graphlab_error
from tests.support.networks import make_network_cases


@pytest.mark.parametrize("name", ["unet", "recognizer", "transformer"])
def test_pnnx_output_matches_the_source_module(name, tmp_path):
    case = make_network_cases()[name]
    script_path = tmp_path / "net.pt"
    with warnings.catch_warnings(action="ignore"):
        _trace.trace(case.module, case.test_input, check_trace=False).save(script_path)
    input_shapes = [tuple(case.test_input.shape)]
    if case.dynamic_dims:  # pnnx finds the dynamic dimensions by comparing two shapes
        input_shapes.append((1, 3, 64, 48))
    ncnn_path = convert_with_pnnx(script_path, *input_shapes)

    for path in (ncnn_path, ncnn_path.with_name("net.pnnx.param")):
        result = gl.diff(path, case.module, case.test_input)
        result.assert_ok()
        assert (result.table["status"] == "ok").mean() > 0.7


def test_pnnx_file_cannot_call_functions_outside_the_allowlist(tmp_path):
    path = tmp_path / "m.pnnx.param"
    target_path = tmp_path / "target"
    for line in [
        f"torch.save op 1 1 0 1 f={target_path}",
        f"torch.from_file op 0 1 1 filename={target_path} shared=True size=4",
        "torch.load op 0 1 1 f=x",
        "F.torch op 0 1 1",
        "nn.DataParallel op 1 1 0 1",
        f"pnnx.Expression op 1 1 0 1 expr=save(@0,{target_path})",
        "pnnx.Expression op 1 1 0 1 expr=eval(1)",
    ]:
        path.write_text(
            f"7767517\n3 2\npnnx.Input x 0 1 0 #0=(2)f32\n{line}\npnnx.Output y 1 0 1\n"
        )
        with expect_graphlab_error("op 'op'"):
            gl.run(path)
    assert not target_path.exists()
