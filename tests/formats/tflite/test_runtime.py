"""Running .tflite files. The oracle is LiteRT's plain interpreter on the original file."""

import numpy as np
import pytest

import graphlab as gl
from graphlab.errors import TimeLimitError
from graphlab.formats.tflite import interpreter
from tests.support.builders import expect_graphlab_error, make_random_array
from tests.support.tflite_files import (
    FileBuilder,
    build_conv_file,
    build_loop_file,
    build_sparse_file,
    run_interpreter,
    schema,
)


def assert_equals_interpreter(path, *inputs, runtimes=("litert", "litert-graph")):
    """Op by op, as a full graph, and after saving."""
    expected = run_interpreter(path, inputs)
    model = gl.load(path)
    saved_path = path.with_name("saved.tflite")
    model.save(saved_path)
    results = [list(gl.run(model.on(runtime), inputs).values()) for runtime in runtimes]
    for outputs in [*results, run_interpreter(saved_path, inputs)]:
        for actual_array, expected_array in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [
        ("float32", "float32"),
        ("float32", "float16"),
        ("float32", "int8"),
        ("int8", "int8"),
        ("uint8", "uint8"),
        ("int16", "int8"),
    ],
)
def test_convolutions_equal_interpreter(dtype, weight_dtype, tmp_path):
    path = build_conv_file(dtype, weight_dtype).write_file(tmp_path)
    image = np.abs(make_random_array(2, 10, 12, 3) * 20).astype(dtype)
    assert_equals_interpreter(path, image)


@pytest.mark.parametrize("kernels", ["builtin", "reference"])
def test_kernels_option_selects_the_resolver(kernels, tmp_path):
    path = build_conv_file().write_file(tmp_path)
    image = make_random_array(1, 10, 12, 3)
    (expected,) = run_interpreter(path, [image], resolver=interpreter.RESOLVER_BY_KERNELS[kernels])
    # The input is given by its tensor's name, and not the signature's.
    outputs = gl.run(gl.load(path).on("litert", kernels=kernels), {"x": image})
    np.testing.assert_array_equal(outputs["features"], expected)
    with expect_graphlab_error("Unknown kernels='xnpack'. Did you mean 'xnnpack'"):
        gl.load(path).on("litert", kernels="xnpack")


def test_sparse_weight_equals_interpreter(tmp_path):
    builder, _ = build_sparse_file()
    assert_equals_interpreter(builder.write_file(tmp_path), make_random_array(2, 8))


def test_blockwise_int4_weight_equals_interpreter(tmp_path):
    builder = FileBuilder()
    x = builder.add_input("x", [2, 64])
    packed = np.random.default_rng(0).integers(0, 256, 4 * 32, np.uint8)
    weight = builder.add_weight("w", packed, shape=[4, 64], dtype="int4")
    scales = builder.add_weight("scales", np.arange(1, 9, dtype=np.float16).reshape(4, 2) / 64)
    builder.subgraph.tensors[weight].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, 32),
    )
    y = builder.add_tensor("y", [2, 4])
    builder.set_outputs(builder.add_op("FULLY_CONNECTED", [x, weight, -1], y, "FullyConnected"))
    path = builder.write_file(tmp_path)
    inputs = make_random_array(2, 64)
    assert_equals_interpreter(path, inputs)
    model = gl.load(path)
    value = model.get_value("w")
    real_weight = model.quantization_table.qparams_by_value[value].dequantize_array(
        value.const_value.numpy()
    )
    np.testing.assert_allclose(run_interpreter(path, [inputs])[0], inputs @ real_weight.T, atol=0.1)


@pytest.mark.parametrize("trip_count", [0, 3])
def test_loop_equals_interpreter(trip_count, tmp_path):
    path = build_loop_file().write_file(tmp_path)
    assert_equals_interpreter(path, np.array(trip_count, np.int32), make_random_array(8))


def test_loop_steps_and_profiles_as_frames(tmp_path):
    x = make_random_array(8)
    model = gl.load(build_loop_file().write_file(tmp_path), (np.array(3, np.int32), x))
    stepper = gl.step(model)
    stepper.run_to("tanh", iteration=1)
    np.testing.assert_allclose(stepper["product"], np.tanh(x * 1.5) * 1.5, rtol=1e-5)
    profile = gl.profile(model, runs=1, warmup=0)
    assert len(profile.iterations.loc["tanh"]) == 3
    assert profile.total_ms > 0


def test_endless_loop_times_out(tmp_path):
    model = gl.load(build_loop_file(step=0).write_file(tmp_path))
    feeds = {"n": np.array(1, np.int32), "x": make_random_array(8)}
    with model.runtime.open_session(model) as session, pytest.raises(TimeLimitError):
        session.run_graph(feeds, timeout_seconds=0.2)


@pytest.mark.parametrize("condition", [False, True])
def test_branch_with_composite_op_equals_interpreter(condition, tmp_path):
    builder = FileBuilder()
    inputs = [builder.add_input("condition", [1], "bool"), builder.add_input("x", [4])]
    y = builder.add_tensor("y", [4])
    builder.set_outputs(
        builder.add_op("IF", inputs, y, "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    )
    composite = {"name": "test.negate", "decompositionSubgraphIndex": 3, "compositeAttributes": [0]}
    for op_type, table, fields in [
        ("ABS", None, {}),
        ("STABLEHLO_COMPOSITE", "StableHLOComposite", composite),
        ("NEG", None, {}),
    ]:
        builder.add_subgraph()
        x = builder.add_input("x", [4])
        output = builder.add_tensor(op_type.lower(), [4])
        builder.set_outputs(builder.add_op(op_type, [x], output, table, **fields))
    path = builder.write_file(tmp_path)
    inputs = (np.array([condition]), make_random_array(4))
    assert_equals_interpreter(path, *inputs)
    assert ("abs" if condition else "neg") in gl.profile(path, inputs, runs=1).iterations.index


def build_accumulator_file(handle_count=1):
    """total += x; y = total. The total starts at 10."""
    builder = FileBuilder()

    def add_handle():
        handle = builder.add_tensor("total", [], "resource")
        return builder.add_op("VAR_HANDLE", [], handle, "VarHandle", container="", sharedName="t")

    x = builder.add_input("x", [4])
    builder.add_op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    handle = add_handle()
    before = builder.add_op("READ_VARIABLE", [handle], builder.add_tensor("before", [4]))
    total = builder.add_op("ADD", [before, x], builder.add_tensor("sum", [4]), "Add")
    builder.add_op("ASSIGN_VARIABLE", [handle, total], [])
    if handle_count > 1:
        handle = add_handle()
    builder.set_outputs(builder.add_op("READ_VARIABLE", [handle], builder.add_tensor("y", [4])))
    builder.add_subgraph()
    start = builder.add_weight("start", np.full(4, 10, np.float32))
    builder.add_op("ASSIGN_VARIABLE", [add_handle(), start], [])
    return builder


def test_each_run_starts_from_the_initial_variables(tmp_path):
    path = build_accumulator_file().write_file(tmp_path)
    x = make_random_array(4)
    assert_equals_interpreter(path, x)
    model = gl.load(path)
    for _ in range(4):  # the later runs replay the full graph
        np.testing.assert_array_equal(gl.run(model, x)["y"], x + 10)
    (actual,) = model.runtime.run_calls([{"x": x}] * 3)
    np.testing.assert_array_equal(actual, run_interpreter(path, [x], [x], [x])[0])


def test_variable_with_two_handles_runs_only_as_a_full_graph(tmp_path):
    path = build_accumulator_file(handle_count=2).write_file(tmp_path)
    x = make_random_array(4)
    model = gl.load(path)
    assert "only as a full graph" in repr(model)
    np.testing.assert_array_equal(gl.run(model, x)["y"], x + 10)
    with expect_graphlab_error("shares state"):
        gl.run(model.on("litert"), x)


def test_recurrent_state_is_reset_for_each_run(tmp_path):
    builder = FileBuilder()
    operands = [builder.add_input("x", [1, 5, 3])]
    for seed, shape in enumerate([(4, 3), (4, 4), (4,)]):
        operands.append(builder.add_weight(f"w{seed}", make_random_array(*shape, seed=seed)))
    operands.append(builder.add_tensor("state", [1, 4], isVariable=True))
    y = builder.add_tensor("y", [1, 5, 4])
    tanh = schema.ActivationFunctionType.TANH
    builder.add_op(
        "UNIDIRECTIONAL_SEQUENCE_RNN", operands, y, "SequenceRNN", fusedActivationFunction=tanh
    )
    builder.set_outputs(y)
    path = builder.write_file(tmp_path)
    x = make_random_array(1, 5, 3)
    assert_equals_interpreter(path, x)
    model = gl.load(path)
    np.testing.assert_array_equal(gl.run(model, x)["y"], gl.run(model, x)["y"])
    assert model.runtime.find_state() == ["state"]


def test_hash_table_of_strings_is_initialized(tmp_path):
    builder = FileBuilder()

    def add_table():
        types = {"keyDtype": schema.TensorType.STRING, "valueDtype": schema.TensorType.INT64}
        handle = builder.add_tensor("table", [1], "resource")
        return builder.add_op("HASHTABLE", [], handle, "Hashtable", tableId=1, **types)

    words = builder.add_input("words", [3], "string")
    builder.add_op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    operands = [add_table(), words, builder.add_weight("default", np.array([-1]))]
    ids = builder.add_tensor("ids", [3], "int64")
    builder.set_outputs(builder.add_op("HASHTABLE_FIND", operands, ids))
    builder.add_subgraph()
    text = np.array([2, 16, 17, 20], np.int32).tobytes() + "aét".encode()
    keys = builder.add_weight("keys", np.frombuffer(text, np.uint8), shape=[2], dtype="string")
    operands = [add_table(), keys, builder.add_weight("values", np.array([7, 8]))]
    builder.add_op("HASHTABLE_IMPORT", operands, [])
    model = gl.load(builder.write_file(tmp_path))
    for runtime in ("litert", "litert-graph"):
        assert gl.run(model.on(runtime), np.array(["ét", "b", "a"]))["ids"].tolist() == [8, -1, 7]


def test_data_dependent_output_may_be_empty(tmp_path):
    builder = FileBuilder()
    mask = builder.add_input("mask", [3], "bool")
    builder.set_outputs(builder.add_op("WHERE", [mask], builder.add_tensor("y", [-1, 1], "int64")))
    model = gl.load(builder.write_file(tmp_path))
    assert gl.run(model, np.array([False, True, True]))["y"].tolist() == [[1], [2]]
    assert gl.run(model, np.zeros(3, bool))["y"].shape == (0, 1)


def test_random_op_has_a_pure_kernel(tmp_path):
    builder = FileBuilder()
    shape = builder.add_weight("shape", np.array([16], np.int32))
    builder.set_outputs(
        builder.add_op("RANDOM_UNIFORM", [shape], builder.add_tensor("y", [16]), "Random")
    )
    model = gl.load(builder.write_file(tmp_path))
    first, second = (gl.run(model)["y"] for _ in range(2))
    assert first.std() > 0
    np.testing.assert_array_equal(first, second)


def test_newer_op_version_is_named(tmp_path):
    builder = build_conv_file()
    builder.table.operatorCodes[1].version = 99
    with expect_graphlab_error("op 'features'.*has no kernel.*version '99'"):
        gl.run(builder.write_file(tmp_path))


def test_crash_ends_only_the_worker(tmp_path):
    model = gl.load(build_conv_file().write_file(tmp_path))
    expected = gl.run(model)["features"]
    builder = FileBuilder()
    # The kernel does not check that it has a weight.
    operands = [builder.add_input("x", [2, 2]), -1, -1]
    builder.set_outputs(
        builder.add_op("FULLY_CONNECTED", operands, builder.add_tensor("y", [2, 2]))
    )
    with expect_graphlab_error("op 'y'.*LiteRT crashed"):
        gl.run(builder.write_file(tmp_path, "invalid.tflite"))
    np.testing.assert_array_equal(gl.run(model)["features"], expected)
