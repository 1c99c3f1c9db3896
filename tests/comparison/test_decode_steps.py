"""`gl.diff` over decode steps."""

import json

import numpy as np
import onnx
import pytest
from scipy.special import rel_entr, softmax

import graphlab as gl
from graphlab import cli
from tests.support import control_flow_models as models
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model
from tests.support.control_flow_models import (
    build_model,
    generate_greedily,
    get_weights,
    make_prompt,
)

PROMPT = [[3, 1, 4]]
MISWIRING = ('"past_key_values.1.value", v1', '"past_key_values.0.value", v1')
CHUNKS = [{"chunk": make_random_array(1, 6, seed=seed)} for seed in range(4)]


def compare_decoders(model, reference=None, **options):
    reference = reference or build_model(models.DECODER)
    return gl.diff(model, reference, make_prompt(PROMPT), vary_inputs=False, **options)


def remove_cache(proto):
    """Turn the cache inputs of `proto` into empty constants, and drop its cache outputs."""
    for name, data in make_prompt(PROMPT).items():
        if name.startswith("past"):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    del proto.graph.input[3:]
    del proto.graph.output[1:]
    return proto


def test_equal_decoders_match_on_the_greedy_tokens():
    proto = build_model(models.DECODER)
    diff = compare_decoders(proto, decode_steps=5)
    tokens = [int(logits.argmax()) for logits in generate_greedily(proto, PROMPT, 5)]
    assert (diff.status, diff.first_token_mismatch_index) == ("match", None)
    assert diff.decode_step_metrics["token"].tolist() == tokens
    assert diff.decode_step_metrics["reference_token"].tolist() == tokens
    assert len(diff.test_cases) == 5


def test_a_decoder_without_inputs_starts_from_an_empty_cache():
    diff = gl.diff(build_model(models.DECODER), build_model(models.DECODER), decode_steps=3)
    assert (diff.status, len(diff.decode_step_metrics)) == ("match", 3)


def test_a_miswired_cache_shows_from_the_second_step():
    model = build_model(models.DECODER, *MISWIRING)
    assert compare_decoders(model).status == "match"
    diff = compare_decoders(model, decode_steps=4)
    assert [(fault.ops, fault.decode_step) for fault in diff.faults] == [
        (["present.1.value_op"], 1)
    ]
    assert diff.decode_step_metrics["status"].tolist() == ["match", *["mismatch"] * 3]
    assert "at decode step 1: it reads input 'past_key_values.0.value'" in repr(diff)
    assert "'past_key_values.1.value' gives the reference's values" in diff.faults[0].cause


def test_the_metrics_are_those_of_two_plain_greedy_loops():
    reference = build_model(models.DECODER)
    noise = make_random_array(6, 24, seed=7) / 3
    model = build_model(models.DECODER, head=get_weights(reference)["head"] + noise)
    diff = compare_decoders(model, reference, decode_steps=8)
    actual = np.concatenate(generate_greedily(model, PROMPT, 8))
    expected = np.concatenate(generate_greedily(reference, PROMPT, 8))
    index = np.flatnonzero(actual.argmax(-1) != expected.argmax(-1))[0]
    assert diff.first_token_mismatch_index == index
    divergences = rel_entr(softmax(expected, -1), softmax(actual, -1)).sum(-1)
    metrics = diff.decode_step_metrics
    assert metrics["kl_divergence"][: index + 1].tolist() == pytest.approx(
        divergences[: index + 1], abs=1e-4
    )
    assert metrics["reference_token"].tolist() == expected.argmax(-1).tolist()


@pytest.mark.parametrize(("edit", "status"), [((), "match"), (MISWIRING, "mismatch")])
def test_a_reference_without_a_cache_gets_the_whole_sequence(edit, status):
    reference = remove_cache(build_model(models.DECODER))
    diff = compare_decoders(build_model(models.DECODER, *edit), reference, decode_steps=3)
    assert diff.status == status
    assert len(diff.decode_step_metrics) == 3


def test_a_fault_in_a_stream_needs_the_state():
    model = build_model(models.STREAM, "Tanh", "Erf")
    reference = build_model(models.STREAM)
    diff = gl.diff(model, reference, CHUNKS, state_bindings={"carry": "memory"})
    assert [(fault.ops, fault.decode_step) for fault in diff.faults] == [(["bent_op"], 1)]
    assert diff.first_token_mismatch_index is None
    assert (diff.decode_step_metrics["rel_l2"] > 1e-5).tolist() == [False, True, True, True]


def test_a_wrong_flag_of_a_fused_op_is_named():
    inputs = "(float[1, 1, 3, 4] x) => (float[1, 1, 3, 4] y)"
    fused = inputs + "{ y = Attention<is_causal = 1, scale = 1.0>(x, x, x) }"
    decomposed = (
        inputs
        + """{ keys = Transpose<perm = [0, 1, 3, 2]>(x)
        scores = MatMul(x, keys)  weights = Softmax(scores)  y = MatMul(weights, x) }"""
    )
    diff = gl.diff(parse_model(fused, 23), parse_model(decomposed), make_random_array(1, 1, 3, 4))
    assert diff.faults[0].cause == "attribute is_causal is 1, and 0 gives the reference's values"


def test_steps_that_cannot_run_are_inconclusive():
    proto = build_model(models.DECODER, position_table=make_random_array(5, 6))
    diff = compare_decoders(proto, proto, decode_steps=6)
    assert diff.status == "inconclusive"
    assert "decoding stopped at step 3" in diff.reason


def test_dumps_cannot_decode():
    with expect_graphlab_error("needs a reference that runs"):
        compare_decoders(build_model(models.DECODER), {"logits": np.ones(3)}, decode_steps=2)


def test_the_command_line_takes_decode_steps(tmp_path, capsys):
    onnx.save(build_model(models.STREAM, "Tanh", "Erf"), tmp_path / "model.onnx")
    onnx.save(build_model(models.STREAM), tmp_path / "reference.onnx")
    np.savez(tmp_path / "inputs.npz", **CHUNKS[0])
    arguments = ["diff", str(tmp_path / "model.onnx"), str(tmp_path / "reference.onnx"), "--json"]
    arguments += ["--inputs", str(tmp_path / "inputs.npz"), "--decode-steps", "3"]
    assert cli.main([*arguments, "--state-binding", "carry=memory"]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert [row["status"] for row in summary["decode_steps"]] == ["match", "mismatch", "mismatch"]
    assert summary["faults"][0]["decode_step"] == 1


@pytest.mark.extended
def test_two_transformers_modules_pass_their_caches():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    module = transformers.LlamaForCausalLM(config).eval()
    input_ids = pytest.importorskip("torch").tensor(PROMPT)
    sequence = module.generate(input_ids, do_sample=False, min_new_tokens=4, max_new_tokens=4)
    diff = gl.diff(module, module, {"input_ids": input_ids}, decode_steps=4, vary_inputs=False)
    assert diff.status == "match", diff
    assert diff.decode_step_metrics["token"].tolist() == sequence[0, 3:].tolist()
