"""Generated inputs, and the variants that expose what they hide."""

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab.comparison import comparison
from tests.support.builders import (
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

CONSTANTS = {
    "one": np.float32(1),
    "fill": np.float32(-1e4),
    "six": np.float32(6),
    "rate": np.array(8000),
    "rows": np.array([1]),
    "all": np.array([0, 1]),
    "last": np.array(1),
    "two": np.array(2),
    "limit": np.array(256),
    "first": np.arange(4)[None],
}
MASKED = "i = Sub(one, attention_mask)  k = Mul(i, fill)  b = Add(x, k)  y = Softmax({})"
BRANCH = """y = If(c) <then_branch = t () => (p) {{ p = {}(x) }},
    else_branch = e () => (q) {{ q = Tanh(x) }}>"""

# The inputs, the faulty body, the correct body, and the variation that distinguishes them.
HIDDEN_FAULTS = {
    "mask": (
        "float[1, 16] x, float[1, 16] attention_mask",
        MASKED.format("x"),
        MASKED.format("b"),
        "padding",
    ),
    "left padding": (
        "float[1, 16] x, float[1, 16] mask",
        "o = Max(mask, one)  p = CumSum(o, last)  s = Mul(x, p)  y = Mul(s, mask)",
        "p = CumSum(mask, last)  s = Mul(x, p)  y = Mul(s, mask)",
        "left padding",
    ),
    "batch": (
        "float[n, 16] x",
        "m = ReduceMean(x, all)  y = Sub(x, m)",
        "m = ReduceMean(x, rows)  y = Sub(x, m)",
        "n=3",
    ),
    "flag": ("float[4] x, bool c", BRANCH.format("Relu"), BRANCH.format("Neg"), "c=True"),
    "branch at a constant": (
        "float[4] x, int64 sr",
        f"c = Equal(sr, rate)  {BRANCH.format('Relu')}",
        f"c = Equal(sr, rate)  {BRANCH.format('Neg')}",
        "sr=8000",
    ),
    "scalar": (
        "float[1] temperature, float[8] x",
        "y = Mul(x, temperature)",
        "y = Div(x, temperature)",
        "temperature=",
    ),
    "two flags": (
        "float[4] x, bool a, bool b",
        "y = Identity(x)",
        "k = And(a, b)  n = Neg(x)  y = Where(k, n, x)",
        "all flags",
    ),
    "a constant of the reference": (
        "float[4] x, int64 sr",
        "y = Tanh(x)",
        f"c = Equal(sr, rate)  {BRANCH.format('Neg')}",
        "sr=8000",
    ),
    "branch on the length": (
        "float[1, length] x",
        f"s = Size(x)  c = Greater(s, limit)  {BRANCH.format('Relu')}",
        f"s = Size(x)  c = Greater(s, limit)  {BRANCH.format('Neg')}",
        "length=257",
    ),
    "positions": (
        "int64[1, 4] position_ids",
        "y = Identity(first)",
        "y = Identity(position_ids)",
        "positions",
    ),
    "data that is named like a mask": (
        "float[4] x, float[8] masked",
        "y = Clip(masked, , six)",
        "y = Identity(masked)",
        "large",
    ),
    "large values": ("float[64] x", "y = Relu(x)", "r = Relu(x)  y = Min(r, six)", "large"),
    "negative integers": ("int64[8] x", "y = Mod<fmod = 1>(x, two)", "y = Mod(x, two)", "negative"),
}


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_variant_exposes_a_fault_and_the_fault_carries_its_inputs(name):
    inputs, faulty_body, correct_body, variation = HIDDEN_FAULTS[name]
    model = parse_model(f"({inputs}) => (y) {{ {faulty_body} }}", **CONSTANTS)
    reference = parse_model(f"({inputs}) => (y) {{ {correct_body} }}", **CONSTANTS)
    first = gl.diff(model, reference, vary_inputs=False)
    assert first.status == "match"
    assert len(first.test_cases) == 1
    result = gl.diff(model, reference)
    fault = result.faults[0]
    assert result.status == "mismatch"
    assert variation in fault.test_case
    assert not np.allclose(
        run_onnxruntime(model, fault.inputs)["y"], run_onnxruntime(reference, fault.inputs)["y"]
    )
    assert gl.diff(reference, reference).status == "match"


def test_user_inputs_are_also_varied():
    text = "(float[8] x, int64[4] i, float[4] u) => (y) {{ y = ScatterElements{}(x, i, v) }}"
    inputs = {"x": np.zeros(8, np.float32), "i": np.array([0, 2, 4, 6]), "u": make_random_array(4)}
    model = parse_model(text.format("").replace("y = ", "g = Gather(x, i)  v = Add(g, u)  y = "))
    reference = parse_model(text.format('<reduction = "add">').replace(", v)", ", u)"))
    cases = gl.diff(model, reference, inputs).test_cases.set_index("variation")["status"]
    assert cases["given inputs"] == "match"
    assert cases["duplicate indices"] == "mismatch"


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("r = Reshape(x, frozen)  y = Softmax(r)", "r_op"),
        ("r = Reshape(x, frozen)  m = MatMul(r, identity)  y = Softmax(m)", "r_op"),
    ],
)
def test_a_frozen_dimension_is_a_fault_of_the_op_that_holds_the_constant(body, op):
    text = "(float[batch, 2, 4] x) => (y) {{ {} }}"
    model = parse_model(text.format(body), frozen=[1, -1], identity=np.eye(8, dtype=np.float32))
    reference = parse_model(text.format("f = Flatten(x)  y = Softmax(f)"))
    for inputs in (None, make_random_array(5, 2, 4)):
        fault = gl.diff(model, reference, inputs).faults[0]
        assert fault.ops == [op]
        assert "'batch' is dynamic" in fault.cause
        assert "'frozen' fixes it at 1" in fault.cause


def test_a_variant_that_the_reference_rejects_is_skipped_with_the_reason():
    model = parse_model("(float[batch, 4] x) => (y) { y = Neg(x) }")
    reference = parse_model("(float[1, 4] x) => (y) { y = Neg(x) }")
    result = gl.diff(model, reference)
    row = result.test_cases.set_index("variation").loc["batch=3"]
    assert result.status == "match"
    assert row["status"] == "skipped"
    assert "must have shape [1, 4]" in row["reason"]


def test_the_python_arguments_of_two_modules_are_varied():
    class Scaling(torch.nn.Module):
        def __init__(self, power):
            super().__init__()
            self.power = power

        def forward(self, x, factor):
            return x * factor**self.power

    result = gl.diff(Scaling(2), Scaling(1), (make_random_array(4), 1.0))
    assert result.status == "mismatch"
    assert result.faults[0].test_case == "argument [1]=2.0"
    result = gl.diff(
        Scaling(2), Scaling(1), samples=[(make_random_array(4), 1.0), (make_random_array(4), 3.0)]
    )
    assert result.faults[0].sample == 1


def test_dimensions_that_must_be_equal_are_varied_together():
    model = parse_model("(float[1, a] x, float[1, b] z) => (y) { y = Concat<axis = 0>(x, z) }")
    cases = gl.diff(model, model).test_cases.set_index("variation")["status"]
    assert cases["a=27, b=27"] == "match"


def test_a_variant_that_times_out_is_skipped(monkeypatch):
    class Doubling(torch.nn.Module):
        def forward(self, x):
            total = x.abs().sum()
            while total < 1000:
                total = total * 2
            return x * total

    monkeypatch.setattr(comparison, "MIN_TIMEOUT_SECONDS", 0.5)
    result = gl.diff(Doubling(), Doubling(), make_random_array(8))
    row = result.test_cases.set_index("variation").loc["all-zero inputs"]
    assert row["status"] == "skipped"
    assert "did not finish" in row["reason"]


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        (
            '(float[batch, length] x) => (y) { y = Pad<mode = "reflect">(x, pads) }',
            {"pads": [0, 0, 0, 64]},
        ),
        ("(float[batch, length] x) => (y) { y = Reshape(x, shape) }", {"shape": [1, -1, 7]}),
        (
            "(float[1, 2, 9, 9] x, float[8, 4] rois, int64[8] i) => (y) "
            "{ y = RoiAlign(x, rois, i) }",
            {},
        ),
        ("(float[2, 3] x, int64[5, 1] i) => (y) { y = GatherND(x, i) }", {}),
    ],
)
def test_generated_inputs_respect_the_graphs_constraints(text, weights):
    model = parse_model(text, **weights)
    assert gl.run(model)["y"].size
    assert gl.diff(model, model).status == "match"


def test_failed_input_generation_explains_how_to_pass_inputs():
    model = parse_model(
        "(float[1, length] x) => (y) { y = Add(x, table) }", table=make_random_array(1, 5003)
    )
    with expect_graphlab_error(r"were generated .*inputs=\{'x': array\}.*dims=\{'length': 16\}"):
        gl.run(model)
