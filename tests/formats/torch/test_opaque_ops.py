"""A submodule that cannot be traced is one opaque op, which calls its code."""

import dataclasses
import gc
import pickle

import numpy as np
import pytest
import torch

import graphlab as gl
from tests.support import opaque_modules as modules
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import MATRIX, assert_matches_module, assert_trees_close
from tests.support.torch_models import FunctionModule


def create_network(activation):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), activation, torch.nn.Linear(6, 2)).eval()


def list_opaque_scopes(model):
    return [model.format.get_scope(node) for node in model.graph if node.domain == "opaque"]


@pytest.fixture(scope="module")
def reference():
    return gl.load(create_network(torch.nn.Tanh()), MATRIX)


@pytest.fixture(scope="module")
def model():
    return gl.load(create_network(modules.PointerTanh()), MATRIX)


@pytest.mark.parametrize(
    "create_activation",
    [
        modules.NumpyViewTanh,
        modules.NumpyTanh,
        modules.DlpackTanh,
        modules.ListTanh,
        modules.FallbackTanh,
        modules.InPlaceTanh,
        lambda: modules.ScratchTanh((3, 6)),
        lambda: modules.ScratchTanh((3, 6), caches_pointer=True),
    ],
)
def test_each_kind_of_raw_access_gives_one_op_that_matches(create_activation, reference):
    module = create_network(create_activation())
    module(MATRIX)  # a scratch buffer then holds the result already
    model = gl.load(module, MATRIX)
    assert len(model.graph) == 3
    assert list_opaque_scopes(model) == ["1"]
    assert_trees_close(gl.run(model, -2 * MATRIX), gl.run(reference, -2 * MATRIX))
    assert gl.diff(model, reference, vary_inputs=False).status == "match"


@pytest.mark.parametrize("module_class", [modules.NumpyViewTanh, modules.NumpyTanh])
def test_the_root_can_be_opaque(module_class):
    assert_trees_close(gl.run(gl.load(module_class(), MATRIX), -MATRIX), -MATRIX.tanh())


def test_the_op_is_described_stepped_and_profiled(model):
    assert "cannot trace 'PointerTanh'" in repr(model)
    assert model.get_node("pointer_tanh").attributes["gain"].value == 1
    assert "opaque_modules.py" in model.format.get_source_line(model.get_node("pointer_tanh"))
    stepper = gl.step(model).run_to("linear").set("linear", 0.5).run_to("pointer_tanh")
    assert_trees_close(stepper["pointer_tanh"], torch.full((3, 6), 0.5).tanh())
    assert gl.profile(model, runs=1).table.loc["pointer_tanh", "median_ms"] > 0


def test_saving_and_converting_are_refused_by_name(model, tmp_path):
    for suffix in (".pt2", ".py"):
        with expect_graphlab_error("'pointer_tanh'.*PointerTanh.forward"):
            model.save(tmp_path / f"model{suffix}")
    with expect_graphlab_error("'pointer_tanh'.*PointerTanh.forward"):
        gl.convert(model, "onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"gain": 1.001}, {"skipped_count": 1}])
def test_a_faulty_kernel_is_the_only_fault(options):
    module = create_network(modules.PointerTanh(**options))
    diff = gl.diff(module, create_network(torch.nn.Tanh()), MATRIX)
    assert [fault.ops for fault in diff.faults] == [["pointer_tanh"]]


def test_an_unwritten_element_is_nan():
    [output] = gl.run(modules.PointerTanh(skipped_count=2), MATRIX).values()
    assert np.isnan(output).ravel().tolist() == 10 * [False] + 2 * [True]


def test_a_fault_beside_a_correct_kernel_is_not_attributed_to_it(reference):
    module = create_network(modules.PointerTanh())
    module[0].bias.data += 0.1
    assert [fault.ops for fault in gl.diff(module, reference, MATRIX).faults] == [["linear"]]


def test_weights_are_inputs_and_rounding_to_tf32_is_lossy():
    linear = torch.nn.Linear(32, 16).eval()
    kernel = modules.PointerLinear(32, 16).eval()
    kernel.load_state_dict(linear.state_dict())
    inputs = torch.randn(8, 32)
    model = gl.load(kernel, inputs)
    assert model.parameters == 33 * 16
    assert model.runtime.machine_epsilon == 0
    assert_trees_close(gl.run(pickle.loads(pickle.dumps(model))), linear(inputs))
    kernel.truncates = True
    diff = gl.diff(kernel, linear, inputs, vary_inputs=False)
    expected_error = (kernel(inputs) - linear(inputs)).norm() / linear(inputs).norm()
    assert diff.status == "lossy"
    assert diff.output_error == pytest.approx(expected_error.item(), rel=1e-3)


def test_a_mutation_reaches_views_and_spares_earlier_tensors():
    def add_view(layer, x):
        doubled = 2 * x
        first_row = doubled[0]
        layer(doubled)
        return doubled + first_row

    module = modules.Caller(modules.InPlaceTanh(), add_view)
    model = gl.load(module, MATRIX)
    assert_matches_module(model, module, -MATRIX)
    assert_trees_close(gl.step(model).run_to("mul")["mul"], 2 * MATRIX)


def test_a_kernel_gets_the_strides_that_it_was_called_with():
    """The kernel ignores strides, so its result for a transposed input is wrong in eager mode."""
    module = modules.Caller(modules.PointerLinear(3, 2), lambda layer, x: layer(x.t()))
    stepper = gl.step(module, MATRIX).run_to("t")
    stepper.set("t", stepper["t"]).finish()
    assert_trees_close(stepper.outputs, module(MATRIX))


def test_a_kernel_is_not_called_with_other_sizes(model):
    kernel = model.runtime.create_kernel(model.get_node("pointer_tanh"))
    with expect_graphlab_error(r"float32\[3, 7\].*recorded with float32\[3, 6\]"):
        kernel(torch.zeros(3, 7))


def test_state_is_kept_within_a_call_and_reported():
    module = modules.Caller(modules.RunningSum((3, 4)), lambda layer, x: layer(x) + layer(x))
    model = gl.load(module, MATRIX)
    for _ in range(2):
        assert_trees_close(gl.run(model, -MATRIX), -3 * MATRIX)
    assert not module.layer.total.any()
    assert model.runtime.find_state() == ["layer.total"]


@dataclasses.dataclass
class Store:
    tensors: list


class StoringTanh(modules.NumpyTanh):
    def forward(self, x, store=None):
        self.last_result = super().forward(x)
        if store is None:
            return x.clone(), int(self.last_result.sum() > 0)
        store.tensors.append(self.last_result)
        return None


def read_from_argument(layer, x):
    store = Store([])
    layer(x, store=store)
    return store.tensors[0] + 1


def read_from_attribute(layer, x):
    layer(x)
    return layer.last_result + 1


@pytest.mark.parametrize(
    ("function", "expected_scope"), [(read_from_argument, "0/layer"), (read_from_attribute, "0")]
)
def test_a_result_that_is_not_returned_is_no_constant(function, expected_scope):
    module = torch.nn.Sequential(modules.Caller(StoringTanh(), function), torch.nn.Sigmoid())
    model = gl.load(module, MATRIX)
    assert list_opaque_scopes(model) == [expected_scope]
    assert_matches_module(model, module, -MATRIX)


def test_a_python_result_guards_the_recorded_path():
    module = modules.Caller(StoringTanh(), lambda layer, x: x * layer(x)[1])
    model = gl.load(module, MATRIX.abs())
    assert_matches_module(model, module, 2 * MATRIX.abs())
    with expect_graphlab_error("another path"):
        gl.run(model, -MATRIX.abs())


def test_an_op_whose_schema_omits_a_mutation_is_opaque(reference):
    library = torch.library.Library("graphlab_opaque_tests", "DEF")
    library.define("fill_tanh(Tensor x, Tensor result) -> ()")
    library.impl("fill_tanh", lambda x, result: (result.copy_(x.tanh()), None)[1], "CPU")
    library.impl("fill_tanh", lambda x, result: None, "Meta")

    def compute_tanh(x):
        result = torch.empty_like(x)
        torch.ops.graphlab_opaque_tests.fill_tanh(x, result)
        return result

    model = gl.load(create_network(FunctionModule(compute_tanh)), MATRIX)
    assert list_opaque_scopes(model) == ["1"]
    assert_trees_close(gl.run(model, -MATRIX), gl.run(reference, -MATRIX))


def test_a_submodule_that_the_recorder_rejects_is_opaque():
    class SparseProduct(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.adjacency = torch.eye(3).flip(0).to_sparse()

        def forward(self, x):
            return self.adjacency @ x if x.abs().sum() > 0 else x

    module = create_network(SparseProduct())
    assert_matches_module(gl.load(module, MATRIX), module, -MATRIX)


def test_a_failure_of_the_module_itself_is_reported():
    with expect_graphlab_error("fails on these inputs.*shapes cannot be multiplied"):
        gl.load(torch.nn.Sequential(modules.PointerTanh(), torch.nn.Linear(5, 2)), MATRIX)


def test_a_kernel_in_a_hook_of_the_root_is_refused():
    module = torch.nn.ReLU()
    module.register_forward_hook(lambda _, __, result: modules.PointerTanh()(result))
    with expect_graphlab_error("has a hook"):
        gl.load(module, MATRIX)


def test_dynamic_shapes_are_refused():
    with expect_graphlab_error("dynamic_shapes="):
        gl.load(modules.PointerTanh(), MATRIX, dynamic_shapes=({0: torch.export.Dim.AUTO},))


def test_a_copy_does_not_release_the_resource_of_the_original():
    released_names = []

    class Handle:
        def __del__(self):
            released_names.append("handle")

    class OwningTanh(modules.NumpyTanh):
        def __del__(self):
            released_names.append("module")

    module = OwningTanh()
    module.handle = Handle()
    gl.run(module, MATRIX)
    gc.collect()
    assert not released_names
