"""The worker of `native`. It runs in Paddle's environment: Python 3.10+, with no graphlab."""

import functools
import importlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

EncodedArray = tuple[str, tuple[int, ...], bytes]
"""The dtype, shape and data of an array. NumPy's own pickles do not load in every other version."""


def encode_array(array: np.ndarray) -> EncodedArray:
    if array.dtype.name == "bfloat16":
        array = array.view(np.uint16)  # Paddle's NumPy type for bfloat16
    return array.dtype.str, array.shape, array.tobytes()


def decode_array(encoded: EncodedArray) -> np.ndarray:
    dtype, shape, data = encoded
    return np.frombuffer(data, dtype).reshape(shape).copy()


@functools.cache
def import_paddle() -> Any:
    paddle = importlib.import_module("paddle")
    paddle.enable_static()
    return paddle


def get_version() -> str:
    return import_paddle().__version__


def run_program(program_json: bytes, encoded_feeds: dict[str, EncodedArray]) -> list[EncodedArray]:
    paddle = import_paddle()
    program = paddle.static.Program()
    with tempfile.TemporaryDirectory(prefix="graphlab-") as directory:
        program_path = Path(directory, "op.json")
        program_path.write_bytes(program_json)
        paddle.base.core.deserialize_pir_program(str(program_path), program)

    # Paddle crashes on fetch ops that its executor did not add.
    block = program.global_block()
    fetch_ops = [op for op in block.ops if op.name() == "pd_op.fetch"]
    fetch_list = [op.operand_source(0) for op in fetch_ops]
    for op in fetch_ops:
        block.remove_op(op)

    feeds = {name: decode_array(encoded) for name, encoded in encoded_feeds.items()}
    with paddle.static.scope_guard(paddle.static.Scope()):
        outputs = paddle.static.Executor(paddle.CPUPlace()).run(program, feeds, fetch_list)
    return [encode_array(output) for output in outputs]
