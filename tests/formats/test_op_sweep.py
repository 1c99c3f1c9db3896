"""Seeded variants of each op, converted and run in the plain runtime, against ONNX Runtime."""

import random

import pytest
from op_sweep import LOWERING_TARGETS, Outcome, Sweep, list_variant_keys
from op_variants import GENERATORS

from graphlab.formats.c.compiler import find_unavailable_reason

# The compiler makes a variant in C several times as slow.
SAMPLE_SIZES = {"ncnn": 120, "c": 20}
MIN_CONVERTED_SHARE = 0.95


def assert_variants_convert(target, keys):
    if target == "c" and (reason := find_unavailable_reason()):
        pytest.skip(reason)
    with Sweep(target) as sweep:
        results = list(sweep.run_variants(keys))
    assert [result for result in results if result.outcome is Outcome.WRONG] == []
    rejected = [result for result in results if result.outcome is Outcome.REJECTED]
    assert len(rejected) <= (1 - MIN_CONVERTED_SHARE) * len(results), rejected


@pytest.mark.parametrize("target", SAMPLE_SIZES)
def test_sample_of_variants_converts_correctly(target):
    keys = random.Random(0).sample(list_variant_keys(target), SAMPLE_SIZES[target])
    assert_variants_convert(target, keys)


@pytest.mark.extended
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("target", SAMPLE_SIZES)
def test_all_variants_convert_correctly(target):
    assert LOWERING_TARGETS[target].op_types <= GENERATORS.keys()
    assert_variants_convert(target, list_variant_keys(target))
