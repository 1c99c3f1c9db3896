"""Which files a hub name downloads, from a local server that implements the hub's API."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import onnx
import pytest

from tests.support.builders import make_random_array, parse_model
from tests.support.paths import REPOSITORY_ROOT

pytest.importorskip("huggingface_hub")

COMMIT = "a" * 40
CLIENT_CODE = """
import graphlab as gl, numpy as np
print(gl.run("hf://acme/tiny@v1/onnx/model.onnx", np.ones(64, "f"))["y"][0])
try:
    gl.load("hf://acme/tiny@v2")
except gl.GraphlabError as error:
    print(error)
"""


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` as the revision v1 of one repository."""

    def do_HEAD(self):
        self.send_contents()

    def do_GET(self):
        self.wfile.write(self.send_contents())

    def send_contents(self):
        path = self.path.partition("?")[0]
        files = self.server.files
        status = 200
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            contents = json.dumps(entries).encode()
        elif path.endswith("/revision/v1"):
            contents = json.dumps({"id": "acme/tiny", "sha": COMMIT}).encode()
        elif f"/resolve/{COMMIT}/" in path:
            file_name = path.partition(f"{COMMIT}/")[2]
            self.server.requested_names.add(file_name)
            contents = files[file_name]
        else:
            status, contents = 404, b""
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(contents).hexdigest())
        self.send_header("Content-Length", str(len(contents)))
        self.end_headers()
        return contents

    def log_message(self, *arguments):
        pass


def run_client(tmp_path, port, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-c", CLIENT_CODE]
    result = subprocess.run(
        command, env=environment | variables, cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_file_comes_with_its_data_and_then_opens_offline(tmp_path):
    weight = make_random_array(64)
    model = parse_model("(float[64] x) => (float[64] y) { y = Mul(x, w) }", w=weight)
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="shard_0", size_threshold=0)
    needed_files = {
        "onnx/model.onnx": path.read_bytes(),
        "onnx/shard_0": (tmp_path / "shard_0").read_bytes(),
        "config.json": b"{}",
    }
    other_files = dict.fromkeys(["model.safetensors", "onnx/model_fp16.onnx", "code.py"], b"x")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = needed_files | other_files
        server.requested_names = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            value, message = run_client(tmp_path, server.server_port)
            offline_value, offline_message = run_client(
                tmp_path, server.server_port, HF_HUB_OFFLINE="1"
            )
        finally:
            server.shutdown()
    assert server.requested_names == needed_files.keys()
    assert float(value) == float(offline_value) == pytest.approx(weight[0])
    assert "has no such revision" in message
    assert offline_message.startswith("Cannot download hf://acme/tiny@v2")
