"""The classes of fault of the benchmark, each against its PyTorch module."""

import pytest

pytest.importorskip("torch")

import root_causes
from root_causes.harness import judge_fault_class

QUICK_CLASSES = ("LSTM gate order", "overflow")
UNFIXABLE_CLASSES = ("missing padding mask",)
"""The exporter drops the input that the fix would need."""


def create_parameter(fault_class):
    marks = () if fault_class.name in QUICK_CLASSES else pytest.mark.extended
    return pytest.param(fault_class, marks=marks, id=fault_class.name)


@pytest.mark.parametrize(
    "fault_class",
    [
        create_parameter(fault_class)
        for group in root_causes.GROUPS
        if group not in ("held_out", "second_held_out")
        for fault_class in root_causes.list_fault_classes(group)
    ],
)
def test_cause_is_true_and_the_file_is_fixed(fault_class):
    outcome = judge_fault_class(fault_class)
    assert outcome.verdict == "true", outcome.causes
    assert outcome.fixed == ("no" if fault_class.name in UNFIXABLE_CLASSES else "yes")
