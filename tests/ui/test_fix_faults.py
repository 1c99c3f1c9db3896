"""The Diff tab's Fix button, and `graphlab diff --fix`."""

import json

import numpy as np
import onnx
import pytest

from graphlab import cli
from graphlab.ui.workspace import Workspace
from tests.support.builders import (
    assert_outputs_close,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

WEIGHT = make_random_array(8, 8, seed=1)
OTHER_WEIGHT = make_random_array(8, 8, seed=2)


def save_model(path, slope=0.1, function="Tanh", weight=WEIGHT):
    text = f"""(float[4, 8] x) => (float[4, 8] y) {{
        a = LeakyRelu<alpha = {slope}>(x)  b = MatMul(a, U)  c = LeakyRelu<alpha = {slope}>(b)
        d = MatMul(c, V)  e = {function}(d)  y = MatMul(e, W) }}"""
    onnx.save(parse_model(text, U=WEIGHT.T.copy(), V=OTHER_WEIGHT / 8, W=weight), path)
    return path


@pytest.fixture(name="reference_path")
def save_reference(tmp_path):
    return save_model(tmp_path / "reference.onnx")


def assert_equivalent(model, reference_path):
    inputs = {"x": make_random_array(4, 8, seed=9)}
    assert_outputs_close(run_onnxruntime(model, inputs), run_onnxruntime(reference_path, inputs))


def test_findings_are_fixed_one_by_one_undone_and_scripted(tmp_path, reference_path):
    model_path = save_model(tmp_path / "model.onnx", slope=0.2, function="Sigmoid")
    workspace = Workspace(model_path, reference=reference_path)
    first_summary = workspace.analysis.diff_summary
    single, repeated = sorted(first_summary["findings"], key=lambda item: len(item["faultIndices"]))
    assert (len(single["faultIndices"]), len(repeated["faultIndices"])) == (1, 2)

    workspace.fix_faults(repeated["index"])
    summary = workspace.analysis.diff_summary
    assert summary["fix"] == {"stepCount": 2, "before": first_summary["headline"]}
    assert [fault["ops"] for fault in summary["faults"]] == [["e_op"]]
    workspace.fix_faults()
    assert workspace.diff.ok

    variables = {}
    exec(str(workspace.analysis.script), variables)
    variables["model"].save(tmp_path / "scripted.onnx")
    assert_equivalent(tmp_path / "scripted.onnx", reference_path)
    workspace.undo_change()
    workspace.undo_change()
    assert workspace.analysis.diff_summary == first_summary


def run_fix_command(model_path, reference_path, output_path, *options):
    arguments = [model_path, reference_path, "--fix", output_path, "--no-vary-inputs", *options]
    return cli.main(["diff", *map(str, arguments)])


def test_fix_option_can_replace_the_model(tmp_path, reference_path, capsys):
    model_path = save_model(tmp_path / "model.onnx", slope=0.2)
    assert run_fix_command(model_path, reference_path, model_path) == 0
    assert "Verified against the reference" in capsys.readouterr().out
    assert_equivalent(model_path, reference_path)


def test_fix_option_reports_remaining_faults(tmp_path, capsys):
    def save_layer(path, slope, last_op):
        text = f"(float[4, 8] x) => (y) {{ a = LeakyRelu<alpha = {slope}>(x)  b = MatMul(a, W)"
        onnx.save(parse_model(f"{text}  y = {last_op}(b) }}", W=WEIGHT), path)
        return path

    # Dumps do not show the reference's last op, and no single op gives these values.
    x = make_random_array(4, 8)
    a = np.where(x > 0, x, np.float32(0.1) * x)
    b = a @ WEIGHT
    np.savez(tmp_path / "dumps.npz", x=x, a=a, b=b, y=np.tanh(b) + np.sin(3 * b) / 4)
    output_path = tmp_path / "fixed.onnx"
    model_path = save_layer(tmp_path / "model.onnx", 0.2, "Tanh")
    assert run_fix_command(model_path, tmp_path / "dumps.npz", output_path, "--json") == 1
    fix = json.loads(capsys.readouterr().out)["fix"]
    assert (fix["path"], fix["fix_count"], fix["verified"]) == (str(output_path), 1, False)
    assert [fault["ops"] for fault in fix["diff"]["faults"]] == [["y_op"]]

    assert run_fix_command(output_path, tmp_path / "dumps.npz", tmp_path / "again.onnx") == 1
    assert "was not written" in capsys.readouterr().out
    assert not (tmp_path / "again.onnx").exists()


def test_fix_option_does_not_replace_the_reference(tmp_path, reference_path, capsys):
    with pytest.raises(SystemExit):
        run_fix_command(tmp_path / "model.onnx", reference_path, reference_path)
    assert "would replace the reference" in capsys.readouterr().err
