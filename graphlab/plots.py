"""The plotly figures behind `.plot()`. They take DataFrames, so any layer may use them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

type Trace = dict[str, Any]

# From Okabe and Ito's palette, which suits every kind of colour vision.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREY = "#999999"

_DEFAULT_LAYOUT = {
    "template": "plotly_white",
    "margin": {"t": 50, "r": 20, "b": 50, "l": 20},
    "height": 380,
}
_AXES_HEIGHT_PIXELS = 130
_BAR_HEIGHT_PIXELS = 22
_PLOTTED_ERROR_RANGE = (1e-10, 1e3)
"""A log axis has no zero, so exact matches are drawn at the lower bound."""
_BYTES_PER_KILOBYTE = 1000

_TRIAL_MARKERS = {
    "selected": {"color": BLUE, "size": 15, "symbol": "star"},
    "within budget": {"color": BLUE, "size": 9},
    "reference": {"color": GREY, "size": 10, "symbol": "square"},
    "stopped early": {"color": ORANGE, "size": 9, "symbol": "circle-open"},
}
_REJECTED_MARKER = {"color": ORANGE, "size": 9}

_BENCHMARK_PANELS = {
    "cold start, ms": {"library_ms": GREY, "load_ms": ORANGE, "first_run_ms": BLUE},
    "steady, ms": {"median_ms": BLUE},
    "peak memory, MB": {"peak_mb": BLUE},
    "shipped, MB": {"shipped_mb": BLUE},
}
"""For each panel's title, the color of each column that it stacks."""
_PANEL_WIDTH = 0.22
"""As a fraction of the figure, which leaves a gap between the four panels."""


def plot_latency_bars(table: pd.DataFrame, title: str) -> "Figure":
    whiskers = {"array": table["p90_ms"] - table["median_ms"], "symmetric": False, "color": GREY}
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": table["median_ms"],
        "y": _escape_labels(table.index),
        "error_x": whiskers,
        "marker_color": BLUE,
        "customdata": table["share"],
        "hovertemplate": "%{y}<br>%{x:.3g} ms, %{customdata:.1%}<extra></extra>",
    }
    return _create_figure(
        [bars],
        title,
        height=_AXES_HEIGHT_PIXELS + _BAR_HEIGHT_PIXELS * len(table),
        xaxis_title="median ms, with a whisker to p90",
        yaxis={"autorange": "reversed", "type": "category"},
    )


def plot_timeline(table: pd.DataFrame, title: str) -> "Figure":
    bars = {
        "type": "bar",
        "y": table["median_ms"],
        "hovertext": _escape_labels(table.index),
        "marker": {"color": BLUE, "line": {"width": 0.5, "color": BLUE}},
    }
    return _create_figure(
        [bars], title, xaxis_title="op, in execution order", yaxis_title="median ms"
    )


def plot_treemap(duration_by_scope: pd.Series[float], title: str) -> "Figure":
    self_durations: defaultdict[str, float] = defaultdict(float)
    for scope, duration_ms in duration_by_scope.items():
        path = str(scope)
        self_durations[path] += duration_ms
        while path := path.rpartition("/")[0]:
            self_durations.setdefault(path, 0)  # a treemap needs a box for every ancestor
    paths = list(self_durations)
    boxes = {
        "type": "treemap",
        "ids": paths,
        "parents": [path.rpartition("/")[0] for path in paths],
        "labels": _escape_labels(path.rpartition("/")[2] for path in paths),
        "maxdepth": 4,
        "values": list(self_durations.values()),
        "hovertemplate": "%{label}: %{percentRoot:.1%}<extra></extra>",
    }
    return _create_figure([boxes], title, height=500)


def plot_errors(table: pd.DataFrame, title: str) -> "Figure":
    """The relative error of each tensor, in execution order."""
    table = table.reset_index().dropna(subset="rel_l2")
    is_fault = table["status"] == "fault"
    traces = [
        _create_error_trace(table, "total_rel_l2", "with inherited error", color=GREY, size=4),
        _create_error_trace(table[~is_fault], "rel_l2", "own error", color=BLUE, size=5),
        _create_error_trace(table[is_fault], "rel_l2", "fault", color=ORANGE, size=11),
    ]
    yaxis = {"title": "relative L2 error", "type": "log", "exponentformat": "e"}
    return _create_figure(traces, title, xaxis_title="tensor, in execution order", yaxis=yaxis)


def _create_error_trace(rows: pd.DataFrame, column: str, name: str, **marker: Any) -> Trace:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "marker": marker,
        "x": rows.index,
        "y": rows[column].clip(*_PLOTTED_ERROR_RANGE),
        "hovertext": _escape_labels(rows["op"]),
    }


def plot_tradeoff(table: pd.DataFrame, title: str) -> "Figure":
    """Error against latency. Each point is labelled with its count of layers in float."""
    points = {
        "type": "scatter",
        "mode": "lines+markers+text",
        "x": table["median_ms"],
        "y": table["error"],
        "text": _escape_labels(table.index),
        "textposition": "top right",
        "marker": {"color": BLUE, "size": 9},
        "line_color": GREY,
    }
    yaxis = {"title": "relative error of the outputs", "rangemode": "tozero"}
    return _create_figure([points], title, xaxis_title="median ms", yaxis=yaxis)


def plot_pareto_front(
    table: pd.DataFrame, title: str, score_name: str, min_score: float
) -> "Figure":
    """The score of each trial against its size and its latency. A line joins those on the front."""
    table = table.dropna(subset="score")
    traces: list[Trace] = []
    for cost, axis in (("size_mb", "x"), ("median_ms", "x2")):
        ordered = table.sort_values([cost, "score"], ascending=[True, False])
        front = ordered[ordered["score"] > ordered["score"].cummax().shift(fill_value=-math.inf)]
        line: Trace = {"x": front[cost], "y": front["score"], "xaxis": axis, "name": "Pareto front"}
        line |= {"mode": "lines", "line": {"color": GREY, "shape": "hv"}, "hoverinfo": "skip"}
        traces.append({"type": "scatter", "showlegend": axis == "x", **line})
        for status, rows in table.groupby("status", sort=False):
            points: Trace = {"x": rows[cost], "y": rows["score"], "xaxis": axis, "name": status}
            points |= {
                "mode": "markers",
                "marker": _TRIAL_MARKERS.get(str(status), _REJECTED_MARKER),
            }
            points |= {"hovertext": _escape_labels(rows["recipe"]), "legendgroup": status}
            traces.append({"type": "scatter", "showlegend": axis == "x", **points})
    budget_line: dict[str, Any] = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": min_score,
    }
    budget_line |= {"y1": min_score, "line": {"color": ORANGE, "dash": "dot", "width": 1}}
    budget_line |= {"name": "budget", "showlegend": True}
    return _create_figure(
        traces,
        title,
        xaxis={"title": "size, MB", "domain": [0, 0.47], "rangemode": "tozero"},
        xaxis2={"title": "median ms", "domain": [0.53, 1], "anchor": "y", "rangemode": "tozero"},
        yaxis_title=escape(score_name),
        shapes=[budget_line],
    )


def plot_buffers(
    table: pd.DataFrame, arena_bytes: int, lower_bound_bytes: int, title: str
) -> "Figure":
    """Each buffer as a rectangle, whose width is its lifetime and whose height is its size."""
    lifetimes = table["last_layer"] - table["first_layer"] + 1
    boxes = {
        "type": "bar",
        "x": table["first_layer"] + lifetimes / 2,
        "width": lifetimes,
        "showlegend": False,
        "base": table["offset"] / _BYTES_PER_KILOBYTE,
        "y": table["bytes"] / _BYTES_PER_KILOBYTE,
        "hovertext": _escape_labels(table.index),
        "marker": {"color": BLUE, "opacity": 0.6, "line": {"color": "white", "width": 1}},
    }
    layer_count = table["last_layer"].max() + 1
    traces = [
        boxes,
        _create_size_line("arena", arena_bytes, layer_count, color=GREY),
        _create_size_line("lower bound", lower_bound_bytes, layer_count, color=ORANGE, dash="dot"),
    ]
    return _create_figure(
        traces, title, xaxis_title="layer", yaxis_title="offset in the arena, kB", barmode="overlay"
    )


def _create_size_line(name: str, size_bytes: int, layer_count: int, **line: str) -> Trace:
    kilobytes = size_bytes / _BYTES_PER_KILOBYTE
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": [0, layer_count],
        "y": [kilobytes, kilobytes],
        "line": line,
    }


def plot_backend_benchmark(table: pd.DataFrame, title: str) -> "Figure":
    """A panel of bars for each measure, with a row for each backend."""
    traces = []
    axes = {}
    for index, (panel_title, color_by_column) in enumerate(_BENCHMARK_PANELS.items()):
        left = index / len(_BENCHMARK_PANELS)
        domain = [left, left + _PANEL_WIDTH]
        axes[f"xaxis{index + 1}"] = {"title": panel_title, "domain": domain, "anchor": "y"}
        for column, color in color_by_column.items():
            bars = {
                "type": "bar",
                "orientation": "h",
                "x": table[column],
                "y": _escape_labels(table.index),
                "xaxis": f"x{index + 1}",
                "name": column.removesuffix("_ms").replace("_", " "),
                "marker_color": color,
                "showlegend": len(color_by_column) > 1,
            }
            traces.append(bars)
    legend = {"orientation": "h", "y": -0.3}
    return _create_figure(
        traces, title, barmode="stack", yaxis={"autorange": "reversed"}, legend=legend, **axes
    )


def _escape_labels(names: Iterable[object]) -> list[str]:
    """Plotly interprets HTML tags and TeX in labels, and a model's names must stay text."""
    return [escape(str(name), quote=False).replace("$", "&#36;") for name in names]


def _create_figure(traces: list[Trace], title: str, **layout: Any) -> "Figure":
    from plotly.graph_objects import Figure

    (escaped_title,) = _escape_labels([title])
    return Figure(traces, {**_DEFAULT_LAYOUT, "title": escaped_title, **layout})
