"""Tracing the ops of a transformed graph back to the original's."""

import tracemalloc

import graphlab as gl
from graphlab.formats.onnx.fusion import map_kernels_to_nodes
from tests.support.builders import parse_model


def test_memory_is_linear_in_the_output_count_of_a_split():
    output_count = 500
    names = ", ".join(f"s{index}" for index in range(output_count))
    text = f"(float[{output_count}] x) => (s0) {{ {names} = Split<num_outputs={output_count}>(x) }}"
    graph = gl.load(parse_model(text)).graph
    tracemalloc.start()
    try:
        (coverage,) = map_kernels_to_nodes(graph, graph)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert coverage.ops == [graph[0]]
    assert peak_bytes < 1000 * output_count
