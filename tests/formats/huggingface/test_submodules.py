"""Each part of a split export finds its submodule. The models are tiny, with seeded weights."""

import json

import pytest

import graphlab as gl
from tests.formats.huggingface.test_directories import TEXT, TOKEN_IDS, WORDS, save_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.extended

CUSTOM_CODE = """
import torch, transformers

class AcmeConfig(transformers.PreTrainedConfig):
    model_type = "acme"

class AcmeModel(transformers.PreTrainedModel):
    config_class = AcmeConfig

    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.post_init()

    def forward(self, input_ids):
        return {"scaled": input_ids * self.scale}
"""


class Part(torch.nn.Module):
    """Exports `function(module, **inputs)`."""

    def __init__(self, module, function):
        super().__init__()
        self.module = module
        self.function = function

    def forward(self, **inputs):
        return self.function(self.module, **inputs)


def export_part(path, module, function, inputs, output_names):
    part = Part(module, function).eval()
    options = {"input_names": list(inputs), "output_names": output_names, "verbose": False}
    kwargs = {name.replace(".", "_"): tensor for name, tensor in inputs.items()}
    torch.onnx.export(part, (), path, kwargs=kwargs, optimize=False, **options)


def run_encoder(module, **inputs):
    return module.encoder(**inputs).last_hidden_state


def run_decoder(module, input_ids, encoder_attention_mask, encoder_hidden_states):
    outputs = module(
        attention_mask=encoder_attention_mask,
        decoder_input_ids=input_ids,
        encoder_outputs=(encoder_hidden_states,),
    )
    ((key, value, _, encoder_key, encoder_value, _),) = outputs.cache
    return outputs.logits, key, value, encoder_key, encoder_value


def run_decoder_with_past(module, input_ids, encoder_attention_mask, **cache_tensors):
    outputs = module(
        attention_mask=encoder_attention_mask,
        decoder_input_ids=input_ids,
        encoder_outputs=(torch.zeros(*encoder_attention_mask.shape, module.config.d_model),),
        cache=transformers.EncoderDecoderCache([tuple(cache_tensors.values())]),
    )
    layer = outputs.cache.self_attention_cache.layers[0]
    return outputs.logits, layer.keys, layer.values


def export_t5(module, directory):
    """In the layout of Optimum."""
    keys = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    output_names = ["logits", *(f"present.{key}" for key in keys)]
    token_ids = torch.tensor(TOKEN_IDS)
    encoder_inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    inputs = {
        "input_ids": torch.tensor([[0]]),
        "encoder_attention_mask": torch.ones_like(token_ids),
    }
    with torch.no_grad():
        first_inputs = inputs | {"encoder_hidden_states": run_encoder(module, **encoder_inputs)}
        _, *cache_tensors = run_decoder(module, **first_inputs)
    cache_names = [f"past_key_values.{key}" for key in keys]
    later_inputs = inputs | dict(zip(cache_names, cache_tensors, strict=True))
    for name, function, part_inputs, names in (
        ("encoder", run_encoder, encoder_inputs, ["last_hidden_state"]),
        ("decoder", run_decoder, first_inputs, output_names),
        ("decoder_with_past", run_decoder_with_past, later_inputs, output_names[:3]),
    ):
        export_part(directory / f"{name}_model.onnx", module, function, part_inputs, names)
    module.config.save_pretrained(directory)
    save_tokenizer(directory)


def test_t5_export_is_compared_part_by_part(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    module = transformers.T5ForConditionalGeneration(config).eval()
    module.set_attn_implementation("eager")  # PyTorch's exporter fails on T5's fused attention
    export_t5(module, tmp_path)
    diff = gl.diff(tmp_path, module, TEXT)
    assert diff.status == "match", diff
    assert "decoder_with_past_model.onnx: logits" in diff.output_metrics.index
    module.decoder.block[0].layer[1].EncDecAttention.o.weight.data *= 1.05
    diff = gl.diff(tmp_path, module, TEXT, vary_inputs=False)
    assert "encoder_model.onnx: match" in repr(diff)
    assert "decoder_with_past_model.onnx: mismatch" in repr(diff)


def test_text_model_finds_its_tower_and_projection(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.CLIPConfig(
        text_config={"vocab_size": len(WORDS), "eos_token_id": 3, **sizes},
        vision_config={"image_size": 8, "patch_size": 4, **sizes},
    )
    module = transformers.CLIPModel(config).eval()

    def embed_text(module, input_ids):
        return module.text_projection(module.text_model(input_ids).pooler_output)

    inputs = {"input_ids": torch.tensor(TOKEN_IDS)}
    export_part(tmp_path / "text_model.onnx", module, embed_text, inputs, ["text_embeds"])
    save_tokenizer(tmp_path)
    diff = gl.diff(tmp_path, module, TEXT, vary_inputs=False)
    assert diff.status == "match", diff
    assert "text_model and text_projection" in repr(diff)


def test_trusted_repository_runs_its_code(tmp_path, monkeypatch):
    safetensors = pytest.importorskip("safetensors.torch")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    monkeypatch.syspath_prepend(tmp_path / "cache")
    (tmp_path / "custom.py").write_text(CUSTOM_CODE)
    safetensors.save_file({"scale": torch.tensor([2.0])}, tmp_path / "model.safetensors")
    auto_map = {"AutoConfig": "custom.AcmeConfig", "AutoModel": "custom.AcmeModel"}
    config = {"model_type": "acme", "architectures": ["AcmeModel"], "auto_map": auto_map}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = gl.load(tmp_path, torch.tensor([[1, 2]]), trusted=True)
    assert gl.run(model)["scaled"].tolist() == [[2, 4]]
