"""Helpers for the tests that drive JupyterLab. Their fixtures are in tests/ui/conftest.py."""

import base64
import contextlib
import gzip
import json
import time

from playwright.sync_api import expect

# Each wait ends as soon as its condition holds. The timeout only bounds a failure.
TIMEOUT_SECONDS = 120
TIMEOUT_MS = 1000 * TIMEOUT_SECONDS
POLL_INTERVAL_SECONDS = 0.05
expect.set_options(timeout=TIMEOUT_MS)

CNN_CELL = "import graphlab as gl\ne = gl.explore(gl.samples.cnn(), gl.samples.image())\ne"


def unpack_snapshot(packed_snapshot):
    """Decode a snapshot as docs/snapshot-format.md says."""
    return json.loads(gzip.decompress(base64.b64decode(packed_snapshot["content"])))


def wait_for_value(get_value, expected):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    actual = get_value()
    while actual != expected and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
        actual = get_value()
    assert actual == expected


def wait_until_equal(notebook, expression, expected):
    wait_for_value(lambda: notebook.run_python(expression=expression), expected)


def select_search_result(explorer, text):
    explorer.get_by_label("Search").fill(text)
    explorer.get_by_label("Search").press("Enter")
    explorer.get_by_label("Search").press("Escape")


@contextlib.contextmanager
def expect_repaint(explorer):
    """After the block, wait until the graph's pixels differ from those before it."""
    canvas = explorer.locator(".gl-graph").first.element_handle()
    # The next frame draws any change that is pending from before the block.
    canvas.evaluate("() => new Promise(requestAnimationFrame)")
    previous_image = canvas.evaluate("canvas => canvas.toDataURL()")
    yield
    explorer.page.wait_for_function(
        "([canvas, image]) => canvas.toDataURL() !== image", arg=[canvas, previous_image]
    )
