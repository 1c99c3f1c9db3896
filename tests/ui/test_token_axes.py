"""Which axes of a tensor the Tensor tab labels with tokens."""

import pytest

import graphlab as gl
from graphlab.ui.tensor_panel import summarize_tensor
from graphlab.ui.token_axes import describe_token_axes
from graphlab.ui.workspace import Workspace
from tests.support.builders import make_random_array, parse_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(assumed|padded):UserWarning")


def load_attention_model(length, texts):
    """The hidden size is 3, as is the token count of "abc"."""
    proto = parse_model(
        f"""(int64[N,{length}] input_ids) => (float[N,{length},{length}] scores) {{
            hidden = Gather(table, input_ids)
            keys = Transpose<perm=[0,2,1]>(hidden)
            scores = MatMul(hidden, keys)
        }}""",
        table=make_random_array(256, 3),
    )
    return gl.load(proto, texts)


def find_axes(model, name):
    value = model.get_value(name)
    description = describe_token_axes(model, value, model.types[value].shape)
    return description and description["axes"]


@pytest.mark.parametrize("texts", ["abc", ["abc", "de", "f"]])
def test_size_that_equals_the_token_count_by_chance_is_not_labelled(texts):
    model = load_attention_model("T", texts)
    axes = [find_axes(model, name) for name in ("hidden", "keys_op", "scores", "table")]
    assert axes == [[1], [2], [1, 2], None]


def test_static_model_is_labelled_by_size():
    model = load_attention_model(4, "ab")
    description = describe_token_axes(model, model.get_value("hidden"), (1, 4, 3))
    assert description == {"axes": [1], "tokens": [["a", "b", "", ""]]}


def test_tensor_summary_has_the_tokens():
    workspace = Workspace(load_attention_model("T", "ab"))
    workspace.stepper.finish()
    summary = summarize_tensor(workspace.analysis, "scores", {}, as_integers=False).result
    assert summary["token_axes"] == {"axes": [1, 2], "tokens": [["a", "b"]]}
