"""Checks for Windows and macOS that run on any system.

`make lint` also type-checks the package for Windows.
"""

import shutil
import subprocess
import sys

import pytest

import graphlab as gl
from graphlab.formats.c import compiler
from tests.support.builders import expect_graphlab_error, parse_model

UNIX_ONLY_MODULES = [
    "curses",
    "fcntl",
    "grp",
    "posix",
    "pty",
    "pwd",
    "readline",
    "resource",
    "termios",
    "tty",
]

# Libraries guard such imports with platform checks, so only graphlab's imports are recorded.
RECORD_IMPORTS = """
import builtins

imported_names = set()
original_import = builtins.__import__

def record_import(name, globals=None, *arguments, **options):
    if (globals or {}).get("__name__", "").startswith("graphlab"):
        imported_names.add(name.partition(".")[0])
    return original_import(name, globals, *arguments, **options)

builtins.__import__ = record_import
"""
OPEN_DRAW_AND_DIFF = """
import importlib, onnx, pkgutil
import graphlab as gl

onnx.save(gl.samples.cnn(), "model.onnx")
model = gl.load("model.onnx", gl.samples.image())
assert "graphlab-explorer" in gl.explore(model).to_html()
assert gl.diff(gl.samples.cnn(True), model).faults
# Code that this script does not reach must not fail on import either.
for module in pkgutil.walk_packages(gl.__path__, "graphlab."):
    importlib.import_module(module.name)
print(*imported_names)
"""

needs_compiler = pytest.mark.skipif(
    compiler.find_unavailable_reason() is not None, reason="no C compiler is installed"
)


def verify_conversion_to_c(op_type):
    return gl.convert(
        parse_model(f"(float[1, 8] x) => (float[1, 8] y) {{ y = {op_type}(x) }}"), "c"
    ).verified


def test_opening_drawing_and_diffing_import_no_unix_only_module(tmp_path):
    # EncodingWarning marks a file opened in the locale's encoding, which is not UTF-8 on Windows.
    command = [
        sys.executable,
        "-X",
        "warn_default_encoding",
        "-c",
        RECORD_IMPORTS + OPEN_DRAW_AND_DIFF,
    ]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    imported_names = set(completed.stdout.split())
    assert "onnx_ir" in imported_names
    assert imported_names.isdisjoint(UNIX_ONLY_MODULES)
    encoding_warnings = [
        line for line in completed.stderr.splitlines() if "EncodingWarning" in line
    ]
    assert [line for line in encoding_warnings if line.startswith(gl.__path__[0])] == []


@needs_compiler
@pytest.mark.skipif(sys.platform == "win32", reason="the wrapper is a shell script")
@pytest.mark.parametrize("setting", ["my tools/cc", "'my tools/cc' -std=gnu11"])
def test_cc_may_be_a_relative_path_with_spaces(setting, tmp_path, monkeypatch):
    wrapper = tmp_path / "my tools/cc"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec "{compiler.find_compiler_command()[0]}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", setting)
    assert compiler.find_compiler_command()[0] == str(wrapper)
    assert verify_conversion_to_c("Relu")


def test_cc_with_an_unclosed_quote_is_reported(monkeypatch):
    monkeypatch.setenv("CC", "'gcc")
    with expect_graphlab_error("CC=.* is not a valid command"):
        compiler.find_compiler_command()


@needs_compiler
def test_compiling_works_after_the_system_deletes_the_build_directory():
    library = compiler.get_or_build_library("int get_answer(void) { return 42; }")
    shutil.rmtree(library.parent)
    assert verify_conversion_to_c("Tanh")
