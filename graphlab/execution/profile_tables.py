"""Build the tables of a `Profile` from a runtime's timings."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from graphlab.execution.frame_timing import OpExecution
from graphlab.model import KernelTiming, Model, costs

if TYPE_CHECKING:
    import pandas as pd

_DURATION_COLUMNS = ["median_ms", "p90_ms", "share"]


def build_op_table(
    model: Model, kernels: list[KernelTiming], kernel_durations_ms: np.ndarray
) -> pd.DataFrame:
    """A row per op of the main graph. `kernel_durations_ms` has a column per run."""
    ops = model.ops
    row_indices = {node: index for index, node in enumerate(model.graph)}
    op_durations_ms = np.zeros((len(ops), kernel_durations_ms.shape[1]))
    kernel_names = np.full(len(ops), None, object)
    for kernel, durations_ms in zip(kernels, kernel_durations_ms, strict=True):
        op_durations_ms[row_indices[_find_heaviest_op(model, kernel)]] += durations_ms
        for node in kernel.ops:
            kernel_names[row_indices[node]] = kernel.name
    statistics = _compute_statistics(op_durations_ms)
    table = ops[["op", "scope"]].assign(**statistics, flops=ops["flops"], bytes=ops["bytes"])
    table["kernel"] = kernel_names
    return table


def build_kernel_table(kernels: list[KernelTiming], durations_ms: np.ndarray) -> pd.DataFrame:
    import pandas as pd

    columns = {
        "op": [kernel.op_type for kernel in kernels],
        "ops": [[node.name for node in kernel.ops] for kernel in kernels],
        **_compute_statistics(durations_ms),
    }
    return pd.DataFrame(columns, pd.Index([kernel.name for kernel in kernels], name="kernel"))


def build_iteration_table(
    op_table: pd.DataFrame, shares: Mapping[OpExecution, float]
) -> pd.DataFrame:
    """A row per execution of an op inside a body. `op_table` has the main graph's ops."""
    import pandas as pd

    durations_ms = op_table["median_ms"].to_dict()
    rows = [
        (path[-1], path[-2], iteration, share * durations_ms[path[0]])
        for (path, iteration), share in shares.items()
        if len(path) > 1
    ]
    columns = ["name", "parent", "iteration", "median_ms"]
    return pd.DataFrame(rows, columns=columns).set_index("name")


def add_body_rows(
    model: Model, op_table: pd.DataFrame, shares: Mapping[OpExecution, float]
) -> pd.DataFrame:
    """Split the time of each op with bodies between its own row and rows for the ops in them."""
    import pandas as pd

    path_shares: defaultdict[tuple[str, ...], float] = defaultdict(float)
    call_counts: Counter[str] = Counter()
    for (path, _), share in shares.items():
        path_shares[path] += share
        call_counts[path[-1]] += 1
    paths_by_root: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for path in path_shares:
        paths_by_root[path[0]].append(path)

    rows: dict[str, dict[str, Any]] = {}
    for root_name, root_row in op_table.to_dict("index").items():
        root_name = str(root_name)
        own_row = {str(column): item for column, item in root_row.items()}
        rows[root_name] = own_row | {"parent": None, "calls": 1, "total_ms": root_row["median_ms"]}
        if root_name in paths_by_root:
            rows[root_name] |= dict.fromkeys([*_DURATION_COLUMNS, "total_ms"], 0.0)
        for path in paths_by_root.get(root_name, ()):
            name = path[-1]
            if name not in rows:  # several calls of a function share the rows of its ops
                rows[name] = _create_body_row(model, name, path[-2], call_counts[name])
            for column in _DURATION_COLUMNS:
                rows[name][column] += path_shares[path] * root_row[column]
            for enclosing_name in path:
                rows[enclosing_name]["total_ms"] += path_shares[path] * root_row["median_ms"]
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=op_table.index.name))
    return table.astype({"flops": float, "bytes": float})


def combine_decode_tables(
    prefill: pd.DataFrame, decode: pd.DataFrame, decode_step_count: int
) -> pd.DataFrame:
    """The table of one prefill and `decode_step_count` decode steps, whose ops may differ."""
    import pandas as pd

    table = pd.concat([prefill, decode[~decode.index.isin(prefill.index)]])
    for column in table.columns.intersection(["median_ms", "p90_ms", "total_ms", "flops", "bytes"]):
        prefill_part = prefill[column].reindex(table.index, fill_value=0)
        decode_part = decode[column].reindex(table.index, fill_value=0)
        table[column] = prefill_part + decode_step_count * decode_part
    table["share"] = table["median_ms"] / (table["median_ms"].sum() or 1)
    table["prefill_ms"] = prefill["median_ms"].reindex(table.index, fill_value=0)
    table["decode_ms"] = decode["median_ms"].reindex(table.index, fill_value=0)
    return table


def _create_body_row(model: Model, name: str, parent: str, call_count: int) -> dict[str, Any]:
    node = model.get_node(name)
    flop_count = byte_count = None
    if all(value in model.types for value in node.outputs):  # a function's values have no types
        flop_count = costs.count_flops(model, node)
        byte_count = costs.count_bytes(model, node)
    return {
        "op": node.op_type,
        "scope": model.format.get_scope(node),
        **dict.fromkeys([*_DURATION_COLUMNS, "total_ms"], 0.0),
        "flops": None if flop_count is None else flop_count * call_count,
        "bytes": None if byte_count is None else byte_count * call_count,
        "kernel": None,
        "parent": parent,
        "calls": call_count,
    }


def _find_heaviest_op(model: Model, kernel: KernelTiming) -> ir.Node:
    """A fused kernel has one duration, which goes to the op with the most FLOPs."""
    if not kernel.ops:
        return kernel.attributed_node
    return max(kernel.ops, key=lambda node: costs.count_flops(model, node) or 0)


def _compute_statistics(durations_ms: np.ndarray) -> dict[str, Any]:
    if durations_ms.size:
        median, p90 = np.percentile(durations_ms, [50, 90], axis=1)
    else:
        median = p90 = np.zeros(0)
    return {"median_ms": median, "p90_ms": p90, "share": median / (median.sum() or 1)}
