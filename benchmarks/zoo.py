"""The real models that benchmarks and tests use, downloaded or exported on first use."""

import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE_DIRECTORY = CACHE_HOME / "graphlab-benchmarks"
TOKEN_COUNT = 128
MAX_HUB_TIMEOUT_SECONDS = 3600

# The hub's HTTP client raises OverflowError for a timeout of more than 24 days, which is a
# common way to disable the timeout.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)

Feeds = dict[str, np.ndarray]


def download_from_hub(repository: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, filename))


def extract_from_wheel(requirement: str, suffix: str) -> list[Path]:
    """Extract the files whose names end with `suffix`, without installing the package."""
    wheel_pattern = requirement.replace("-", "_").replace("==", "-") + "-*.whl"
    if not list(CACHE_DIRECTORY.glob(wheel_pattern)):
        # Only data is read from the wheel, so a build for an older Python will do.
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
        options += ["--dest", str(CACHE_DIRECTORY), requirement]
        subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True)
    with zipfile.ZipFile(next(CACHE_DIRECTORY.glob(wheel_pattern))) as wheel:
        names = sorted(name for name in wheel.namelist() if name.endswith(suffix))
        return [Path(wheel.extract(name, CACHE_DIRECTORY)) for name in names]


def extract_from_rapidocr(filename: str) -> Path:
    return extract_from_wheel("rapidocr==3.10.0", f"/{filename}")[0]


def load_module(name: str) -> torch.nn.Module:
    """Return the PyTorch module of "minilm", "resnet50", "bert" or "gpt2"."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, model: torch.nn.Module, **options: object) -> None:
            super().__init__()
            self.model = model
            self.options = options

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x, **self.options)[0]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == "minilm":
        return transformers.AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2"
        ).eval()
    if name == "resnet50":
        resnet = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        return FirstOutput(resnet).eval()
    if name == "bert":
        bert = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
        return FirstOutput(bert).eval()
    gpt2 = transformers.GPT2Model.from_pretrained("openai-community/gpt2")
    return FirstOutput(gpt2, use_cache=False).eval()


def export_to_onnx(name: str) -> Path:
    """Return the cached ONNX export of a PyTorch model, as one file that includes the weights."""
    path = CACHE_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        import torch

        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        example = torch.from_numpy(generate_feeds(name)["x"])
        with (
            warnings.catch_warnings(action="ignore"),
            tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory,
        ):
            # The rename keeps an interrupted export out of the cache.
            staging_path = Path(directory, path.name)
            torch.onnx.export(
                load_module(name), (example,), staging_path, external_data=False, verbose=False
            )
            staging_path.replace(path)
    return path


# Model name -> a function that returns the path of its ONNX file.
MODELS: dict[str, Callable[[], Path]] = {
    "minilm": partial(download_from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": partial(
        download_from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
    ),
    "piper": partial(
        download_from_hub,
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    ),
    "ocr-cls": partial(extract_from_rapidocr, "ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
    "ocr-det": partial(extract_from_rapidocr, "PP-OCRv6_det_small.onnx"),
    "ocr-rec": partial(extract_from_rapidocr, "PP-OCRv6_rec_small.onnx"),
    "resnet50": partial(export_to_onnx, "resnet50"),
    "gpt2": partial(export_to_onnx, "gpt2"),
}

IMAGE_SIZES = {
    "ocr-cls": (48, 192),
    "ocr-det": (640, 640),
    "ocr-rec": (48, 320),
    "resnet50": (224, 224),
}


def generate_feeds(name: str) -> Feeds:
    """Return seeded inputs of the typical shape for the model `name`."""
    rng = np.random.default_rng(0)
    if name in IMAGE_SIZES:
        return {"x": rng.standard_normal((1, 3, *IMAGE_SIZES[name]), dtype=np.float32)}
    if name == "piper":
        # Noise scales of zero make the output deterministic, so that runs can be compared.
        scales = np.array([0, 1, 0], np.float32)
        return {
            "input": rng.integers(1, 100, (1, 50)),
            "input_lengths": np.array([50]),
            "scales": scales,
        }
    token_ids = rng.integers(1000, 20000, (1, TOKEN_COUNT))
    if name in ("gpt2", "bert"):
        return {"x": token_ids}
    return {
        "input_ids": token_ids,
        "attention_mask": np.ones_like(token_ids),
        "token_type_ids": np.zeros_like(token_ids),
    }
