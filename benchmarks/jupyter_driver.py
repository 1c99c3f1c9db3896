"""Drive a real Jupyter server in Chromium, for the browser tests and the benchmarks."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from playwright.sync_api import Browser, Locator, Page, sync_playwright

CHROMIUM_PATH = (
    os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
)
PAINTED_SELECTOR = ".graphlab-explorer[data-painted]"
MAX_CONNECTION_ATTEMPTS = 600
RETRY_SECONDS = 0.1

_EVALUATE_SCRIPT = """async ([code, expression]) => {
  const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
  const request = { code, silent: true, user_expressions: { value: expression } };
  return (await kernel.requestExecute(request).done).content;
}"""
_REPLACE_CELLS_SCRIPT = """(sources) => {
  const { sharedModel } = window.jupyterapp.shell.currentWidget.content.model;
  const oldCellCount = sharedModel.cells.length;
  sharedModel.insertCells(0, sources.map((source) => ({ cell_type: "code", source })));
  sharedModel.deleteCellRange(sources.length, sources.length + oldCellCount);
}"""
_KERNEL_IDLE_SCRIPT = (
    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
)


@contextlib.contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Yield a browser that can reach only the loopback address."""
    flags = [
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--disable-background-networking",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=flags)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port: int, process: subprocess.Popen[Any]) -> None:
    for _ in range(MAX_CONNECTION_ATTEMPTS):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        if process.poll() is not None:
            break
        time.sleep(RETRY_SECONDS)
    raise RuntimeError(f"No process is listening on port={port}.")


def create_isolated_environment(directory: Path) -> dict[str, str]:
    """Return variables that make a server ignore the user's settings and fetch no updates."""
    settings_directory = directory / "config/lab/user-settings/@jupyterlab/apputils-extension"
    settings_directory.mkdir(parents=True, exist_ok=True)
    (settings_directory / "notification.jupyterlab-settings").write_text(
        '{"fetchNews": "false", "checkForUpdates": false}'
    )
    (directory / "config/jupyter_server_config.json").write_text(
        '{"LabApp": {"extension_manager": "readonly"}}'
    )
    return os.environ | {
        "JUPYTER_CONFIG_DIR": str(directory / "config"),
        "JUPYTER_DATA_DIR": str(directory / "data"),
    }


class Server:
    def __init__(self, directory: Path, app: str = "jupyterlab") -> None:
        self.directory = directory
        self.port = find_free_port()
        self.token = secrets.token_hex()
        self._url_prefix = "doc/tree" if app == "jupyterlab" else "notebooks"
        self._notebook_indices = itertools.count()
        command = [
            sys.executable,
            "-m",
            app,
            "--no-browser",
            "--allow-root",
            "--expose-app-in-browser",
            "--ip=127.0.0.1",
            f"--port={self.port}",
            "--log-level=ERROR",
        ]
        environment = create_isolated_environment(directory) | {"JUPYTER_TOKEN": self.token}
        self._process = subprocess.Popen(command, cwd=directory, env=environment)
        wait_for_port(self.port, self._process)

    def open_notebook(
        self, browser: Browser, *cells: str, width: int = 1400, height: int = 900, scale: int = 1
    ) -> Notebook:
        name = f"notebook{next(self._notebook_indices)}.ipynb"
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        code_cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        notebook = nbformat.v4.new_notebook(cells=code_cells, metadata=metadata)
        nbformat.write(notebook, self.directory / name)
        page = browser.new_page(
            viewport={"width": width, "height": height}, device_scale_factor=scale
        )
        return Notebook(page, self.get_url(f"{self._url_prefix}/{name}"), self.directory / name)

    def open_file_browser(self, browser: Browser) -> Page:
        """Open JupyterLab in a workspace of its own, and wait until it lists the files."""
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(self.get_url(f"lab/workspaces/{secrets.token_hex(4)}"))
        page.wait_for_selector(".jp-DirListing-item", timeout=60_000)
        page.wait_for_selector("#jupyterlab-splash", state="detached", timeout=60_000)
        return page

    def get_url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.port}/{path}?token={self.token}"

    def count_kernels(self) -> int:
        with urllib.request.urlopen(self.get_url("api/kernels")) as response:
            return len(json.load(response))

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()


class Notebook:
    def __init__(self, page: Page, url: str, path: Path) -> None:
        self.page = page
        self.path = path
        self.errors: list[str] = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        page.goto(url)
        self.wait_for_kernel()

    def wait_for_kernel(self) -> None:
        self.page.wait_for_function(_KERNEL_IDLE_SCRIPT, timeout=60_000)

    def execute_command(self, name: str, **arguments: Any) -> None:
        script = "([name, args]) => { window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def replace_cells(self, *cells: str) -> None:
        self.page.evaluate(_REPLACE_CELLS_SCRIPT, cells)

    def interrupt_kernel(self) -> None:
        session = "window.jupyterapp.shell.currentWidget.sessionContext.session"
        self.page.evaluate(f"{session}.kernel.status === 'busy' && {session}.kernel.interrupt()")
        self.wait_for_kernel()

    def save(self) -> None:
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")

    def show_explorer(self, timeout: float = 60_000) -> Locator:
        """Run every cell, and return the first Explorer once it is painted."""
        self.execute_command("notebook:run-all-cells")
        # wait_for_function polls on every frame, but wait_for_selector only twice per second.
        script = f"() => Boolean(document.querySelector('{PAINTED_SELECTOR}'))"
        self.page.wait_for_function(script, timeout=timeout)
        return self.page.locator(".graphlab-explorer").first

    def run_python(self, code: str = "", expression: str = "None") -> Any:
        """Run `code` in the kernel, and return the JSON-serialisable value of `expression`."""
        # The kernel returns a repr, and the repr of a hex string contains no escape sequences.
        hex_expression = f"__import__('json').dumps({expression}).encode().hex()"
        reply = self.page.evaluate(_EVALUATE_SCRIPT, [code, hex_expression])
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        if result["status"] != "ok":
            raise RuntimeError(f"{result['ename']}: {result['evalue']}")
        hex_text = result["data"]["text/plain"].strip("'")
        return json.loads(bytes.fromhex(hex_text))

    def close(self) -> None:
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.close()
