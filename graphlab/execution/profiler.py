"""`gl.profile`: the latency of each op."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from graphlab import plots
from graphlab.display import format_count, iterate_with_progress, render_html_summary
from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution.decode_run import DecodeRun
from graphlab.execution.decoding import parse_decode_options
from graphlab.execution.frame_timing import OpExecution, measure_frame_shares
from graphlab.execution.input_search import run_on_generated_inputs
from graphlab.execution.loading import attach_example_inputs, load
from graphlab.execution.profile_tables import (
    add_body_rows,
    build_iteration_table,
    build_kernel_table,
    build_op_table,
    combine_decode_tables,
)
from graphlab.execution.program import Program, ValueStore, create_main_frame, execute_frame
from graphlab.execution.running import compute_outputs
from graphlab.model import KernelTiming, Model, OpRuntime, Timings
from graphlab.model.sources import Dims, Inputs, ModelSource

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

TOP_LEVEL_SCOPE = "(top level)"

_MIN_DEFAULT_RUNS = 3
"""The fewest from which a median discards an outlier."""
_MAX_DEFAULT_RUNS = 10
_DEFAULT_OP_EXECUTIONS = 50_000
"""Over all runs. This keeps the profile of a large graph to a few seconds."""
_SUMMARY_TYPE_COUNT = 3
_SUMMARY_ROW_COUNT = 10
_PLOT_TYPES = ("op", "type", "scope", "timeline")


def profile(
    model: ModelSource,
    inputs: Inputs | None = None,
    *,
    dims: Dims | None = None,
    runs: int | None = None,
    warmup: int = 2,
    decode_steps: int | None = None,
    state_bindings: Mapping[str, str] | None = None,
) -> Profile:
    """Time every op.

    Args:
        model: Anything that `gl.load` opens.
        inputs: By default, those that the model was loaded with, or else generated ones.
        dims: Sizes for generated inputs, such as {"batch": 2}.
        runs: The number of timed runs: by default 10, and fewer for over 5,000 ops.
        warmup: The number of untimed runs before them.
        decode_steps: Run the model this many times, on its own tokens and cache. The result's
            `prefill` and `decode` then have the first step and a later one.
        state_bindings: The input that takes each output in the next step, where the names are not
            conventional.

    Returns:
        The latencies by op, by kernel, by op type and by scope.

    Raises:
        GraphlabError: The inputs do not fit the model, an op fails, or a count is out of range.
    """
    inputs, decode_options = parse_decode_options(inputs, decode_steps, state_bindings)
    if decode_options is None:
        return _profile_model(load(model, inputs, dims=dims), runs, warmup)
    decode_run = DecodeRun.from_source(model, inputs, dims, decode_options)
    return profile_decode_run(decode_run, runs, warmup)


def profile_decode_run(run: DecodeRun, runs: int | None = None, warmup: int = 2) -> Profile:
    """Profile the first step and the middle one, whose cache has the average length."""
    prefill = _profile_model(attach_example_inputs(run.model, run.feeds), runs, warmup)
    if run.step_count == 1:
        prefill.prefill = prefill
        return prefill
    middle_step = next(itertools.islice(run.run_steps(compute_outputs), run.step_count // 2, None))
    middle_model = attach_example_inputs(middle_step.model, middle_step.feeds)
    return DecodeProfile(prefill, _profile_model(middle_model, runs, warmup), run.step_count)


def _profile_model(model: Model, runs: int | None, warmup: int) -> Profile:
    if runs is None:
        runs = _choose_run_count(model)
    if runs < 1 or warmup < 0:
        raise GraphlabError(
            f"Cannot profile with runs={runs} and warmup={warmup}. Use at least 1 and 0."
        )
    feeds = _find_valid_feeds(model)
    timings = model.runtime.profile_model(model, feeds, warmup, runs)
    if timings is None:
        timings = _time_each_op(model, feeds, warmup, runs)
    frame_shares = None
    if isinstance(model.runtime, OpRuntime):
        frame_shares = measure_frame_shares(Program.from_model(model), feeds)
    return Profile(attach_example_inputs(model, feeds), timings, frame_shares)


def _choose_run_count(model: Model) -> int:
    affordable_runs = _DEFAULT_OP_EXECUTIONS // max(len(model.graph), 1)
    return min(max(affordable_runs, _MIN_DEFAULT_RUNS), _MAX_DEFAULT_RUNS)


def _find_valid_feeds(model: Model) -> Mapping[str, Any]:
    """Run op by op first, where a failure names its op and cannot end the process."""

    def run_once(feeds: Mapping[str, Any]) -> None:
        if not isinstance(model.runtime, OpRuntime):
            compute_outputs(model, feeds)
            return
        program = Program.from_model(model)
        instructions = iterate_with_progress(program.compute_instructions, "Running")
        for _ in program.execute_instructions(ValueStore(program, feeds), instructions, free=True):
            pass

    if model.example_inputs is None:
        feeds, _ = run_on_generated_inputs(model, run_once)
    else:
        feeds = dict(model.example_inputs)
        run_once(feeds)
    return feeds


def _time_each_op(model: Model, feeds: Mapping[str, Any], warmup: int, runs: int) -> Timings:
    program = Program.from_model(model)
    runtime = program.runtime
    timers = {}
    instructions = []
    for instruction in program.compute_instructions:
        node = instruction.node
        timers[node] = runtime.create_timer()
        kernel = runtime.create_timed_kernel(node, instruction.kernel, timers[node])
        instructions.append(dataclasses.replace(instruction, kernel=kernel))
    for _ in iterate_with_progress(range(warmup + runs), "Profiling"):
        execute_frame(create_main_frame(program, feeds), instructions)
    kernels = []
    for node, timer in timers.items():
        durations_ms = timer.read_durations_ms()[warmup:]
        kernels.append(KernelTiming(str(node.name), node.op_type, [node], node, durations_ms))
    return Timings(f"{runtime.create_timer().method} on {runtime.name}", kernels)


class Profile:
    """The latency of a model.

    Attributes:
        table: A row per op, with median_ms, p90_ms, share, flops and bytes. If ops have bodies,
            their ops follow them, and total_ms is an op's time together with its bodies'.
        iterations: A row for each time that an op inside a body ran.
        kernels: A row per kernel that the runtime ran, with the ops that it covers.
        total_ms: The sum of the ops' medians.
        method: How the durations were measured.
    """

    prefill: Profile | None = None
    """With `decode_steps`, the profile of the first step."""
    decode: Profile | None = None
    """With `decode_steps`, the profile of one later step."""

    def __init__(
        self,
        model: Model,
        timings: Timings,
        frame_shares: Mapping[OpExecution, float] | None = None,
    ) -> None:
        self.model = model
        self.method = timings.method
        self.runs = max((len(kernel.durations_ms) for kernel in timings.kernels), default=1)
        durations_ms = np.array([kernel.durations_ms for kernel in timings.kernels])
        durations_ms = durations_ms.reshape(-1, self.runs)
        self.table = build_op_table(model, timings.kernels, durations_ms)
        self.kernels = build_kernel_table(timings.kernels, durations_ms)
        self.iterations = build_iteration_table(self.table, frame_shares or {})
        if frame_shares:
            self.table = add_body_rows(model, self.table, frame_shares)
            self.method += ", split inside bodies by a clock around each op"
        self.total_ms = float(self.table["median_ms"].sum())

    @property
    def by_type(self) -> "pd.DataFrame":
        """The sums for each op type, the slowest first."""
        return self._sum_groups(self.table["op"])

    def by_scope(self, depth: int | None = None) -> "pd.DataFrame":
        """Sum the ops of each scope.

        Args:
            depth: The number of leading levels by which scopes are grouped. By default, all.

        Returns:
            A row per scope, the slowest first.
        """

        def truncate_scope(scope: str) -> str:
            return "/".join(scope.split("/")[:depth]) or TOP_LEVEL_SCOPE

        return self._sum_groups(self.table["scope"].map(truncate_scope))

    def plot(
        self, by: Literal["op", "type", "scope", "timeline"] = "op", top: int = 20
    ) -> "Figure":
        """Plot the latencies.

        Args:
            by: Bars for the slowest of each "op" or "type", a treemap of each "scope", or a
                "timeline" of every op in execution order.
            top: The number of bars.

        Returns:
            A plotly figure.

        Raises:
            GraphlabError: `by` is none of these.
        """
        title = f"{self.model.name}: {self.total_ms:.3g} ms"
        if by == "op":
            return plots.plot_latency_bars(self.table.nlargest(top, "median_ms"), title)
        if by == "type":
            return plots.plot_latency_bars(self.by_type.nlargest(top, "median_ms"), title)
        if by == "scope":
            return plots.plot_treemap(self.by_scope()["median_ms"], title)
        if by == "timeline":
            return plots.plot_timeline(self.table, title)
        raise GraphlabError(f"Cannot plot by {by!r}. {format_name_suggestion(by, _PLOT_TYPES)}")

    def _sum_groups(self, keys: pd.Series[str]) -> "pd.DataFrame":
        groups = self.table.groupby(keys)
        sums = groups[["median_ms", "p90_ms", "share", "flops", "bytes"]].sum(min_count=1)
        return sums.assign(count=groups.size()).sort_values("median_ms", ascending=False)

    def _format_title(self) -> str:
        shares = self.by_type["share"].head(_SUMMARY_TYPE_COUNT)
        slowest_types = ", ".join(f"{op_type} {share:.0%}" for op_type, share in shares.items())
        op_count = format_count(len(self.table), "op")
        return f"{self.model.name}: {self.total_ms:.3g} ms in {op_count} ({slowest_types})"

    def _format_method(self) -> str:
        return f"Medians of {format_count(self.runs, 'run')}, from {self.method}"

    def __repr__(self) -> str:
        return f"{self._format_title()}\n{self._format_method()}"

    def _repr_html_(self) -> str:
        slowest_ops = self.table.nlargest(_SUMMARY_ROW_COUNT, "median_ms")
        slowest_ops = slowest_ops.drop(columns=["scope", "kernel"])
        return render_html_summary(self._format_title(), [self._format_method()], slowest_ops)


class DecodeProfile(Profile):
    """The latency of a prefill and of the decode steps after it.

    Attributes:
        table: The sums over all steps, and prefill_ms and decode_ms for one step of each.
        prefill: The profile of the first step, which reads the prompt.
        decode: The profile of the middle step, which stands for each later one.
    """

    def __init__(self, prefill: Profile, decode: Profile, step_count: int) -> None:
        self.prefill = prefill
        self.decode = decode
        self.model = prefill.model
        self.method = prefill.method
        self.runs = prefill.runs
        later_steps = format_count(step_count - 1, "decode step")
        self._summary = (
            f"Prefill {prefill.total_ms:.3g} ms, then {later_steps} of {decode.total_ms:.3g} ms"
        )
        self.table = combine_decode_tables(prefill.table, decode.table, step_count - 1)
        self.kernels = combine_decode_tables(prefill.kernels, decode.kernels, step_count - 1)
        self.iterations = prefill.iterations
        self.total_ms = float(self.table["median_ms"].sum())

    def _format_method(self) -> str:
        return f"{self._summary}. {super()._format_method()}"
