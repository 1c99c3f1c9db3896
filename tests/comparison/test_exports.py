"""gl.diff on a seeded subset of the benchmark of broken and correct exports."""

import dataclasses
import random

import pytest
import torch
from exports.cache import get_exported_files
from exports.case import CaseDefinition, select_definitions
from exports.evaluation import INPUT_MODES, run_diff
from exports.exporters import Tracer
from exports.oracle import LabelError, confirm_label
from exports.runtimes import InvalidProbeError

SEED = 0
CASES_PER_LABEL = 8
MIN_CLASSES_PER_LABEL = 40


def sample_definitions(label):
    """Sample among the cases of the tracer, which exports far faster than dynamo and pnnx."""
    candidates = [
        definition
        for definition in select_definitions([label])
        if isinstance(definition.build_case().exporter, Tracer)
    ]
    return random.Random(SEED).sample(candidates, CASES_PER_LABEL)


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize("input_mode", INPUT_MODES)
@pytest.mark.parametrize(
    "definition",
    sample_definitions("broken") + sample_definitions("correct"),
    ids=lambda definition: definition.name,
)
def test_diff_agrees_with_the_oracle(definition, input_mode, cache_directory):
    files = get_exported_files(definition, cache_directory)
    confirm_label(definition, files)
    result = run_diff(definition, files, input_mode)
    assert not result.is_wrong, result.message
    assert result.status != "error", result.message


@pytest.mark.parametrize("label", ["broken", "correct"])
def test_each_label_has_enough_classes(label):
    assert len(select_definitions([label])) >= MIN_CLASSES_PER_LABEL


@pytest.mark.parametrize("name", ["traced_sign_branch", "nan_on_both_sides"])
def test_oracle_rejects_an_inverted_label(name, cache_directory):
    (definition,) = select_definitions([name])
    inverted = dataclasses.replace(definition, is_broken=not definition.is_broken)
    with pytest.raises(LabelError, match=name):
        confirm_label(inverted, get_exported_files(definition, cache_directory))


def test_oracle_rejects_a_probe_outside_the_declared_interface(cache_directory):
    (definition,) = select_definitions(["static_export_of_flexible_module"])

    def build_case_with_other_length():
        return dataclasses.replace(definition.build_case(), probes=[(torch.zeros(2, 7, 16),)])

    mislabeled = CaseDefinition(build_case_with_other_length, is_broken=True)
    with pytest.raises(InvalidProbeError, match="declares"):
        confirm_label(mislabeled, get_exported_files(definition, cache_directory))
