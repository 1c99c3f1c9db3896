"""Runs saved ncnn and C files without graphlab."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
from exports.case import Outputs
from exports.runtimes import NCNN_REDUCED_PRECISION_OPTIONS, ExecutionError


def run_ncnn(path: Path, inputs: dict[str, np.ndarray], output_names: list[str]) -> Outputs:
    """`inputs` have a batch axis of size 1, which ncnn's blobs lack."""
    import ncnn

    net = ncnn.Net()
    for option in NCNN_REDUCED_PRECISION_OPTIONS:
        setattr(net.opt, option, False)
    if net.load_param(str(path)) != 0 or net.load_model(str(path.with_suffix(".bin"))) != 0:
        raise ExecutionError(f"ncnn cannot load path={path}.")
    extractor = net.create_extractor()
    for name, array in inputs.items():
        blob = np.ascontiguousarray(array[0])  # a Mat borrows this memory until it is cloned
        extractor.input(name, ncnn.Mat(blob).clone())
    outputs = []
    for name in output_names:
        return_code, output = extractor.extract(name)
        if return_code != 0:
            raise ExecutionError(f"Extracting blob {name!r} returned {return_code}.")
        outputs.append(np.array(output))
    return outputs


def run_c(path: Path, inputs: list[np.ndarray], output_buffers: Outputs) -> None:
    """Compile the source at `path`, and let it fill `output_buffers`."""
    library_path = path.with_suffix(".so")
    command = ["cc", "-O1", "-shared", "-fPIC", path.name, "-o", library_path.name, "-lm"]
    subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    run_net = ctypes.CDLL(str(library_path))[f"{path.stem}_run"]
    run_net(*(ctypes.c_void_p(array.ctypes.data) for array in (*inputs, *output_buffers)))
