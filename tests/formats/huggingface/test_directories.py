"""Local directories in the layouts of transformers, Optimum and onnxruntime-genai."""

import json

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab import cli
from tests.support.builders import expect_graphlab_error, parse_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat"]
TEXT = "The cat sat"
TOKEN_IDS = [[2, 5, 6, 7, 3]]


def save_graph(path, op_type="Identity"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = f"(int64[N,T] input_ids) => (int64[N,T] y) {{ y = {op_type}(input_ids) }}"
    onnx.save(parse_model(text), path)


def save_tokenizer(directory):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)


@pytest.fixture(scope="module")
def classifier_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.BertForSequenceClassification(config).bfloat16().save_pretrained(directory)
    save_tokenizer(directory)
    return directory


def test_checkpoint_runs_on_text_in_float32(classifier_directory):
    module = transformers.BertForSequenceClassification.from_pretrained(
        classifier_directory, dtype=torch.float32
    )
    model = gl.load(classifier_directory)
    assert "built-in example" in repr(model)
    assert "stored in bfloat16" in repr(model)
    model = gl.load(model, TEXT)  # of another length than the example
    assert model.input_tokens == [["[CLS]", "the", "cat", "sat", "[SEP]"]]
    expected = module(torch.tensor(TOKEN_IDS)).logits.detach()
    np.testing.assert_allclose(gl.run(model)["logits"], expected, atol=1e-6)


@pytest.mark.extended
def test_export_without_a_head_finds_the_base_model(classifier_directory, tmp_path):
    module = transformers.BertForSequenceClassification.from_pretrained(
        classifier_directory, dtype=torch.float32
    )
    gl.convert(module.bert, "onnx", inputs=TEXT, verify=False).model.save(tmp_path / "base.onnx")
    diff = gl.diff(tmp_path / "base.onnx", classifier_directory, TEXT)
    assert diff.status == "match"
    assert "base model (BertModel" in repr(diff)
    assert "BertTokenizer" in repr(diff)
    # A module that the user passes keeps its head, which the export lacks.
    assert gl.diff(tmp_path / "base.onnx", module, TEXT, vary_inputs=False).status == "mismatch"


@pytest.mark.parametrize("graph_name", ["model.onnx", "onnx/model.onnx"])
def test_export_directory_states_its_choice(tmp_path, graph_name):
    save_tokenizer(tmp_path)
    save_graph(tmp_path / graph_name)
    save_graph(tmp_path / graph_name.replace(".onnx", "_quantized.onnx"), "Neg")
    model = gl.load(tmp_path, TEXT)
    assert gl.run(model)["y"].tolist() == TOKEN_IDS
    assert f"{graph_name!r} was chosen" in repr(model)


def test_genai_config_names_the_graph_and_the_head_size(tmp_path):
    save_tokenizer(tmp_path)
    save_graph(tmp_path / "other.onnx")
    model = parse_model(
        "(int64[N,T] input_ids, float[N,3,P,kv_cache_dim] cache) => (int64[N,T] y)"
        " { y = Identity(input_ids) }"
    )
    model.graph.input[1].name = "past_key_values.0.key"
    onnx.save(model, tmp_path / "decoder.onnx")
    config = {"model": {"decoder": {"filename": "decoder.onnx", "head_size": 64}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert gl.load(tmp_path, TEXT).example_inputs["past_key_values.0.key"].shape == (1, 3, 0, 64)


def test_every_part_of_a_split_export_is_compared(tmp_path, capsys):
    for name, decoder_op_type in (("good", "Identity"), ("bad", "Neg")):
        save_tokenizer(tmp_path / name)
        save_graph(tmp_path / name / "encoder_model.onnx")
        save_graph(tmp_path / name / "decoder_model.onnx", decoder_op_type)
    diff = gl.diff(tmp_path / "bad", tmp_path / "good", TEXT)
    assert diff.status == "mismatch"
    statuses = diff.output_metrics.status.to_dict()
    assert statuses == {"encoder_model.onnx: y": "match", "decoder_model.onnx: y": "mismatch"}
    assert cli.main(["diff", str(tmp_path / "good"), str(tmp_path / "good"), "--inputs", TEXT]) == 0
    assert "decoder_model.onnx: match" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="'encoder_model.onnx' was chosen"):
        gl.load(tmp_path / "good")
    with expect_graphlab_error("arrays or dims= fit only one"):
        gl.diff(tmp_path / "bad", tmp_path / "good", np.array(TOKEN_IDS))


def test_repository_code_runs_only_if_trusted(tmp_path):
    marker_path = tmp_path / "marker"
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w').close()\n")
    (tmp_path / "model.safetensors").write_bytes(b"")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "acme", "auto_map": auto_map}))
    with expect_graphlab_error("without running code from its repository.*trusted=True"):
        gl.load(tmp_path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ('{"model_type": "bert"}', b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ('{"model_type": "bert"}', b"\x01\x02", "Cannot load"),
        ('{"model_type": ', b"", "Cannot read .*config.json"),
        ('{"attn_implementation": "acme/kernel"}', b"", "code from another repository"),
    ],
)
def test_bad_checkpoint_is_reported(tmp_path, config, weights, message):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").write_bytes(weights)
    with expect_graphlab_error(message):
        gl.load(tmp_path)


@pytest.mark.parametrize("name", ["hf://", "hf://gpt2", "hf://org/name@", "hf://datasets/org/name"])
def test_malformed_hub_name_is_reported(name):
    with expect_graphlab_error("Write hf://org/name"):
        gl.load(name)
