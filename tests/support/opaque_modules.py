"""Modules that reach their tensors' memory in ways that PyTorch cannot trace."""

import ctypes
import math

import numpy as np
import torch

EXTENSION_SOURCE = """
#include <ATen/Parallel.h>

torch::Tensor square(torch::Tensor x) {
    auto result = torch::zeros_like(x);
    auto source = x.const_data_ptr<float>();
    auto target = result.data_ptr<float>();
    for (int64_t i = 0; i < x.numel(); i++) target[i] += source[i] * source[i];
    return result;
}

torch::Tensor square_in_parallel(torch::Tensor x) {
    auto result = torch::empty_like(x);
    at::parallel_for(0, x.numel(), 1, [&](int64_t start, int64_t stop) {
        for (auto i = start; i < stop; i++)
            result.data_ptr<float>()[i] = x.data_ptr<float>()[i] * x.data_ptr<float>()[i];
    });
    return result;
}
"""
CUDA_EXTENSION_SOURCE = """
__global__ void square_kernel(const float* source, float* target, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) target[i] = source[i] * source[i];
}

torch::Tensor square(torch::Tensor x) {
    auto result = torch::empty_like(x);
    square_kernel<<<x.numel() / 256 + 1, 256>>>(
        x.const_data_ptr<float>(), result.data_ptr<float>(), x.numel());
    return result;
}
"""


def view_memory(tensor):
    """A flat array on the memory of a float32 `tensor`, whatever its strides are."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


class PointerTanh(torch.nn.Module):
    """`gain` other than 1 is a fault, and so are the last `skipped_count` unwritten elements."""

    def __init__(self, gain=1.0, skipped_count=0):
        super().__init__()
        self.gain = gain
        self.skipped_count = skipped_count
        self.function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(math.tanh)

    def forward(self, x):
        result = torch.empty_like(x)
        count = x.numel() - self.skipped_count
        view_memory(result)[:count] = [self.gain * self.function(v) for v in view_memory(x)[:count]]
        return result


class NumpyViewTanh(torch.nn.Module):
    def forward(self, x):
        result = torch.zeros_like(x)
        np.tanh(x.detach().numpy(), out=result.numpy())
        return result


class NumpyTanh(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))


class DlpackTanh(torch.nn.Module):
    def forward(self, x):
        return torch.from_dlpack(np.tanh(np.from_dlpack(x.detach())))


class ListTanh(torch.nn.Module):
    def forward(self, x):
        return torch.tensor([[math.tanh(value) for value in row] for row in x.tolist()])


class FallbackTanh(PointerTanh):
    """Export takes the fallback, which no real call does."""

    def forward(self, x):
        try:
            return super().forward(x)
        except RuntimeError:
            return 2 * x


class InPlaceTanh(torch.nn.Module):
    def forward(self, x):
        np.tanh(view_memory(x), out=view_memory(x))
        return x


class ScratchTanh(torch.nn.Module):
    """Computes in a buffer of its own, and with `caches_pointer` through a stored address."""

    def __init__(self, shape, caches_pointer=False):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(shape))
        self.address = self.scratch.data_ptr() if caches_pointer else None

    def forward(self, x):
        self.scratch.copy_(x.detach())
        address = self.address or self.scratch.data_ptr()
        array = np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(address))
        np.tanh(array, out=array)
        return self.scratch.clone()


class PointerLinear(torch.nn.Linear):
    """With `truncates`, it drops 13 bits of each operand, as a GPU does at TF32."""

    truncates = False

    def forward(self, x):
        operands = [view_memory(tensor).reshape(tensor.shape) for tensor in (x, self.weight)]
        if self.truncates:
            operands = [(array.view(np.int32) & -(2**13)).view(np.float32) for array in operands]
        return torch.from_numpy(operands[0] @ operands[1].T) + self.bias


class RunningSum(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("total", torch.zeros(shape))

    def forward(self, x):
        view_memory(self.total)[:] += view_memory(x)
        return self.total.clone()


class Caller(torch.nn.Module):
    """Its forward is `function(layer, x)`."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer = layer
        self.function = function

    def forward(self, x):
        return self.function(self.layer, x)
