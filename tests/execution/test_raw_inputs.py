"""Text, images and WAV files as inputs of models that ship no tokenizer or processor."""

import wave

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.io import wavfile

import graphlab as gl
from graphlab import cli
from graphlab.execution.raw_inputs import Modality, detect_modality
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model

pytestmark = pytest.mark.filterwarnings("ignore:.*assumed:UserWarning")

COLOR = (255, 51, 0)
NORMALIZED_COLOR = [(1 - 0.485) / 0.229, (0.2 - 0.456) / 0.224, -0.406 / 0.225]


def make_identity_model(input_type):
    return parse_model(f"({input_type} x) => ({input_type} y) {{ y = Identity(x) }}")


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "red photo.png"
    Image.new("RGB", (60, 20), COLOR).save(path)
    return path


@pytest.mark.parametrize(
    ("input_type", "expected_shape", "channel_axis"),
    [
        ("float[1,3,8,12]", (1, 3, 8, 12), 1),
        ("float[N,8,12,3]", (1, 8, 12, 3), 3),
        ("float[3,8,12]", (3, 8, 12), 0),
        ("float[2,3,8,8]", (2, 3, 8, 8), 1),
        ("float[N,3,H,W]", (1, 3, 224, 224), 1),
        ("float[N,3,16,W]", (1, 3, 16, 48), 1),
        ("float16[1,3,8,8]", (1, 3, 8, 8), 1),
    ],
)
def test_image_fits_declared_input(image_path, input_type, expected_shape, channel_axis):
    output = gl.run(make_identity_model(input_type), str(image_path))["y"]
    assert output.shape == expected_shape
    pixels = np.moveaxis(output, channel_axis, -1).reshape(-1, 3)
    np.testing.assert_allclose(pixels, np.tile(NORMALIZED_COLOR, (len(pixels), 1)), rtol=1e-3)


def test_integer_and_grayscale_images_are_not_normalized(image_path):
    assert gl.run(make_identity_model("uint8[1,4,4,3]"), image_path)["y"][0, 0, 0].tolist() == [
        *COLOR
    ]
    sixteen_bit_image = Image.fromarray(np.full((4, 4), 13107, np.uint16))
    output = gl.run(make_identity_model("float[1,1,4,4]"), sixteen_bit_image)["y"]
    np.testing.assert_allclose(output, 0.2)


def test_default_is_stated(image_path):
    model = make_identity_model("float[1,3,8,8]")
    with pytest.warns(UserWarning, match="ImageNet") as records:
        loaded_model = gl.load(model, image_path)
    assert records[0].filename == __file__
    assert "8×8" in loaded_model.input_notes[0]
    assert loaded_model.input_notes[0] in repr(loaded_model)
    assert "ImageNet" in repr(gl.diff(model, model, image_path))
    assert gl.rewrite(model, inputs=image_path).model.input_notes == loaded_model.input_notes
    assert gl.load(loaded_model, make_random_array(1, 3, 8, 8)).input_notes == []


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # rotated by 180°
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    output = gl.run(make_identity_model("float[1,1,1,2]"), tmp_path / "a.png")["y"]
    assert output.ravel().tolist() == [1, 0]


def test_images_mix_with_arrays(image_path):
    model = parse_model(
        "(uint8[N,2,2,3] image, uint8[1] offset) => (uint8[N,2,2,3] y) { y = Max(image, offset) }"
    )
    offset = np.array([60], np.uint8)
    for inputs in ({"image": image_path, "offset": offset}, (str(image_path), offset)):
        assert gl.run(model, inputs)["y"][0, 0, 0].tolist() == [255, 60, 60]
    assert gl.run(model, {"image": [image_path] * 3, "offset": offset})["y"].shape == (3, 2, 2, 3)
    with pytest.warns(UserWarning, match="'offset' were generated"):
        gl.run(model, image_path)


@pytest.mark.parametrize(
    ("dtype", "peak", "offset"),
    [("int16", 2**15, 0), ("int32", 2**31, 0), ("uint8", 2**7, 2**7), ("float32", 1, 0)],
)
def test_wav_is_scaled_mixed_and_resampled(tmp_path, dtype, peak, offset):
    def compute_tone(sample_rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)

    channels = np.stack([1.5 * compute_tone(44100), 0.5 * compute_tone(44100)], axis=1)
    wavfile.write(tmp_path / "a.wav", 44100, (channels * peak + offset).astype(dtype))
    output = gl.run(make_identity_model("float[N,T]"), tmp_path / "a.wav")["y"]
    np.testing.assert_allclose(output[0, 50:-50], compute_tone(16000)[50:-50], atol=0.01)


def test_wav_gets_sample_rate_and_zero_state(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 3, 16000, 0, "NONE", ""))
        file.writeframes(b"\x00\x00\x40" * 100)
    model = parse_model(
        "(float[2,N,4] state, float[N,64] audio, int64 sr) => (float[N,64] y)"
        " { y = Identity(audio) }"
    )
    with pytest.warns(UserWarning, match="fixed at 64 samples, so 100 were truncated"):
        feeds = gl.load(model, tmp_path / "a.wav").example_inputs
    assert (feeds["audio"] == 0.5).all()
    assert feeds["sr"] == 16000
    np.testing.assert_array_equal(feeds["state"], np.zeros((2, 1, 4)))


def test_text_gets_masks_positions_and_an_empty_cache():
    model = parse_model(
        "(int32[N,T] ids, int64[N,S] mask, int64[N,T] position_ids, int64[N,T] segment_ids,"
        " float[N,2,P,4] cache) => (float[N,T,2] y) { y = Gather(table, ids) }",
        table=make_random_array(100, 2),
    )
    model.graph.input[-1].name = "past_key_values.0.key"
    loaded_model = gl.load(model, ["abd", "c"])
    feeds = loaded_model.example_inputs
    assert feeds["ids"].tolist() == [[97, 98, 0], [99, 0, 0]]
    assert feeds["mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert feeds["position_ids"][0].tolist() == [0, 1, 2]
    assert feeds["segment_ids"].tolist() == [[0] * 3] * 2
    assert feeds["past_key_values.0.key"].shape == (2, 2, 0, 4)
    assert loaded_model.input_tokens == [["a", "b", "d"], ["c", "", ""]]
    assert "modulo 100" in loaded_model.input_notes[0]


def test_string_input_takes_text_itself():
    model = make_identity_model("string[N]")
    assert gl.run(model, "a sentence")["y"].tolist() == ["a sentence"]
    assert gl.run(model, ["a", "b.png"])["y"].tolist() == ["a", "b.png"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Open the file photo.jpg", Modality.TEXT),
        ("x" * 5000, Modality.TEXT),
        ("a\0b.png", Modality.TEXT),
        ("README.md", Modality.TEXT),
        ("missing.jpg", Modality.IMAGE),
        ("data/my clip.WAV", Modality.AUDIO),
        ("inputs.npz", Modality.ARRAYS),
    ],
    ids=range(7),
)
def test_text_is_distinguished_from_paths(text, expected):
    assert detect_modality(text) is expected


@pytest.mark.parametrize(
    ("file_name", "contents", "message"),
    [
        ("a.jpg", None, "Cannot read the input .*a.jpg: No such file"),
        ("a.png", b"not an image", "Cannot decode the image a.png"),
        ("a.mp3", b"ID3" + bytes(40), "Cannot decode a.mp3 as a WAV file.*ffmpeg"),
        ("a.wav", b"RIFF\x04\0\0\0WAVE", "Cannot decode a.wav"),
        ("a.txt", b"\xff\xfe", "not UTF-8"),
        ("a.txt", b"", "text is empty"),
        ("a.txt", b"words", "has no input for text"),
    ],
)
def test_bad_input_is_reported(tmp_path, file_name, contents, message):
    if contents is not None:
        (tmp_path / file_name).write_bytes(contents)
    with expect_graphlab_error(message):
        gl.run(make_identity_model("float[1,3,8,8]"), tmp_path / file_name)


def test_truncated_wav_raises_no_other_error(tmp_path):
    wavfile.write(tmp_path / "full.wav", 16000, np.ones((20, 2), np.int16))
    contents = (tmp_path / "full.wav").read_bytes()
    model = gl.load(make_identity_model("float[N,T]"))
    for length in range(45):
        (tmp_path / "a.wav").write_bytes(contents[:length])
        with expect_graphlab_error(r"a\.wav"):
            gl.load(model, tmp_path / "a.wav")


def test_samples_and_command_line_take_images(tmp_path, image_path, capsys):
    model_path = tmp_path / "model.onnx"
    onnx.save(make_identity_model("float[1,3,8,8]"), model_path)
    assert (
        gl.diff(model_path, model_path, samples=[image_path, Image.new("L", (3, 3))]).samples == 2
    )
    assert cli.main(["diff", str(model_path), str(model_path), "--inputs", str(image_path)]) == 0
    assert "resized to 8×8" in capsys.readouterr().out
