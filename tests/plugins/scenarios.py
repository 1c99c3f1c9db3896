"""Uses of the toy package. Each runs in a process that has it installed, with NumPy as oracle."""

import base64
import gzip
import json
import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import graphlab as gl

RNG = np.random.default_rng(0)
FIRST_WEIGHT = RNG.standard_normal((8, 16), np.float32)
SECOND_WEIGHT = RNG.standard_normal((16, 4), np.float32)
X = RNG.standard_normal((3, 8), np.float32)


def write_model(name, factor=0.5):
    layers = [
        {"name": "hidden", "type": "dense", "weight": FIRST_WEIGHT.tolist()},
        {"name": "activation", "type": "relu"},
        {"name": "scale", "type": "gain", "attributes": {"factor": factor}},
        {"name": "head", "type": "dense", "weight": SECOND_WEIGHT.tolist()},
    ]
    path = Path(name)
    path.write_text(json.dumps({"toy": 1, "input_shape": [3, 8], "layers": layers}))
    return path


def assert_output_is_correct(outputs, x=X, factor=0.5):
    (actual,) = outputs
    expected = (np.maximum(x @ FIRST_WEIGHT, 0) * factor) @ SECOND_WEIGHT
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def check_opening():
    model = gl.load(write_model("net.toy"))
    assert repr(model) == "net.toy · Toy · 4 ops · 192 parameters"
    assert list(model.to_networkx()) == ["hidden", "activation", "scale", "head"]
    assert list(model.ops["flops"]) == [2 * 3 * 8 * 16, 3 * 16, 3 * 16, 2 * 3 * 16 * 4]
    assert gl.load(".").name == "net.toy"
    Path("cut.toy").write_text('{"toy": 1, "inp')
    with pytest.raises(gl.GraphlabError, match=r"cut\.toy is corrupt"):
        gl.load("cut.toy")
    with pytest.raises(gl.GraphlabError, match="cannot be saved"):
        model.save("copy.toy")


def check_drawing():
    explorer = gl.explore(write_model("net.toy"), X)
    explorer.save("net.html")
    page = Path("net.html").read_text()
    (content,) = re.findall(r"H4sI[\w+/=]+", page)  # the snapshot, as gzip in base64
    snapshot = gzip.decompress(base64.b64decode(content)).decode()
    for text in ("hidden", "dense", "3×16", "matrix_product"):
        assert text in snapshot


def check_stepping():
    model = gl.load(write_model("net.toy"))
    stepper = gl.step(model, X).run_to("activation")
    np.testing.assert_array_equal(stepper["activation"], np.maximum(X @ FIRST_WEIGHT, 0))
    assert_output_is_correct(stepper.finish().outputs.values())
    assert list(gl.profile(model, X).table.index) == list(model.nodes)


def check_diffing():
    reference = write_model("reference.toy")
    assert gl.diff(write_model("equal.toy"), reference, X).status == "match"
    diff = gl.diff(write_model("faulty.toy", factor=0.6), reference, X)
    assert diff.status == "mismatch"
    assert [fault.ops for fault in diff.faults] == [["scale"]]
    assert "factor" in diff.faults[0].cause


def check_rewriting():
    history = gl.rewrite(write_model("unit.toy", factor=1.0), "remove_unit_scale", inputs=X)
    assert history.verified
    assert list(history.model.nodes) == ["hidden", "activation", "head"]
    assert_output_is_correct(gl.run(history.model, X).values(), factor=1)
    edit = gl.passes.set_attribute("scale", "factor", 2.0)
    assert_output_is_correct(gl.run(gl.rewrite("unit.toy", edit).model, X).values(), factor=2)


def check_converting():
    path = write_model("net.toy")
    assert gl.convert(path, "onnx", inputs=X).save("net.onnx").verified
    other_x = RNG.standard_normal((3, 8), np.float32)
    outputs = onnxruntime.InferenceSession("net.onnx").run(None, {"x": other_x})
    assert_output_is_correct(outputs, other_x)
    assert gl.convert(path, "ncnn", inputs=X).model.format.key == "ncnn"


def check_target():
    report = gl.check(write_model("net.toy"), "toy-chip")
    failures = [(finding.code, finding.ops) for finding in report.findings if finding.stage]
    assert failures == [("unsupported-op", ["scale"])]


def check_full_graph_runtime():
    toy_model = gl.load(write_model("net.toy"))
    model = gl.convert(toy_model, "onnx", verify=False).model.on("reference")
    assert_output_is_correct(gl.run(model, X).values())
    assert gl.diff(model, toy_model, X).status == "match"
    assert gl.diff(model, write_model("other.toy", factor=0.6), X).status == "mismatch"
    with pytest.raises(gl.GraphlabError, match="runs only full graphs"):
        gl.step(model, X)
    with pytest.raises(gl.GraphlabError, match="does not run on 'reference'"):
        toy_model.on("reference")


def check_lazy_import():
    gl.samples.cnn()
    Path("cnn.onnx").write_bytes(gl.samples.cnn().SerializeToString())
    gl.rewrite("cnn.onnx", verify=False)
    assert "graphlab_toy" not in sys.modules


def check_broken_extension():
    Path("cnn.model").write_bytes(gl.samples.cnn().SerializeToString())
    with pytest.warns(RuntimeWarning, match=r"format 'broken'.*cannot be imported"):
        assert gl.load("cnn.model").format.key == "onnx"
    with pytest.raises(gl.GraphlabError, match=r"target 'broken'.*Update or uninstall"):
        gl.check("cnn.model", "broken")
    assert gl.check(gl.samples.cnn(), "onnxruntime").ok  # a built-in name cannot be replaced


if __name__ == "__main__":
    globals()[sys.argv[1]]()
