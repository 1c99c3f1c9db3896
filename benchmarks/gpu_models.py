"""Localize a fault between two models of 1.2 billion weights on one GPU, and time their ops.

The architecture is Llama 3.2 1B's, with random weights that are created on the GPU.
"""

import copy
import resource
import sys
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from measurement import Row

import graphlab as gl

CONFIG = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "use_cache": False,
}
TOKEN_COUNT = 128
FAULTY_LAYER_INDEX = 7
KIBIBYTES_PER_GIBIBYTE = 2**20


class DlpackActivation(torch.nn.Module):
    """SiLU with a wrong constant, on an alias of its input that no tracer can follow."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        alias = torch.from_dlpack(x.detach().__dlpack__())
        return alias * torch.sigmoid(1.702 * alias)


def replace_activation(layer: torch.nn.Module) -> None:
    layer.mlp.act_fn = torch.nn.GELU().eval()


def scale_weight(layer: torch.nn.Module) -> None:
    layer.mlp.down_proj.weight.data *= 1.02


def change_epsilon(layer: torch.nn.Module) -> None:
    layer.input_layernorm.variance_epsilon = 1e-2


def insert_opaque_kernel(layer: torch.nn.Module) -> None:
    layer.mlp.act_fn = DlpackActivation().eval()


FAULTS: list[tuple[str, Callable[[torch.nn.Module], None], torch.dtype]] = [
    ("GELU for SiLU", replace_activation, torch.float32),
    ("a weight 2% larger", scale_weight, torch.float32),
    ("another epsilon", change_epsilon, torch.float32),
    ("a wrong opaque kernel", insert_opaque_kernel, torch.float32),
    ("GELU for SiLU", replace_activation, torch.bfloat16),
]


def create_module(dtype: torch.dtype, device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).to(dtype).eval()


def measure_localization(
    inject_fault: Callable[[torch.nn.Module], None], dtype: torch.dtype, device: str
) -> Row:
    reference_module = create_module(dtype, device)
    module = copy.deepcopy(reference_module)
    inject_fault(module.model.layers[FAULTY_LAYER_INDEX])
    token_ids = torch.randint(CONFIG["vocab_size"], (1, TOKEN_COUNT), device=device)
    start_time = time.perf_counter()
    model, reference = gl.load(module, token_ids), gl.load(reference_module, token_ids)
    loaded_time = time.perf_counter()
    diff = gl.diff(model, reference)
    diff_seconds = time.perf_counter() - loaded_time
    scopes = [model.format.get_scope(model.get_node(fault.ops[-1])) for fault in diff.faults]
    return {
        "loading both, s": loaded_time - start_time,
        "gl.diff, s": diff_seconds,
        "peak host GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        / KIBIBYTES_PER_GIBIBYTE,
        "faults at": ", ".join(scopes) or diff.status,
    }


def measure_latency(dtype: torch.dtype) -> Row:
    """Compare `gl.profile` with the sum of the kernels' durations in PyTorch's profiler."""
    module = create_module(dtype, "cuda")
    token_ids = torch.randint(CONFIG["vocab_size"], (1, TOKEN_COUNT), device="cuda")
    total_ms = gl.profile(module, token_ids).total_ms
    with torch.no_grad():
        module(token_ids)
        with torch.profiler.profile() as profiler:
            module(token_ids)
            torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    return {
        "dtype": str(dtype),
        "gl.profile, ms": total_ms,
        "torch.profiler, ms": sum(kernel.device_time for kernel in kernels) / 1000,
    }


def generate_rows() -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("Skipped: it needs a CUDA GPU.", file=sys.stderr)
        return
    for name, inject_fault, dtype in FAULTS:
        yield {"fault": name, "dtype": str(dtype)} | measure_localization(
            inject_fault, dtype, "cuda"
        )
    for dtype in (torch.float32, torch.bfloat16):
        yield measure_latency(dtype)
