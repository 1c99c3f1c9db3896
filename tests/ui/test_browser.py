"""End-to-end tests of the Explorer in real JupyterLab."""

import re
import xml.etree.ElementTree

import jupyter_driver
import onnx
import pytest
from playwright.sync_api import expect

import graphlab as gl
from tests.support.browser import CNN_CELL, expect_repaint, select_search_result, wait_until_equal
from tests.support.builders import parse_model

BRANCHES = """(float[3] x, bool flag) => (float[3] y) {
    doubled = Add(x, x)
    y = If(flag) <then_branch = a () => (float[3] p) { p = Relu(doubled) },
                  else_branch = b () => (float[3] q) { q = Neg(x) }> }"""


def test_select_step_and_inspect_in_both_directions(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL)
    panel = explorer.locator(".gl-panel")
    notebook.run_python("e.selection = '/block.1/first/Conv'")
    expect(panel).to_contain_text("block.1.first.weight")
    # The tree lists the op's group once the layout is done and the camera has moved.
    expect(explorer.locator(".gl-tree .gl-selected").last).to_have_attribute("title", "first")
    notebook.run_python("e.selection = None")
    expect(explorer).to_have_attribute("data-selection", "")
    explorer.locator(".gl-graph").click()  # the camera has centred the op
    wait_until_equal(notebook, "e.selection", "/block.1/first/Conv")
    notebook.page.keyboard.press("r")
    wait_until_equal(notebook, "e.stepper.op", "/block.1/first/Conv")
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        notebook.page.keyboard.press(key)
    wait_until_equal(notebook, "[e.selection, e.position]", ["/block.1/first/Relu", 15])
    expect(panel).to_contain_text(
        notebook.run_python(expression="str(e.stepper[e.selection].max())")
    )
    panel.get_by_role("button", name="Show a grid along axis 1").click()
    expect(panel.locator(".gl-heat")).to_have_count(24)
    notebook.run_python("e.position = 3")
    expect(explorer.locator(".gl-counter")).to_have_text("3/32")
    expect(panel).to_contain_text("Not computed yet")
    for key in "abddm":  # JupyterLab's shortcuts, which must not reach the notebook
        notebook.page.keyboard.press(key)
    assert notebook.page.locator(".jp-CodeCell").count() == 1


def test_search_pan_zoom_and_groups_while_the_kernel_is_busy(open_explorer):
    notebook, explorer = open_explorer(
        CNN_CELL, "import threading; threading.Event().wait()", width=800
    )
    for query, match_count in (("relu", 7), ("/block.[01]/Add$/", 2), ("1x10", 3)):
        explorer.get_by_label("Search").fill(query)
        expect(explorer.locator(".gl-results")).to_contain_text(f"{match_count} found")
    explorer.get_by_label("Search").fill("")
    box = explorer.locator(".gl-graph").bounding_box()
    with expect_repaint(explorer):
        notebook.page.mouse.move(box["x"] + 30, box["y"] + 200)
        notebook.page.mouse.down()
        notebook.page.mouse.move(box["x"] + 90, box["y"] + 220, steps=4)
        notebook.page.mouse.up()
    with expect_repaint(explorer):
        notebook.page.keyboard.press("+")
    with expect_repaint(explorer):
        explorer.get_by_role("button", name="Open all groups").click()
    assert explorer.evaluate("root => root.scrollWidth <= root.clientWidth")


def test_stepping_through_a_rewrite_and_fixing_a_finding(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL)
    panel = explorer.locator(".gl-panel")
    explorer.get_by_role("tab", name="Passes").click()
    notebook.run_python("e.selection = '/head/Identity'")
    expect(panel).to_contain_text("its result is used")
    explorer.get_by_role("button", name="Apply remove_identity to /head/Identity").click()
    expect(panel).to_contain_text("32 → 31 ops in 1 step")
    panel.get_by_text("fold_batch_norm", exact=True).click()
    expect(panel).to_contain_text("7 matches")
    explorer.get_by_role("button", name="Apply fold_batch_norm", exact=True).click()
    expect(panel).to_contain_text("32 → 24 ops in 8 steps")
    explorer.get_by_label("Rewrite step", exact=True).fill("3")
    expect(explorer.locator(".gl-step-preview .gl-crumbs")).to_have_text(["before", "after"])
    expect(panel.locator(".gl-effect")).to_contain_text(
        re.compile(r"ops21memory traffic.*kB.*latency.*[µm]s")
    )
    wait_until_equal(notebook, "e.history_step", 3)
    explorer.get_by_role("tab", name="Doctor").click()
    expect(explorer.locator(".gl-step-preview")).to_be_hidden()
    explorer.get_by_label("target").select_option("c")
    expect(panel).to_contain_text("1 obstacle")
    panel.get_by_role("button", name="Show the op", exact=True).click()
    wait_until_equal(notebook, "e.selection", "/normalise/Div")
    explorer.get_by_role("button", name="Fix dynamic-shape").click()
    expect(panel).to_contain_text("no obstacle found")
    assert notebook.run_python("e.undo(); e.redo()", "e.model.inputs['image'].shape") == [
        1,
        3,
        64,
        64,
    ]


def test_latency_a_pass_side_by_side_and_saving(open_explorer, server):
    notebook, explorer = open_explorer(CNN_CELL)
    explorer.get_by_label("colour").select_option("latency")
    expect(explorer.locator(".gl-legend")).to_contain_text("ONNX Runtime's profiler")
    explorer.get_by_role("tab", name="Passes").click()
    explorer.get_by_role("button", name="Apply simplify").click()
    expect(explorer.locator(".gl-panel")).to_contain_text("32 → 22 ops")
    explorer.get_by_role("button", name="Show the other model").click()
    expect(explorer.locator(".gl-legend")).to_contain_text("10 only right")
    select_search_result(explorer, "/stem/Relu")
    expect(explorer.locator(".gl-crumbs").nth(1)).to_contain_text("Relu")
    explorer.get_by_role("button", name="Undo the last change").click()
    wait_until_equal(notebook, "len(e.model.ops)", 32)
    explorer.get_by_role("tab", name="Op").click()
    explorer.locator(".gl-tree").get_by_role("button", name="stem", exact=True).click()
    explorer.get_by_role("button", name="Save the model").click()
    expect(explorer.locator(".gl-status")).to_contain_text("Saved")
    assert list(gl.load(server.directory / "part.onnx").ops["op"]) == [
        "Conv",
        "BatchNormalization",
        "Relu",
    ]
    explorer.get_by_role("button", name="Save the model").click()
    expect(explorer.locator(".gl-status")).to_contain_text("exists")


def test_the_next_fault_shows_three_heat_maps(open_explorer):
    notebook, explorer = open_explorer(
        "import graphlab as gl\ne = gl.explore(gl.samples.cnn(True), reference=gl.samples.cnn())\ne"
    )
    expect(explorer.locator(".gl-panel")).to_contain_text("epsilon is 0.001")
    explorer.get_by_role("button", name="Next fault").click()
    wait_until_equal(
        notebook, "[e.selection, e.overlay]", ["/block.1/second/BatchNormalization", "error"]
    )
    expect(explorer.locator(".gl-heat")).to_have_count(3)
    explorer.press("ArrowRight")
    expect(explorer.locator(".gl-panel .gl-success")).to_contain_text("ok against /block.1/Add")


def test_the_diff_tab_shows_the_status_and_the_variant_that_exposes_a_fault(open_explorer, server):
    text = "(float[n, 4] x) => (float[n, 4] y) { m = ReduceMean(x, axes)  y = Sub(x, m) }"
    onnx.save(parse_model(text, axes=[0, 1]), server.directory / "mixing.onnx")
    onnx.save(parse_model(text, axes=[1]), server.directory / "rows.onnx")
    notebook, explorer = open_explorer(
        "import graphlab as gl\ne = gl.explore('mixing.onnx', reference='rows.onnx')\ne"
    )
    expect(explorer.locator(".gl-panel p").first).to_contain_text("mismatch: output error")
    expect(explorer.locator(".gl-card")).to_contain_text("seen with n=3")
    expect(explorer.locator(".gl-panel tr", has_text="generated inputs")).to_contain_text("match")
    explorer.get_by_role("button", name="Next fault").click()
    wait_until_equal(notebook, "e.selection", "m_op")


def test_subgraphs_errors_escaped_names_a_second_explorer_and_a_reload(open_explorer, server):
    name = "<img src=x onerror=\"window.hacked=1\"> '卷积' $x$ " + "n" * 500
    proto = parse_model(BRANCHES.replace("Add(x, x)", "acme.Mystery(x)"))
    proto.graph.node[0].name = name
    onnx.save(proto, server.directory / "odd.onnx")
    notebook, explorer = open_explorer(
        "import graphlab as gl\nodd = gl.explore('odd.onnx', height=400)\nodd",
        CNN_CELL,
        height=1400,
    )
    explorer.get_by_role("button", name="Run to the end").click()
    expect(explorer.locator(".gl-status")).to_contain_text(re.compile("acme::Mystery.*failed"))
    expect(explorer.locator(".gl-panel .gl-name")).to_have_text(name)
    select_search_result(explorer, "If")
    explorer.get_by_role("button", name="View then_branch").click()
    select_search_result(explorer, "Relu")
    expect(explorer.locator(".gl-crumbs")).to_have_text("odd.onnxthen_branchRelu")
    assert notebook.page.locator(".graphlab-explorer img").count() == 0
    assert notebook.run_python(expression="e.selection") is None
    notebook.run_python("e.position = 5")
    notebook.save()
    notebook.page.reload()
    notebook.wait_for_kernel()
    expect(notebook.page.locator(".gl-live[data-painted]")).to_have_count(2)
    second_explorer = notebook.page.locator(jupyter_driver.PAINTED_SELECTOR).nth(1)
    second_explorer.get_by_role("button", name="Step (→)").click()
    expect(second_explorer.locator(".gl-counter")).to_have_text("6/32")
    notebook.execute_command("apputils:change-theme", theme="JupyterLab Dark")
    expect(second_explorer).to_have_class(re.compile("gl-dark"))
    notebook.execute_command("apputils:change-theme", theme="JupyterLab Light")
    expect(second_explorer).not_to_have_class(re.compile("gl-dark"))


def test_png_svg_and_offline_html_exports(open_explorer, browser, tmp_path):
    notebook, explorer = open_explorer(CNN_CELL)
    for export_format in ("PNG", "SVG", "HTML"):
        with notebook.page.expect_download() as download:
            explorer.get_by_label("Export").select_option(export_format)
        download.value.save_as(tmp_path / f"view.{export_format.lower()}")
    assert (tmp_path / "view.png").read_bytes().startswith(b"\x89PNG")
    assert "Softmax" in xml.etree.ElementTree.parse(tmp_path / "view.svg").getroot().itertext()
    page = browser.new_page(offline=True)
    page.goto((tmp_path / "view.html").as_uri())
    offline_explorer = page.locator(jupyter_driver.PAINTED_SELECTOR)
    offline_explorer.get_by_label("colour").select_option("flops")
    select_search_result(offline_explorer, "Gemm")
    expect(offline_explorer.locator(".gl-panel")).to_contain_text("flops480 FLOP")
    page.close()


@pytest.mark.extended
def test_the_explorer_runs_in_notebook_7(browser, tmp_path):
    pytest.importorskip("notebook")
    server = jupyter_driver.Server(tmp_path, "notebook")
    try:
        explorer = server.open_notebook(browser, CNN_CELL).show_explorer()
        explorer.get_by_role("button", name="Run to the end").click()
        expect(explorer.locator(".gl-panel")).to_contain_text("float32[1, 10]")
        explorer.page.close()
    finally:
        server.close()


def test_quantizing_showing_the_integers_and_converting(open_explorer):
    notebook, explorer = open_explorer(CNN_CELL)
    panel = explorer.locator(".gl-panel")
    notebook.run_python("e.apply('quantize'); e.stepper.finish(); e.selection = '/stem/Conv'")
    explorer.get_by_role("tab", name="Tensor").click()
    expect(panel).to_contain_text(re.compile(r"scale [\d.]+, zero 0"))
    explorer.get_by_role("button", name="Show the integers").click()
    expect(panel).to_contain_text(re.compile("max255"))
    notebook.run_python("e.undo()")
    explorer.get_by_role("tab", name="Passes").click()
    explorer.get_by_role("button", name="Convert to ncnn").click()
    wait_until_equal(notebook, "e.model.format.name", "ncnn")


def test_flipped_sample_opens_and_its_report_works_offline(open_explorer, browser, tmp_path):
    report_path = tmp_path / "report.html"
    notebook, explorer = open_explorer(
        "import graphlab as gl\n"
        "samples = gl.samples.images()[:3]\n"
        "diff = gl.diff(gl.samples.cnn(broken=True), gl.samples.cnn(), samples=samples)\n"
        f"diff.save_report({str(report_path)!r})\n"
        "e = gl.explore(diff, sample=0)\ne"
    )
    explorer.get_by_role("button", name="Sample 2").click()
    expect(explorer.locator(".gl-panel")).to_contain_text("Sample 2 alone")
    assert notebook.run_python(expression="bool((e.stepper['image'] == samples[2]).all())")
    page = browser.new_page(offline=True)
    page.goto(report_path.as_uri())
    offline_explorer = page.locator(jupyter_driver.PAINTED_SELECTOR)
    offline_explorer.get_by_role("button", name="/block.1/second/BatchNormalization").click()
    offline_explorer.get_by_role("tab", name="Op").click()
    expect(offline_explorer.locator(".gl-panel")).to_contain_text("epsilon")
    page.close()
