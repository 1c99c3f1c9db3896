"""From a double-click in JupyterLab's file browser to a drawn graph, compared with Netron.

The time includes the start of the tab's kernel, and its imports.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jupyter_driver
import zoo
from measurement import Row
from netron_comparison import measure_netron_seconds
from playwright.sync_api import Page

MODEL_NAMES = ("ocr-rec", "piper")
RUN_COUNT = 3
POLL_INTERVAL_MS = 200
PAINTED_SCRIPT = f"() => Boolean(document.querySelector('{jupyter_driver.PAINTED_SELECTOR}'))"


def measure_tab_seconds(server: jupyter_driver.Server, page: Page, file_name: str) -> float:
    file_row = page.locator(".jp-DirListing-item", has_text=file_name)
    file_row.hover()
    start_time = time.perf_counter()
    file_row.dblclick()
    page.wait_for_function(PAINTED_SCRIPT, timeout=120_000)
    seconds = time.perf_counter() - start_time
    page.evaluate("window.jupyterapp.shell.currentWidget.close()")
    while server.count_kernels():
        page.wait_for_timeout(POLL_INTERVAL_MS)
    return seconds


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, jupyter_driver.launch_chromium() as browser:
        paths = [Path(directory, f"{name}.onnx") for name in MODEL_NAMES]
        for path in paths:
            shutil.copy(zoo.MODELS[path.stem](), path)
        server = jupyter_driver.Server(Path(directory))
        try:
            page = server.open_file_browser(browser)
            for path in paths:
                tab_samples = []
                netron_samples = []
                for _ in range(RUN_COUNT):
                    netron_samples.append(measure_netron_seconds(browser, path))
                    tab_samples.append(measure_tab_seconds(server, page, path.name))
                tab_seconds = statistics.median(tab_samples)
                netron_seconds = statistics.median(netron_samples)
                yield {
                    "model": path.stem,
                    "tab s": tab_seconds,
                    "Netron s": netron_seconds,
                    "sooner": netron_seconds / tab_seconds,
                }
        finally:
            server.close()
