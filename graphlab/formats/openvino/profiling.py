"""The latency of each op, from OpenVINO's performance counters."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.formats.onnx.fusion import KernelCoverage, map_kernels_to_nodes
from graphlab.formats.openvino.op_tags import TaggedModel
from graphlab.formats.openvino.session import CompiledKernel, DeviceSettings, OpenVinoSession
from graphlab.model import KernelTiming, Model
from graphlab.model.graph import UniqueNameGenerator, get_output_values


def time_kernels(
    model: Model, settings: DeviceSettings, feeds: Mapping[str, Any], warmup: int, runs: int
) -> tuple[list[KernelTiming], list[CompiledKernel]]:
    """The timing of each kernel, and the kernels themselves."""
    tagged_model = TaggedModel(model.ir)
    settings = settings._replace(config=(*settings.config, ("PERF_COUNT", True)))
    with OpenVinoSession(tagged_model.ir, model.name, settings) as session:
        run_indices = iterate_with_progress(range(warmup + runs), "Profiling")
        means_by_run = [session.time_kernels(feeds) for _ in run_indices]
    names = UniqueNameGenerator()
    timings = []
    coverages = _map_kernels(model.graph, tagged_model, session.kernels)
    for kernel, (_, ops, nearest_op) in zip(session.kernels, coverages, strict=True):
        name = names.generate_name(
            str(ops[0].name) if ops else tagged_model.restore_names(kernel.name)
        )
        kernel_type = f"{kernel.kernel_type} ({kernel.precision})"
        means_ms = [means.get(kernel.name, 0.0) for means in means_by_run]
        durations_ms = _recover_durations(means_ms)[warmup:]
        timings.append(KernelTiming(name, kernel_type, ops, nearest_op, durations_ms))
    return timings, session.kernels


def _recover_durations(running_means: list[float]) -> list[float]:
    """The counters cannot be reset, and their means would include the slow first run."""
    totals = np.arange(1, len(running_means) + 1) * running_means
    # A mean is rounded to a microsecond, which can make a short duration negative.
    return np.diff(totals, prepend=0).clip(min=0).tolist()


def _map_kernels(
    graph: ir.Graph, tagged_model: TaggedModel, kernels: list[CompiledKernel]
) -> Iterator[KernelCoverage]:
    """Restate `kernels` as a graph in which each computes the tensors of the ops that it names."""
    outputs_by_kernel: dict[str, ir.Value] = {}
    kernel_nodes = []
    for kernel in kernels:
        outputs = [ir.Value(name="")]  # It links the kernel to its consumers.
        for node in tagged_model.find_nodes(kernel.original_names):
            outputs += [ir.Value(name=value.name) for value in get_output_values(node)]
        inputs = list(map(outputs_by_kernel.get, kernel.source_names))
        kernel_nodes.append(ir.Node("openvino", kernel.kernel_type, inputs, outputs=outputs))
        outputs_by_kernel[kernel.name] = outputs[0]
    return map_kernels_to_nodes(graph, ir.Graph([], [], nodes=kernel_nodes))
