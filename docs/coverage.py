"""Write coverage.md from the code and coverage.json: `python docs/coverage.py`.

It needs the `torch` extra. `python benchmarks/op_sweep.py --save` updates coverage.json, and
`python benchmarks/run.py aten_variants:save` updates coverage_aten.json.
"""

import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphlab.formats.c import lowering as c_lowering
from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn import lowering as ncnn_lowering
from graphlab.formats.paddle import builtin_ops, registry  # noqa: F401  (registers the ops)
from graphlab.formats.torch import qnnpack

PAGE_PATH = Path(__file__).with_suffix(".md")
SWEEP_PATH = Path(__file__).with_suffix(".json")
ATEN_SWEEP_PATH = Path(__file__).with_name("coverage_aten.json")
LINE_WIDTH = 120
TARGETS = {"ncnn": ncnn_lowering.LOWERING_TARGET, "c": c_lowering.LOWERING_TARGET}
TARGET_TITLES = {"ncnn": "[ncnn](ncnn.md)", "c": "[C](c.md)"}
OUTCOMES = ("converted", "fixed_sizes", "rejected", "wrong")
_INNERMOST_CHOICE = re.compile(
    r"\((?P<group>[^()]*)\)(?P<optional>\??)|\[(?P<letters>\w+)\]|(?P<letter>\w)\?"
)


def format_op_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower)) or "none"


def expand_pattern(pattern: str) -> list[str]:
    """The names that a regular expression matches. An open-ended part becomes a star."""
    match = _INNERMOST_CHOICE.search(pattern)
    if match is None:
        return pattern.replace(r"\w+", "*").split("|")
    choices = list(match["letter"] or match["letters"] or match["group"].split("|"))
    if match["letter"] or match["optional"]:
        choices.append("")
    names = []
    for choice in choices:
        names += expand_pattern(pattern[: match.start()] + choice + pattern[match.end() :])
    return list(dict.fromkeys(names))


def format_table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def count_outcomes(entries: Iterable[dict[str, Any]]) -> list[int]:
    """The total of each of `OUTCOMES`."""
    entry_list = list(entries)
    return [sum(entry.get(outcome, 0) for entry in entry_list) for outcome in OUTCOMES]


def format_totals(sweep: dict[str, Any]) -> str:
    rows = []
    for target, entries in sweep.items():
        converted, fixed_sizes, rejected, wrong = counts = count_outcomes(entries.values())
        total = sum(counts)
        share = f"{converted + fixed_sizes:,} ({(converted + fixed_sizes) / total:.2%})"
        title = TARGET_TITLES[target]
        rows.append([title, len(entries), f"{total:,}", share, fixed_sizes, rejected, wrong])
    header = [
        "Target",
        "Ops",
        "Variants",
        "Convert",
        "Of those, at fixed sizes",
        "Rejected",
        "Wrong",
    ]
    return format_table(header, rows)


def format_op_cell(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return "no"
    converted, fixed_sizes, _, wrong = counts = count_outcomes([entry])
    text = f"{converted + fixed_sizes} of {sum(counts)}"
    return f"{text}, **{wrong} wrong**" if wrong else text


def describe_conversions() -> list[str]:
    sweep = json.loads(SWEEP_PATH.read_text(encoding="utf-8"))
    swept_ops = {op_type for entries in sweep.values() for op_type in entries}
    complete_ops = []
    rows = []
    for op_type in sorted(swept_ops, key=str.lower):
        entries = [sweep[target].get(op_type) for target in TARGETS]
        if all(entry and not any(count_outcomes([entry])[2:]) for entry in entries):
            complete_ops.append(op_type)
            continue
        reasons = [reason for entry in entries for reason in (entry or {}).get("reasons", ())]
        rows.append([f"`{op_type}`", *map(format_op_cell, entries), "; ".join(reasons)])

    paragraphs = [
        "## ONNX ops that convert",
        "`python benchmarks/op_sweep.py` generates seeded variants of each op, with float32 data: "
        "attributes, opsets 10 to 23, ranks 1 to 5, broadcasting, dimensions of one, negative "
        "axes, batches, dynamic sizes, and operands that are constant or computed. It converts "
        "each without verification, runs the saved file in the plain runtime on other inputs than "
        "the example, and compares the outputs with ONNX Runtime's. Ops with more attributes have "
        "more variants.",
        format_totals(sweep),
        "A rejection names the op and the reason. A variant with dynamic sizes may convert only at "
        "the example's sizes, which the model's notes say. For C that is always so, "
        "and ops on shapes are folded away.",
        f"**Every variant converts to both ({len(complete_ops)}):** {format_op_list(complete_ops)}",
        format_table(["Op", "ncnn", "C", "Reasons for rejection"], rows),
    ]
    for target, lowering_target in TARGETS.items():
        if unswept_ops := lowering_target.op_types - sweep[target].keys():
            title = TARGET_TITLES[target]
            paragraphs.append(
                f"**To {title}, but not in the sweep:** {format_op_list(unswept_ops)}"
            )
    paragraphs.append(
        'An op that is not listed is no obstacle if ["simplify"](rewrites.md) folds it away. '
        "[`gl.check`](doctor.md) answers for a given model."
    )
    return paragraphs


def list_expressions(entries: Iterable[dict[str, Any]], status: str) -> list[str]:
    return [expression for entry in entries for expression in entry[status]]


def describe_aten_sweep() -> list[str]:
    sweep = json.loads(ATEN_SWEEP_PATH.read_text(encoding="utf-8"))
    rows = []
    expressions: dict[str, set[str]] = {status: set() for status in OUTCOMES[1:]}
    for mode in ("static", "dynamic"):
        entries = sweep[mode].values()
        counts = []
        for status, collected in expressions.items():
            collected.update(list_expressions(entries, status))
            counts.append(len(list_expressions(entries, status)))
        fixed_sizes, rejected, wrong = counts
        converted = sum(entry["right"] for entry in entries) + fixed_sizes
        total = converted + rejected + wrong
        share = f"{converted:,} ({converted / total:.1%})"
        rows.append([mode.capitalize(), f"{total:,}", share, fixed_sizes, rejected, wrong])
    header = ["Sizes", "Variants", "Convert", "Of those, at fixed sizes", "Rejected", "Differ"]
    return [
        "## PyTorch ops that convert to ONNX",
        "`python benchmarks/run.py aten_variants:save aten_variants:dynamic,save` converts seeded "
        "variants of PyTorch's ops without verification: options, ranks, type promotion, scalars, "
        "empty tensors, infinities and NaN. ONNX Runtime runs the saved file on other inputs than "
        "the example, and must reproduce eager PyTorch's types, shapes and values, floats within "
        "2e-4. With dynamic sizes it takes a sample of the variants, and other sizes too. The "
        "variants guided the [decompositions](pytorch.md#built-in-decompositions), so they are not "
        "held out.",
        format_table(header, rows),
        "**Differ**, for the reasons under [limits](pytorch.md#limits): "
        + format_op_list(expressions["wrong"]),
        "**Rejected** by an error that names the op, which is ONNX Runtime's where it lacks a "
        f"kernel for float64: {format_op_list(expressions['rejected'])}",
        "**At fixed sizes**, which the file declares: "
        + format_op_list(expressions["fixed_sizes"]),
    ]


def describe_ncnn_layers() -> list[str]:
    return [
        "## ncnn layers",
        f"These {len(layers.PARAMETER_DECLARATIONS)} open with named parameters, and run if the "
        "installed ncnn has them. Any other is a custom layer, which is shown but not run.",
        format_op_list(layers.PARAMETER_DECLARATIONS),
    ]


def describe_paddle_ops() -> list[str]:
    ops = {*registry.BUILTIN_OPS, *registry.CONTROL_FLOW_OPS}
    return [
        "## Paddle ops",
        f"These {len(ops)} run on PyTorch. An in-place op, such as `add_`, runs as the plain one "
        "if nothing else reads what it would change. [`@gl.paddle_op`](paddle.md) adds more.",
        format_op_list(ops),
    ]


def format_qnnpack_table() -> str:
    rows = []
    for kernel, pattern in qnnpack.OP_PATTERNS_BY_KERNEL.items():
        rows.append([kernel, format_op_list(expand_pattern(pattern))])
    return format_table(["Kernel", "Ops"], rows)


def generate_page() -> str:
    paragraphs = [
        "# Coverage",
        "`python docs/coverage.py` writes this page from the code and from the sweep's results.",
        *describe_conversions(),
        *describe_aten_sweep(),
        *describe_ncnn_layers(),
        *describe_paddle_ops(),
        "## Ops with QNNPACK kernels",
        "PyTorch's names are in lower case, and ONNX's are capitalised. PyTorch calls a kernel "
        "only for uint8, some only for certain shapes and settings, and the one for leaky ReLU "
        'never. [`gl.check(model, "qnnpack")`](quantisation.md) gives the reason for each op.',
    ]
    wrapper = textwrap.TextWrapper(LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    blocks = [text if text.startswith("|") else wrapper.fill(text) for text in paragraphs]
    return "\n\n".join([*blocks, format_qnnpack_table()]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), encoding="utf-8")
