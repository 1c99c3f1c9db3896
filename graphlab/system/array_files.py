"""Write NumPy archives."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def write_arrays(path: Path, arrays: Mapping[str, Any], comment: bytes = b"") -> None:
    """Write an .npz file. `np.savez` would take a tensor named 'file' for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, data in arrays.items():
            array = np.asarray(data)
            if array.dtype.kind == "O":
                array = array.astype(str)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member_file:
                np.lib.format.write_array(member_file, array, allow_pickle=False)
