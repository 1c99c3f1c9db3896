"""Passes by name, built in and from extensions."""

import subprocess
import sys

import pytest

import graphlab as gl
from graphlab.passes import PASSES
from graphlab.rewriting.catalog import PASS_EXTENSIONS
from tests.support.builders import expect_graphlab_error


@gl.rule("Relu", changes_results=True)
def remove_relu(node, context):
    return node.inputs[0]


PASS_LIST = [remove_relu, *PASSES["remove_identity"]]
PASS_MAPPING = {"linearize": remove_relu, "simplify": remove_relu, "quantize": remove_relu}


@pytest.fixture
def install_extension(monkeypatch):
    def install_extension(name, attribute):
        monkeypatch.setitem(PASS_EXTENSIONS._installed_references, name, f"{__name__}:{attribute}")

    return install_extension


def test_presets_are_listed_before_single_rules():
    assert list(PASSES)[:8] == [
        "simplify",
        "fix_shapes",
        "float16",
        "quantize",
        "strip_quantization",
        "unroll_loop",
        "onnxruntime",
        "store_constants",
    ]
    assert len(PASSES) == len(list(PASSES))


def test_unknown_name_gets_a_suggestion(cnn):
    with expect_graphlab_error("Did you mean 'fold_constants'"):
        gl.rewrite(cnn, "fold_constant")


def test_extension_is_a_pass_a_list_or_a_mapping(install_extension, cnn):
    install_extension("single", "remove_relu")
    install_extension("several", "PASS_LIST")
    install_extension("package", "PASS_MAPPING")
    assert PASSES["single"] == PASSES["linearize"] == [remove_relu]
    assert PASSES["several"] == PASS_LIST
    assert "package" not in PASSES
    assert "Relu" not in set(gl.rewrite(cnn, "linearize", verify=False).model.ops["op"])


def test_extension_cannot_replace_a_built_in_pass(install_extension):
    install_extension("package", "PASS_MAPPING")
    assert remove_relu not in PASSES["simplify"] + PASSES["quantize"]


def test_broken_extension_fails_only_by_its_own_name(install_extension, cnn):
    install_extension("broken", "missing_attribute")
    with pytest.warns(RuntimeWarning, match="'broken'"):
        assert "simplify" in list(PASSES)
    with expect_graphlab_error("'broken' .* cannot be imported"):
        gl.rewrite(cnn, "broken")


def test_simplify_scans_no_entry_points():
    script = """if True:
        from graphlab.model import extensions
        from graphlab.rewriting.catalog import PASSES
        PASSES["simplify"]
        assert extensions._scan_entry_points.cache_info().misses == 0"""
    subprocess.run([sys.executable, "-c", script], check=True)
