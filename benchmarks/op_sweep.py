"""Convert seeded variants of each supported op, and run each saved file in the plain runtime.

    python benchmarks/op_sweep.py [--target ncnn] [--seed 1] [--save] [OP | OP:INDEX ...]

The oracle is ONNX Runtime, on other inputs than the example. The conversion does not verify, so
a fault of the converter counts as wrong even if verification would have reported it.
"""

import argparse
import collections
import enum
import json
import multiprocessing
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import plain_runtimes
from measurement import Row
from op_variants import GENERATORS, Variant, generate_variant
from plain_runtimes import Arrays

import graphlab as gl
from graphlab.errors import UnsupportedConversionError
from graphlab.formats.c import lowering as c_lowering
from graphlab.formats.ncnn import lowering as ncnn_lowering

RESULTS_PATH = Path(__file__).parent.parent / "docs" / "coverage.json"
RUNTIMES = {
    "ncnn": ("net.param", plain_runtimes.run_ncnn_file),
    "c": ("net.c", plain_runtimes.run_c_file),
}
LOWERING_TARGETS = {"ncnn": ncnn_lowering.LOWERING_TARGET, "c": c_lowering.LOWERING_TARGET}
RELATIVE_TOLERANCE = 2e-4
ABSOLUTE_TOLERANCE = 1e-4
MAX_BLOB_RANK = 4
FIXED_SIZES_NOTE = "only for the example's sizes"


class Outcome(enum.StrEnum):
    CONVERTED = "converted"
    # It is correct, and the model's notes say that it takes only the example's sizes.
    FIXED_SIZES = "fixed_sizes"
    # The error names the op and the reason.
    REJECTED = "rejected"
    # The outputs differ, the runtime fails, or the converter raises any other error.
    WRONG = "wrong"


class Result(NamedTuple):
    op_type: str
    variant_index: int
    outcome: Outcome
    detail: str = ""


class Sweep:
    """Runs saved files in a subprocess, so that a crash is the outcome of one variant."""

    def __init__(self, target: str) -> None:
        self.target = target
        self._executor = self._create_executor()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()

    @staticmethod
    def _create_executor() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def run_variants(self, keys: Iterable[tuple[str, int]], seed: int = 0) -> Iterator[Result]:
        for op_type, index in keys:
            variant = generate_variant(op_type, index, seed)
            # Each file has its own path, because the dynamic loader caches libraries by path.
            with tempfile.TemporaryDirectory() as directory:
                try:
                    outcome, detail = self._run_variant(variant, Path(directory))
                except Exception as error:
                    outcome, detail = Outcome.WRONG, f"{type(error).__name__}: {error}"
                    if isinstance(error, BrokenProcessPool):
                        self._executor = self._create_executor()
            yield Result(op_type, index, outcome, detail)

    def _run_variant(self, variant: Variant, directory: Path) -> tuple[Outcome, str]:
        try:
            model = gl.convert(
                variant.proto, self.target, inputs=variant.example, verify=False
            ).model
        except UnsupportedConversionError as error:
            assert error.op_names, "the error names no op"
            first_reason = str(error).splitlines()[1]
            return Outcome.REJECTED, first_reason.removeprefix("- ").partition(": '")[0]
        file_name, run_file = RUNTIMES[self.target]
        model.save(directory / file_name)

        has_fixed_sizes = any(FIXED_SIZES_NOTE in note for note in model.notes)
        cases = variant.cases
        output_names = [output.name for output in variant.proto.graph.output]
        feed_sets = [cast_feeds(case.feeds, model) for case in cases]
        results = self._executor.submit(run_file, directory / file_name, feed_sets, output_names)
        for case, outputs in zip(cases, results.result(), strict=True):
            if outputs is not None:
                for actual, expected in zip(outputs, case.expected_outputs.values(), strict=True):
                    self._assert_matches(actual, expected)
        assert any(results.result()), "the saved file accepts none of the inputs"
        return Outcome.FIXED_SIZES if has_fixed_sizes else Outcome.CONVERTED, ""

    def _assert_matches(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if self.target == "ncnn" and expected.ndim <= MAX_BLOB_RANK:
            has_same_shape = actual.squeeze().shape == expected.squeeze().shape
            assert has_same_shape, f"the shape is {actual.shape}, expected {expected.shape}"
        np.testing.assert_allclose(
            actual.astype(float).reshape(expected.shape),
            expected.astype(float),
            RELATIVE_TOLERANCE,
            ABSOLUTE_TOLERANCE,
            verbose=False,
        )


def cast_feeds(feeds: Arrays, model: gl.Model) -> Arrays:
    """`feeds` in the element types that the converted model documents for its inputs."""
    return {name: feeds[name].astype(item.dtype) for name, item in model.inputs.items()}


def list_variant_keys(target: str, selection: Sequence[str] = ()) -> list[tuple[str, int]]:
    """The op type and index of each variant. An item of `selection` is `OP` or `OP:INDEX`."""
    supported_ops = LOWERING_TARGETS[target].op_types
    keys = []
    for item in selection or sorted(GENERATORS):
        op_type, _, index_text = item.partition(":")
        if op_type in supported_ops:
            indices = [int(index_text)] if index_text else range(GENERATORS[op_type].variant_count)
            keys += [(op_type, index) for index in indices]
    return keys


def summarize_results(results: Iterable[Result]) -> dict[str, Any]:
    """For each op, the count of each outcome, and the reasons of the rejections."""
    summary: dict[str, Any] = {}
    for result in results:
        entry = summary.setdefault(result.op_type, {})
        entry[result.outcome] = entry.get(result.outcome, 0) + 1
        if result.outcome is Outcome.REJECTED:
            entry["reasons"] = sorted({*entry.get("reasons", ()), result.detail})
    return summary


def count_outcomes(target: str, results: Sequence[Result]) -> Row:
    counts = collections.Counter(result.outcome for result in results)
    converted_count = counts[Outcome.CONVERTED] + counts[Outcome.FIXED_SIZES]
    return {
        "target": target,
        "ops": len({result.op_type for result in results}),
        "variants": len(results),
        **{outcome.value: counts[outcome] for outcome in Outcome},
        "converted, %": 100 * converted_count / max(len(results), 1),
    }


def generate_rows(*selection: str) -> Iterator[Row]:
    for target in RUNTIMES:
        with Sweep(target) as sweep:
            results = list(sweep.run_variants(list_variant_keys(target, selection)))
        yield count_outcomes(target, results)


def save_summary(target: str, summary: dict[str, Any]) -> None:
    """Replace the entries of the ops in `summary`. Each op is one line of the file."""
    summaries = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    summaries[target] = summaries.get(target, {}) | summary
    sections = []
    for name, entries in summaries.items():
        lines = [f'  "{op_type}": {json.dumps(entries[op_type])}' for op_type in sorted(entries)]
        sections.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
    RESULTS_PATH.write_text("{" + ",\n".join(sections) + "}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("selection", nargs="*", metavar="OP[:INDEX]")
    parser.add_argument("--target", choices=list(RUNTIMES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each model that fails")
    parser.add_argument("--save", action="store_true", help=f"update {RESULTS_PATH.name}")
    options = parser.parse_args()
    for target in [options.target] if options.target else RUNTIMES:
        results = []
        keys = list_variant_keys(target, options.selection)
        with Sweep(target) as sweep:
            for result in sweep.run_variants(keys, options.seed):
                results.append(result)
                if result.detail:
                    detail = " ".join(result.detail.split())
                    print(
                        f"{result.op_type}:{result.variant_index} {result.outcome}: {detail}",
                        flush=True,
                    )
                if result.detail and options.show:
                    variant = generate_variant(result.op_type, result.variant_index, options.seed)
                    print(format_variant(variant))
        print(count_outcomes(target, results))
        if options.save:
            save_summary(target, summarize_results(results))


def format_variant(variant: Variant) -> str:
    graph = variant.proto.graph
    lines = [f"opset {variant.proto.opset_import[0].version}"]
    for value in graph.input:
        lines.append(
            f"{onnx.helper.printable_value_info(value)} {variant.example[value.name].shape}"
        )
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        lines.append(f"{tensor.name} {array.shape} {array.ravel()[:8].tolist()}")
    lines += map(onnx.printer.to_text, graph.node)
    return "\n".join(f"    {line.strip()}" for line in lines)


if __name__ == "__main__":
    main()
