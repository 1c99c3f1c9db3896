"""The drawing of graphs and tensors in real JupyterLab."""

import io
import re
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import wait_for_value
from tests.support.builders import parse_model

CHAIN_LENGTH = 220
"""More ops than are drawn with their shapes at once."""

# Returns the RGB of a canvas's top-left pixel, and the count of its distinct colours.
READ_CANVAS_SCRIPT = """(canvas) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return [[...data.slice(0, 3)], new Set(new Uint32Array(data.buffer)).size];
}"""
# Returns the count of edges in an SVG document, and that of the boxes that an edge passes through.
FIND_CROSSED_BOXES_SCRIPT = """(svgText) => {
  const host = document.body.appendChild(document.createElement("div"));
  host.innerHTML = svgText;
  const boxes = [...host.querySelectorAll("rect")].map((box) => box.getBBox());
  const paths = [...host.querySelectorAll("svg > path")];
  const points = paths.flatMap((path) =>
    Array.from({ length: path.getTotalLength() }, (_, length) => path.getPointAtLength(length)));
  host.remove();
  const isInside = ({ x, y }, box) =>
    x > box.x + 1 && x < box.x + box.width - 1 && y > box.y + 1 && y < box.y + box.height - 1;
  return [paths.length, boxes.filter((box) => points.some((point) => isInside(point, box))).length];
}"""


@pytest.fixture
def save_model(server):
    def save_parsed_model(file_name, text, **weights):
        onnx.save(parse_model(text, **weights), server.directory / file_name)

    return save_parsed_model


@pytest.fixture
def explore_model(open_explorer):
    """A function that shows `gl.explore(arguments)` as `e`, and returns its element."""

    def run_cell(arguments):
        _, explorer = open_explorer(
            f"import graphlab as gl, numpy as np\ne = gl.explore({arguments})\ne"
        )
        return explorer

    return run_cell


def export_view(explorer, export_format):
    with explorer.page.expect_download() as download:
        explorer.get_by_label("Export").select_option(export_format)
    return download.value.path().read_bytes()


def list_drawn_texts(explorer):
    """The SVG export is drawn by the same code as the canvas."""
    return set(ElementTree.fromstring(export_view(explorer, "SVG")).itertext())


def search_text(explorer, text):
    explorer.get_by_label("Search").fill(text)
    return explorer.locator(".gl-results")


@pytest.mark.extended
def test_stepping_through_quantization_pairs_shows_each_result(save_model, explore_model):
    text = """(float[2, 3] x) => (float[2, 3] y) {
        qx = QuantizeLinear(x, scale, zero)  dx = DequantizeLinear(qx, scale, zero)
        a = Relu(dx)  qa = QuantizeLinear(a, scale, zero)  da = DequantizeLinear(qa, scale, zero)
        b = Neg(da)  qb = QuantizeLinear(b, scale, zero)  y = DequantizeLinear(qb, scale, zero) }"""
    save_model("qdq.onnx", text, scale=np.float32(0.1), zero=np.int8(0))
    explorer = explore_model("'qdq.onnx'")
    panel = explorer.locator(".gl-panel")
    for tensor_name in ("a", "b", "y"):
        explorer.press("ArrowRight")
        expect(panel.locator(".gl-name")).to_have_text(tensor_name)
        expect(panel.locator(".gl-heat")).to_have_count(1)


def test_the_edges_of_a_split_have_their_own_shapes_and_the_theme_switches(
    notebook, save_model, explore_model
):
    text = """(float[2, 10] x) => (y) {
        a, b = Split<axis = 1>(x, sizes)  c = Neg(a)  y = Concat<axis = 1>(c, b, a) }"""
    save_model("split.onnx", text, sizes=[3, 7])
    explorer = explore_model("'split.onnx'")
    assert {"2×10", "2×3", "2×7", "2×13"} <= list_drawn_texts(explorer)

    canvas = explorer.locator(".gl-graph").element_handle()
    for theme, expected_background in (("Dark", [21, 24, 29]), ("Light", [250, 251, 252])):
        notebook.execute_command("apputils:change-theme", theme=f"JupyterLab {theme}")
        notebook.page.wait_for_function(
            f"([canvas, rgb]) => ({READ_CANVAS_SCRIPT})(canvas)[0].join() === rgb.join()",
            arg=[canvas, expected_background],
        )
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
        background, colour_count = canvas.evaluate(READ_CANVAS_SCRIPT)
        assert background == expected_background
        assert colour_count > 20


def test_models_that_match_have_no_marks_and_a_fault_has_one(save_model, explore_model):
    signature = "(float[2, 3] x) => (float[2, 3] y)"
    save_model("a.onnx", f"{signature} {{ n = Neg(x)  m = Add(n, n)  y = Exp(m) }}")
    save_model("b.onnx", f"{signature} {{ m = Mul(x, k)  y = Exp(m) }}", k=np.float32(-2))
    save_model("c.onnx", f"{signature} {{ m = Mul(x, k)  y = Exp(m) }}", k=np.float32(-3))
    explorer = explore_model("'a.onnx', reference='b.onnx', side_by_side=True")
    expect(explorer.locator(".gl-legend small").last).to_have_text("outputs: match")
    assert list_drawn_texts(explorer).isdisjoint("+−Δ!")
    explorer = explore_model("'c.onnx', reference='b.onnx', side_by_side=True")
    expect(explorer.locator(".gl-legend")).to_contain_text("outputs: mismatch · Δ 1 changed")


def test_a_long_graph_gets_shapes_real_dimensions_and_legible_exports(
    notebook, save_model, explore_model
):
    ops = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(CHAIN_LENGTH))
    text = f"""(float[batch_size, sequence_length] x) => (y) {{
        t0 = Flatten<axis = 0>(x)  {ops}  y = Abs(t{CHAIN_LENGTH}) }}"""
    save_model("chain.onnx", text)
    explorer = explore_model("'chain.onnx'")
    # Flatten, Abs and the output have this shape too.
    expect(search_text(explorer, "1×d₁")).to_contain_text(f"{CHAIN_LENGTH + 3} found")
    results = search_text(explorer, "/^Neg$/")
    expect(results.locator(".gl-row")).to_have_count(50)
    results.get_by_role("button", name=re.compile(r"Show more \(50 of \d+\)")).click()
    expect(results.locator(".gl-row")).to_have_count(100)
    search_text(explorer, "")

    explorer.get_by_role("button", name="Open all groups").click()
    expect(explorer.locator(".gl-tree")).not_to_contain_text("▸")
    explorer.get_by_role("button", name="Fit to view").click()
    assert {"Flatten", "Abs", "1×d₁"} <= list_drawn_texts(explorer)
    image = Image.open(io.BytesIO(export_view(explorer, "PNG")))
    min_box_pitch = 40
    assert image.height * image.width >= CHAIN_LENGTH * min_box_pitch * 100

    size = notebook.run_python("e.stepper.finish()", "e.stepper['y'].size")
    wait_for_value(lambda: f"1×{size}" in list_drawn_texts(explorer), True)


def test_search_finds_tensors_weights_and_ops_in_subgraphs(save_model, explore_model):
    text = """(float[3] x, bool flag) => (float[3] y) {
        scaled = Mul(x, gain)
        y = If(flag) <then_branch = a () => (float[3] p) { p = Softsign(scaled) },
                      else_branch = b () => (float[3] q) { q = Neg(x) }> }"""
    save_model("branches.onnx", text, gain=np.float32([1, 2, 7]))
    explorer = explore_model("'branches.onnx'")
    explorer.get_by_role("tab", name="Tensor").click()
    expect(search_text(explorer, "scaled").locator(".gl-row").first).to_contain_text("tensor")
    search_text(explorer, "gain").locator(".gl-row", has_text="weight").click()
    expect(explorer.locator(".gl-panel")).to_contain_text(re.compile("gain.*max7"))
    search_text(explorer, "softsign").locator(".gl-row", has_text="in then_branch").click()
    expect(explorer.locator(".gl-crumbs")).to_have_text("branches.onnxthen_branchSoftsign")


def test_a_thin_heat_map_keeps_its_proportions_and_explains_nan(save_model, explore_model):
    text = "(float[4, 128] x) => (y) { a = Log(x)  b = Transpose(a)  y = Flatten<axis = 0>(b) }"
    save_model("thin.onnx", text)
    inputs = "{'x': np.linspace(-1, 1, 512, dtype='float32').reshape(4, 128)}"
    explorer = explore_model(f"'thin.onnx', {inputs}")
    panel = explorer.locator(".gl-panel")
    for tensor_name, expected_ratio in (("a", 32), ("b", 1 / 32)):
        explorer.press("ArrowRight")
        expect(panel.locator(".gl-name")).to_have_text(tensor_name)
        actual_ratio = panel.evaluate("""(panel) => {
          const { width, height } = panel.querySelector(".gl-heat").getBoundingClientRect();
          return width / height;
        }""")
        assert actual_ratio == pytest.approx(expected_ratio, rel=0.05)
        expect(panel.locator(".gl-non-finite")).to_have_text("NaN")
    explorer.press("ArrowRight")
    expect(panel).to_contain_text("1×512 is too thin to draw to scale")


def test_no_edge_of_the_static_picture_crosses_a_box(notebook, save_model):
    text = """(float[2] x) => (y) {
        a = Neg(x)  b = Abs(x)  c = Exp(x)  d = Add(a, b)  e = Mul(d, c)  f = Sub(e, a)
        y = Sum(f, x, b, c) }"""
    save_model("skips.onnx", text)
    svg_text = notebook.run_python(
        "gl.explore('skips.onnx').save('skips.svg')",
        "__import__('pathlib').Path('skips.svg').read_text()",
    )
    edge_count, crossed_box_count = notebook.page.evaluate(FIND_CROSSED_BOXES_SCRIPT, svg_text)
    assert (edge_count, crossed_box_count) == (14, 0)
