"""Running a model: input forms, generated inputs, control flow and runtime options."""

import _thread
import threading

import conformance
import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_dense_model,
    make_random_array,
    parse_model,
    run_onnxruntime,
)
from tests.support.graph_texts import BRANCHES, LOOP

TWO_INPUT_MODEL = parse_model("(float[n, 3] a, int64[n] b) => (y, z) { y = Relu(a)  z = Neg(b) }")
A = make_random_array(2, 3)
B = np.array([1, 2])


@pytest.mark.extended
def test_onnx_node_conformance_cases_pass():
    passed_count, failed = conformance.run_cases(conformance.load_cases())
    assert passed_count > 1500
    # A full-graph run keeps a chain of float16 ops in float32. Op by op, each result is rounded.
    assert [name for name in failed if not ("16" in name and "expanded" in name)] == []
    assert len(failed) <= 0.005 * passed_count


def test_inputs_are_accepted_in_every_form(tmp_path):
    np.savez(tmp_path / "named.npz", b=B, a=A)
    np.savez(tmp_path / "ordered.npz", A, B)
    non_contiguous = np.asfortranarray(A).astype(">f4"), np.array([1, 9, 2])[::2]
    for inputs in (
        {"b": B, "a": A},
        (A, B),
        [A, B],
        non_contiguous,
        (A.tolist(), [1, 2]),
        *tmp_path.iterdir(),
    ):
        assert_outputs_close(gl.run(TWO_INPUT_MODEL, inputs), {"y": np.maximum(A, 0), "z": -B})


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"aa": A, "b": B}, "no input 'aa'. Did you mean 'a'"),
        ({"a": A}, "missing input 'b'"),
        (A, "takes 2 inputs"),
        ((A.T, B), r"'a' must have shape \[n, 3\], but has \[3, 2\]"),
        ((A[0], B), "batch axis"),
        ((A.astype(float), B), "'a' must have type float32, but has float64"),
        ((A, [1.5, 2]), "'b' must have type int64"),
        ((None, B), "must be an array"),
        ("absent.npz", "Cannot read arrays"),
    ],
)
def test_invalid_inputs_are_reported_by_name(inputs, cause):
    with expect_graphlab_error(cause):
        gl.run(TWO_INPUT_MODEL, inputs)


def test_pickled_inputs_are_rejected(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]))
    with expect_graphlab_error("pickled"):
        gl.run(make_dense_model(), tmp_path / "x.npy")


def test_inconsistent_dimensions_are_reported():
    with expect_graphlab_error("Dimension 'n' is 2 in input 'a' but 3 in 'b'"):
        gl.run(
            parse_model("(float[n] a, float[n] b) => (y) { y = Add(a, b) }"),
            (make_random_array(2), make_random_array(3)),
        )


def test_generated_inputs_are_seeded_and_plausible():
    text = """(int64[batch, seq] ids, int64[batch, seq] mask) => (y, m) {
        y = Gather(w, ids)  m = Abs(mask) }"""
    model = parse_model(text, w=np.arange(5, dtype=np.float32))
    result = gl.run(model, dims={"seq": 200})
    assert set(result["y"].flat) == {0, 1, 2, 3, 4}
    assert result["m"].shape == (1, 200)
    assert result["m"].min() == 1
    assert_outputs_close(gl.run(model), gl.run(model))
    with expect_graphlab_error("Did you mean 'seq'"):
        gl.run(model, dims={"sequ": 2})


def test_control_flow_and_sequences_match_onnxruntime():
    for text, feeds in (
        (BRANCHES, {"x": make_random_array(3), "flag": np.array(True)}),
        (BRANCHES, {"x": make_random_array(3), "flag": np.array(False)}),
        (LOOP, {"x": make_random_array(2), "count": np.array(3)}),
        (
            "(float[2] x) => (y) { s = SequenceEmpty() t = SequenceInsert(s, x) "
            "y = ConcatFromSequence<axis = 0>(t) }",
            {"x": make_random_array(2)},
        ),
    ):
        assert_outputs_close(
            gl.run(parse_model(text), feeds), run_onnxruntime(parse_model(text), feeds)
        )


def test_repeated_runs_do_not_overwrite_earlier_outputs():
    text = """(float[n] x, int64[2] to) => (y, count, z) {
        a = Relu(x)  at = NonZero(a)  y = Gather(a, at)  count = Shape(at)  z = Reshape(a, to) }"""
    proto = parse_model(text)
    rng = np.random.default_rng(0)
    for signs in ([1, -1, 1, 1], [-1, -1, -1, -1]):
        model = gl.load(proto)
        results = []
        for run_index in range(12):
            # The first runs share their shapes, so that the runtime starts to reuse buffers.
            magnitudes = rng.random(4)
            run_signs = signs if run_index < 6 else rng.choice([-1, 1], 4)
            shape = [2, 2] if run_index != 4 and signs[0] > 0 else [4, 1]
            feeds = {"x": np.float32(magnitudes * run_signs), "to": np.array(shape)}
            results.append((gl.run(model, feeds), run_onnxruntime(proto, feeds)))
        for actual, expected in results:
            assert_outputs_close(actual, expected)


def test_changing_a_result_does_not_change_the_model():
    model = gl.load(parse_model("() => (y) { y = Identity(w) }", w=np.float32([1, 2])))
    for _ in range(4):
        result = gl.run(model)["y"]
        assert result.tolist() == [1, 2]
        result[:] = 0


def test_random_ops_are_independent_repeatable_and_honour_their_seed():
    text = """(float[64] x) => (a, b, c) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = RandomNormalLike<seed = 3.0>(x) }"""
    model = gl.load(parse_model(text))
    first, *later = (gl.run(model) for _ in range(4))
    assert abs(np.corrcoef(first["a"], first["b"])[0, 1]) < 0.5
    assert (
        first["c"] == run_onnxruntime(parse_model(text), {"x": make_random_array(64)})["c"]
    ).all()
    for repeated in later:
        assert_outputs_close(repeated, first)


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(("dividend", "divisor"), [(1, 0), (-(2**63), -1)])
def test_undefined_integer_division_raises_instead_of_crashing(dividend, divisor, size):
    model = gl.load(parse_model("(int64[n] a, int64[n] b) => (y) { y = Div(a, b) }"))
    for _ in range(3):
        gl.run(model, (np.ones(size, int), np.ones(size, int)))
    for call in (gl.run, gl.profile):
        with expect_graphlab_error("y_op"):
            call(model, (np.full(size, dividend), np.full(size, divisor)))


def test_an_infinite_loop_can_be_interrupted():
    model = gl.load(parse_model(LOOP.replace("u = Identity(t)", "u = Neg(t)")))
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        gl.run(model, (make_random_array(2), 2**62))
    assert gl.run(model, (make_random_array(2), 2))["all"].shape == (2, 2)


def test_runtime_options_are_applied_and_validated():
    model = gl.load(gl.samples.cnn())
    assert_outputs_close(
        gl.run(model.on("onnxruntime", optimization="all", threads=1)), gl.run(model)
    )
    for name, options, cause in (
        ("torch", {}, "does not run on 'torch'"),
        ("onnxruntime", {"optimisation": "all"}, "Did you mean 'optimization'"),
        ("onnxruntime", {"optimization": "max"}, "Unknown optimization"),
        ("onnxruntime", {"provider": "AbsentExecutionProvider"}, "not available"),
    ):
        with expect_graphlab_error(cause):
            model.on(name, **options)
