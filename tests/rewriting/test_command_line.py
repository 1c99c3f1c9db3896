"""Rewrites and their verification through `graphlab simplify` and `graphlab convert`."""

import numpy as np
import onnx
import torch

import graphlab as gl
from graphlab.cli import main
from tests.support.builders import make_random_array, parse_model


def run_command(*arguments):
    return main(list(map(str, arguments)))


def test_simplify_applies_the_shape_and_opset_options(tmp_path, capsys):
    path = tmp_path / "cnn.onnx"
    onnx.save(gl.samples.cnn(), path)
    assert run_command("simplify", path, "--shape", "batch=2", "--opset", "20") == 0
    model = gl.load(tmp_path / "cnn.simplified.onnx")
    assert len(model.ops) == 22
    assert model.inputs["image"].shape[0] == 2
    assert model.ir.opset_imports[""] == 20
    assert "Verified" in capsys.readouterr().out


def test_unknown_pass_writes_no_file(tmp_path):
    path = tmp_path / "cnn.onnx"
    onnx.save(gl.samples.cnn(), path)
    assert run_command("simplify", path, tmp_path / "out.onnx", "--passes", "nonsense") == 2
    assert not (tmp_path / "out.onnx").exists()


def test_file_that_fails_verification_is_not_saved(tmp_path):
    text = "(float[1, 64] x) => (float[1, 64] y) { a = MatMul(x, w)  r = Relu(a)  y = Mul(r, k) }"
    tiny_weight = make_random_array(64, 64) * np.float32(1e-8)
    onnx.save(parse_model(text, w=tiny_weight, k=np.float32(1e8)), tmp_path / "m.onnx")
    arguments = ["convert", tmp_path / "m.onnx", tmp_path / "m.param"]
    assert run_command(*arguments) == 0
    saved_bytes = (tmp_path / "m.bin").read_bytes()
    assert run_command(*arguments, "--fp16") == 2
    assert (tmp_path / "m.bin").read_bytes() == saved_bytes


def test_unverified_result_exits_with_1_unless_verification_is_disabled(tmp_path):
    path = tmp_path / "m.onnx"
    text = "(float[2] x) => (float[2] y) { a = Identity(x)  y = acme.Mystery(a) }"
    onnx.save(parse_model(text), path)
    assert run_command("simplify", path) == 1
    assert run_command("simplify", path, "--no-verify") == 0


def test_shape_option_is_verified_against_the_original(tmp_path, capsys):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (torch.randn(2, 3, 8, 8),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    output_path = tmp_path / "m.onnx"
    assert run_command("convert", tmp_path / "m.pt2", output_path, "--shape", "input=2,3,8,8") == 2
    assert "training mode" in capsys.readouterr().err
    assert not output_path.exists()
