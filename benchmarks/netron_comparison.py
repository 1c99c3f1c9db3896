"""The Explorer in JupyterLab compared with Netron, in the same Chromium.

Each is timed from the call that opens a file, with its library imported, to a rendered graph.
"first s" is the first Explorer of a kernel and a page, and "painted s" is a later one. Nothing
about the model is cached between the two. "step ms" excludes the time of the op itself.
"""

import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jupyter_driver
import onnx
import synthetic
import zoo
from measurement import Row
from playwright.sync_api import Browser, Locator

GRAPH_GENERATOR_PATH = Path(__file__).parents[2] / "shared/tools/make_big_graph.py"
NETRON_RUN_COUNT = 3
KEY_PRESS_COUNT = 8
KEY_PRESS_INTERVAL_MS = 300
SETTLE_MS = 1000
"""JupyterLab is still busy for a moment after it has opened a notebook or cleared its outputs."""

# Pans the canvas once per frame, and returns the frames per second.
MEASURE_PAN_SCRIPT = """async (root) => {
  root.focus();
  const frameCount = 90;
  const canvas = root.querySelector(".gl-graph");
  const start = performance.now();
  for (let frame = 0; frame < frameCount; frame++) {
    canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 40, cancelable: true }));
    await new Promise(requestAnimationFrame);
  }
  return (1000 * frameCount) / (performance.now() - start);
}"""
# Presses a key, and returns the milliseconds until the panel shows another op or tensor, or null
# after a timeout.
MEASURE_KEY_SCRIPT = """(root, key) => new Promise((resolve) => {
  const start = performance.now();
  const panel = root.querySelector(".gl-panel");
  const previousText = panel.textContent;
  const observer = new MutationObserver(() => {
    if (panel.querySelector("h3") && panel.textContent !== previousText) {
      resolve(performance.now() - start);
      observer.disconnect();
    }
  });
  setTimeout(() => resolve(null), 3000);
  observer.observe(panel, { childList: true });
  root.dispatchEvent(new KeyboardEvent("keydown", { key }));
})"""
# Makes the kernel record the duration of each move of the stepper.
TIME_STEPS_CODE = """
import time
step_times_ms = []
def seek_and_time(*arguments, seek_position=e.stepper.seek_position, **options):
    start_time = time.perf_counter()
    result = seek_position(*arguments, **options)
    step_times_ms.append(1000 * (time.perf_counter() - start_time))
    return result
e.stepper.seek_position = seek_and_time
"""
NETRON_RENDERED_SCRIPT = """() =>
  document.body.classList.contains('default') && document.querySelector('#canvas .node')"""
GROUPS_EXPANDED_SCRIPT = "!document.querySelector('.gl-tree').textContent.includes('▸')"


def measure_netron_seconds(browser: Browser, path: Path) -> float:
    import netron

    page = browser.new_page(viewport={"width": 1400, "height": 900})
    port = jupyter_driver.find_free_port()
    url = f"http://127.0.0.1:{port}"
    # The cookie of a returning user skips the consent dialog. The browser reaches only loopback.
    timestamp_ms = int(time.time() * 1000)
    page.context.add_cookies([{"name": "consent", "value": str(timestamp_ms), "url": url}])
    page.on("dialog", lambda dialog: dialog.accept())
    start_time = time.perf_counter()
    netron.start(str(path), ("127.0.0.1", port), browse=False)
    page.goto(url)
    page.wait_for_function(NETRON_RENDERED_SCRIPT, timeout=120_000)
    seconds = time.perf_counter() - start_time
    page.close()
    netron.stop()
    return seconds


def measure_key_latency_ms(explorer: Locator, key: str) -> float:
    latencies = []
    for _ in range(KEY_PRESS_COUNT):
        latencies.append(explorer.evaluate(MEASURE_KEY_SCRIPT, key))
        explorer.page.wait_for_timeout(KEY_PRESS_INTERVAL_MS)
    # The first press is a warm-up. A press times out if two consecutive nodes have equal panels.
    return statistics.median(latency for latency in latencies[1:] if latency)


def measure_paint_seconds(notebook: jupyter_driver.Notebook) -> float:
    notebook.execute_command("notebook:clear-all-cell-outputs")
    notebook.page.wait_for_function("!document.querySelector('.graphlab-explorer')")
    notebook.page.wait_for_timeout(SETTLE_MS)
    start_time = time.perf_counter()
    explorer = notebook.show_explorer(timeout=300_000)
    seconds = time.perf_counter() - start_time
    # The overview is the last thing that the kernel computes without being asked.
    explorer.locator(".gl-panel h4").first.wait_for(timeout=300_000)
    notebook.run_python("with e.workspace.lock: pass")
    return seconds


def measure_explorer(server: jupyter_driver.Server, browser: Browser, path: Path) -> Row:
    notebook = server.open_notebook(browser, f"e = gl.explore({str(path)!r})\ne")
    notebook.run_python("import graphlab as gl; from graphlab.ui import explore")
    row: Row = {"first s": measure_paint_seconds(notebook)}
    row["painted s"] = measure_paint_seconds(notebook)
    explorer = notebook.page.locator(".graphlab-explorer")
    row["ops"] = notebook.run_python(expression="len(e.model.graph)")
    row["select ms"] = measure_key_latency_ms(explorer, "ArrowDown")
    notebook.run_python(TIME_STEPS_CODE)
    latency_ms = measure_key_latency_ms(explorer, "ArrowRight")
    row["op ms"] = statistics.median(notebook.run_python(expression="step_times_ms[1:]"))
    row["step ms"] = latency_ms - row["op ms"]

    start_time = time.perf_counter()
    explorer.get_by_role("button", name="Open all groups").click()
    notebook.page.wait_for_function(GROUPS_EXPANDED_SCRIPT, timeout=120_000)
    row["open all s"] = time.perf_counter() - start_time
    row["pan fps"] = explorer.evaluate(MEASURE_PAN_SCRIPT)
    notebook.close()
    return row


def write_deep_model(op_count: int, directory: Path) -> Path:
    path = directory / f"t{op_count}.onnx"
    if GRAPH_GENERATOR_PATH.exists():
        subprocess.run([sys.executable, GRAPH_GENERATOR_PATH, directory, str(op_count)], check=True)
    else:
        expert_count = 8
        layer_count = op_count // synthetic.count_ops_per_layer(expert_count)
        onnx.save(synthetic.build_mixture_of_experts(layer_count, expert_count), path)
    return path


def generate_cases(directory: Path) -> Iterator[tuple[str, Path, bool]]:
    """Yield each model's name and path, and whether it is small enough for Netron."""
    for name in ("ocr-rec", "minilm", "gpt2", "piper"):
        # Netron does not follow symbolic links, which the Hugging Face cache uses.
        path = directory / f"{name}.onnx"
        shutil.copy(zoo.MODELS[name](), path)
        yield name, path, True
    for op_count in (20_000, 200_000):
        yield "deep", write_deep_model(op_count, directory), False
    path = directory / "wide.onnx"
    onnx.save(synthetic.build_mixture_of_experts(layer_count=8, expert_count=64), path)
    yield "64 experts", path, False


def measure_model(
    server: jupyter_driver.Server, browser: Browser, path: Path, use_netron: bool
) -> Row:
    run_count = NETRON_RUN_COUNT if use_netron else 1
    runs = [measure_explorer(server, browser, path) for _ in range(run_count)]
    row: Row = {}
    for column in runs[0]:
        row[column] = statistics.median(run[column] for run in runs)
    netron_seconds = math.nan
    if use_netron:
        samples = [measure_netron_seconds(browser, path) for _ in range(run_count)]
        netron_seconds = statistics.median(samples)
    return row | {"Netron s": netron_seconds, "sooner": netron_seconds / row["painted s"]}


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, jupyter_driver.launch_chromium() as browser:
        server = jupyter_driver.Server(Path(directory))
        try:
            for name, path, use_netron in generate_cases(Path(directory)):
                yield {"model": name} | measure_model(server, browser, path, use_netron)
        finally:
            server.close()
