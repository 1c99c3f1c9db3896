"""A module gives the same outputs when it is stepped, saved as .py or .pt2, or lowered to ONNX."""

import copy
import runpy

import onnx
import pytest
import torch
from torch.export import Dim

import graphlab as gl
from tests.support import torch_models as models
from tests.support.builders import expect_graphlab_error, run_onnxruntime
from tests.support.torch_helpers import IMAGE, MATRIX, assert_trees_close, export_archive

SEQUENCES = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
NESTED_ROWS = {"bias": MATRIX[0].clone(), "pair": [MATRIX[1].clone(), MATRIX[2].clone()]}

CASES = {
    "convolutional": (models.Convolutional, (IMAGE,)),
    "in place": (models.InPlace, (MATRIX,)),
    "multiple outputs": (models.MultiOutputOps, (MATRIX,)),
    "regions": (models.Regions, (MATRIX,)),
    "control flow": (models.ControlFlow, (MATRIX,)),
    "nested": (models.Nested, (MATRIX, NESTED_ROWS, 3)),
    "branching": (models.Branching, (MATRIX,)),
    "recurrent": (models.Recurrent, (SEQUENCES,)),
    "weight normed": (models.WeightNormed, (MATRIX,)),
}


def run_saved_files(model, inputs, directory):
    """The outputs of the generated source, and of the .pt2 in PyTorch and in graphlab."""
    model.save(directory / "m.py")
    model.save(directory / "m.pt2")
    generated_module = runpy.run_path(directory / "m.py")["Model"]()
    exported_module = torch.export.load(directory / "m.pt2").module()
    return [
        generated_module(*copy.deepcopy(inputs)),
        exported_module(*copy.deepcopy(inputs)),
        gl.run(directory / "m.pt2", inputs),
    ]


@pytest.mark.parametrize("case_name", CASES)
def test_every_execution_path_equals_eager_mode(case_name, tmp_path):
    module_class, inputs = CASES[case_name]
    module = module_class().eval()
    original_inputs = copy.deepcopy(inputs)
    original_state = copy.deepcopy(module.state_dict())
    model = gl.load(module, inputs)
    results = [
        gl.run(model),
        gl.run(model, inputs),
        gl.step(model, budget=0).finish().back(3).finish().outputs,
    ]
    assert_trees_close((inputs, module.state_dict()), (original_inputs, original_state))
    results += run_saved_files(model, inputs, tmp_path)

    is_stateful = case_name == "in place"
    if is_stateful:  # ONNX has no state
        with expect_graphlab_error("the reference updates 'calls' in each call"):
            gl.convert(model, "onnx")
    history = gl.convert(model, "onnx", verify=not is_stateful)
    assert [step.removed for step in history.steps] == [[name] for name in model.ops.index]
    added_names = []
    for step in history.steps:
        added_names += step.added
    assert sorted(added_names) == sorted(history.model.ops.index)
    if case_name != "regions":  # ONNX Runtime has no bfloat16 Gemm
        history.model.save(tmp_path / "m.onnx")
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        results.append(run_onnxruntime(tmp_path / "m.onnx", dict(model.example_inputs)))

    expected = module(*original_inputs)
    for actual in results:
        assert_trees_close(actual, expected)


def test_dynamic_dimensions_are_checked_and_preserved_in_every_format(tmp_path):
    module = models.FunctionModule(
        lambda matrix, vector: (matrix.flatten() * matrix.shape[0], vector[::2] + matrix.sum(1))
    )
    row_dim = Dim("rows", min=3, max=9)
    dynamic_shapes = (({0: row_dim, 1: Dim("columns")}, {0: 2 * row_dim}),)
    path = export_archive(tmp_path, module, (MATRIX, torch.randn(6)), dynamic_shapes=dynamic_shapes)
    model = gl.load(path)

    matrix_type, vector_type = model.inputs.values()
    row_symbol, column_symbol = matrix_type.shape
    assert vector_type.shape == (f"2*{row_symbol}",)
    flattened_type, _ = model.outputs.values()
    assert set(flattened_type.shape[0].split("*")) == {row_symbol, column_symbol}
    static_types = gl.load(model, dims={row_symbol: 4}).outputs.values()
    assert [tensor_type.shape for tensor_type in static_types] == [(16,), (4,)]

    valid_inputs = (torch.randn(5, 2), torch.randn(10))
    expected = module(*valid_inputs)
    model.save(tmp_path / "m.py")
    model.save(tmp_path / "m.pt2")
    generated_globals = runpy.run_path(tmp_path / "m.py")
    for saved_module in (
        generated_globals["Model"](),
        generated_globals["export_exported_program"]().module(),
        torch.export.load(tmp_path / "m.pt2").module(),
    ):
        assert_trees_close(saved_module(*valid_inputs), expected)
    for loaded_model in (model, gl.convert(model, "onnx").model):
        assert_trees_close(gl.run(loaded_model, valid_inputs), expected)

    violations = [(10, 20, "at most 9"), (2, 4, "at least 3"), (4, 9, r"equal 2\*")]
    for row_count, vector_length, requirement in violations:
        invalid_inputs = (torch.randn(row_count, 2), torch.randn(vector_length))
        with expect_graphlab_error(f"dimension 0 of input.*{requirement}"):
            gl.run(model, invalid_inputs)
        with pytest.raises(ValueError, match=requirement):
            generated_globals["Model"]()(*invalid_inputs)


def test_the_extra_files_of_an_archive_are_saved_again(tmp_path):
    program = torch.export.export(torch.nn.Linear(4, 2), (MATRIX,))
    torch.export.save(program, tmp_path / "in.pt2", extra_files={"labels.txt": "cat\ndog"})
    gl.load(tmp_path / "in.pt2").save(tmp_path / "out.pt2")
    extra_files = {"labels.txt": ""}
    torch.export.load(tmp_path / "out.pt2", extra_files=extra_files)
    assert extra_files == {"labels.txt": "cat\ndog"}
