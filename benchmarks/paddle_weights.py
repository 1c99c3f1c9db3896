"""Seeded weights for a Paddle program that has no .pdiparams file."""

import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np

PROGRAM_DIRECTORY = Path(__file__).parents[2] / "shared/data/paddle"

# The protobuf encoding of Paddle's TensorDesc: data_type = FP32, and the tag before each dimension.
FLOAT32_FIELD = b"\x08\x05"
DIMENSION_TAG = b"\x10"


def generate_parameter(name: str, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    """Return random values with which the activations neither vanish nor explode."""
    if len(shape) > 1:
        has_inputs_first = len(shape) == 2 or "transpose" in name
        fan_in = shape[0] if has_inputs_first else math.prod(shape[1:])
        return rng.standard_normal(shape) * math.sqrt(1.2 / fan_in)
    # In Paddle's names, w_0 is a scale and w_2 is a variance. The others are biases and means.
    if ".w_0" in name or ".w_2" in name:
        return rng.uniform(0.8, 1.2, shape)
    return rng.normal(0, 0.1, shape)


def generate_weights(program_path: Path) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    program = json.loads(program_path.read_bytes())["program"]
    weights = {}
    for op in program["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p":  # A parameter. "A" holds its attributes, and "O" its output.
            name = op["A"][3]
            shape = op["O"]["TT"]["D"][1]
            weights[name] = generate_parameter(name, shape, rng).astype(np.float32)
    return weights


def create_model_directory(name: str, parent_directory: Path) -> Path:
    """Return a directory with the PP-OCRv5 program `name` and a .pdiparams file for it."""
    directory = parent_directory / name
    directory.mkdir(exist_ok=True)
    program_path = directory / "inference.json"
    shutil.copyfile(PROGRAM_DIRECTORY / name / "inference.json", program_path)
    write_weights_file(program_path)
    return directory


def write_weights_file(program_path: Path) -> Path:
    """Write the .pdiparams file of the program, with the tensors sorted by name."""
    weights = generate_weights(program_path)
    path = program_path.with_suffix(".pdiparams")
    with path.open("wb") as file:
        for name in sorted(weights):
            file.write(serialize_tensor(weights[name]))
    return path


def serialize_tensor(array: np.ndarray) -> bytes:
    descriptor = FLOAT32_FIELD
    for dim in array.shape:
        descriptor += DIMENSION_TAG + encode_varint(dim)
    # The format version, the LoD level count, the tensor version and the descriptor's length.
    header = struct.pack("<IQIi", 0, 0, 0, len(descriptor))
    return header + descriptor + array.tobytes()


def encode_varint(value: int) -> bytes:
    """Encode 7 bits per byte, lowest first. A set high bit means that another byte follows."""
    if value < 128:
        return bytes([value])
    return bytes([value % 128 + 128]) + encode_varint(value // 128)
