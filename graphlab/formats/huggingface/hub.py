"""Download the files that `hf://org/name[@revision][/path]` needs, into huggingface_hub's cache."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType

from graphlab.errors import (
    GraphlabError,
    format_name_suggestion,
    format_names,
    import_optional_dependency,
)
from graphlab.formats.huggingface import layouts
from graphlab.formats.onnx.external_data import list_data_locations
from graphlab.model.repository import HUB_PREFIX
from graphlab.system.paths import expand_path

_METADATA_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".spm", ".tiktoken", ".codes")
"""Configurations, vocabularies and chat templates."""
_COMPANION_SUFFIXES = (".bin", ".param", ".pdiparams", ".json", ".pdmodel")
"""The other files of an ncnn, pnnx or Paddle model, which have the same stem."""
_MAX_TIMEOUT_SECONDS = 24 * 24 * 3600
"""The hub's HTTP client raises OverflowError for a longer timeout, which users set for none."""
_SYNTAX = "Write hf://org/name, hf://org/name@revision or hf://org/name/path/model.onnx."


def download_source(name: str, trusted: bool) -> tuple[Path, bool]:
    """The local path for the hub name `name`, and whether it is the directory of a module."""
    _import_hub()
    with _report_hub_errors(name):
        snapshot = _Snapshot(name)
        if snapshot.path in snapshot.file_names:
            return snapshot.download_graph(snapshot.path), False
        return snapshot.download_directory(trusted)


def download_optional_file(repository_id: str, file_name: str) -> Path | None:
    """A file of the repository that a live module came from, or None if there is no such file."""
    hub = _import_hub()
    from huggingface_hub import errors

    with _report_hub_errors(f"{HUB_PREFIX}{repository_id}"):
        try:
            return Path(hub.hf_hub_download(repository_id, file_name))
        except errors.EntryNotFoundError, errors.HFValidationError:
            return None


def _import_hub() -> ModuleType:
    hub = import_optional_dependency("huggingface_hub", extra="hub")
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return hub


class _Snapshot:
    """One commit of a repository. Only the files that it lists are ever requested."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.utils import parse_hf_uri

        uri = parse_hf_uri(name.rstrip("/"))
        if uri.type != "model":
            raise GraphlabError(f"{name} is a {uri.type}, and not a model repository. {_SYNTAX}")
        self._name = name
        self._repository_id = uri.id
        self.path = uri.path_in_repo
        self._revision = HfApi().resolve_revision(uri.id, revision=uri.revision)
        self.file_names = self._list_files()

    def download_graph(self, file_name: str) -> Path:
        """Download a model file with its weights, its tokenizer and its configuration."""
        path = self._download_file(file_name)
        file = PurePosixPath(file_name)
        if file.suffix.lower() == ".onnx":
            companions = [file.parent / location for location in list_data_locations(path)]
        else:
            companions = [file.with_suffix(suffix) for suffix in _COMPANION_SUFFIXES]
        self._download_files(map(str, companions))
        self._download_metadata(file.parent)
        return path

    def download_directory(self, trusted: bool) -> tuple[Path, bool]:
        directory = PurePosixPath(self.path)
        relative_names = [
            str(PurePosixPath(name).relative_to(directory))
            for name in self.file_names
            if PurePosixPath(name).is_relative_to(directory)
        ]
        if not relative_names:
            suggestion = format_name_suggestion(self.path, self.file_names)
            raise GraphlabError(f"{self._repository_id} has no file {self.path!r}. {suggestion}")
        self._download_metadata(directory)
        local_directory = self._get_local_root() / directory
        if layouts.has_module(relative_names):
            self._download_module(directory, relative_names, trusted)
            return local_directory, True
        if graph_names := layouts.find_graph_files(local_directory, relative_names):
            for name in graph_names:
                self.download_graph(str(directory / name))
            return local_directory, False
        graph_names = [name for name in relative_names if name.endswith(".onnx")]
        if len(graph_names) != 1:
            raise GraphlabError(
                f"{self._name} holds no transformers, timm or sentence-transformers model, and no "
                "single export. Add the path of a model file to the name. "
                f"It holds {format_names(graph_names or relative_names)}."
            )
        return self.download_graph(str(directory / graph_names[0])), False

    def _download_module(
        self, directory: PurePosixPath, relative_names: list[str], trusted: bool
    ) -> None:
        subdirectories = [""]
        # sentence-transformers keeps each of its modules in a subdirectory.
        modules = layouts.read_json(self._get_local_root() / directory / layouts.MODULES_NAME)
        if isinstance(modules, list):
            subdirectories += [str(item.get("path")) for item in modules if isinstance(item, dict)]
        for subdirectory in dict.fromkeys(subdirectories):
            self._download_metadata(directory / subdirectory)
            weight_names = layouts.find_weight_files(relative_names, subdirectory)
            self._download_files(str(directory / name) for name in weight_names)
        if trusted:
            self._download_files(name for name in self.file_names if name.endswith(".py"))

    def _download_metadata(self, directory: PurePosixPath) -> None:
        directories = [directory]
        if directory.name == layouts.ONNX_DIRECTORY:
            directories.append(directory.parent)
        for file in map(PurePosixPath, self.file_names):
            if file.parent in directories and file.suffix in _METADATA_SUFFIXES:
                self._download_file(str(file))

    def _download_files(self, file_names: Iterable[str]) -> None:
        for file_name in file_names:
            if file_name in self.file_names:
                self._download_file(file_name)

    def _download_file(self, file_name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self._repository_id, file_name, revision=self._revision))

    def _get_local_root(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        cache_directory = expand_path(constants.HF_HUB_CACHE)
        directory_name = repo_folder_name(repo_id=self._repository_id, repo_type="model")
        return cache_directory / directory_name / "snapshots" / self._revision.resolved

    def _list_files(self) -> list[str]:
        """The repository's files, or the cached ones if the hub cannot be reached."""
        import httpx2
        from huggingface_hub import errors, list_repo_files

        try:
            return list_repo_files(self._repository_id, revision=self._revision)
        except errors.OfflineModeIsEnabled, httpx2.TransportError:
            root = self._get_local_root()
            if not root.is_dir():
                raise
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]


@contextlib.contextmanager
def _report_hub_errors(name: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.HfUriError as error:
        raise GraphlabError(f"{name} is not a hub name ({error}). {_SYNTAX}") from None
    except errors.GatedRepoError:
        raise GraphlabError(
            f"{name} is gated. Request access on its page, and log in with `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise GraphlabError(
            f"{name} does not exist or is private. Check the name, or log in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise GraphlabError(
            f"{name} has no such revision. After @, give a branch, a tag or a commit."
        ) from None
    except (OSError, httpx2.HTTPError, errors.RevisionResolutionError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise GraphlabError(
            f"Cannot download {name}: {cause}. Check the name, the connection and the disk space, "
            "or pass a local directory."
        ) from error
