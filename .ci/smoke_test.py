"""Uses an installed graphlab that has no extras. It writes its files to the working directory."""

import sys
from pathlib import Path

import onnx

import graphlab as gl
import graphlab.launcher  # The command imports this only when it opens JupyterLab.

assert Path(graphlab.launcher.__file__).resolve().is_relative_to(Path(sys.prefix).resolve()), (
    gl.__file__
)

extension_directory = Path(sys.prefix, "share/jupyter/labextensions/jupyter-graphlab")
assert list(extension_directory.glob("static/remoteEntry.*.js"))

onnx.save(gl.samples.cnn(), "model.onnx")
model = gl.load("model.onnx", gl.samples.image())
assert "graphlab-explorer" in gl.explore(model).to_html()
assert gl.step(model).finish().done
assert gl.profile(model, runs=1).plot().data

(fault,) = gl.diff(gl.samples.cnn(True), model).faults
assert fault.ops == ["/block.1/second/BatchNormalization"]

history = gl.rewrite(model)
assert history.verified
assert len(history.model.ops) < len(model.ops)
history.model.save("simplified.onnx")

# This reads the C kernels, which are package data.
gl.convert(model, "c", verify=False).model.save("model.c")
assert Path("model.h").is_file()
