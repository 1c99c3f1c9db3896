"""Published models, against their libraries' own preprocessing and against real exports."""

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.io import wavfile

import graphlab as gl
from graphlab.model.repository import resolve_source
from tests.support.builders import expect_graphlab_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

SENTENCE = "A cat sits on the mat."
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_EXPORT = "Xenova/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
WHISPER_EXPORT = "Xenova/whisper-tiny"


def get_hub_name_or_skip(repository, suffix=""):
    """Skip the test unless a file of `repository` can be downloaded."""
    try:
        resolve_source(f"hf://{repository}/config.json")
    except gl.GraphlabError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return f"hf://{repository}{suffix}"


def get_snapshot_directory(repository):
    return resolve_source(f"hf://{repository}/config.json").source.parent


@pytest.fixture
def image():
    grid = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    return Image.fromarray(grid).resize((420, 300))


@pytest.fixture
def waveform():
    seconds = np.arange(24000) / 16000
    return (0.3 * np.sin(2 * np.pi * (200 + 300 * seconds) * seconds)).astype(np.float32)


@pytest.fixture
def wav_path(tmp_path, waveform):
    wavfile.write(tmp_path / "speech.wav", 16000, waveform)
    return tmp_path / "speech.wav"


def assert_logits_equal(outputs, module, **inputs):
    with torch.no_grad():
        np.testing.assert_allclose(outputs["logits"], module(**inputs).logits, atol=2e-3)


def test_minilm_export_matches_from_a_sentence():
    export = get_hub_name_or_skip(MINILM_EXPORT, "/onnx/model.onnx")
    diff = gl.diff(export, get_hub_name_or_skip(MINILM), SENTENCE)
    assert diff.status == "match", diff
    assert "base model" in repr(diff)


def test_sentence_transformer_gives_its_embedding():
    library = pytest.importorskip("sentence_transformers")
    outputs = gl.run(get_hub_name_or_skip(MINILM, "@main"), [SENTENCE, "No."])
    encoder = library.SentenceTransformer(str(get_snapshot_directory(MINILM)), device="cpu")
    expected = encoder.encode([SENTENCE, "No."])
    np.testing.assert_allclose(outputs["sentence_embedding"], expected, atol=1e-5)


def test_whisper_export_matches_from_a_wav_file(wav_path):
    export = get_hub_name_or_skip(WHISPER_EXPORT)
    diff = gl.diff(export, get_hub_name_or_skip(WHISPER), wav_path, vary_inputs=False)
    assert diff.status == "match", diff
    assert "encoder_model.onnx is compared with the encoder" in repr(diff)
    assert "decoder_model_merged.onnx is compared with the decoder" in repr(diff)


def test_fault_in_the_cache_branch_of_a_merged_decoder_is_found(wav_path, tmp_path):
    export = get_hub_name_or_skip(WHISPER_EXPORT, "/onnx/decoder_model_merged.onnx")
    proto = onnx.load_from_string(resolve_source(export).source.read_bytes())
    (if_node,) = [node for node in proto.graph.node if node.op_type == "If"]
    (branch,) = [item.g for item in if_node.attribute if item.name == "then_branch"]
    softmax = next(node for node in branch.node if node.op_type == "Softmax")
    softmax.op_type = "LogSoftmax"
    onnx.save(proto, tmp_path / "decoder.onnx")
    diff = gl.diff(tmp_path / "decoder.onnx", get_hub_name_or_skip(WHISPER), wav_path)
    assert diff.status == "mismatch", diff
    # The other branch has an op of the same name, so this one gets a suffix.
    assert diff.faults[0].ops == [f"{softmax.name}_1"], diff


def test_timm_model_uses_its_transform(image):
    timm = pytest.importorskip("timm")
    repository = "timm/resnet18.a1_in1k"
    (output,) = gl.run(get_hub_name_or_skip(repository), image).values()
    directory = get_snapshot_directory(repository)
    module = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    np.testing.assert_allclose(output, module(transform(image)[None]).detach(), atol=1e-4)


def test_vit_uses_its_image_processor(image):
    repository = "google/vit-base-patch16-224"
    outputs = gl.run(get_hub_name_or_skip(repository), image)
    directory = get_snapshot_directory(repository)
    inputs = transformers.AutoImageProcessor.from_pretrained(directory)(image, return_tensors="pt")
    module = transformers.AutoModelForImageClassification.from_pretrained(directory)
    assert_logits_equal(outputs, module, **inputs)


def test_wav2vec2_uses_its_feature_extractor(wav_path, waveform):
    repository = "facebook/wav2vec2-base-960h"
    outputs = gl.run(get_hub_name_or_skip(repository), wav_path)
    directory = get_snapshot_directory(repository)
    processor = transformers.AutoProcessor.from_pretrained(directory)
    inputs = processor(audio=waveform, sampling_rate=16000, return_tensors="pt")
    assert_logits_equal(outputs, transformers.AutoModelForCTC.from_pretrained(directory), **inputs)


def test_t5_starts_its_decoder():
    repository = "google-t5/t5-small"
    outputs = gl.run(get_hub_name_or_skip(repository), SENTENCE)
    directory = get_snapshot_directory(repository)
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(SENTENCE, return_tensors="pt")
    module = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    assert_logits_equal(outputs, module, decoder_input_ids=torch.tensor([[0]]), **inputs)


def test_unknown_file_and_revision_are_reported():
    name = get_hub_name_or_skip(MINILM_EXPORT)
    with expect_graphlab_error("Did you mean 'onnx/model.onnx'"):
        gl.load(f"{name}/onnx/modle.onnx")
    with expect_graphlab_error("@v0"):
        gl.load(f"{name}@v0")
