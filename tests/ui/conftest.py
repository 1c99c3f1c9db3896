"""Real JupyterLab in Chromium. The tests of one module share a server, a page and a kernel."""

import jupyter_driver
import pytest

from tests.support.browser import TIMEOUT_MS


@pytest.fixture(scope="module")
def browser():
    if not jupyter_driver.CHROMIUM_PATH:
        pytest.skip("Chromium is not on the path, and CHROMIUM is not set")
    with jupyter_driver.launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    lab_server = jupyter_driver.Server(tmp_path_factory.mktemp("lab"))
    yield lab_server
    lab_server.close()


@pytest.fixture(scope="module")
def shared_notebook(server, browser):
    notebook = server.open_notebook(browser, "")
    notebook.page.set_default_timeout(TIMEOUT_MS)
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(shared_notebook):
    """The module's notebook. After the test it is idle, and the Explorer has raised no error."""
    yield shared_notebook
    shared_notebook.interrupt_kernel()
    errors = [error for error in shared_notebook.errors if "blob:" in error or "graphlab" in error]
    shared_notebook.errors.clear()
    assert errors == []


@pytest.fixture
def open_explorer(notebook):
    """A function that runs `cells` alone in the notebook, and returns it and its first Explorer."""

    def run_cells(*cells, width=1400, height=900):
        notebook.page.set_viewport_size({"width": width, "height": height})
        notebook.replace_cells(*cells)
        return notebook, notebook.show_explorer(timeout=TIMEOUT_MS)

    return run_cells
