"""A transformers `Cache` as an input or an output of a live module."""

import copy

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import expect_graphlab_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
PROMPT = torch.tensor([[1, 2, 3, 4, 5]])


def create_decoder_and_inputs(kind):
    torch.manual_seed(0)
    if kind == "sliding":
        config = transformers.MistralConfig(sliding_window=3, **SIZES)
    else:
        config = transformers.LlamaConfig(**SIZES)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    cache = transformers.StaticCache(config, max_cache_len=8) if kind == "static" else None
    with torch.no_grad():
        cache = module(PROMPT, cache=cache).cache
    return module, {"input_ids": PROMPT[:, :1], "cache": cache}


@pytest.mark.parametrize(
    "kind",
    [
        "dynamic",
        pytest.param("sliding", marks=pytest.mark.extended),
        pytest.param("static", marks=pytest.mark.extended),
    ],
)
def test_cache_goes_in_and_out_unchanged(kind):
    module, inputs = create_decoder_and_inputs(kind)
    original_keys = inputs["cache"].layers[0].keys.clone()
    model = gl.load(module, inputs)
    outputs = gl.run(model, inputs)
    assert gl.diff(model, module, inputs, vary_inputs=False).status == "match"

    assert inputs["cache"].get_seq_length() == 5
    assert torch.equal(inputs["cache"].layers[0].keys, original_keys)
    assert list(model.inputs)[:3] == [
        "input_ids",
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]
    with torch.no_grad():
        expected = module(**copy.deepcopy(inputs))
    np.testing.assert_allclose(outputs["logits"], expected.logits, atol=1e-6)
    np.testing.assert_allclose(outputs["present.0.key"], expected.cache.layers[0].keys, atol=1e-6)


@pytest.mark.extended
def test_trace_rejects_a_cache_at_another_position():
    module, inputs = create_decoder_and_inputs("sliding")
    model = gl.load(module, inputs)
    with torch.no_grad():
        module(**inputs)
    with expect_graphlab_error("cumulative_length.* was fixed at 5"):
        gl.run(model, inputs)


@pytest.mark.extended
def test_export_takes_the_cache_object():
    module, inputs = create_decoder_and_inputs("dynamic")
    onnx_model = gl.convert(module, "onnx", inputs=inputs).model
    assert gl.diff(onnx_model, module, inputs).status == "match"
    other_module = copy.deepcopy(module)
    other_module.model.layers[0].self_attn.v_proj.weight.data *= 1.1
    assert gl.diff(onnx_model, other_module, inputs).status == "mismatch"
    assert gl.diff(other_module, module, inputs).status == "mismatch"
