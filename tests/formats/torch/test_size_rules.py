"""Size expressions, and the rules that are derived from them for a model's inputs."""

import onnx_ir as ir
import pytest
import torch

import graphlab as gl
from graphlab.formats.torch import expressions, schema
from graphlab.formats.torch.interface import Interface, SymbolSource
from graphlab.formats.torch.size_rules import add_size_rules
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import assert_trees_close, export_archive
from tests.support.torch_models import FunctionModule


def build_interface(shape, bounds=None, guards=()):
    value = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))
    interface = Interface({"x": value})
    add_size_rules(interface, [value], bounds or {}, guards)
    return interface


def get_conditions(interface):
    return [rule.condition for rule in interface.rules]


@pytest.mark.parametrize(
    ("sympy_text", "expected"),
    [
        ("Mul(Integer(2), Symbol('s0', positive=True))", "2*s0"),
        ("Add(Symbol('s0'), Symbol('s1'), Integer(-1))", "s0 + s1 - 1"),
        ("Max(Integer(1), FloorDiv(Symbol('s0'), Integer(2)))", "max(1, s0 // 2)"),
        ("Add()", "?"),
        ("Unknown(Symbol('s0'))", "?"),
    ],
)
def test_sympy_expressions_are_translated(sympy_text, expected):
    assert expressions.from_sympy(sympy_text) == expected


def test_a_bare_symbol_is_preferred_as_the_source():
    interface = build_interface(["2*s0 + 1", "s0"])
    assert interface.sources == {"s0": SymbolSource("x", axis=1)}
    assert get_conditions(interface) == ["size == 2*s0 + 1"]


def test_only_a_linear_expression_defines_a_symbol():
    interface = build_interface(["2*s0 + 1", "s1 // 2"])
    assert interface.sources == {"s0": SymbolSource("x", axis=0, factor=2, offset=1)}
    assert interface.size_hints == {"s0": 2}


def test_the_default_minimum_gives_no_rule():
    bounds = {"s0": schema.Range(2, None), "s1": schema.Range(3, 9)}
    assert get_conditions(build_interface(["s0", "s1"], bounds)) == ["s1 >= 3", "s1 <= 9"]


def test_an_unsupported_guard_is_skipped():
    guards = ["L['x'].size()[0] % 3 == 0", "L['x'].stride()[0] == 1", "L['y'].size()[0] > 1"]
    assert get_conditions(build_interface(["s0"], guards=guards)) == ["s0 % 3 == 0"]


def test_a_guard_from_export_is_enforced(tmp_path):
    module = FunctionModule(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    dynamic_shapes = (({0: torch.export.Dim.AUTO},),)
    path = export_archive(tmp_path, module, (torch.ones(6),), dynamic_shapes=dynamic_shapes)
    assert_trees_close(gl.run(path, torch.ones(9)), torch.full([9], 2.0))
    with expect_graphlab_error("dimension 0"):
        gl.run(path, torch.ones(7))
