"""`History`: steps, replay, undo and redo, and the inspection of one step."""

import graphlab as gl
from graphlab import passes
from tests.support.builders import expect_graphlab_error


def test_history_records_and_replays_each_step(cnn):
    history = gl.rewrite(cnn)
    assert history.verified
    assert (len(cnn.ops), len(history.model.ops)) == (32, 22)
    tensor = "/stem/BatchNormalization_output"
    removed = ["/stem/Conv", "/stem/BatchNormalization"]
    assert history.steps[1] == gl.Step("fold_batch_norm", removed, ["/stem/Conv"], {tensor: tensor})
    assert [len(history.after(count).ops) for count in range(11)] == list(range(32, 21, -1))
    assert set(gl.rewrite(cnn, ["remove_identity"]).table["rule"]) == {"remove_identity"}


def test_rule_applies_to_one_match_with_undo_and_redo(cnn):
    history = gl.rewrite(cnn, [])
    matches = history.matches("fold_batch_norm")
    assert len(matches) == 7
    assert history.why_not("fold_batch_norm", matches[0]) is None
    assert history.why_not("fold_batch_norm", "/stem/Relu") == "it is Relu, not BatchNormalization"

    history.apply("fold_batch_norm", at=matches[3])
    assert history.matches("fold_batch_norm") == matches[:3] + matches[4:]
    assert len(history.apply("fold_batch_norm").model.ops) == 25

    assert len(history.undo(2).model.ops) == 27
    assert len(history.steps) == 5
    assert history.verified
    assert len(history.redo().model.ops) == 26
    assert history.undo(99).model is cnn
    assert len(history.redo(99).steps) == 7
    assert len(history.undo(7).apply("remove_identity").redo().steps) == 1

    message = "remove_dead_code does not apply to '/stem/Relu': its result is used"
    with expect_graphlab_error(message):
        history.apply("remove_dead_code", at="/stem/Relu")


def test_atomic_stage_has_no_intermediate_models(cnn):
    history = gl.rewrite(cnn, passes.onnxruntime("basic"), verify=False)
    with expect_graphlab_error(rf"atomic stage .* Use steps=0 or steps={len(history.steps)}"):
        history.after(1)


def test_step_is_extracted_and_measured(cnn):
    history = gl.rewrite(cnn)
    for step_index in (7, 1):  # forward, then backward
        before, after = history.around(step_index)
        expected_types = [node.op_type for node in before.graph if "Norm" not in node.op_type]
        assert [node.op_type for node in after.graph] == expected_types
    effect = history.effect(1)
    assert list(effect["ops"]) == [2, 1]
    assert (effect["latency_ms"] > 0).all()
    activation_bytes = 24 * 32 * 32 * 4
    assert effect["traffic_bytes"].diff()["after"] == -(2 * activation_bytes + 3 * 24 * 4)
    assert list(history.effect()["ops"]) == [32, 22]
