"""Write generated C, and the header with which a port dumps its tensors."""

import os
from importlib.resources import files
from pathlib import Path

from graphlab.formats.c.sidecar_files import find_companions
from graphlab.formats.c.source import SIDE_FILE_SUFFIX, SourceGenerator, make_identifier
from graphlab.model import Model
from graphlab.system.atomic_files import write_atomically, write_file_set
from graphlab.system.paths import expand_path

MAX_EMBEDDED_WEIGHTS = 1_000_000
"""Beyond this many weights, a compiler takes too long to parse them as text."""


def write_source_files(model: Model, path: Path, side_file: bool | None) -> None:
    """Write NAME.c and NAME.h, and with `side_file` NAME.c.weights. None decides by the size."""
    generator = SourceGenerator(model.graph, make_identifier(path.stem), model.name)
    if side_file is None:
        side_file = generator.weight_count > MAX_EMBEDDED_WEIGHTS
    with write_file_set(path, find_companions) as temporary_path:
        with temporary_path.open("wb") as source_file:
            source_file.writelines(map(str.encode, generator.generate_source(side_file)))
        temporary_path.with_suffix(".h").write_bytes(generator.generate_header().encode())
        if side_file and generator.weight_count:
            with temporary_path.with_name(path.name + SIDE_FILE_SUFFIX).open("wb") as weights_file:
                weights_file.writelines(generator.serialize_weights())


def save_dump_header(folder: str | os.PathLike[str] = ".") -> Path:
    """Write graphlab_dump.h, with which a port in C or C++ dumps its tensors for `gl.diff`.

    Args:
        folder: The directory to write it in.

    Returns:
        The path of the header.

    Raises:
        GraphlabError: The directory is not writable.
    """
    path = expand_path(folder) / "graphlab_dump.h"
    with write_atomically(path) as file:
        file.write(files(__package__).joinpath(path.name).read_bytes())
    return path
