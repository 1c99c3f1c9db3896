"""Corrupt files of each format, and check that loading gives a model or a GraphlabError.

The tests do that with a fixed seed. For a coverage-guided search, run:

    python -m tests.support.fuzzing ncnn -max_total_time=60
"""

import contextlib
import enum
import io
import json
import random
import re
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support.paths import REPOSITORY_ROOT

BOUNDARY_LITERALS = [
    b"0",
    b"-1",
    b"1",
    b"-233",
    b"2147483647",
    b"99999999999999999999",
    b"1e999",
    b"nan",
    b"",
    b"0.5",
    b"[]",
    b'""',
]

_TOKEN = re.compile(rb"-?\d+|[A-Za-z_]+")
_TOKEN_SEARCH_BYTES = 60
_PADDLE_OP_COUNT = 4
"""Enough to read weights, and few enough that each load is fast."""


class FuzzTarget(NamedTuple):
    """The bytes to corrupt, and a function that writes a model with them into a directory."""

    valid_bytes: bytes
    write_files: Callable[[bytes, Path], Path]


def make_fuzz_target(contents_by_name, fuzzed_name):
    """The first file of `contents_by_name` is the one that is loaded."""

    def write_files(data, directory):
        for name, contents in (contents_by_name | {fuzzed_name: data}).items():
            (directory / name).write_bytes(contents)
        return directory / next(iter(contents_by_name))

    return FuzzTarget(contents_by_name[fuzzed_name], write_files)


def make_onnx_target():
    from tests.support.builders import make_random_array, parse_model

    text = """(float[n, 4, 9] x) => (float[n, 36] y) {
        a = Conv(x, w)  b = Relu(a)  y = Reshape(b, s) }"""
    proto = parse_model(text, w=make_random_array(4, 4, 1).repeat(20, 2), s=[0, -1])
    return make_fuzz_target({"m.onnx": proto.SerializeToString()}, "m.onnx")


def build_zip_archive(contents_by_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in contents_by_name.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


def export_pt2_entries():
    """The files in the archive of a small exported network, without its sample inputs."""
    import torch

    network = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3, 2), torch.nn.Flatten())
    dynamic_shapes = [{0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}]
    program = torch.export.export(network, (torch.ones(2, 2, 9),), dynamic_shapes=dynamic_shapes)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    with zipfile.ZipFile(buffer) as archive:
        names = [name for name in archive.namelist() if "sample_inputs" not in name]
        return {name: archive.read(name) for name in names}


def make_pt2_target(fuzzed_part):
    """`fuzzed_part` is "archive", "json" or "expression".

    The checksums catch most corruption of the archive, so its contents are also corrupted.
    """
    entries = export_pt2_entries()
    graph_name = next(name for name in entries if name.endswith("models/model.json"))
    graph_json = re.sub(
        rb'"stack_trace": ?"(\\.|[^"\\])*"', b'"stack_trace": ""', entries[graph_name]
    )
    expression = max(re.findall(rb'"expr_str": ?"([^"]*)"', graph_json), key=len)
    valid_archive = build_zip_archive(entries | {graph_name: graph_json})
    archive_target = make_fuzz_target({"m.pt2": valid_archive}, "m.pt2")

    def write_with_graph(data, directory):
        archive = build_zip_archive(entries | {graph_name: data})
        return archive_target.write_files(archive, directory)

    def write_with_expression(data, directory):
        return write_with_graph(graph_json.replace(expression, data), directory)

    if fuzzed_part == "json":
        return FuzzTarget(graph_json, write_with_graph)
    if fuzzed_part == "expression":
        return FuzzTarget(expression, write_with_expression)
    return archive_target


def truncate_paddle_program(program_path):
    """Keep the first ops of the program, and the parameters that they read."""
    document = json.loads(program_path.read_text())
    block = document["program"]["regions"][0]["blocks"][0]
    parameter_ops = [op for op in block["ops"] if op["#"] == "p"]
    compute_ops = [op for op in block["ops"] if op["#"] != "p"][:_PADDLE_OP_COUNT]
    input_ids = set()
    for op in compute_ops:
        input_ids.update(value["%"] for value in op["I"])
    block["ops"] = [op for op in parameter_ops if op["O"]["%"] in input_ids] + compute_ops
    program_path.write_text(json.dumps(document, separators=(",", ":")))


def make_paddle_target(fuzzed_name):
    from paddle_weights import write_weights_file

    import graphlab as gl

    with tempfile.TemporaryDirectory() as directory:
        gl.samples.paddle_detector(directory)
        program_path = Path(directory, "inference.json")
        truncate_paddle_program(program_path)
        contents_by_name = {
            "m.json": program_path.read_bytes(),
            "m.pdiparams": write_weights_file(program_path).read_bytes(),
        }
    return make_fuzz_target(contents_by_name, fuzzed_name)


def make_ncnn_target(fuzzed_name):
    text = b"""7767517\n8 9\nInput x 0 1 x 0=8 1=6 2=2
Convolution c 1 1 x a 0=2 1=1 5=1 6=4 9=3 -23310=2,0.0,6.0
        Split s 1 2 a b c\nPooling p 1 1 b d 1=2 2=2 -23330=4,3,4,3,2
Reshape r 2 1 d c e 6="-1,//(1w,4)"
        Crop k 1 1 e f 9=0, 10=2, 11=0,\nGemm g 1 1 f g 5=1 8=1 9=12\nLSTM l 1 1 g y 0=1 1=4"""
    weights = bytes(4 * (5 + 2 + 13 + 15))
    return make_fuzz_target({"m.param": text, "m.bin": weights}, fuzzed_name)


def make_pnnx_target(fuzzed_name):
    text = b"""7767517\n5 4\npnnx.Input x 0 1 0 #0=(1,?)f32
nn.Linear a.b 1 1 0 1 bias=False @weight=(2,2)f32
        pnnx.Expression e 1 1 1 2 expr=add(mul(@0,2),1) #2=(1,2)f32
prim::TupleConstruct t 2 1 1 2 3 $a=1 dims=(0,1)
        pnnx.Output y 1 0 3"""
    weights = build_zip_archive({"a.b.weight": bytes(16)})
    return make_fuzz_target({"m.pnnx.param": text, "m.pnnx.bin": weights}, fuzzed_name)


def make_tflite_target(content):
    """`content` is "quantized", "sparse" or "loop"."""
    from tests.support import tflite_files

    builders = {
        "quantized": tflite_files.build_conv_file("int8"),
        "sparse": tflite_files.build_sparse_file()[0],
        "loop": tflite_files.build_loop_file(),
    }
    return make_fuzz_target({"m.tflite": builders[content].serialize()}, "m.tflite")


FUZZ_TARGETS = {
    "onnx": make_onnx_target,
    "pt2": lambda: make_pt2_target("archive"),
    "pt2-json": lambda: make_pt2_target("json"),
    "shape-expression": lambda: make_pt2_target("expression"),
    "pir": lambda: make_paddle_target("m.json"),
    "pdiparams": lambda: make_paddle_target("m.pdiparams"),
    "ncnn": lambda: make_ncnn_target("m.param"),
    "ncnn-bin": lambda: make_ncnn_target("m.bin"),
    "pnnx": lambda: make_pnnx_target("m.pnnx.param"),
    "pnnx-bin": lambda: make_pnnx_target("m.pnnx.bin"),
    "tflite": lambda: make_tflite_target("quantized"),
    "tflite-sparse": lambda: make_tflite_target("sparse"),
    "tflite-loop": lambda: make_tflite_target("loop"),
}


class Mutation(enum.Enum):
    """What happens to a range of bytes."""

    RANDOMIZE = enum.auto()
    DELETE = enum.auto()
    COPY = enum.auto()
    SATURATE = enum.auto()
    TRUNCATE = enum.auto()


_BYTE_MUTATIONS = list(Mutation)
_FALLBACK_MUTATIONS = [Mutation.DELETE, Mutation.COPY, Mutation.SATURATE]
"""Three in eight mutations replace a token. These apply instead if there is none."""


def corrupt_bytes(data: bytes, rng: random.Random) -> bytes:
    """`data` after one to four random mutations."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        data = mutate_bytes(data, rng)
    return data


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    start = rng.randrange(len(data) + 1)
    length = rng.choice([1, 1, 2, 8, 40])
    mutations = _BYTE_MUTATIONS + _FALLBACK_MUTATIONS
    mutation_index = rng.randrange(len(mutations))
    copy_start = rng.randrange(len(data) + 1)
    tokens = list(_TOKEN.finditer(data, start, start + _TOKEN_SEARCH_BYTES))
    if mutation_index >= len(_BYTE_MUTATIONS) and tokens:
        # In text, a wrong token gets further through a parser than a wrong byte.
        new_token = rng.choice([*BOUNDARY_LITERALS, tokens[-1][0]])
        return data[: tokens[0].start()] + new_token + data[tokens[0].end() :]
    replacements = {
        Mutation.RANDOMIZE: rng.randbytes(length),
        Mutation.DELETE: b"",
        Mutation.COPY: data[copy_start : copy_start + length],
        Mutation.SATURATE: b"\xff" * length,
    }
    mutation = mutations[mutation_index]
    if mutation is Mutation.TRUNCATE:
        return data[:start]
    return data[:start] + replacements[mutation] + data[start + length :]


def try_load_model(path: Path) -> bool:
    """Whether `path` loads and displays. Any exception other than GraphlabError propagates."""
    import graphlab as gl

    with contextlib.suppress(gl.GraphlabError), warnings.catch_warnings(action="ignore"):
        model = gl.load(path)
        model.to_networkx()
        return bool(repr(model))
    return False


def run_coverage_guided_fuzzer(target_name, fuzzer_options):
    import atheris

    sys.path.append(str(REPOSITORY_ROOT / "benchmarks"))
    with atheris.instrument_imports(include=["graphlab"]), tempfile.TemporaryDirectory() as name:
        from graphlab.system import source_files

        source_files._CLOCK_TICK_SECONDS = 0
        target = FUZZ_TARGETS[target_name]()
        directory = Path(name)
        corpus_directory = directory / "corpus"
        corpus_directory.mkdir()
        (corpus_directory / "valid").write_bytes(target.valid_bytes)
        assert try_load_model(target.write_files(target.valid_bytes, directory))
        arguments = [sys.argv[0], str(corpus_directory), "-timeout=10", *fuzzer_options]
        atheris.Setup(arguments, lambda data: try_load_model(target.write_files(data, directory)))
        atheris.Fuzz()


if __name__ == "__main__":
    run_coverage_guided_fuzzer(sys.argv[1], sys.argv[2:])
