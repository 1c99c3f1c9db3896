"""Build .tflite files with LiteRT's schema classes, and run them on its plain interpreter."""

import flatbuffers
import numpy as np
import pytest

from tests.support.builders import make_random_array

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU = schema.ActivationFunctionType.RELU


class FileBuilder:
    """Tensors and ops go to the latest subgraph. A tensor is its index there."""

    def __init__(self):
        self.table = schema.ModelT(3, [], [], buffers=[schema.BufferT()], signatureDefs=[])
        self.add_subgraph()

    @property
    def subgraph(self):
        return self.table.subgraphs[-1]

    def add_subgraph(self):
        self.table.subgraphs.append(schema.SubGraphT([], [], [], []))

    def add_tensor(self, name, shape, dtype="float32", scale=None, zero=0, axis=0, **fields):
        """A size of -1 is dynamic."""
        tensor_type = getattr(schema.TensorType, dtype.upper())
        tensor = schema.TensorT([abs(size) for size in shape], tensor_type, name=name, **fields)
        if -1 in shape:
            tensor.shapeSignature = list(shape)
        if scale is not None:
            scales = np.array(scale, np.float32, ndmin=1)
            zero_points = np.full(scales.shape, zero, np.int64)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zero_points, quantizedDimension=axis
            )
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def add_input(self, *arguments, **options):
        self.subgraph.inputs.append(self.add_tensor(*arguments, **options))
        return self.subgraph.inputs[-1]

    def add_weight(self, name, array, shape=None, dtype=None, **options):
        array = np.asarray(array)
        self.table.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        buffer_index = len(self.table.buffers) - 1
        shape = array.shape if shape is None else shape
        return self.add_tensor(
            name, shape, dtype or array.dtype.name, buffer=buffer_index, **options
        )

    def add_op(self, op_type, inputs, outputs, table=None, **fields):
        """Return `outputs`, which is a tensor or a list. An unknown `op_type` is a custom op."""
        number = getattr(schema.BuiltinOperator, op_type, schema.BuiltinOperator.CUSTOM)
        custom_code = op_type if number == schema.BuiltinOperator.CUSTOM else None
        self.table.operatorCodes.append(
            schema.OperatorCodeT(min(number, 127), custom_code, 1, number)
        )
        output_list = outputs if isinstance(outputs, list) else [outputs]
        operator = schema.OperatorT(len(self.table.operatorCodes) - 1, inputs, output_list)
        if table:
            options = getattr(schema, f"{table}OptionsT")(**fields)
            if hasattr(schema.BuiltinOptions, f"{table}Options"):
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
                operator.builtinOptions = options
            else:
                operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{table}Options")
                operator.builtinOptions2 = options
        self.subgraph.operators.append(operator)
        return outputs

    def set_outputs(self, *tensors):
        self.subgraph.outputs = list(tensors)

    def add_signature(self, key, input_names, output_names):
        inputs = list(map(schema.TensorMapT, input_names, self.subgraph.inputs, strict=True))
        outputs = list(map(schema.TensorMapT, output_names, self.subgraph.outputs, strict=True))
        index = len(self.table.subgraphs) - 1
        self.table.signatureDefs.append(schema.SignatureDefT(inputs, outputs, key, index))

    def serialize(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def write_file(self, directory, name="m.tflite"):
        path = directory / name
        path.write_bytes(self.serialize())
        return path


def create_interpreter(path, resolver="AUTO"):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    contents = path.read_bytes()
    return Interpreter(
        model_content=contents, experimental_op_resolver_type=OpResolverType[resolver]
    )


def run_interpreter(path, *calls, resolver="AUTO"):
    """The outputs of the last of `calls`, each of which is a sequence of arrays."""
    interpreter = create_interpreter(path, resolver)
    indices = [details["index"] for details in interpreter.get_input_details()]
    for index, array in zip(indices, calls[0], strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for arrays in calls:
        for index, array in zip(indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
    return [interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()]


# Two convolutions. The weights are channels-first, as in the equivalent ONNX model.
CONV_WEIGHTS = {
    "w1": make_random_array(8, 3, 3, 3, seed=1) / 4,
    "b1": make_random_array(8, seed=2),
    "w2": make_random_array(4, 8, 3, 3, seed=3) / 8,
    "b2": make_random_array(4, seed=4),
}
CONV_ONNX_TEXT = """(float[n, 3, 10, 12] x) => (float[n, 4, 8, 10] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  r = Relu(c)  y = Conv(r, w2, b2) }"""
_CONV_RANGE = 8.0
"""No activation exceeds this for standard normal inputs."""


def build_conv_file(dtype="float32", weight_dtype=None, activation=RELU, **replaced_weights):
    """The model of `CONV_ONNX_TEXT`, channels-last. An integer type is quantized."""
    builder = FileBuilder()
    weights = CONV_WEIGHTS | replaced_weights
    weight_dtype = weight_dtype or dtype
    quantization = {}
    if dtype != "float32":
        scale = _CONV_RANGE / (2**15 if dtype == "int16" else 2**7)
        quantization = {"scale": scale, "zero": 128 if dtype == "uint8" else 0}
    x = builder.add_input("x", [-1, 10, 12, 3], dtype, **quantization)
    layers = [(1, [-1, 10, 12, 8], SAME, activation), (2, [-1, 8, 10, 4], VALID, 0)]
    for number, shape, padding, fused_activation in layers:
        filter_array = weights[f"w{number}"].transpose(0, 2, 3, 1)
        operands = _add_filter_and_bias(
            builder, number, filter_array, weights[f"b{number}"], dtype, weight_dtype, quantization
        )
        name = f"net/conv{number}/Relu;net/conv{number}/Conv2D"
        output = builder.add_tensor(name, shape, dtype, **quantization)
        options = {"padding": padding, "fusedActivationFunction": fused_activation}
        x = builder.add_op(
            "CONV_2D", [x, *operands], output, "Conv2D", strideW=1, strideH=1, **options
        )
    builder.set_outputs(x)
    builder.add_signature("serving_default", ["image"], ["features"])
    return builder


def _add_filter_and_bias(builder, number, array, bias, dtype, weight_dtype, quantization):
    name = f"w{number}"
    if weight_dtype == "float32":
        weight = builder.add_weight(name, array)
    elif weight_dtype == "float16":
        half = builder.add_weight(name, array.astype(np.float16))
        weight = builder.add_op(
            "DEQUANTIZE", [half], builder.add_tensor(f"{name}_f32", array.shape)
        )
    elif weight_dtype == "uint8":
        scale = np.abs(array).max() / 127
        integers = (np.rint(array / scale) + 128).astype(np.uint8)
        weight = builder.add_weight(name, integers, scale=scale, zero=128)
    else:
        scale = np.abs(array).max(axis=(1, 2, 3)) / 127
        integers = np.rint(array / scale[:, None, None, None]).astype(np.int8)
        weight = builder.add_weight(name, integers, scale=scale)
    if not quantization:
        return weight, builder.add_weight(f"b{number}", bias)
    bias_scale = scale * quantization["scale"]
    integers = np.rint(bias / bias_scale).astype(np.int64 if dtype == "int16" else np.int32)
    return weight, builder.add_weight(f"b{number}", integers, scale=bias_scale)


def build_loop_file(factor=1.5, step=1):
    """while i < n: i, x = i + step, tanh(x * factor)"""
    builder = FileBuilder()

    def add_state(suffix, add_tensor):
        return [
            add_tensor(f"i{suffix}", [], "int32"),
            add_tensor(f"n{suffix}", [], "int32"),
            add_tensor(f"x{suffix}", [8]),
        ]

    inputs = [builder.add_input("n", [], "int32"), builder.add_input("x", [8])]
    start = builder.add_weight("start", np.int32(0))
    outputs = add_state("_final", builder.add_tensor)
    builder.add_op(
        "WHILE", [start, *inputs], outputs, "While", condSubgraphIndex=1, bodySubgraphIndex=2
    )
    builder.set_outputs(outputs[2])

    builder.add_subgraph()
    i, n, x = add_state("_cond", builder.add_input)
    builder.set_outputs(builder.add_op("LESS", [i, n], builder.add_tensor("less", [], "bool")))

    builder.add_subgraph()
    i, n, x = add_state("_body", builder.add_input)
    step_weight = builder.add_weight("step", np.int32(step))
    next_i = builder.add_op("ADD", [i, step_weight], builder.add_tensor("next", [], "int32"), "Add")
    factor_weight = builder.add_weight("factor", np.float32(factor))
    product = builder.add_op("MUL", [x, factor_weight], builder.add_tensor("product", [8]), "Mul")
    builder.set_outputs(
        next_i, n, builder.add_op("TANH", [product], builder.add_tensor("tanh", [8]))
    )
    return builder


def build_sparse_file():
    """A FULLY_CONNECTED op whose [4, 8] weight is stored in blocks of 1×4. Also returns that."""
    dense = make_random_array(4, 8)
    dense[0, :4] = dense[2] = dense[3, 4:] = 0
    blocks = dense.reshape(8, 4)[[1, 2, 3, 6]]
    vector_type = schema.SparseIndexVector.Uint8Vector
    block_columns = schema.DimensionMetadataT(
        schema.DimensionType.SPARSE_CSR,
        0,
        vector_type,
        schema.Uint8VectorT([0, 1, 3, 3, 4]),
        vector_type,
        schema.Uint8VectorT([1, 0, 1, 0]),
    )
    dense_level = schema.DimensionMetadataT(denseSize=4)
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], [dense_level, block_columns, dense_level])
    builder = FileBuilder()
    x = builder.add_input("x", [2, 8])
    weight = builder.add_weight("w", blocks, shape=[4, 8], sparsity=sparsity)
    y = builder.add_tensor("y", [2, 4])
    builder.set_outputs(builder.add_op("FULLY_CONNECTED", [x, weight, -1], y, "FullyConnected"))
    return builder, dense
