"""Inject each class of bug into a wrapper around ONNX Runtime, and count the calls that find it.

`black_box:MODEL,BUG` runs one model, or one class. `black_box:polygraphy` runs the bugs that show
in an observed tensor through `polygraphy debug reduce` too.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import zoo
from faulty_runtime import Bug, FaultyRuntime, run_onnxruntime
from measurement import Row

import graphlab as gl

MODEL_NAMES = ("ocr-cls", "minilm")
POLYGRAPHY_BUGS = ("wrong op", "NaN", "raises")
HANG_TIMEOUT_SECONDS = 15
PRODUCT_TYPES = ("Conv", "MatMul")


class Case(NamedTuple):
    name: str
    bugs: list[Bug]
    precision: str | None = None


def choose_chain(graph: onnx.GraphProto, length: int, rng: random.Random) -> list[onnx.NodeProto]:
    """Return a random product, and the ops after it that a runtime could fuse with it."""
    consumers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            consumers.setdefault(name, []).append(node)
    chains = [[node] for node in graph.node if node.op_type in PRODUCT_TYPES]
    for _ in range(length - 1):
        chains = [
            chain + consumers[chain[-1].output[0]]
            for chain in chains
            if len(consumers.get(chain[-1].output[0], ())) == 1
        ]
    fusable_chains = [chain for chain in chains if chain[-1].op_type not in PRODUCT_TYPES]
    return rng.choice(fusable_chains or chains)


def choose_product_input(graph: onnx.GraphProto, rng: random.Random) -> list[str]:
    """Return the names of an op and of the product that reads it. Only a bisection finds these."""
    use_counts = Counter(name for node in graph.node for name in node.input)
    producers = {node.output[0]: node for node in graph.node}
    pairs = [
        [producers[node.input[0]].name, node.name]
        for node in graph.node
        if node.op_type in PRODUCT_TYPES and node.input[0] in producers
        if use_counts[node.input[0]] == 1
    ]
    return rng.choice(pairs)


def create_cases(graph: onnx.GraphProto) -> list[Case]:
    rng = random.Random(0)

    def choose_names(length: int) -> list[str]:
        return [node.name for node in choose_chain(graph, length, rng)]

    fused_types = [node.op_type for node in choose_chain(graph, 2, rng)]
    return [
        Case("none", []),
        Case("wrong op", [Bug("scale", choose_names(1))]),
        Case("NaN", [Bug("nan", choose_names(1))]),
        Case("every op of a type", [Bug("scale", fused_types[:1], factor=1.01)]),
        Case("only in a batch", [Bug("scale", choose_names(1), min_batch=2)]),
        Case("two fused ops", [Bug("scale", choose_names(2))]),
        Case("three fused ops", [Bug("scale", choose_names(3))]),
        Case("every fusion of a type", [Bug("scale", fused_types, factor=1.01)]),
        Case("raises", [Bug("raise", choose_names(1))]),
        Case("crashes", [Bug("crash", choose_names(1))]),
        Case("crashes when fused", [Bug("crash", choose_names(2))]),
        Case("hangs", [Bug("hang", choose_names(1))]),
        Case("wrong + fused ops", [Bug("scale", choose_names(1)), Bug("scale", choose_names(2))]),
        Case("crash + wrong op", [Bug("crash", choose_names(1)), Bug("scale", choose_names(1))]),
        Case("float16", [], "float16"),
        Case("bfloat16", [], "bfloat16"),
        Case("float16 + wrong op", [Bug("scale", choose_names(1))], "float16"),
        Case("fused into a product", [Bug("scale", choose_product_input(graph, rng))]),
    ]


def is_found(bug: Bug, diff: gl.Diff, model: gl.Model) -> bool:
    """Return whether one fault has all ops of `bug`."""
    for fault in diff.faults:
        labels = {*fault.ops, *(model.nodes[name].op_type for name in fault.ops)}
        if labels.issuperset(bug.ops):
            return True
    return False


def is_reproduced(fault: gl.Fault, runtime: FaultyRuntime, directory: Path) -> bool:
    """Return whether the saved model goes wrong in a process that has no graphlab."""
    model_path = fault.save(directory / "report")
    onnx.checker.check_model(model_path)
    spec_path = FaultyRuntime(runtime.bugs).save_spec(directory / "bugs.json")
    check_command = create_check_command(spec_path, model_path, model_path.with_name("inputs.npz"))
    try:
        process = subprocess.run(check_command, capture_output=True, timeout=HANG_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return any(bug.effect == "hang" for bug in runtime.bugs)
    messages = (b"Not equal to tolerance", b"graph compiler failed")
    return process.returncode < 0 or any(message in process.stderr for message in messages)


def create_check_command(spec_path: Path, model_path: Path, tensors_path: Path) -> list[str]:
    script_path = Path(__file__).with_name("polygraphy_check.py")
    return list(map(str, [sys.executable, script_path, spec_path, model_path, tensors_path]))


def measure_graphlab(model_path: Path, feeds: zoo.Feeds, case: Case, directory: Path) -> Row:
    runtime = FaultyRuntime(case.bugs, case.precision, str(directory / "graphlab.log"))
    model = gl.load(model_path)
    has_hang = any(bug.effect == "hang" for bug in case.bugs)
    timeout_seconds = HANG_TIMEOUT_SECONDS if has_hang else None
    diff = gl.diff(model.on(runtime, timeout_seconds=timeout_seconds), model, feeds)
    row = {
        "ops": sum(node.op_type != "Constant" for node in model.graph),
        "bug": case.name,
        "status": diff.status,
        "calls": runtime.count_calls(),
        "faults": len(diff.faults),
        "most ops": max((len(fault.ops) for fault in diff.faults), default=0),
        "found": "",
        "reproduced": "",
    }
    if case.bugs:
        row["found"] = str(all(is_found(bug, diff, model) for bug in case.bugs))
    if diff.faults:
        row["reproduced"] = str(is_reproduced(diff.faults[0], runtime, directory))
    return row


def measure_polygraphy(model_path: Path, feeds: zoo.Feeds, case: Case, directory: Path) -> Row:
    """Reduce by bisection, with every tensor's correct value as input data, as its guide says."""
    model = onnx.load(model_path)
    computed_nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    inner_names = {name for node in computed_nodes for name in node.output}
    inner_names -= {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner_names)
    tensors_path = directory / "tensors.npz"
    np.savez(tensors_path, **feeds, **run_onnxruntime(model, feeds))
    loader_path = directory / "loader.py"
    loader_path.write_text(
        f"import numpy\ndef load_data():\n    return [dict(numpy.load({str(tensors_path)!r}))]\n"
    )
    runtime = FaultyRuntime(case.bugs, log_path=str(directory / "polygraphy.log"))
    spec_path = runtime.save_spec(directory / "spec.json")
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    reduced_path = directory / "reduced.onnx"
    command = [shutil.which("polygraphy", path=search_path) or "polygraphy", "debug", "reduce"]
    command += [str(model_path), "-o", str(reduced_path), "--mode", "bisect"]
    command += ["--data-loader-script", str(loader_path), "--model-input-shapes"]
    command += [f"{name}:{list(array.shape)}".replace(" ", "") for name, array in feeds.items()]
    debug_path = directory / "polygraphy_debug.onnx"
    command += ["--check", *create_check_command(spec_path, debug_path, tensors_path)]
    subprocess.run(command, cwd=directory, capture_output=True, check=True)
    nodes = [node for node in onnx.load(reduced_path).graph.node if node.op_type != "Constant"]
    return {
        "Polygraphy calls": runtime.count_calls(),
        "Polygraphy ops": len(nodes),
        "Polygraphy found": str({node.name for node in nodes}.issuperset(case.bugs[0].ops)),
    }


def generate_rows(*patterns: str) -> Iterator[Row]:
    model_names = [name for name in MODEL_NAMES if name in patterns] or MODEL_NAMES
    has_polygraphy = "polygraphy" in patterns
    bug_names = set(patterns).difference(MODEL_NAMES, ["polygraphy"])
    if has_polygraphy and not bug_names:
        bug_names = set(POLYGRAPHY_BUGS)
    for name in model_names:
        model_path = zoo.MODELS[name]()
        feeds = zoo.generate_feeds(name)
        for case in create_cases(onnx.load(model_path).graph):
            if bug_names and case.name not in bug_names:
                continue
            with tempfile.TemporaryDirectory() as directory:
                row = {"model": name} | measure_graphlab(model_path, feeds, case, Path(directory))
                if has_polygraphy:
                    row |= measure_polygraphy(model_path, feeds, case, Path(directory))
            yield row
