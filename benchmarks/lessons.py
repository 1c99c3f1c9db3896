"""Each lesson's time and peak memory, including its kernel and the kernel's child processes."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import nbclient
import nbformat
import psutil
from measurement import Row

LESSONS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SAMPLING_SECONDS = 0.05


def run_lesson(path: Path) -> nbformat.NotebookNode:
    """Return the executed notebook, with a solved copy of its exercise as an extra last cell."""
    notebook = nbformat.read(path, as_version=4)
    (exercise,) = (cell for cell in notebook.cells if "solution" in cell.metadata)
    solution = exercise.metadata["solution"]
    solved_source = exercise.source.replace(solution["replace"], solution["with"])
    notebook.cells.append(nbformat.v4.new_code_cell(solved_source))
    with tempfile.TemporaryDirectory() as directory:
        return nbclient.execute(notebook, cwd=directory, store_widget_state=False)


def measure_child_resident_bytes() -> int:
    total_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total_bytes += process.memory_info().rss
    return total_bytes


def generate_rows() -> Iterator[Row]:
    for path in LESSONS:
        start_time = time.perf_counter()
        peak_bytes = 0
        thread = threading.Thread(target=run_lesson, args=[path])
        thread.start()
        while thread.is_alive():
            peak_bytes = max(peak_bytes, measure_child_resident_bytes())
            time.sleep(SAMPLING_SECONDS)
        seconds = time.perf_counter() - start_time
        yield {"lesson": path.stem, "s": seconds, "peak GB": peak_bytes / 1e9}
