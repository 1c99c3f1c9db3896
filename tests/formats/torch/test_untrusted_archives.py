"""Nothing in a .pt2 file runs as code, in graphlab or in the source that it generates."""

import json
import runpy

import pytest
import torch

import graphlab as gl
from graphlab.errors import UnsupportedConversionError
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import (
    IMAGE,
    MATRIX,
    PROGRAM_ENTRY,
    assert_trees_close,
    export_archive,
    make_entry_replacer,
    repack_archive,
)
from tests.support.torch_models import ControlFlow


@pytest.mark.parametrize(
    "target",
    ["torch.ops.aten.from_file.default", "torch.ops.debugprims.load_tensor.default", "os.getcwd"],
)
def test_an_op_with_side_effects_is_displayed_but_not_run(target, tmp_path):
    replace_target = make_entry_replacer(PROGRAM_ENTRY, b"torch.ops.aten.mean.dim", target.encode())
    stepper = gl.step(repack_archive(export_archive(tmp_path), replace_target))
    with expect_graphlab_error("not run|trusted=True"):
        stepper.finish()
    assert stepper.next_op == "mean"
    with pytest.raises(UnsupportedConversionError, match="cannot be written") as raised:
        stepper.model.save(tmp_path / "m.py")
    assert raised.value.op_names == ["mean"]


def test_an_unwritable_op_in_a_subgraph_is_named_with_its_parent(tmp_path):
    replace_target = make_entry_replacer(PROGRAM_ENTRY, b"torch.ops.aten.cos.default", b"os.getcwd")
    path = repack_archive(export_archive(tmp_path, ControlFlow(), (MATRIX,)), replace_target)
    with pytest.raises(UnsupportedConversionError) as raised:
        gl.load(path).save(tmp_path / "m.py")
    assert raised.value.op_names == ["cond", "cos"]


def test_text_in_an_archive_never_becomes_code(tmp_path):
    marker_path = tmp_path / "ran"
    payload = f"open({str(marker_path)!r}, 'w')"

    def insert_payload(entries):
        program = json.loads(entries[PROGRAM_ENTRY])
        program["guards_code"] = [f"L['x'].size()[0] > {payload}"]
        graph = program["graph_module"]["graph"]
        graph["nodes"][0]["metadata"]["nn_module_stack"] = "a,b\nraise SystemExit\n,c"
        graph["tensor_values"]["conv2d"]["sizes"][0] = {"as_expr": {"expr_str": payload}}
        tensor_name = json.dumps(f"_ = {payload} #")
        entries[PROGRAM_ENTRY] = json.dumps(program).replace('"relu_"', tensor_name).encode()

    path = export_archive(tmp_path, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    model = gl.load(repack_archive(path, insert_payload))
    model.save(tmp_path / "m.py")
    generated_module = runpy.run_path(tmp_path / "m.py")["Model"]()
    assert_trees_close(generated_module(IMAGE), gl.run(model, IMAGE))
    assert not marker_path.exists()
