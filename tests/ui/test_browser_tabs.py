"""The JupyterLab extension's tabs, and the `graphlab` command that opens one."""

import os
import subprocess
import sys
import urllib.error
import urllib.request

import jupyter_driver
import onnx
import pytest
from playwright.sync_api import expect

import graphlab as gl
from tests.support.browser import TIMEOUT_MS, select_search_result, wait_for_value

MODEL_NAME = 'it\'s "一" model.onnx'


@pytest.fixture(scope="module")
def shared_page(server, browser):
    onnx.save(gl.samples.cnn(True), server.directory / MODEL_NAME)
    onnx.save(gl.samples.cnn(), server.directory / "original.onnx")
    (server.directory / "damaged.onnx").write_bytes(b"\x08\x07\x3a\xff")
    page = server.open_file_browser(browser)
    page.set_default_timeout(TIMEOUT_MS)
    yield page
    page.close()


@pytest.fixture
def page(shared_page, server):
    """JupyterLab with its file browser. Closing the test's tab must end its kernel."""
    yield shared_page
    shared_page.evaluate("window.jupyterapp.shell.currentWidget.close()")
    wait_for_value(server.count_kernels, 0)


def find_file(container, name):
    return container.locator(".jp-DirListing-item", has_text=name)


def test_a_double_click_opens_a_tab_that_survives_a_reload_and_never_writes(page, server):
    path = server.directory / MODEL_NAME
    original_bytes = path.read_bytes()
    find_file(page, MODEL_NAME).dblclick()
    explorer = page.locator(jupyter_driver.PAINTED_SELECTOR)
    expect(explorer.locator(".gl-title")).to_contain_text("32 ops")
    select_search_result(explorer, "/stem/Relu")
    explorer.press("r")
    expect(explorer.locator(".gl-heat").first).to_be_visible()
    explorer.press("Control+s")
    explorer.get_by_role("tab", name="Passes").click()
    explorer.get_by_role("button", name="Apply simplify").click()
    expect(explorer.locator(".gl-title")).to_contain_text("22 ops")

    page.reload()
    expect(explorer.locator(".gl-title")).to_contain_text("22 ops")
    assert server.count_kernels() == 1
    assert path.read_bytes() == original_bytes
    assert list(server.directory.glob(".ipynb_checkpoints/*.onnx")) == []


def test_compare_with_sets_the_reference_and_a_crash_offers_to_open_again(page):
    find_file(page, MODEL_NAME).click(button="right")
    page.get_by_role("menuitem", name="Compare with…").click()
    dialog = page.locator(".jp-Dialog")
    find_file(dialog, "original.onnx").click()
    dialog.get_by_role("button", name="Select").click()
    panel = page.locator(".gl-panel")
    expect(panel).to_contain_text("epsilon is 0.001")
    kernel = "window.jupyterapp.shell.currentWidget.context.sessionContext.session.kernel"
    page.evaluate(f"void {kernel}.requestExecute({{ code: 'import os; os._exit(1)' }})")
    page.get_by_role("button", name="Open again").click()
    expect(panel).to_contain_text("epsilon is 0.001")


def test_a_damaged_file_gives_its_error_and_takes_a_file_from_the_file_browser(page):
    find_file(page, "damaged.onnx").dblclick()
    explorer = page.locator(".graphlab-explorer")
    expect(explorer.locator(".gl-status")).to_contain_text("damaged.onnx")
    expect(explorer).to_contain_text("Open a model")
    find_file(page, "original.onnx").hover()
    page.mouse.down()
    page.mouse.move(800, 400, steps=4)
    expect(explorer.get_by_text("Open as the model")).to_be_visible()
    page.mouse.up()
    expect(page.locator(jupyter_driver.PAINTED_SELECTOR)).to_contain_text("original.onnx")


def test_open_in_notebook_runs_a_cell_with_the_model(shared_page):
    find_file(shared_page, MODEL_NAME).click(button="right")
    shared_page.get_by_role("menuitem", name="Open in notebook").click()
    explorer = shared_page.locator(f".jp-Notebook {jupyter_driver.PAINTED_SELECTOR}")
    expect(explorer).to_contain_text(MODEL_NAME)
    shared_page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")


@pytest.mark.extended
def test_the_command_opens_a_tab_in_the_working_directory_behind_a_token(browser, tmp_path):
    working_directory = tmp_path / "project"
    working_directory.mkdir()
    onnx.save(gl.samples.cnn(True), tmp_path / MODEL_NAME)
    onnx.save(gl.samples.cnn(), working_directory / "original.onnx")
    port = jupyter_driver.find_free_port()
    arguments = [os.path.join("..", MODEL_NAME), "--reference=original.onnx", f"--port={port}"]
    with subprocess.Popen(
        [sys.executable, "-m", "graphlab.cli", *arguments, "--no-browser"],
        cwd=working_directory,
        env=jupyter_driver.create_isolated_environment(tmp_path),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = next(line.split()[1] for line in process.stdout if line.startswith("JupyterLab:"))
            assert url.startswith(f"http://127.0.0.1:{port}/")
            with pytest.raises(urllib.error.HTTPError, match="403"):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/api/contents")
            page = browser.new_page()
            page.goto(url)
            explorer = page.locator(jupyter_driver.PAINTED_SELECTOR)
            expect(explorer).to_contain_text(MODEL_NAME)
            expect(explorer).to_contain_text("epsilon is 0.001")
            expect(find_file(page, "original.onnx")).to_be_visible()
            page.close()
        finally:
            process.terminate()
    assert os.listdir(working_directory) == ["original.onnx"]
