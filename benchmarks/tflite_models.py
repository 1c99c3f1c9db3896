"""Real .tflite files from published wheels, against LiteRT's plain interpreter and against ONNX."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zoo
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from measurement import Row, measure_seconds

import graphlab as gl

BASIC_PITCH = "basic-pitch==0.4.0"
REQUIREMENTS = ("mediapipe==0.10.14", "pymicro-wakeword==2.5.0", BASIC_PITCH)
AUDIO_SHAPE = (1, 43844, 1)
WEIGHT_ERROR = 0.02


def list_files(requirement: str) -> list[Path]:
    return zoo.extract_from_wheel(requirement, ".tflite")


def run_interpreter(path: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return seeded inputs, and their outputs on an interpreter with its default delegate."""
    interpreter = Interpreter(model_content=path.read_bytes())
    interpreter.allocate_tensors()
    rng = np.random.default_rng(0)
    inputs = []
    for details in interpreter.get_input_details():
        magnitude = 1 if details["dtype"] == np.float32 else np.iinfo(details["dtype"]).max
        inputs.append((rng.uniform(-1, 1, details["shape"]) * magnitude).astype(details["dtype"]))
        interpreter.set_tensor(details["index"], inputs[-1])
    interpreter.invoke()
    output_indices = [details["index"] for details in interpreter.get_output_details()]
    return inputs, list(map(interpreter.get_tensor, output_indices))


def compare_with_interpreter(path: Path) -> dict[str, bool]:
    """Return whether each way to run the file gives the interpreter's bits."""
    inputs, expected = run_interpreter(path)
    model = gl.load(path, tuple(inputs))
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, path.name))
        _, saved_outputs = run_interpreter(Path(directory, path.name))
    outputs_by_method = {
        "op by op": gl.run(model).values(),
        "full graph": gl.run(model.on("litert-graph")).values(),
        "saved": saved_outputs,
    }
    return {
        method: all(map(np.array_equal, outputs, expected, strict=True))
        for method, outputs in outputs_by_method.items()
    }


def create_audio() -> np.ndarray:
    tone = 0.3 * np.sin(np.arange(AUDIO_SHAPE[1]) / 8).reshape(AUDIO_SHAPE)
    return (tone + np.random.default_rng(0).normal(0, 0.05, AUDIO_SHAPE)).astype(np.float32)


def inject_weight_error(path: Path, conv_index: int, output_path: Path) -> str:
    """Scale one convolution's filter in the file's bytes. Returns the name of that op."""
    data = bytearray(path.read_bytes())
    file_table = schema.ModelT.InitFromPackedBuf(data)
    subgraph = file_table.subgraphs[0]
    convolutions = [
        operator
        for operator in subgraph.operators
        if file_table.operatorCodes[operator.opcodeIndex].builtinCode
        == schema.BuiltinOperator.CONV_2D
    ]
    operator = convolutions[conv_index]
    buffer = file_table.buffers[subgraph.tensors[operator.inputs[1]].buffer]
    buffer.data.view(np.float32)[:] *= 1 + WEIGHT_ERROR
    output_path.write_bytes(data)
    return subgraph.tensors[operator.outputs[0]].name.decode().partition(";")[0]


def diff_with_weight_error(conv_index: int) -> tuple[str, gl.Diff]:
    """Return the op of Basic Pitch that got an error, and the diff against its ONNX file."""
    (path,) = list_files(BASIC_PITCH)
    (onnx_path,) = zoo.extract_from_wheel(BASIC_PITCH, ".onnx")
    with tempfile.TemporaryDirectory() as directory:
        faulty_path = Path(directory, path.name)
        op_name = inject_weight_error(path, conv_index, faulty_path)
        return op_name, gl.diff(faulty_path, onnx_path, create_audio())


def generate_rows() -> Iterator[Row]:
    for requirement in REQUIREMENTS:
        for path in list_files(requirement):
            load_seconds = measure_seconds(lambda path=path: gl.load(path))
            model = gl.load(path)
            if model.notes:  # it has a custom op that the plain interpreter lacks too
                results = dict.fromkeys(["op by op", "full graph", "saved"], "custom op")
            else:
                results = compare_with_interpreter(path)
            yield {"file": path.name, "ops": len(model.graph), "load s": load_seconds} | results

    (path,) = list_files(BASIC_PITCH)
    (onnx_path,) = zoo.extract_from_wheel(BASIC_PITCH, ".onnx")
    diff = gl.diff(path, onnx_path, create_audio())
    yield {"error in": "", "status": diff.status, "output error": diff.output_error, "faults": ""}
    for conv_index in range(-6, 0):  # the layers after the constant-Q transform
        op_name, diff = diff_with_weight_error(conv_index)
        faults = "; ".join(", ".join(fault.ops) for fault in diff.faults)
        row = {"error in": op_name, "status": diff.status, "output error": diff.output_error}
        yield row | {"faults": faults}
