"""Triton kernels and C++ extensions as opaque ops. Without a GPU, Triton runs its interpreter."""

import shutil

import pytest
import torch
from torch.utils import cpp_extension

import graphlab as gl
from tests.support import opaque_modules
from tests.support.torch_models import FunctionModule

pytestmark = pytest.mark.extended

WIDTH = 64


def create_network(layer, device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH), layer, torch.nn.Linear(WIDTH, WIDTH)]
    return torch.nn.Sequential(*layers).to(device).eval()


def compare_functions(function, reference_function, device, **options):
    module = create_network(FunctionModule(function), device)
    reference = create_network(FunctionModule(reference_function), device)
    return gl.diff(module, reference, torch.randn(2 * WIDTH, WIDTH, device=device), **options)


@pytest.fixture
def triton(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device.type == "cpu")))
    return pytest.importorskip("triton")


@pytest.fixture
def square_with_triton(triton):
    from tests.support import triton_kernels

    kernel = triton.jit(triton_kernels.square_elements)

    def square(x, skipped_count=0, wrap_kernel=lambda kernel: kernel):
        result = torch.empty_like(x)
        grid = (triton.cdiv(x.numel(), 1024),)
        wrap_kernel(kernel)[grid](x, result, x.numel() - skipped_count, block_size=1024)
        return result

    return square


def test_a_correct_triton_kernel_matches(square_with_triton, device):
    assert compare_functions(square_with_triton, torch.square, device).status == "match"


def test_a_wrapped_triton_kernel_matches(square_with_triton, device):
    def square(x):
        return square_with_triton(x, wrap_kernel=torch.library.wrap_triton)

    diff = compare_functions(square, torch.square, device, vary_inputs=False)
    assert diff.status == "match"
    assert not diff.notes


def test_a_triton_kernel_with_a_short_mask_is_the_fault(square_with_triton, device):
    diff = compare_functions(lambda x: square_with_triton(x, 1), torch.square, device)
    assert [fault.ops for fault in diff.faults] == [["function_module"]]


def test_a_kernel_without_weights_runs_on_the_device_of_its_input(square_with_triton, device):
    inputs = torch.randn(WIDTH, WIDTH, device=device)
    diff = gl.diff(FunctionModule(square_with_triton), FunctionModule(torch.square), inputs)
    assert diff.status == "match"


def test_the_default_precision_of_a_triton_product_is_no_fault(triton, device):
    from tests.support import triton_kernels

    kernel = triton.jit(triton_kernels.multiply_by_transpose)

    def multiply(x):
        result = torch.empty_like(x)
        kernel[(len(x) // WIDTH,)](x, result, size=WIDTH)
        return result

    def multiply_blocks(x):
        blocks = x.view(-1, WIDTH, WIDTH)
        return (blocks @ blocks.mT).view_as(x)

    diff = compare_functions(multiply, multiply_blocks, device, vary_inputs=False)
    assert diff.status == ("lossy" if device.type == "cuda" else "match"), diff


@pytest.mark.skipif(not shutil.which("ninja"), reason="it needs ninja and a compiler")
def test_an_extension_is_an_opaque_op(device, tmp_path):
    sources = {"cpp_sources": opaque_modules.EXTENSION_SOURCE}
    function_names = ["square", "square_in_parallel"]
    if device.type == "cuda":
        sources["cpp_sources"] = "torch::Tensor square(torch::Tensor x);"
        sources["cuda_sources"] = opaque_modules.CUDA_EXTENSION_SOURCE
        function_names = ["square"]
    extension = cpp_extension.load_inline(
        f"square_{device.type}", functions=function_names, build_directory=str(tmp_path), **sources
    )
    for name in function_names:
        function = getattr(extension, name)
        assert compare_functions(function, torch.square, device).status == "match"
        diff = compare_functions(function, lambda x: x * x.abs(), device)
        assert [fault.ops for fault in diff.faults] == [["function_module"]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA GPU")
def test_a_cuda_graph_is_an_opaque_op():
    class GraphedSquare(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.static_input = torch.zeros(2 * WIDTH, WIDTH, device="cuda")
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.static_output = self.static_input.square()

        def forward(self, x):
            self.static_input.copy_(x)
            self.graph.replay()
            return self.static_output

    inputs = torch.randn(2 * WIDTH, WIDTH, device="cuda")
    model = gl.load(create_network(GraphedSquare(), "cuda"), inputs)
    reference = gl.load(create_network(FunctionModule(torch.square), "cuda"), inputs)
    assert gl.diff(model, reference).status == "match"
