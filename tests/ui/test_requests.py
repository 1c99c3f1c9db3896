"""The requests of the front end, sent without a browser."""

import json
import queue
import threading
from collections import Counter
from pathlib import Path

import onnx
import pytest

import graphlab as gl
from graphlab.ui.files import append_upload_chunk
from graphlab.ui.request_server import RequestServer
from graphlab.ui.requests import RequestHandler
from tests.support.builders import expect_graphlab_error

TIMEOUT_SECONDS = 120


@pytest.fixture
def send_request():
    """A function that returns a request's result, or the response if that has an error."""
    explorer = gl.explore(gl.samples.cnn(True), reference=gl.samples.cnn())
    responses = queue.Queue()

    def collect_response(message, buffers):
        if "id" in message:
            responses.put(json.loads(buffers[0]) if buffers else message)

    def send_and_wait(method, **params):
        server.receive_request({"id": "0", "method": method, "params": params})
        return responses.get(timeout=TIMEOUT_SECONDS)

    server = RequestServer(RequestHandler(explorer), threading.Lock(), collect_response)
    yield send_and_wait
    server.close()


def test_a_tensor_is_pending_until_its_producer_has_run(send_request):
    (output,) = send_request("get_op_details", op_name="/stem/Conv")["outputs"]
    params = {"name": output["name"], "shape": None, "slice_selection": None}
    assert send_request("get_tensor_summary", **params) == {"pending_producer": "/stem/Conv"}
    send_request("get_diff")
    send_request("move_stepper", position=99)
    summary = send_request("get_tensor_summary", **params)
    assert summary["comparison"]["op"] == "/stem/Conv"
    selection = summary["slice_selection"]
    assert (
        send_request("get_slice", name=output["name"], slice_selection=selection)
        == summary["slice"]
    )


def test_the_diff_has_a_headline_and_a_subtitle(send_request):
    diff = send_request("get_diff")
    assert diff["headline"].startswith("mismatch: output error")
    assert diff["subtitle"].endswith("1 fault")


def test_a_fix_is_a_step_that_can_be_described_and_undone(send_request):
    assert not send_request("check_model", target="c")["ok"]
    send_request("apply_fix", target="c", finding_index=0)
    assert send_request("check_model", target="c")["ok"]
    assert {"before", "after"} <= send_request("describe_step", step_index=1).keys()
    send_request("undo_change")
    assert len(send_request("find_matches", rule_name="fold_batch_norm")) == 7


def test_errors_are_sent_as_responses(send_request):
    assert "has no op 'absent'" in send_request("get_op_details", op_name="absent")["error"]
    assert send_request("get_diff", unknown=1)["error"].startswith("TypeError")
    assert "no request" in send_request("__init__")["error"]


def test_a_directory_is_listed_without_hidden_files(send_request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "a.onnx").write_bytes(b"abc")
    (tmp_path / ".secret").touch()
    entries = send_request("list_directory", path=".")["entries"]
    assert [entry["path"] for entry in entries] == [str(tmp_path.parent), "models", "a.onnx"]
    assert entries[-1]["size"] == 3
    assert "Cannot list 'absent'" in send_request("list_directory", path="absent")["error"]


def test_an_upload_is_joined_from_chunks_and_stays_in_its_directory():
    append_upload_chunk("batch", "a.bin", memoryview(b"12"))
    assert Path(append_upload_chunk("batch", "a.bin", memoryview(b"3"))).read_bytes() == b"123"
    for names in (("..", "a.bin"), ("batch", "../a.bin"), ("batch", "/a.bin")):
        with expect_graphlab_error("not a file name"):
            append_upload_chunk(*names, memoryview(b""))


def test_a_background_request_yields_to_any_other():
    responses = queue.Queue()
    lock = threading.Lock()
    handler = RequestHandler(gl.explore(gl.samples.cnn()))
    server = RequestServer(handler, lock, lambda message, buffers: responses.put(message))
    with lock:
        for method in ("summarize_findings", "get_overview"):
            server.receive_request({"id": method, "method": method, "params": {}})
    assert responses.get(timeout=TIMEOUT_SECONDS)["error"] == "Stopped."
    assert responses.get(timeout=TIMEOUT_SECONDS) == {"id": "get_overview"}
    server.close()


def test_the_overview_counts_the_ops_the_weights_and_the_heaviest_blocks(send_request):
    proto = gl.samples.cnn()
    overview = send_request("get_overview")
    assert dict(overview["op_types"]) == Counter(node.op_type for node in proto.graph.node)
    weights = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    assert overview["weight_bytes"] == sum(weight.nbytes for weight in weights)
    assert overview["opsets"] == [str(proto.opset_import[0].version)]
    shares = [share for _, share in overview["blocks"]]
    assert shares == sorted(shares, reverse=True)
    assert 0.5 < sum(shares) <= 1
