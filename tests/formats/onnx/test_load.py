"""Loading, displaying and saving ONNX models."""

import networkx as nx
import onnx
import pytest

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_dense_model,
    parse_model,
    run_onnxruntime,
)
from tests.support.graph_texts import BRANCHES


def test_networkx_has_a_node_per_op_and_an_edge_per_use():
    proto = parse_model("(float[n, 4] x) => (y) { a = LeakyRelu<alpha = 0.5>(x)  y = Mul(a, a) }")
    graph = gl.load(proto).to_networkx()
    assert isinstance(graph, nx.MultiDiGraph)
    assert list(graph) == ["a_op", "y_op"]
    assert graph.nodes["a_op"]["op"] == "LeakyRelu"
    assert graph.nodes["a_op"]["attributes"] == {"alpha": 0.5}
    expected_edge = {"tensor": "a", "shape": ("n", 4), "dtype": "float32"}
    assert [edge for *_, edge in graph.edges(data=True)] == [expected_edge, expected_edge]


def test_tables_list_scopes_shapes_and_costs():
    model = gl.load(gl.samples.cnn(), dims={"batch": 2})
    conv = model.ops.loc["/block.0/first/Conv"]
    assert conv["scope"] == "block.0/first"
    assert conv["shape"] == (2, 24, 32, 32)
    assert conv["parameters"] == 24 * 24 * 9
    assert conv["flops"] == 2 * (2 * 24 * 32 * 32) * (24 * 9)
    tensors = model.tensors.loc[["image", "stem.weight", "scores"]]
    assert list(tensors["kind"]) == ["input", "weight", "output"]


def test_missing_and_repeated_names_become_unique_and_others_are_kept():
    proto = parse_model(
        "(float[2] x) => (y) { a = Relu(x)  b = Relu(a)  c = Relu(b)  d = Relu(c)  y = Relu(d) }"
    )
    for node, name in zip(proto.graph.node, ["", "n", "n", "n_1", "Relu_0"], strict=True):
        node.name = name
    serialized_proto = proto.SerializeToString()
    names = list(gl.load(proto).ops.index)
    assert len(set(names)) == 5
    assert (names[1], *names[3:]) == ("n", "n_1", "Relu_0")
    assert proto.SerializeToString() == serialized_proto


def test_subgraphs_are_viewable_and_implicit_inputs_are_edges():
    model = gl.load(parse_model(BRANCHES))
    assert list(model.to_networkx().edges()) == [("doubled_op", "y_op")]
    assert [op for _, op in model.to_networkx("y_op", "then_branch").nodes(data="op")] == ["Relu"]
    with expect_graphlab_error("then_branch"):
        model.to_networkx("y_op")


def test_local_functions_are_one_op_with_a_viewable_body(tmp_path):
    proto = parse_model("""(float[n] x) => (y) { y = local.Scale<by = 3.0>(x) }
        <domain: "local", opset_import: ["": 18]>
        Scale <by> (a) => (b) { c = Constant<value_float: float = @by>()  b = Mul(a, c) }""")
    model = gl.load(proto)
    assert len(model.to_networkx()) == 1
    assert len(model.to_networkx("y_op")) == 2
    assert model.outputs["y"].shape == ("n",)
    model.save(tmp_path / "again.onnx")
    for source in (model, tmp_path / "again.onnx"):
        assert gl.run(source, [1.0, 2.0])["y"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a = acme.Mystery(x)  y = Relu(a)", "a_op.*acme::Mystery"),
        ("a = Add(x, ghost)  y = Relu(a)", "ghost"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Neg(x)  y = Relu(x)", "second time"),
        ("a = Conv(x)  y = Relu(a)", "a_op.*Conv"),
    ],
)
def test_invalid_model_loads_and_reports_error_on_run(text, expected_message):
    model = gl.load(parse_model(f"(float[2] x) => (float[2] y) {{ {text} }}"))
    assert (
        len(model.to_networkx()) == len(model.ops) == gl.explore(model).graph_views[0].op_count == 2
    )
    for run_model in (gl.run, gl.profile):
        with expect_graphlab_error(expected_message):
            run_model(model)


def test_unsorted_graph_runs():
    proto = parse_model("(float[1] x) => (y) { y = Neg(a)  a = Abs(x) }")
    assert gl.run(proto, [-2.0])["y"].tolist() == [-2]


def test_save_preserves_metadata(tmp_path):
    proto = onnx.shape_inference.infer_shapes(make_dense_model())
    proto.producer_name = "exporter"
    proto.doc_string = "model description"
    proto.graph.node[0].doc_string = "node description"
    proto.metadata_props.add(key="labels", value="cat,dog")
    proto.graph.node[0].metadata_props.add(key="namespace", value="here")
    gl.load(proto).save(tmp_path / "m.onnx")
    saved_proto = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(saved_proto, full_check=True)
    assert saved_proto.producer_name == "exporter"
    assert saved_proto.doc_string == "model description"
    assert saved_proto.metadata_props == proto.metadata_props
    assert saved_proto.graph.input == proto.graph.input
    first_node = saved_proto.graph.node[0]
    assert first_node.doc_string == "node description"
    assert first_node.metadata_props[0].value == "here"


def test_extracted_subgraph_runs_standalone(tmp_path):
    gl.load(make_dense_model()).extract(["c_op", "d_op"]).save(tmp_path / "part.onnx")
    stepper = gl.step(make_dense_model()).finish()
    assert_outputs_close(
        run_onnxruntime(tmp_path / "part.onnx", {"b": stepper["b"]}), {"d": stepper["d"]}
    )


def test_names_are_escaped_in_html_summaries():
    proto = parse_model("(float[2] x) => (y) { y = Relu(x) }")
    proto.graph.name = proto.graph.node[0].name = "<img src=x>"
    results = [
        gl.load(proto),
        gl.step(proto).step(),
        gl.profile(proto),
        gl.diff(proto, proto),
        gl.rewrite(proto),
    ]
    for result in results:
        assert "&lt;img" in result._repr_html_() and "<img" not in result._repr_html_()
        assert len(str(result)) < 300


def test_map_output_saves_runs_and_diffs(tmp_path):
    text = """(float[n, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(p) }"""
    proto = parse_model(text)
    gl.rewrite(proto).model.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").graph.output == proto.graph.output
    assert gl.run(tmp_path / "m.onnx", [[0.0, 0.0]])["y"] == [{7: 0.5, 8: 0.5}]
    assert gl.diff(proto, proto).ok and len(gl.profile(proto).table) == 2
