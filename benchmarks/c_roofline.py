"""Generated C beside ONNX Runtime on one thread, and beside the least time that its layers allow.

A layer takes at least as long as its multiply-adds at the processor's peak, and as reading its
weights once. Activations count as free, so the bound holds for any fusion of layers. Each time is
the thread's CPU time, and the four measurements take turns, so that a load affects them alike.
"""

import ctypes
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import generated_c
import numpy as np
import onnxruntime as ort
from measurement import Row

import graphlab as gl
from graphlab.formats.c import calls, compiler
from graphlab.formats.c.source import read_kernel_file
from graphlab.model.graph import get_attributes

ROUND_COUNT = 40
CALLS_PER_ROUND = 5
PEAK_ITERATIONS = 50_000
WINOGRAD_SAVING = 4

PROBE_SOURCE = """
enum { CHAINS = 12 }; /* independent sums, which hide the latency of a multiply-add */
volatile float sink = 1;

/* Returns the number of floating-point operations. */
long multiply_add(long iterations) {
    vec sum[CHAINS], factor = splat(sink * 0.5f), term = splat(sink);
    UNROLLED for (int i = 0; i < CHAINS; i++) sum[i] = splat(sink + i);
    for (long n = 0; n < iterations; n++)
        UNROLLED for (int i = 0; i < CHAINS; i++) sum[i] = sum[i] * factor + term;
    UNROLLED for (int i = 0; i < CHAINS; i++) sink = sum_of_lanes(sum[i]) * 0 + 1;
    return 2 * iterations * CHAINS * LANES;
}

/* Four streams, which the processor prefetches better than one. */
void read_floats(const float *x, long count) {
    vec sum[4] = {{0}};
    const long part = count / 4 / LANES * LANES;
    for (long n = 0; n < part; n += LANES)
        UNROLLED for (int i = 0; i < 4; i++) sum[i] += load(x + i * part + n, LANES);
    sink = sum_of_lanes(sum[0] + sum[1] + sum[2] + sum[3]) * 0 + 1;
}
"""


def measure_interleaved(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return each function's median CPU time in seconds."""
    samples = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            function()  # loads its data into the cache
            for _ in range(CALLS_PER_ROUND):
                start_time = time.thread_time()
                function()
                samples[name].append(time.thread_time() - start_time)
    return {name: float(np.median(seconds)) for name, seconds in samples.items()}


def list_layer_costs(model: gl.Model) -> np.ndarray:
    """Return the executed FLOPs and the weight bytes of each convolution or linear layer."""
    costs = []
    for node in model.graph:
        if node.op_type not in calls.CONVOLUTIONS:
            continue
        fields = get_attributes(node)
        pixel_count = np.prod(fields["in" if "spread" in fields else "out"][:3])
        channel_pairs = fields["in"][3] * fields["out"][3] // fields["groups"]
        weight_count = channel_pairs * np.prod(fields["kernel"])
        saving = WINOGRAD_SAVING if node.op_type == "winograd" else 1
        costs.append(
            (2 * pixel_count * weight_count / saving, calls.FLOAT_BYTES * weight_count * saving)
        )
    return np.array(costs)


def allocate_aligned(count: int) -> np.ndarray:
    storage = np.ones(count + 16, np.float32)
    return storage[-storage.ctypes.data % 64 // calls.FLOAT_BYTES :][:count]


def measure_model(path: Path, x: np.ndarray, directory: Path) -> Row:
    model = gl.convert(path, "c", inputs=x, verify=False).model
    model.save(directory / "net.c", side_file=True)
    network = ctypes.CDLL(compiler.build_saved_file(directory / "net.c"))
    probes = ctypes.CDLL(compiler.get_or_build_library(read_kernel_file("vectors") + PROBE_SOURCE))
    probes.multiply_add.restype = ctypes.c_long
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    feeds = {session.get_inputs()[0].name: x}
    y = np.empty_like(session.run(None, feeds)[0])

    flops, weight_bytes = list_layer_costs(model).T
    weights = allocate_aligned(int(weight_bytes.sum()) // calls.FLOAT_BYTES)
    run_peak_loop = functools.partial(probes.multiply_add, ctypes.c_long(PEAK_ITERATIONS))
    seconds = measure_interleaved(
        {
            "c": functools.partial(network.net_run, x.ctypes, y.ctypes),
            "ort": functools.partial(session.run, None, feeds),
            "peak": run_peak_loop,
            "read": functools.partial(
                probes.read_floats, weights.ctypes, ctypes.c_long(weights.size)
            ),
        }
    )
    peak_flops = run_peak_loop() / seconds["peak"]
    bandwidth = weights.nbytes / seconds["read"]
    bound = np.maximum(flops / peak_flops, weight_bytes / bandwidth).sum()
    return {
        "C ms": 1000 * seconds["c"],
        "ORT ms": 1000 * seconds["ort"],
        "ratio": seconds["c"] / seconds["ort"],
        "MFLOP": flops.sum() / 1e6,
        "peak GFLOP/s": peak_flops / 1e9,
        "weights GB/s": bandwidth / 1e9,
        "bound ms": 1000 * bound,
        "bound / ORT": bound / seconds["ort"],
    }


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for name, path, x in generated_c.generate_cases(Path(directory)):
            yield {"model": name} | measure_model(path, x, Path(directory))
