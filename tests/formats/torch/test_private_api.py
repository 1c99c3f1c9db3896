"""Each wrapper of a private PyTorch API works, and no other module uses such an API."""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from graphlab.formats.torch import private_api
from graphlab.formats.torch.diagnostics import suppress_warnings
from tests.support.paths import REPOSITORY_ROOT
from tests.support.torch_models import trace_module

aten = torch.ops.aten

PRIVATE_TORCH_PATH = re.compile(r"torch(\.\w+)*\._[A-Za-z][\w.]*")
PRIVATE_ATTRIBUTES = {
    "__tensor_flatten__",
    "_base",
    "_buffers",
    "_cdata",
    "_compiled_call_impl",
    "_guards_code",
    "_modules",
    "_orig_mod",
    "_packed_params",
    "_parameters",
    "_schema",
    "_torchdynamo_orig_callable",
}


def test_pytrees_are_flattened_and_rebuilt():
    tree = {"first": 1, "rest": [2, (3,)]}
    leaves, spec = private_api.flatten_tree(tree)
    assert leaves == private_api.get_tree_leaves(tree) == [1, 2, 3]
    assert private_api.unflatten_tree([4, 5, 6], spec) == {"first": 4, "rest": [5, (6,)]}
    assert private_api.find_tree_tensors([tree, torch.ones(1)]) == [torch.ones(1)]
    assert private_api.is_tree_leaf(1)
    assert not private_api.is_tree_leaf(tree)


def test_pytree_paths_are_formatted_as_subscripts():
    tree = {"rest": [2]}
    [(path, leaf)], spec = private_api.flatten_tree_with_paths(tree)
    assert private_api.format_tree_path(path) == "['rest'][0]"
    assert private_api.unflatten_tree([leaf], spec) == tree
    assert private_api.map_tree_with_paths(lambda path, _: len(path), tree) == {"rest": [2]}


def test_pytrees_are_mapped():
    assert private_api.map_tree(str, (1, [2])) == ("1", ["2"])
    assert private_api.map_tree_tensors(torch.numel, (torch.ones(3), "text")) == (3, "text")


def test_overloads_and_packets_are_distinguished():
    assert private_api.is_op_overload(aten.add.Tensor)
    assert not private_api.is_op_overload(aten.add)
    assert private_api.is_op_packet(aten.add)
    assert not private_api.is_op_packet(aten.add.Tensor)


def test_only_an_overload_has_a_schema():
    schema = private_api.get_op_schema(aten.add_.Tensor)
    assert schema.is_mutable
    assert [argument.name for argument in schema.arguments] == ["self", "other", "alpha"]
    for function in (torch.sym_max, torch.ops.higher_order.cond, None):
        assert private_api.get_op_schema(function) is None


class OpLogger(private_api.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **(kwargs or {}))


def test_a_dispatch_mode_observes_ops_unless_it_is_disabled():
    tensor = torch.ones(2)
    with OpLogger() as logger:
        tensor.sin()
        with private_api.disable_dispatch_modes():
            tensor.cos()
    assert logger.functions == [aten.sin.default]


def test_torchscript_loads_and_calls_the_traced_convolution(tmp_path):
    inputs = torch.ones(1, 1, 3)
    trace_module(torch.nn.Conv1d(1, 1, 1), inputs).save(tmp_path / "model.pt")
    with suppress_warnings():
        module = private_api.find_torchscript_loader()(tmp_path / "model.pt", map_location="cpu")
    with torch.inference_mode(), OpLogger() as logger:
        module(inputs)
    assert any(map(private_api.is_traced_convolution, logger.functions))
    assert not private_api.is_traced_convolution(aten.convolution.default)


def test_a_view_has_its_own_id_and_a_base():
    tensor = torch.ones(2, 2)
    view = tensor[0]
    assert private_api.get_tensor_id(view) != private_api.get_tensor_id(tensor)
    assert private_api.get_view_base(view) is tensor
    assert private_api.get_view_base(tensor) is None


def test_a_wrapper_subclass_lists_its_inner_tensors():
    wrapper = TwoTensor(torch.ones(2), torch.zeros(2))
    assert private_api.is_wrapper_subclass(wrapper)
    assert not private_api.is_wrapper_subclass(wrapper.a)
    assert private_api.get_inner_tensors(wrapper) == {"a": wrapper.a, "b": wrapper.b}


def test_quantized_tensors_are_made_from_integers():
    integers = torch.tensor([3, 5], dtype=torch.int8)
    scales = torch.tensor([0.5, 2.0], dtype=torch.float64)
    with suppress_warnings():
        per_tensor = private_api.make_per_tensor_quantized(integers, 0.5, 1)
        per_channel = private_api.make_per_channel_quantized(
            integers, scales, torch.tensor([1, 0]), 0
        )
    assert per_tensor.dequantize().tolist() == [1, 2]
    assert per_channel.dequantize().tolist() == [1, 10]


def test_packed_weights_are_found_and_rebuilt():
    with suppress_warnings():
        module = torch.nn.Sequential(torch.ao.nn.quantized.Linear(4, 2))
        [(layer_name, packed_weights)] = private_api.find_packed_weights(module)
        state, class_name = private_api.get_script_object_state(packed_weights)
        rebuilt_weights = private_api.create_script_object(state, class_name)
        weight, _ = torch.ops.quantized.linear_unpack(rebuilt_weights)
    assert layer_name == "0"
    assert weight.shape == (2, 4)
    qualified_name = private_api.get_script_class_name(packed_weights)
    assert qualified_name == "__torch__.torch.classes.quantized.LinearPackedParamsBase"


def test_each_way_to_compile_a_module_is_detected():
    module = torch.nn.ReLU()
    wrapper = torch.compile(module, backend="eager")
    assert private_api.get_eager_module(wrapper) is module
    assert private_api.get_eager_module(module) is module
    assert private_api.is_compiled_module(wrapper)
    assert not private_api.is_compiled_module(module)

    compiled_in_place = torch.nn.ReLU()
    compiled_in_place.compile(backend="eager")
    assert private_api.is_compiled_module(compiled_in_place)

    module.forward = torch.compile(module.forward, backend="eager")
    assert private_api.is_compiled_module(module)


def test_a_program_is_serialized_with_an_output_class_that_has_no_serialized_name():
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor

    class Classifier(torch.nn.Module):
        def forward(self, x):
            return Output(x.relu())

    torch.export.register_dataclass(Output)
    dynamic_shapes = ({0: torch.export.Dim("batch", max=9)},)
    program = torch.export.export(Classifier(), (torch.ones(3),), dynamic_shapes=dynamic_shapes)
    fields = json.loads(private_api.serialize_program(program))
    assert fields.keys() == {"graph_module", "range_constraints", "guards_code"}
    [node] = fields["graph_module"]["graph"]["nodes"]
    assert node["target"] == "torch.ops.aten.relu.default"
    [bounds] = fields["range_constraints"].values()
    assert bounds["max_val"] == 9
    [root_call] = fields["graph_module"]["module_call_graph"]
    assert "logits" in root_call["signature"]["out_spec"]
    assert inspect.ismodule(private_api.import_serializer())


def test_the_named_private_objects_exist():
    importlib.import_module(private_api.QUANTIZED_DECOMPOSED_MODULE)
    assert private_api.is_op_packet(torch.ops.quantized_decomposed.quantize_per_tensor)
    assert getattr(torch, private_api.SYMBOLIC_SQRT_NAME)(9) == 3
    with pytest.raises(RuntimeError, match="message"):
        pkgutil.resolve_name(private_api.ASSERT_TENSOR_FUNCTION)(torch.tensor(False), "message")
    with pytest.raises(RuntimeError):
        pkgutil.resolve_name(private_api.ASSERT_SIZE_FUNCTION)(False)
    attributes = vars(torch.nn.BatchNorm1d(2))
    buffers, parameters = (attributes[name] for name in private_api.MODULE_TENSOR_DICT_NAMES)
    assert "running_mean" in buffers
    assert "weight" in parameters


def test_every_wrapper_has_a_test():
    wrapper_names = re.findall(
        r"^(?:def )?([A-Za-z]\w+)(?:\(| = )", inspect.getsource(private_api), re.M
    )
    tested_names = re.findall(r"private_api\.(\w+)", Path(__file__).read_text("utf-8"))
    assert wrapper_names
    assert set(wrapper_names) - set(tested_names) == set()


def test_importing_the_wrappers_does_not_import_the_serializer():
    code = (
        "import sys, graphlab.formats.torch.private_api\n"
        "assert 'torch._export.serde.serialize' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def list_referenced_names(node):
    """The dotted names that one AST node imports, accesses or spells as a string."""
    match node:
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(str(module), aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
        case ast.Attribute(ast.Name("self")):
            return []
        case ast.Attribute(_, attribute):
            return [ast.unparse(node), attribute]
        case ast.Constant(str(text)):
            return [text]
    return []


def find_private_torch_uses(source):
    private_names = set()
    for node in ast.walk(ast.parse(source)):
        for name in list_referenced_names(node):
            if name in PRIVATE_ATTRIBUTES or PRIVATE_TORCH_PATH.fullmatch(name):
                private_names.add(name)
    return private_names


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch._export.serde import serialize",
        "torch._C.Graph()",
        "torch.jit._script.script(module)",
        "function._schema",
        "getattr(module, '_orig_mod', module)",
        "importlib.import_module('torch.jit._serialization')",
    ],
)
def test_the_scan_finds_a_private_use(source):
    assert find_private_torch_uses(source)


def test_the_scan_accepts_public_uses():
    assert not find_private_torch_uses("torch.__version__, torch.Tensor.__array__, self._modules")


def test_no_other_module_uses_a_private_torch_api():
    uses_by_path = {}
    for path in (REPOSITORY_ROOT / "graphlab").rglob("*.py"):
        source = path.read_text("utf-8")
        if "torch" not in source or path.match("formats/torch/private_api.py"):
            continue
        if private_names := find_private_torch_uses(source):
            uses_by_path[str(path.relative_to(REPOSITORY_ROOT))] = private_names
    assert uses_by_path == {}


def test_dim_names_are_found():
    dims = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),), dynamic_shapes=dims)
    assert list(private_api.find_dim_names(program).values()) == ["batch"]


def test_exporter_calls_the_decomposition_hook():
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),))
    registry = private_api.build_onnx_registry(20)
    [relu] = program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    assert private_api.has_onnx_translation(relu, registry)

    def decompose_program(program, table):
        return program.run_decompositions(table | {relu.target: torch.tanh})

    exported = private_api.export_to_onnx(program, registry, decompose_program)
    assert [node.op_type for node in exported.graph] == ["Tanh"]


def test_shape_inference_is_overridden_only_while_tracing():
    layer, x = torch.nn.GRU(2, 3), torch.ones(4, 1, 2)
    expected, _ = layer(x)

    def infer_outputs(x, state, *options):
        return x.new_empty(7), state.new_empty(state.shape)

    with private_api.override_shape_inference(torch.ops.aten.gru.input, infer_outputs):
        program = torch.export.export(layer, (x,))
        assert torch.equal(layer(x)[0], expected)
    assert program.graph.output_node().args[0][0].meta["val"].shape == (7,)


def test_packing_ops_invert_each_other():
    x, lengths = torch.ones(2, 2), torch.tensor([2, 1])
    data, batch_sizes = private_api.PACK_OP(x, lengths, True)
    assert torch.equal(private_api.PACK_FUNCTION(x, lengths, True)[0], data)
    assert private_api.UNPACK_OP(data, batch_sizes, True, 0, 2)[0].tolist() == [[1, 1], [1, 0]]


def test_a_pointer_removes_the_copy_on_write_mark_and_moves_nothing():
    tensor = torch.ones(3)
    address = tensor.data_ptr()
    assert private_api.mark_copy_on_write(tensor)
    assert tensor.sum() == 3
    assert private_api.is_copy_on_write(tensor[1:])
    assert private_api.get_storage_id(tensor[1:]) == private_api.get_storage_id(tensor)
    assert tensor.data_ptr() == address
    assert not private_api.is_copy_on_write(tensor)
    assert not private_api.mark_copy_on_write(torch.from_numpy(tensor.numpy()))


def test_a_schema_is_parsed():
    assert private_api.parse_op_schema("example::fill(Tensor(a!) x) -> ()").is_mutable


def test_the_cuda_delay_takes_a_cycle_count(monkeypatch):
    cycle_counts = []
    monkeypatch.setattr(torch._C, "_cuda_sleep", cycle_counts.append, raising=False)
    private_api.delay_cuda_stream(5)
    assert cycle_counts == [5]


def test_size_assertion_fails_on_false():
    with pytest.raises(RuntimeError):
        private_api.assert_size(False)
    with pytest.raises(RuntimeError, match="too large"):
        private_api.ASSERT_SIZE_OP(False, "too large")


def test_custom_op_has_an_overload():
    @torch.library.custom_op("graphlab_tests::copy_tensor", mutates_args=())
    def copy_tensor(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    overload = private_api.get_custom_op_overload(copy_tensor)
    assert overload is torch.ops.graphlab_tests.copy_tensor.default


def test_example_decides_a_data_dependent_guard():
    class Selector(torch.nn.Module):
        def forward(self, x):
            selected = x[x > 0]
            return selected if selected.numel() > 0 else x

    with private_api.decide_guards_by_example():
        program = torch.export.export(Selector(), (torch.tensor([1.0, 2, -1]),))
    assert program.module()(torch.tensor([1.0, 2, 3])).tolist() == [1, 2, 3]


def test_composite_kernel_runs():
    trace = private_api.run_composite_kernel(torch.ops.aten.einsum.default, "ii", [torch.eye(3)])
    assert trace == 3
