"""The op, the cause and the kind that `gl.diff` reports for one fault."""

import re

import numpy as np
import pytest

import graphlab as gl
from graphlab.root_causes.symptoms import describe_difference
from tests.comparison.faulty_models import CNN, CONV_NAME, IMAGE, inject_fault
from tests.support.builders import make_random_array, parse_model

RELU_NAME = "/block.1/first/Relu"
PADDED_POOL = "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>"


def swap_first_channels(array):
    return array[[1, 0, *range(2, len(array))]]


def offset_channel_5(weight):
    weight = weight.copy()
    weight[5] += 1
    return weight


@pytest.mark.parametrize(
    ("edit", "cause_pattern", "cause_kind"),
    [
        (
            {"transform_weight": lambda weight: weight * 1.01},
            "weight 'block.1.first.weight' is scaled by 1.01",
            "logic",
        ),
        ({"transform_weight": lambda weight: weight.swapaxes(0, 1)}, "is transposed", "layout"),
        ({"transform_weight": swap_first_channels}, "channels 0, 1 swapped", "layout"),
        ({"transform_weight": offset_channel_5}, "1 of 24 channels along axis 0: 5", "logic"),
        (
            {"pads": [0, 0, 2, 2]},
            r"pads is \[0, 0, 2, 2\], where the reference has \[1, 1, 1, 1\]",
            "logic",
        ),
        ({"pads": [0, 0, 0, 0]}, "pads", "logic"),
        (
            {"op_name": "/block.1/first/BatchNormalization", "epsilon": 1e-4},
            "epsilon is 0.0001, where the reference has 1e-05",
            "logic",
        ),
        (
            {"op_name": RELU_NAME, "op_type": "Tanh"},
            "another function: Tanh, where the reference computes ReLU",
            "logic",
        ),
        (
            {"op_name": RELU_NAME, "op_type": "Identity"},
            "another function.*identity.*ReLU",
            "logic",
        ),
        ({"op_name": "/block.1/Add", "op_type": "Sub"}, "another function", "logic"),
    ],
)
def test_one_edit_gives_one_fault_with_its_op_and_cause(edit, cause_pattern, cause_kind):
    diff = gl.diff(inject_fault(**edit), CNN, IMAGE)
    (fault,) = diff.faults
    assert not diff.ok
    assert fault.ops == [edit.get("op_name", CONV_NAME)]
    assert re.search(cause_pattern, fault.cause), fault.cause
    assert fault.kind == cause_kind
    with pytest.raises(AssertionError, match="1 fault"):
        diff.assert_ok()


@pytest.mark.parametrize(
    ("model_body", "reference_body", "cause_pattern"),
    [
        (
            'p = Pad<mode = "edge">(x, pads)  y = AveragePool<kernel_shape = [3, 3]>(p)',
            f"y = {PADDED_POOL}(x)",
            "mode is edge, and constant gives",
        ),
        ("p = Pad(x, shift)  y = Neg(p)", "y = Neg(x)", "the model applies Pad"),
        ("t = Transpose<perm = [0, 1, 3, 2]>(x)  y = Neg(t)", "y = Neg(x)", "transposed"),
        ("y = Sqrt(x)", "a = Abs(x)  y = Sqrt(a)", "the reference applies Abs.*NaN in"),
        ("y = ArgMax<axis = 1>(x)", "y = ArgMin<axis = 1>(x)", "ArgMax"),
        ("y = Flatten(x)", "y = Identity(x)", "shape"),
        ("y = Sin(x)", "a = Cos(x)  b = Exp(a)  y = Mul(a, b)", "^unknown$"),
    ],
)
def test_cause_is_inferred_from_the_result(model_body, reference_body, cause_pattern):
    def build_model(body):
        return parse_model(
            f"(float[1, 3, 9, 9] x) => (y) {{ {body} }}",
            pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
            shift=np.array([0, 0, 0, 1, 0, 0, 0, -1]),
        )

    (fault,) = gl.diff(build_model(model_body), build_model(reference_body)).faults
    assert re.search(cause_pattern, fault.cause), fault.cause


def test_float16_overflow_is_a_fault_and_rounding_is_not():
    def build_rms_norm(dtype_name):
        body = "s = Mul(x, x)  m = ReduceMean(s)  r = Sqrt(m)  y = Div(x, r)"
        return parse_model(f"({dtype_name}[4, 64] x) => (y) {{ {body} }}")

    model = build_rms_norm("float16")
    reference = build_rms_norm("float")
    assert gl.diff(model, reference).ok
    (fault,) = gl.diff(model, reference, 200 * make_random_array(4, 64)).faults
    assert fault.ops == ["s_op"]
    assert "float16 overflow" in fault.cause
    assert fault.kind == "precision"


def test_kind_does_not_depend_on_the_cause_text():
    (fault,) = gl.diff(inject_fault(transform_weight=swap_first_channels), CNN, IMAGE).faults
    fault.cause = "low precision"
    assert fault.kind == "layout"
    assert type(fault.kind) is str


@pytest.mark.parametrize(
    ("transform", "message", "cause_kind"),
    [
        (np.zeros_like, "is all zeros", "logic"),
        (lambda array: array[..., ::-1, ::-1], "is flipped along both spatial axes", "layout"),
        (lambda array: array[..., ::-1, :], "is flipped along axis 2", "layout"),
        (lambda array: np.roll(array, -1, axis=3), "is shifted by -1 along axis 3", "layout"),
        (lambda array: array + 0.5, "is offset by 0.5", "logic"),
        (lambda array: array + array[:1, :, :1, :1], "is offset by [1.1", "logic"),
        (lambda array: 2 * array + 1, "is scaled by 2 and offset by 1", "logic"),
    ],
)
def test_error_pattern_has_a_message_and_a_kind(transform, message, cause_kind):
    expected = make_random_array(2, 4, 6, 7)
    predicate, kind = describe_difference(transform(expected), expected)
    assert predicate.startswith(message)
    assert kind == cause_kind
