"""Loading live modules and exported programs."""

import onnx
import pytest
import torch

import graphlab as gl
from tests.support.builders import expect_graphlab_error, make_dense_model, parse_model
from tests.support.torch_helpers import (
    MATRIX,
    assert_matches_module,
    assert_trees_close,
    save_state_dict,
)
from tests.support.torch_models import DecoratedUnresolvedAnnotations, UnresolvedAnnotations


@pytest.mark.parametrize("module_class", [UnresolvedAnnotations, DecoratedUnresolvedAnnotations])
def test_unresolved_annotations_do_not_prevent_export(module_class):
    module = module_class()
    model = gl.load(module, {"x": MATRIX}, dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})
    assert not model.notes
    assert "forward" not in vars(module)
    assert model.format.get_source_line(model.get_node("relu")).endswith("return x.relu()")
    assert_matches_module(model, module, torch.cat([MATRIX, -MATRIX]))
    assert gl.diff(parse_model("(float[3, 4] x) => (float[3, 4] y) { y = Relu(x) }"), module).ok


def test_later_training_does_not_change_a_loaded_model():
    module = torch.nn.Linear(4, 2)
    expected = module(MATRIX)
    program = torch.export.export(module, (MATRIX,))
    loaded_models = [gl.load(module, MATRIX), gl.load(program, MATRIX)]
    torch.nn.init.zeros_(module.weight)
    for model in loaded_models:
        assert_trees_close(gl.run(model), expected)


def test_an_option_that_does_not_apply_to_the_source_is_rejected(tmp_path):
    weights_path = save_state_dict(torch.nn.Linear(4, 2), tmp_path / "w.npz")
    program = torch.export.export(torch.nn.Linear(4, 2), (MATRIX,))
    torch.export.save(program, tmp_path / "m.pt2")
    onnx.save(make_dense_model(), tmp_path / "m.onnx")
    relu_model = parse_model("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")
    gl.convert(relu_model, "ncnn").model.save(tmp_path / "m.param")
    paths = [tmp_path / name for name in ("m.onnx", "m.param", "m.pt2")]
    for source in (make_dense_model(), gl.load(make_dense_model()), program, *paths):
        with expect_graphlab_error("Leave weights= out"):
            gl.load(source, weights=weights_path)
        with expect_graphlab_error("Leave dynamic_shapes= out"):
            gl.load(source, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert len(gl.load(tmp_path / "m.param", weights=tmp_path / "m.bin").ops) == 1
