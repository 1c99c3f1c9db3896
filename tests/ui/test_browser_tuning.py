"""Quantization to an accuracy budget, from the Passes tab."""

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.deployment.test_tuning import SAMPLES, make_network
from tests.support.browser import TIMEOUT_MS

# It blocks in the second trial, and reports progress until Stop interrupts it.
METRIC_SOURCE = """
import itertools, time
from graphlab.display import iterate_with_progress

calls = itertools.count(1)

def score_sample(outputs, expected):
    if next(calls) == 40:
        for _ in iterate_with_progress(itertools.count(), "Blocked"):
            time.sleep(0.05)
    return -abs(outputs["y"] - expected["y"]).max()
"""


@pytest.mark.extended
def test_search_from_the_passes_tab_and_stop_it(notebook, tmp_path):
    onnx.save(make_network(), tmp_path / "net.onnx")
    (tmp_path / "metric.py").write_text(METRIC_SOURCE)
    (tmp_path / "samples").mkdir()
    for index, sample in enumerate(SAMPLES):
        np.save(tmp_path / "samples" / f"{index}.npy", sample)
    notebook.replace_cells(
        f"import graphlab as gl\nview = gl.explore({str(tmp_path / 'net.onnx')!r})\nview"
    )
    explorer = notebook.show_explorer()
    explorer.get_by_role("tab", name="Passes").click()
    explorer.get_by_label("Samples").fill(str(tmp_path / "samples"))
    explorer.get_by_label("Max drop").fill("0.5")
    explorer.get_by_text("More options").click()
    explorer.get_by_label("Metric").fill(f"{tmp_path / 'metric.py'}:score_sample")
    explorer.get_by_label("Score every recipe").check()
    explorer.get_by_role("button", name="Search", exact=True).click()
    expect(explorer.locator(".gl-status")).to_contain_text("Blocked", timeout=TIMEOUT_MS)
    explorer.get_by_role("button", name="Stop").click()
    expect(explorer.get_by_text("Budget met")).to_be_in_viewport(timeout=TIMEOUT_MS)
    expect(explorer.get_by_text("interrupted after 1 trial")).to_be_visible()
    expect(explorer.locator(".gl-pareto circle")).to_have_count(2)
    assert notebook.run_python(expression="view.history.steps[-1].rule") == "quantize"
