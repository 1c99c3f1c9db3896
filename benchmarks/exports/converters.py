"""The tools that turn one ONNX file into another."""

from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnxslim
import torch
from onnxruntime import quantization
from onnxruntime.transformers import float16

# Reads the first path and writes the second.
Converter = Callable[[Path, Path], None]


def simplify_model(source: Path, destination: Path) -> None:
    onnx.save(onnxslim.slim(onnx.load(source)), destination)


def convert_to_float16(source: Path, destination: Path) -> None:
    """Convert weights and activations, and keep float32 inputs and outputs."""
    save_sorted_model(
        float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), destination
    )


def convert_to_float16_with_interface(source: Path, destination: Path) -> None:
    """Convert the inputs and outputs too."""
    save_sorted_model(
        float16.convert_float_to_float16(onnx.load(source), keep_io_types=False), destination
    )


def save_sorted_model(model: onnx.ModelProto, destination: Path) -> None:
    """Save in topological order, which the Cast nodes that the float16 converter appends break."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel(model).save_model_to_file(str(destination))


def quantize_dynamically(source: Path, destination: Path) -> None:
    # Without reduce_range, the int8 kernels saturate on x86 processors that lack VNNI.
    quantization.quantize_dynamic(source, destination, reduce_range=True)


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, input_name: str, samples: Sequence[torch.Tensor]) -> None:
        self.feeds = ({input_name: sample.numpy()} for sample in samples)

    def get_next(self) -> dict[str, object] | None:
        return next(self.feeds, None)


def make_static_quantizer(samples: Sequence[torch.Tensor], **options: object) -> Converter:
    """Return a converter that calibrates a single-input model on `samples`.

    `options` are passed to quantize_static.
    """
    # Unsigned weights avoid the kernels that saturate on x86 processors that lack VNNI.
    types = {
        "activation_type": quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType.QUInt8,
    }

    def quantize_statically(source: Path, destination: Path) -> None:
        reader = CalibrationReader(onnx.load(source).graph.input[0].name, samples)
        quantization.quantize_static(source, destination, reader, **(types | options))

    return quantize_statically


def make_zipmap_appender(labels: Sequence[str]) -> Converter:
    """Return a converter that makes a classifier output one map per row, as scikit-learn's do."""

    def append_zipmap(source: Path, destination: Path) -> None:
        model = onnx.load(source)
        scores = model.graph.output.pop()
        node = onnx.helper.make_node(
            "ZipMap", [scores.name], ["maps"], domain="ai.onnx.ml", classlabels_strings=labels
        )
        score_type = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
        map_type = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, score_type)
        model.graph.node.append(node)
        model.graph.output.append(
            onnx.helper.make_value_info("maps", onnx.helper.make_sequence_type_proto(map_type))
        )
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
        onnx.save(model, destination)

    return append_zipmap
