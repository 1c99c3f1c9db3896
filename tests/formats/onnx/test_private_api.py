"""The private APIs of ONNX Runtime work in the installed version, and only one module uses them."""

import ast
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from graphlab.formats.onnx import private_api, sessions
from tests.support.builders import parse_model
from tests.support.paths import REPOSITORY_ROOT

INPUT = np.float32([-1, 2])
PRIVATE_ATTRIBUTES = {"capi", "_pybind_state", "_sess", "_iobinding", "_ortvalue", "_get_c_value"}


@pytest.fixture
def session():
    return sessions.create_probe_session(parse_model("(float[2] x) => (float[2] y) { y = Neg(x) }"))


def test_native_run_returns_outputs(session):
    run = private_api.get_native_run(session)
    (output,) = run(["y"], {"x": INPUT}, sessions.DEFAULT_RUN_OPTIONS)
    assert output.tolist() == [1, -2]


def test_native_bound_run_fills_output_buffer(session):
    output = np.zeros(2, np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(INPUT))
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(output))
    run, native_binding = private_api.get_native_bound_run(session, binding)
    run(native_binding, sessions.DEFAULT_RUN_OPTIONS)
    assert output.tolist() == [1, -2]


def test_kernel_definitions_have_version_ranges():
    relu_kernel = private_api.KernelDefinition(sessions.CPU_PROVIDER, "", "Relu", (13, 13))
    assert relu_kernel in list(private_api.iterate_kernel_definitions())


def is_private_name(dotted_name):
    package, *components = dotted_name.split(".")
    if package not in ("onnxruntime", "ort"):
        return False
    return any(name == "capi" or (name[0] == "_" and name[-1] != "_") for name in components)


def is_private_use(node):
    if isinstance(node, ast.Import):
        return any(is_private_name(alias.name) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return any(is_private_name(f"{node.module}.{alias.name}") for alias in node.names)
    if not isinstance(node, ast.Attribute):
        return False
    if isinstance(node.value, ast.Name) and is_private_name(f"{node.value.id}.{node.attr}"):
        return True
    return node.attr in PRIVATE_ATTRIBUTES


def has_private_use(source):
    return any(map(is_private_use, ast.walk(ast.parse(source))))


@pytest.mark.parametrize(
    "source",
    [
        "session._sess.run",
        "ort._ld_preload",
        "import onnxruntime.capi.version_info",
        "from onnxruntime import capi",
    ],
)
def test_scan_detects_private_use(source):
    assert has_private_use(source)


def test_only_one_module_uses_private_apis():
    paths = (REPOSITORY_ROOT / "graphlab").rglob("*.py")
    using_paths = [path for path in paths if has_private_use(path.read_bytes())]
    assert [path.resolve() for path in using_paths] == [Path(private_api.__file__).resolve()]
