"""Build the module of a transformers, timm or sentence-transformers directory."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from graphlab.errors import GraphlabError, format_names, import_optional_dependency
from graphlab.formats.huggingface import layouts
from graphlab.formats.huggingface.libraries import TRUST_REMEDY, guard_library_call
from graphlab.formats.huggingface.preprocessor import ShippedPreprocessor
from graphlab.formats.huggingface.submodules import SentenceEncoder, is_sentence_transformer
from graphlab.formats.torch import private_api
from graphlab.formats.torch.module_state import mark_weights_constant
from graphlab.model.reading import reject_placeholder_file
from graphlab.model.repository import ResolvedSource

_REMEDY = "Check that its files are complete, and that the library is recent enough for it."
_MAX_LISTED_WEIGHTS = 3


def load_module(directory: Path, name: str, trusted: bool) -> ResolvedSource:
    """The module in `directory`, on the CPU in float32 and eval mode. `name` is for messages."""
    for weight_name in layouts.find_weight_files(layouts.list_file_names(directory)):
        reject_placeholder_file(directory / weight_name)
    config = layouts.read_config(directory / layouts.CONFIG_NAME)
    if not trusted:
        _reject_remote_kernels(config, name)
    notes = []
    stored_dtype = config.get("dtype") or config.get("torch_dtype")
    if stored_dtype in ("float16", "bfloat16"):
        notes.append(f"{name} is stored in {stored_dtype}, and runs in float32.")
    if _is_sentence_transformer_directory(directory):
        module = _load_sentence_transformer(directory, name, trusted)
    elif "architecture" in config and "model_type" not in config:
        module = _load_timm_module(directory, name)
    else:
        module = _load_transformers_module(directory, config, name, trusted, notes)
    module.eval()
    if not trusted:  # a repository's own code may update its weights
        mark_weights_constant(module)
    resolved = resolve_live_module(module, str(directory.absolute()), trusted)
    return resolved._replace(notes=tuple(notes), is_pretrained=True)


def resolve_live_module(
    module: torch.nn.Module, location: str | None = None, trusted: bool = False
) -> ResolvedSource:
    """`module` with its preprocessor, if it is or holds a module of one of the libraries."""
    if is_sentence_transformer(module):
        preprocessor = ShippedPreprocessor(location, trusted, module=module)
        return ResolvedSource(SentenceEncoder(module), preprocessor)
    for submodule in private_api.get_eager_module(module).modules():
        if hasattr(submodule, "pretrained_cfg") or is_sentence_transformer(submodule):
            return ResolvedSource(module, ShippedPreprocessor(location, trusted, module=submodule))
        if hasattr(submodule, "name_or_path") and hasattr(submodule, "config"):
            location = location or str(submodule.name_or_path) or None
            return ResolvedSource(module, ShippedPreprocessor(location, trusted, module=submodule))
    return ResolvedSource(module)


def _reject_remote_kernels(config: Mapping[str, Any], name: str) -> None:
    """transformers downloads and imports an implementation that is named like a repository."""
    for key, value in _iterate_settings(config):
        if "implementation" in key and "/" in str(value):
            raise GraphlabError(
                f"{name} sets {key}={value!r}, which is code from another repository. "
                f"{TRUST_REMEDY}"
            )


def _iterate_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _iterate_settings(value)


def _is_sentence_transformer_directory(directory: Path) -> bool:
    """A cross-encoder has the same files, but its transformers module is the whole model."""
    config = layouts.read_config(directory / "config_sentence_transformers.json")
    is_encoder = config.get("model_type", "SentenceTransformer") == "SentenceTransformer"
    return is_encoder and (directory / layouts.MODULES_NAME).is_file()


def _load_sentence_transformer(directory: Path, name: str, trusted: bool) -> torch.nn.Module:
    library = import_optional_dependency("sentence_transformers", extra="hub")
    with guard_library_call(f"load {name}", _REMEDY):
        return library.SentenceTransformer(
            str(directory),
            device="cpu",
            trust_remote_code=trusted,
            model_kwargs={"dtype": torch.float32},
        )


def _load_timm_module(directory: Path, name: str) -> torch.nn.Module:
    timm = import_optional_dependency("timm", extra="hub")
    with guard_library_call(f"load {name}", _REMEDY):
        return timm.create_model(f"local-dir:{directory}", pretrained=True)


def _load_transformers_module(
    directory: Path, config: Mapping[str, Any], name: str, trusted: bool, notes: list[str]
) -> torch.nn.Module:
    """Appends to `notes` if the checkpoint lacks weights."""
    import_optional_dependency("transformers", extra="hub")
    # Weights that the checkpoint lacks are random, and must be the same in each call.
    with guard_library_call(f"load {name}", _REMEDY), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        module, report = _find_module_class(config, trusted).from_pretrained(
            directory, dtype=torch.float32, trust_remote_code=trusted, output_loading_info=True
        )
    if missing_names := sorted(report["missing_keys"]):
        names = format_names(missing_names, _MAX_LISTED_WEIGHTS)
        notes.append(f"{name} has no weights for {names}, which are therefore not trained.")
    return module


def _find_module_class(config: Mapping[str, Any], trusted: bool) -> Any:
    """The class that saved the checkpoint, and so has its head."""
    import transformers

    architecture = str(next(iter(config.get("architectures") or []), ""))
    if trusted:
        for auto_name, reference in config.get("auto_map", {}).items():
            if auto_name.startswith("AutoModel") and str(reference).endswith(f".{architecture}"):
                return getattr(transformers, auto_name)
    module_class = getattr(transformers, architecture, None)
    if isinstance(module_class, type) and issubclass(module_class, transformers.PreTrainedModel):
        return module_class
    # Older checkpoints name classes that have been renamed, such as T5WithLMHeadModel.
    if architecture.endswith(("LMHeadModel", "ForConditionalGeneration")):
        if config.get("is_encoder_decoder"):
            return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModel
