"""The Explorer without code, in a saved notebook, and as a part of its notebook."""

import base64
import json
import re
from pathlib import Path

import jupyter_driver
import nbformat
import numpy as np
import onnx
import onnxruntime
from playwright.sync_api import expect

import graphlab as gl
from graphlab.ui.snapshot import MIME_TYPE
from tests.support.browser import (
    CNN_CELL,
    TIMEOUT_MS,
    expect_repaint,
    select_search_result,
    unpack_snapshot,
    wait_for_value,
    wait_until_equal,
)
from tests.support.builders import make_random_array, parse_model

SAMPLE_PATH = Path(__file__).with_name("samples") / "snapshot-version-1.ipynb"
# Drops a file on the Explorer, at a fraction of its width.
DROP_SCRIPT = """(root, [name, base64, fraction]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.fromBase64(base64)], name));
  const { left, width } = root.getBoundingClientRect();
  const clientX = left + fraction * width;
  root.dispatchEvent(new DragEvent("drop", { dataTransfer, clientX, cancelable: true }));
}"""


def run_onnxruntime(path, array):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: array})[0]


def read_saved_overlay_names(notebook):
    notebook.save()
    (output,) = nbformat.read(notebook.path, 4).cells[0].outputs
    return [overlay["name"] for overlay in unpack_snapshot(output.data[MIME_TYPE])["overlays"]]


def test_choose_compare_fix_convert_and_save_without_code(notebook, server, tmp_path):
    (server.directory / "models").mkdir()
    onnx.save(gl.samples.cnn(), server.directory / "models/cnn.onnx")
    notebook.replace_cells("import graphlab as gl\ne = gl.explore()\ne")
    notebook.execute_command("notebook:run-all-cells")
    explorer = notebook.page.locator(".graphlab-explorer")
    panel = explorer.locator(".gl-panel")
    explorer.get_by_role("button", name="models/").click()
    explorer.get_by_role("button", name="cnn.onnx").click()
    for text in ("opset", "float32[batch, 3, 64, 64]", "Heaviest blocks", "Conv7", "dynamic-shape"):
        expect(panel).to_contain_text(text)

    explorer.get_by_label("Open", exact=True).select_option("Inputs…")
    explorer.get_by_label("batch").fill("3")
    explorer.get_by_role("button", name="Generate").click()
    expect(panel).to_contain_text("float32[3, 3, 64, 64]")
    np.save(tmp_path / "image.npy", make_random_array(1, 3, 64, 64))
    explorer.get_by_role("button", name="Choose the inputs").click()
    explorer.get_by_label("Path or text").fill("absent.npy")
    explorer.get_by_label("Path or text").press("Enter")
    expect(explorer.get_by_role("dialog").locator(".gl-status")).to_contain_text("absent.npy")
    explorer.locator("input[type=file]").set_input_files(tmp_path / "image.npy")
    expect(panel).to_contain_text("float32[1, 3, 64, 64]")

    reference_data = base64.b64encode(gl.samples.cnn().SerializeToString()).decode()
    explorer.evaluate(DROP_SCRIPT, ["dropped.onnx", reference_data, 0.5])
    expect(panel.locator(".gl-banner")).to_contain_text(re.compile("^match.*against dropped.onnx"))
    explorer.get_by_role("tab", name="Doctor").click()
    explorer.get_by_role("button", name="Fix redundant-ops").click()
    expect(explorer.locator(".gl-title")).to_contain_text("22 ops")
    explorer.get_by_role("button", name="Show the other model").click()
    expect(explorer.locator(".gl-crumbs").nth(1)).to_contain_text("reference: dropped.onnx")
    explorer.get_by_label("Export").select_option("Model file…")
    explorer.get_by_label("File name").press("Enter")
    expect(explorer.locator(".gl-status")).to_contain_text(re.compile("Saved.*Verified", re.I))
    notebook.page.keyboard.press("Escape")
    explorer.get_by_role("tab", name="Passes").click()
    explorer.get_by_role("button", name="Convert to C", exact=True).click()
    wait_until_equal(notebook, "e.model.format.name", "C")

    other_input = make_random_array(1, 3, 64, 64, seed=1)
    saved_path = server.directory / "rewritten.onnx"
    expected = run_onnxruntime(server.directory / "models/cnn.onnx", other_input)
    np.testing.assert_allclose(run_onnxruntime(saved_path, other_input), expected, atol=1e-5)
    saved_bytes = saved_path.read_bytes()
    saved_path.unlink()
    explorer.get_by_text("Python for these actions").click()
    expect(explorer.get_by_label("Python code")).to_contain_text("convert('c')")
    script = explorer.get_by_label("Python code").text_content()
    assert notebook.run_python(script, "[diff.status, model.format.name]") == ["match", "C"]
    assert saved_path.read_bytes() == saved_bytes


def test_another_reference_replaces_the_result_of_the_first(open_explorer, server):
    onnx.save(gl.samples.cnn(True), server.directory / "broken.onnx")
    _, explorer = open_explorer(
        "import graphlab as gl\ngl.explore(gl.samples.cnn(), reference=gl.samples.cnn())"
    )
    banner = explorer.locator(".gl-banner")
    expect(banner).to_contain_text(re.compile("^match"))
    explorer.get_by_role("button", name="Choose a reference").click()
    explorer.get_by_role("button", name="broken.onnx").click()
    expect(banner).to_contain_text(re.compile("^mismatch.*against broken.onnx"))


def test_plain_keys_stay_in_the_explorer_and_shortcuts_reach_jupyterlab(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL, "second_cell = 1")
    page = notebook.page
    for control in (explorer.get_by_role("tab", name="Op"), explorer.get_by_label("stop at NaN")):
        control.focus()
        for key in ("m", "x", "b", "a", "d", "d", "j", "Shift+M", "ArrowDown"):
            page.keyboard.press(key)
        assert explorer.evaluate("root => root.contains(document.activeElement)")
    wait_until_equal(notebook, "bool(e.region)", True)
    assert page.locator(".jp-Cell").count() == page.locator(".jp-CodeCell").count() == 2

    explorer.locator(".gl-graph").click()
    page.keyboard.press("Control+s")
    wait_for_value(lambda: "second_cell" in notebook.path.read_text(), True)
    notebook.run_python("e.is_first = True")
    page.keyboard.press("Shift+Enter")
    wait_until_equal(notebook, "hasattr(e, 'is_first')", False)


def test_running_a_cell_again_frees_its_explorer_unless_a_variable_holds_it(open_explorer):
    cell = (
        "import weakref, graphlab as gl\n"
        "e = gl.explore(gl.samples.cnn())\n"
        "models.append(weakref.ref(e.model))\n"
        "e"
    )
    notebook, _ = open_explorer("models = []", cell)
    notebook.run_python("first = e")
    for run_count in (2, 3, 4):
        notebook.page.locator(".jp-Cell .jp-InputPrompt").nth(1).click()
        notebook.execute_command("notebook:run-cell")
        wait_until_equal(notebook, "len(models)", run_count)
    is_alive = "[model() is not None for model in models]"
    wait_until_equal(notebook, is_alive, [True, False, False, True])
    _, explorer = open_explorer("first")
    explorer.get_by_role("button", name="Step (→)").click()
    wait_until_equal(notebook, "first.position > 0", True)


def test_a_narrow_explorer_keeps_room_for_the_graph(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL, width=800)
    # The file browser takes this much from a window of 800 pixels.
    explorer.evaluate("root => { root.style.width = '368px' }")
    explorer.get_by_role("button", name="Show or hide the outline").click()
    assert explorer.locator(".gl-graph").bounding_box()["width"] >= 300
    for toolbar in explorer.locator(".gl-toolbar").all():
        assert toolbar.evaluate("toolbar => toolbar.scrollWidth <= toolbar.clientWidth")
    assert notebook.errors == []


def test_a_busy_kernel_never_leaves_the_previous_op_in_the_panel(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL)
    panel = explorer.locator(".gl-panel")
    notebook.run_python("e.position = 3; e.selection = '/stem/Conv'")
    explorer.get_by_role("tab", name="Tensor").click()
    expect(panel.locator(".gl-heat").first).to_be_visible()
    notebook.run_python("e.workspace.lock.acquire()")
    select_search_result(explorer, "/stem/Relu")
    expect(panel).to_have_text("Waiting for the kernel…")
    explorer.get_by_role("tab", name="Op").click()
    expect(panel.locator(".gl-name")).to_have_text("/stem/Relu")
    notebook.run_python("e.workspace.lock.release()")


def test_long_lists_tensor_attributes_and_the_nan_breakpoint(open_explorer, server):
    copies = "\n".join(f"c{index} = Identity(r)" for index in range(45))
    text = f"""(float[2] x) => (float[2] y) {{
        s = Shape(x)  k = ConstantOfShape <value = float[1] {{-7.25}}> (s)  a = Mul(k, k)
        n = Sub(x, a)  r = Sqrt(n)  {copies}
        y = Sum({", ".join(f"c{index}" for index in range(45))}) }}"""
    onnx.save(parse_model(text), server.directory / "wide.onnx")
    notebook, explorer = open_explorer("import graphlab as gl\ne = gl.explore('wide.onnx')\ne")
    panel = explorer.locator(".gl-panel")
    notebook.run_python("e.selection = 'k_op'")
    expect(panel).to_contain_text("float32[1] [-7.25]")
    notebook.run_python("e.selection = 'r_op'")
    panel.get_by_text("Show more (20 of 45)").click()
    panel.get_by_text("Show more (40 of 45)").click()
    expect(panel.get_by_role("button", name="c44_op")).to_be_visible()

    explorer.get_by_label("stop at NaN").check()
    explorer.get_by_role("tab", name="Passes").click()
    panel.get_by_text("remove_identity", exact=True).click()
    expect(panel).to_contain_text("Show more (20 of 45)")
    explorer.get_by_role("button", name="Apply remove_identity", exact=True).click()
    expect(explorer.locator(".gl-title")).to_contain_text("6 ops")
    explorer.get_by_role("button", name="Run to the end").click()
    expect(explorer.locator(".gl-status")).to_contain_text("Stopped by a breakpoint: NaN")
    wait_until_equal(notebook, "e.stepper.op", "r_op")


def test_traits_that_are_set_before_the_display_are_honoured(open_explorer):
    setup = "import graphlab as gl\ne = gl.explore(gl.rewrite(gl.samples.cnn()))\n"
    notebook, explorer = open_explorer(f"{setup}e.history_step = 2\ne.stop_at_nan = True\ne")
    expect(explorer.locator(".gl-slider output")).to_have_text(re.compile("^3/"))
    expect(explorer.locator(".gl-step-preview")).to_be_visible()
    expect(explorer.get_by_label("stop at NaN")).to_be_checked()
    assert notebook.run_python(expression="e.history_step") == 2
    _, explorer = open_explorer(f"{setup}e.region = ['/stem/Conv', '/stem/Relu']\ne")
    explorer.get_by_role("tab", name="Op").click()
    expect(explorer.locator(".gl-panel h3")).to_have_text("2 selected")


def test_a_quantized_model_has_its_layers_ranked(open_explorer):
    _, explorer = open_explorer(
        "import graphlab as gl\n"
        "model = gl.load(gl.samples.cnn(), gl.samples.image())\n"
        "gl.explore(gl.rewrite(model, 'quantize', verify=False).model, reference=model)"
    )
    panel = explorer.locator(".gl-panel")
    expect(panel.locator(".gl-banner")).to_contain_text("lossy")
    expect(panel).to_contain_text("if that layer alone stays in float32")
    gains = [float(text) for text in panel.locator(".gl-bar small").all_text_contents()]
    assert len(gains) > 1
    assert gains == sorted(gains, reverse=True)


def test_the_stored_sample_opens_untrusted_and_without_a_kernel(server, browser):
    sample = json.loads(SAMPLE_PATH.read_text())
    for packed_snapshot in ({"version": 99}, {"version": 1, "content": "AAAA"}):
        output = nbformat.v4.new_output("display_data", {MIME_TYPE: packed_snapshot})
        sample["cells"].append(nbformat.v4.new_code_cell(outputs=[output]))
    sample["metadata"]["kernelspec"] = {"name": "absent", "display_name": "Absent"}
    (server.directory / SAMPLE_PATH.name).write_text(json.dumps(sample))
    page = browser.new_page(viewport={"width": 1400, "height": 1400})
    page.set_default_timeout(TIMEOUT_MS)
    page.goto(server.get_url(f"doc/tree/{SAMPLE_PATH.name}"))
    page.locator(".jp-Dialog").get_by_role("button", name="No Kernel").click()

    explorer = page.locator(jupyter_driver.PAINTED_SELECTOR)
    panel = explorer.locator(".gl-panel")
    expect(panel).to_contain_text("Heaviest blocks")
    expect(explorer.get_by_label("colour").locator("option")).to_have_text(["op", "flops", "score"])
    explorer.get_by_label("colour").select_option("flops")
    select_search_result(explorer, "Gemm")
    for text in ("flops480 FLOP", "float32[24, 10] weight", "head.weight"):
        expect(panel).to_contain_text(text)
    with expect_repaint(explorer):
        page.keyboard.press("+")
    expect(page.locator(".graphlab-message")).to_have_text(
        [re.compile("version 99.*Update graphlab"), re.compile("damaged")]
    )
    page.close()


def test_the_saved_output_follows_the_overlays_and_replaces_the_widget_on_a_restart(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL)
    explorer.get_by_label("colour").select_option("latency")
    notebook.run_python("e.add_overlay({'/stem/Conv': 42}, 'score')")
    wait_for_value(lambda: sorted(read_saved_overlay_names(notebook)), ["latency", "score"])
    notebook.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    saved_explorer = notebook.page.locator(".gl-offline[data-painted]")
    saved_explorer.get_by_label("colour").select_option("score")
    select_search_result(saved_explorer, "/stem/Conv")
    expect(saved_explorer.locator(".gl-panel")).to_contain_text("score42")
