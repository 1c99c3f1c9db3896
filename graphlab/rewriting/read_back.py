"""Save a model, and load the saved file again as its users will."""

import dataclasses
import filecmp
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from graphlab.comparison.feeds import adapt_feeds
from graphlab.execution.loading import attach_example_inputs
from graphlab.model import Model
from graphlab.system.atomic_files import report_write_errors


def save_and_read_back[T](
    model: Model, path: Path, options: Mapping[str, object], check_model: Callable[[Model], T]
) -> T:
    """Save `model`, and return the result of `check_model` for the saved file.

    A temporary copy is checked first, so that `path` is unchanged if `check_model` raises.
    """
    with report_write_errors(tempfile.gettempdir()):
        temporary_directory = tempfile.TemporaryDirectory(
            prefix="graphlab-", ignore_cleanup_errors=True
        )
    with temporary_directory as directory:
        temporary_path = Path(directory, path.name)
        model.save(temporary_path, **options)
        result = check_model(_load_with_example(model, temporary_path))
        model.save(path, **options)
        if _has_equal_files(temporary_path.parent, path.parent):
            return result
    return check_model(_load_with_example(model, path))


def _has_equal_files(expected_directory: Path, actual_directory: Path) -> bool:
    names = [file.name for file in expected_directory.iterdir()]
    equal_names, _, _ = filecmp.cmpfiles(expected_directory, actual_directory, names, shallow=False)
    return equal_names == names


def _load_with_example(model: Model, path: Path) -> Model:
    """Open the file `path` that was saved from `model`, with the example inputs of `model`."""
    saved_model = dataclasses.replace(model.format.load_saved_model(model, path), name=path.name)
    if model.example_inputs is None:
        return saved_model
    return attach_example_inputs(saved_model, adapt_feeds(model.example_inputs, saved_model))
