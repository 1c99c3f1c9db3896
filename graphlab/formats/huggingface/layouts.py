"""Choose the model among a directory's files, as transformers, Optimum and genai write them.

The functions take file names, so that a hub repository's files are chosen before any download.
"""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from graphlab.errors import GraphlabError

CONFIG_NAME = "config.json"
GENAI_CONFIG_NAME = "genai_config.json"
MODULES_NAME = "modules.json"
ONNX_DIRECTORY = "onnx"

_SINGLE_GRAPH_NAME = "model.onnx"
_PART_NAMES = (
    "encoder_model.onnx",
    "decoder_model.onnx",
    "decoder_with_past_model.onnx",
    "decoder_model_merged.onnx",
    "text_model.onnx",
    "vision_model.onnx",
)
"""The files of a split export. Those with a further suffix, such as _quantized, are variants."""
_WEIGHT_PATTERNS = ("model.safetensors", "model-*.safetensors", "pytorch_model*.bin")
"""In order of preference. The last are pickles, which the libraries load with weights_only."""


def read_config(path: Path) -> dict[str, Any]:
    """The JSON object at `path`, or an empty dict if there is no such file."""
    config = read_json(path)
    return config if isinstance(config, dict) else {}


def read_json(path: Path) -> Any:
    if not path.is_file():
        return None
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise GraphlabError(f"Cannot read {path}: {error}. Download or export it again.") from None


def list_file_names(directory: Path) -> list[str]:
    """The files in `directory` and in its `onnx` subdirectory, relative to it."""
    paths = [*directory.glob("*"), *directory.glob(f"{ONNX_DIRECTORY}/*")]
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def find_weight_files(file_names: Collection[str], subdirectory: str = "") -> list[str]:
    """The files of the preferred checkpoint in `subdirectory`."""
    for pattern in _WEIGHT_PATTERNS:
        names = [
            name
            for name in file_names
            if PurePosixPath(name).parent == PurePosixPath(subdirectory)
            and PurePosixPath(name).match(pattern)
        ]
        if names:
            return names
    return []


def has_module(file_names: Collection[str]) -> bool:
    """Whether the files are a transformers, timm or sentence-transformers checkpoint."""
    has_config = CONFIG_NAME in file_names or MODULES_NAME in file_names
    return has_config and bool(find_weight_files(file_names))


def find_graph_files(directory: Path, file_names: Collection[str]) -> list[str]:
    """The export's graph, or the parts of a split export. Empty if the layout is unknown."""
    if genai_names := _find_genai_graphs(directory, file_names):
        return genai_names
    for prefix in ("", f"{ONNX_DIRECTORY}/"):
        has_config = find_config_directory(directory / prefix) is not None
        if has_config and prefix + _SINGLE_GRAPH_NAME in file_names:
            return [prefix + _SINGLE_GRAPH_NAME]
        if part_names := [prefix + name for name in _PART_NAMES if prefix + name in file_names]:
            return part_names
    return []


def find_config_directory(directory: Path) -> Path | None:
    """The directory with the tokenizer and the configuration of a graph file in `directory`."""
    marker_names = (
        CONFIG_NAME,
        GENAI_CONFIG_NAME,
        "tokenizer.json",
        "tokenizer_config.json",
        "preprocessor_config.json",
        "processor_config.json",
    )
    directory = directory.absolute()
    candidates = [directory, directory.parent] if directory.name == ONNX_DIRECTORY else [directory]
    for candidate in candidates:
        if any((candidate / name).is_file() for name in marker_names):
            return candidate
    return None


def _find_genai_graphs(directory: Path, file_names: Collection[str]) -> list[str]:
    """Each section of the configuration's "model", such as "decoder", names a graph file."""
    sections = read_config(directory / GENAI_CONFIG_NAME).get("model")
    if not isinstance(sections, dict):
        return []
    names = []
    for section in sections.values():
        name = section.get("filename") if isinstance(section, dict) else None
        if isinstance(name, str) and name in file_names:
            names.append(name)
    return list(dict.fromkeys(names))
