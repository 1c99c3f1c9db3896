"""Published decoders, downloaded on first use."""

import importlib.util
import os

import decoders
import pytest

import graphlab as gl
from tests.support.builders import download_or_skip

HAS_MODELS = "GRAPHLAB_DECODER_PREFIX" in os.environ
pytestmark = [
    pytest.mark.extended,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        not HAS_MODELS and importlib.util.find_spec("onnxruntime_genai") is None,
        reason="onnxruntime-genai, which builds the models, is not installed",
    ),
]


@pytest.fixture(scope="module", params=decoders.PRECISIONS)
def model_directory(request, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("decoders")
    return download_or_skip(lambda: decoders.build_model(request.param, output_directory))


def test_the_first_other_token_is_that_of_plain_greedy_loops(model_directory):
    result = decoders.run_diff(str(model_directory))
    expected_status = "match" if model_directory.name.endswith("fp32") else "lossy"
    assert (result["status"], result["faults"]) == (expected_status, [])
    plain_result = decoders.run_plain_loops(str(model_directory))
    assert result["first other token"] == plain_result["first other token"]


@pytest.mark.parametrize(("fault_name", "step"), [("miswired cache", 1), ("rotary_interleaved", 0)])
def test_a_fault_is_localized(model_directory, fault_name, step):
    reference = f"hf://{decoders.MODEL_NAME}"
    with decoders.inject_fault(model_directory, decoders.FAULTS[fault_name]) as directory:
        diff = gl.diff(directory, reference, decoders.PROMPT, decode_steps=2)
    faults = [(fault.ops, fault.decode_step) for fault in diff.faults]
    assert faults == [([decoders.FAULTY_OP], step)]
