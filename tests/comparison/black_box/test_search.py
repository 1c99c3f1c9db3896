"""Localising the faults of a runtime that runs only full graphs."""

import random

import numpy as np
import onnx
import pytest
from faulty_runtime import Bug, FaultyRuntime, find_chain_ends

import graphlab as gl
from graphlab.comparison.black_box import observation, reduction
from graphlab.display import redirect_progress
from tests.comparison.black_box.support import (
    FUSED_OPS,
    INPUT,
    InProcessRunner,
    build_network,
    diff_bugs,
    diff_runtime,
    list_ops,
    mark_extended,
)
from tests.support.builders import make_random_array, parse_model, run_onnxruntime


def load_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def test_a_correct_runtime_matches_and_its_calls_are_counted():
    diff, call_count = diff_bugs()
    assert diff.status == "match"
    assert call_count == len(diff.test_cases) > 1
    assert diff.notes == [f"{call_count} calls of vendor"]
    assert diff.table.empty  # no inner tensor of the runtime was seen


@pytest.mark.parametrize(
    ("effect", "description"), [("scale", "gives 1.05 times the right"), ("nan", "NaN or Inf")]
)
def test_a_wrong_op_takes_four_calls(effect, description):
    diff, call_count = diff_bugs(Bug(effect, ["active2_op"]))
    assert (diff.status, list_ops(diff), call_count) == ("mismatch", [["active2_op"]], 4)
    assert description in diff.faults[0].cause
    assert diff.faults[0].fix is None
    assert "fault.save" in diff.faults[0].remedy
    assert list(diff.table.query("status == 'fault'").index) == ["active2"]


def test_a_fault_that_only_a_variant_shows_ends_the_variants():
    diff, call_count = diff_bugs(Bug("scale", ["active2_op"], min_batch=2))
    assert list_ops(diff) == [["active2_op"]]
    assert diff.faults[0].test_case == diff.test_cases["variation"].iloc[-1] == "batch=3"
    assert call_count == len(diff.test_cases) + 3


@pytest.mark.parametrize("effect", ["scale", "raise"])
@pytest.mark.parametrize(
    "ops", [FUSED_OPS, *mark_extended(FUSED_OPS[:2], ["sum3_op", "product3_op"])]
)
def test_a_fault_of_fused_ops_is_reduced_to_them(effect, ops):
    diff, call_count = diff_bugs(Bug(effect, ops))
    (fault,) = diff.faults
    assert set(ops) <= set(fault.ops)
    assert len(fault.ops) == (3 if "sum3_op" in ops else len(ops))  # sum3 has a second reader
    assert call_count <= 22
    assert ("stops a fusion" in fault.cause) == (effect == "scale")


@pytest.mark.parametrize(
    "bug", [Bug("scale", ["product1_op"]), *mark_extended(Bug("scale", FUSED_OPS))]
)
def test_the_saved_model_is_wrong_only_on_the_runtime(bug, tmp_path):
    diff, _ = diff_bugs(bug)
    path = diff.faults[0].save(tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert [node.name for node in onnx.load(path).graph.node] == bug.ops
    inputs = load_arrays(tmp_path / "inputs.npz")
    ((name, expected),) = load_arrays(tmp_path / "expected.npz").items()
    np.testing.assert_allclose(run_onnxruntime(path, inputs)[name], expected, rtol=1e-6)
    actual = FaultyRuntime([bug])(path, inputs)[name]
    np.testing.assert_allclose(actual, 1.05 * expected, rtol=1e-6)
    np.testing.assert_array_equal(load_arrays(tmp_path / "actual.npz")[name], actual)
    assert "1.05 times" in (tmp_path / "report.txt").read_text()


def test_a_computed_shape_is_a_weight_of_the_saved_model(tmp_path):
    diff, _ = diff_bugs(Bug("raise", ["Reshape"]))
    graph = onnx.load(diff.faults[0].save(tmp_path)).graph
    assert [value.name for value in graph.input] == ["sum6"]
    assert [tensor.name for tensor in graph.initializer] == ["shape"]


def test_faults_of_every_class_are_found_together():
    bugs = [Bug("raise", ["negated4_op"]), Bug("nan", ["biased0_op"]), Bug("scale", FUSED_OPS)]
    diff, _ = diff_bugs(*bugs, Bug("scale", ["active5_op"]))
    assert list_ops(diff) == [["biased0_op"], FUSED_OPS, ["negated4_op"], ["active5_op"]]


@pytest.mark.parametrize(
    "op_types", [["Tanh"], ["MatMul", "Add"], *mark_extended(["Tanh", "Neg", "Sub"])]
)
def test_every_instance_of_a_wrong_kernel_is_found_in_few_calls(op_types):
    diff, call_count = diff_bugs(Bug("scale", op_types))
    assert [len(ops) for ops in list_ops(diff)] == [len(op_types)] * 6
    assert len(diff.findings) == 1
    assert call_count <= 16


def test_an_unsupported_op_type_is_not_bisected_for_each_op():
    diff, call_count = diff_bugs(Bug("raise", ["Tanh"]))
    assert list_ops(diff) == [["active0_op"], ["active1_op"]]
    assert "4 later instances" in diff.faults[1].cause
    assert call_count <= 16


def test_an_op_that_the_error_names_is_tried_first():
    def run_model(path, inputs):
        if any(node.name == "negated4_op" for node in onnx.load(path).graph.node):
            raise RuntimeError("no kernel for node 'negated4_op'.")
        return run_onnxruntime(path, inputs)

    diff, call_count = diff_runtime(run_model)
    assert (list_ops(diff), call_count) == ([["negated4_op"]], 4)


def test_a_runtime_that_always_fails_has_no_faulty_op():
    def run_model(path, inputs):
        raise RuntimeError("no device")

    diff, call_count = diff_runtime(run_model)
    assert (diff.status, list_ops(diff), call_count) == ("mismatch", [[]], 4)
    assert "no device" in diff.faults[0].cause


def test_a_runtime_that_ignores_its_file_is_not_blamed_on_an_op():
    proto = build_network()

    def run_model(path, inputs):
        if "x" not in inputs:
            raise RuntimeError("no input x")
        return {"y": 2 * run_onnxruntime(proto, inputs)["y"]}

    diff, call_count = diff_runtime(run_model)
    assert (diff.status, list_ops(diff)) == ("mismatch", [[]])
    assert "subgraphs fail for another reason" in repr(diff)
    assert call_count <= 10


@pytest.mark.extended
def test_a_runtime_with_few_outputs_is_bisected():
    def run_model(path, inputs):
        if len(onnx.load(path).graph.output) > 4:
            raise RuntimeError("too many outputs")
        return FaultyRuntime([Bug("scale", ["active4_op"])])(path, inputs)

    assert list_ops(diff_runtime(run_model)[0]) == [["active4_op"]]


def test_dropped_outputs_and_other_widths_are_no_faults():
    def run_model(path, inputs):
        outputs = FaultyRuntime([Bug("scale", ["active4_op"])])(path, inputs)
        if len(outputs) > 4:
            del outputs["sum0"]
            outputs["shape"] = outputs["shape"].astype(np.int32)
            outputs["biased1"] = outputs["biased1"][0].astype(np.float64)
        return outputs

    diff, call_count = diff_runtime(run_model)
    assert (list_ops(diff), call_count) == ([["active4_op"]], 4)


@pytest.mark.extended
def test_an_error_that_only_extra_outputs_cause_is_not_reported():
    def run_model(path, inputs):
        outputs = FaultyRuntime([Bug("scale", FUSED_OPS)])(path, inputs)
        if len(outputs) > 20:
            outputs["product0"] = outputs["biased0"]  # as if an op had overwritten its input
        return outputs

    assert list_ops(diff_runtime(run_model)[0]) == [FUSED_OPS]


def test_a_wrong_shape_is_found_before_the_failure_that_it_causes():
    def run_model(path, inputs):
        proto = onnx.load(path)
        for node in find_chain_ends(proto.graph, ["active0_op", "negated0_op"]):
            node.op_type = "Flatten"
        for value in proto.graph.output:
            value.ClearField("type")
        try:
            return run_onnxruntime(proto, inputs)
        except Exception as error:
            raise RuntimeError("incompatible shapes") from error

    proto = build_network(2)
    proto.graph.node[5].input[0] = "negated0"  # no broadcast fails before the next MatMul
    diff, _ = diff_runtime(run_model, proto)
    assert list_ops(diff) == [["active0_op", "negated0_op"]]
    assert "gives shape [1, 64] in place of [1, 4, 16]" in diff.faults[0].cause


def has_dynamic_input(graph):
    return any(dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim)


@pytest.mark.parametrize(
    ("op_type", "expected_ops"), [("Reshape", ["y_op"]), (None, [])], ids=["one op", "any op"]
)
def test_a_failure_on_dynamic_dimensions_is_reproduced_with_them(op_type, expected_ops):
    def run_model(path, inputs):
        graph = onnx.load(path).graph
        if has_dynamic_input(graph) and any(op_type in (None, op.op_type) for op in graph.node):
            raise RuntimeError("unknown size")
        return run_onnxruntime(path, inputs)

    diff, _ = diff_runtime(run_model, build_network(2))
    assert list_ops(diff) == [expected_ops]
    assert "static shapes" in repr(diff)


def test_a_failure_on_a_constant_op_is_reproduced_with_it(tmp_path):
    def run_model(path, inputs):
        if find_chain_ends(onnx.load(path).graph, ["Constant", "Mul"]):
            raise RuntimeError("wrong type")
        return run_onnxruntime(path, inputs)

    body = "a = Sin(x)  two = Constant<value_float=2.0>()  b = Mul(a, two)  y = Cos(b)"
    diff, _ = diff_runtime(run_model, parse_model(f"(float[1, 4, 16] x) => (y) {{ {body} }}"))
    assert list_ops(diff) == [["b_op"]]
    with pytest.raises(RuntimeError, match="wrong type"):
        run_model(diff.faults[0].save(tmp_path), {})


def test_a_fault_that_does_not_recur_is_still_a_mismatch():
    factors = iter([2])

    def run_model(path, inputs):
        factor = next(factors, 1)
        return {name: factor * array for name, array in run_onnxruntime(path, inputs).items()}

    diff, call_count = diff_runtime(run_model)
    assert (diff.status, list_ops(diff)) == ("mismatch", [[]])
    assert "intermittent" in repr(diff)
    assert call_count <= 5


def test_large_tensors_are_observed_in_parts(monkeypatch):
    monkeypatch.setattr(observation, "MAX_OBSERVED_BYTES", 12 * INPUT.nbytes)
    diff, call_count = diff_bugs(Bug("scale", ["active4_op"]))
    assert (list_ops(diff), call_count, len(diff.table)) == ([["active4_op"]], 6, 33)


@pytest.mark.extended
def test_a_fault_of_the_model_is_not_blamed_on_the_runtime():
    wrong_proto = build_network()
    wrong_proto.graph.node[3].op_type = "Sigmoid"
    for bugs in ([], [Bug("scale", ["product4_op"])]):
        runner = InProcessRunner(FaultyRuntime(bugs))
        diff = gl.diff(gl.load(wrong_proto).on(runner), build_network(), INPUT)
        assert list_ops(diff) == [["active0_op"], *(bug.ops for bug in bugs)]
        assert "vendor" not in diff.faults[0].cause


@pytest.mark.extended
def test_the_reference_may_be_on_the_faulty_runtime():
    model = gl.load(build_network())
    runner = InProcessRunner(FaultyRuntime([Bug("scale", ["active2_op"])]))
    diff = gl.diff(model, model.on(runner), INPUT)
    assert list_ops(diff) == [["active2_op"]]
    assert diff.faults[0].cause.startswith("in the reference")


@pytest.mark.extended
def test_fixes_are_verified_on_the_runtime():
    wrong_proto = build_network(1)
    wrong_proto.graph.node[5].op_type = "Add"
    runner = InProcessRunner(FaultyRuntime([Bug("scale", ["active0_op"])]))
    history = gl.diff(gl.load(wrong_proto).on(runner), build_network(1), INPUT).apply_fixes()
    assert len(history.steps) == 1
    assert not history.verified
    assert [fault.ops for fault in history.remaining_faults] == [["active0_op"]]


def test_sequences_and_bodies_stay_inside_a_subgraph():
    text = """(float[4, 16] x) => (float[4, 16] y) {
        a = Relu(x)  parts = SplitToSequence(a)  b = ConcatFromSequence<axis=0>(parts)
        total = ReduceSum<keepdims=0>(b)  flag = Greater(total, zero)
        c = If(flag) <then_branch = g1 () => (float[4, 16] t) { t = Sin(b) },
                      else_branch = g2 () => (float[4, 16] e) { e = Cos(a) }>
        y = Exp(c) }"""
    proto = parse_model(text, zero=np.float32(0))
    for bug in (Bug("scale", ["c_op"]), Bug("raise", ["c_op"]), Bug("scale", ["b_op"])):
        diff, _ = diff_bugs(bug, proto=proto, inputs=INPUT[0])
        assert [ops[-1] for ops in list_ops(diff)] == bug.ops


def test_a_wrong_op_after_a_random_draw_is_found():
    body = "noise = RandomNormalLike(x)  a = Add(x, noise)  b = Sin(a)  y = Exp(b)"
    proto = parse_model(f"(float[1, 4, 16] x) => (y) {{ {body} }}")
    assert diff_bugs(proto=proto)[0].status == "inconclusive"
    diff, _ = diff_bugs(Bug("scale", ["b_op"]), proto=proto)
    assert (diff.status, list_ops(diff)) == ("mismatch", [["b_op"]])


def test_the_saved_model_of_an_old_file_is_valid(tmp_path):
    text = "(float[1, 4, 16] x, float[16] w) => (float[1, 4, 16] y) { a = Mul(x, w)  y = Sin(a) }"
    proto = parse_model(text, opset=8, w=make_random_array(16))
    proto.ir_version = 3  # each weight must be an input too
    diff, _ = diff_bugs(Bug("scale", ["a_op"]), proto=proto)
    onnx.checker.check_model(diff.faults[0].save(tmp_path))


# Interrupts and progress


def diff_until_interrupt(bugs, interrupted_call):
    call_numbers = iter(range(1, 100))

    def run_model(path, inputs):
        if next(call_numbers) == interrupted_call:
            raise KeyboardInterrupt
        return FaultyRuntime(bugs)(path, inputs)

    diff, call_count = diff_runtime(run_model)
    assert call_count == interrupted_call
    return diff


def test_an_interrupted_search_keeps_its_smallest_failing_subgraph(tmp_path):
    bugs = [Bug("raise", ["negated0_op"])]
    diff = diff_until_interrupt(bugs, 6)
    (fault,) = diff.faults
    assert diff.status == "mismatch"
    assert "negated0_op" in fault.ops
    assert 1 < len(fault.ops) < 10
    assert "interrupted" in repr(diff)
    with pytest.raises(RuntimeError, match="graph compiler"):
        FaultyRuntime(bugs)(fault.save(tmp_path), load_arrays(tmp_path / "inputs.npz"))


def test_an_interrupt_keeps_a_wrong_op_that_was_only_observed():
    diff = diff_until_interrupt([Bug("scale", ["active2_op"])], 3)
    assert list_ops(diff) == [["active2_op"]]


def test_an_interrupt_among_the_variants_is_no_match():
    diff = diff_until_interrupt([], 3)
    assert (diff.status, diff.reason) == (
        "inconclusive",
        "the diff was interrupted after 2 test cases",
    )


def test_each_call_of_a_search_reports_progress(monkeypatch):
    monkeypatch.setattr("graphlab.display._CALLBACK_DELAY_SECONDS", -1)
    monkeypatch.setattr("graphlab.display._CALLBACK_INTERVAL_SECONDS", -1)
    reports = []
    with redirect_progress(lambda description, count, total: reports.append((description, count))):
        diff_bugs(Bug("scale", ["active2_op"]))
    assert ("Calls of vendor", 2) in reports


def test_a_reduction_finds_exactly_the_needed_items():
    rng = random.Random(0)
    for _ in range(100):
        item_count = rng.randint(4, 1000)
        span = rng.choice([4, item_count])
        start = rng.randint(0, item_count - span)
        needed = set(rng.sample(range(start, start + span), rng.randint(1, 4)))
        tested_sets = set()

        def is_failing(items, needed=needed, tested_sets=tested_sets):
            tested_sets.add(frozenset(items))
            return needed.issubset(items)

        items = reduction.reduce_items(range(item_count), is_failing, lambda item: [item - 1])
        assert sorted(items) == sorted(needed)
        assert span > 4 or len(tested_sets) <= 18
