"""The page of `Diff.save_report`. Only its graph needs JavaScript."""

import datetime
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from graphlab.comparison import Diff
from graphlab.comparison.confidence_intervals import CONFIDENCE_LEVEL
from graphlab.comparison.sample_results import Score
from graphlab.errors import GraphlabError, format_names
from graphlab.model import Model
from graphlab.system.atomic_files import write_atomically
from graphlab.ui import overlays, report_facts, snapshot, static_export
from graphlab.ui.saved_diff import SavedDiff, SavedFault, Table, convert_diff

_GRAPH_HEIGHT = 640
_MAX_LISTED_OPS = 6
_STYLE = """
:root { color-scheme: light dark; --muted: light-dark(#5f6c7b, #a3afbe);
  --border: light-dark(#d8dee6, #373f4b); --card: light-dark(#f1f4f8, #282e38) }
body { max-width: 1300px; margin: 0 auto; padding: 24px; font: 15px/1.5 system-ui, sans-serif;
  color: light-dark(#1c2733, #e6ebf1); background: light-dark(#fff, #1c2027) }
.report { overflow-wrap: anywhere;
  h1 { margin: 0; font-size: 22px }
  h2 { margin: 28px 0 8px; font-size: 17px }
  p { margin: 6px 0 }
  small { display: block; color: var(--muted); font-size: 13px }
  code { font-size: 13px }
  header, li, .tiles > div { padding: 10px 14px; border-radius: 6px; background: var(--card) }
  header { margin-bottom: 12px; border-left: 6px solid var(--status); h1 { color: var(--status) } }
  .ok { --status: light-dark(#00755b, #35d0a5) }
  .failed { --status: light-dark(#b83c08, #ff8a50) }
  .tiles { display: flex; flex-wrap: wrap; gap: 10px }
  .tiles > div { flex: 1 180px }
  .tiles b { font-size: 24px }
  ol { margin: 0; padding-left: 24px }
  li { margin-bottom: 8px }
  table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
  th, td { padding: 4px 24px 4px 0; border-bottom: 1px solid var(--border); text-align: left;
    vertical-align: top; overflow-wrap: break-word }
  th { color: var(--muted); font-weight: 500 }
  .table { max-height: 480px; overflow: auto }
}
"""


def write_report(diff: Diff, path: Path) -> None:
    """Raises GraphlabError if `path` is no .html file, or cannot be written."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise GraphlabError(f"Cannot save a report as {path.name!r}. Use the suffix .html.")
    page = _render_report(diff)
    with write_atomically(path) as file:
        file.write(page.encode(errors="replace"))


def _render_report(diff: Diff) -> str:
    saved_diff = convert_diff(diff)
    sources = diff.sources
    graph = report_facts.find_graph(sources.binding.model, sources.feeds) if sources else None
    sections = [_render_header(saved_diff), _render_paragraphs(diff, saved_diff)]
    if diff.score:
        sections.append(_render_score(diff.score))
    if saved_diff.faults:
        sections += ["<h2>Faults</h2><ol>", *map(_render_fault, saved_diff.faults), "</ol>"]
    if sources:
        sections.append(_render_table(report_facts.tabulate_sides(sources)))
        sections.append(_render_element("small", "Latency is that of the first inputs."))
    if graph and (recipe := report_facts.describe_recipe(graph)):
        sections.append(f"<p><b>Recipe:</b> {escape(recipe)}</p>")
    if graph:
        sections.append("<h2>Graph</h2>")
    later_sections = [*map(_render_table, saved_diff.tables), _render_footer(saved_diff)]
    body = (
        f'<div class="report">{"".join(sections)}</div>{static_export.GRAPH_ELEMENT}'
        f'<div class="report">{"".join(later_sections)}</div>'
    )
    packed_snapshot = _pack_graph(graph, diff, saved_diff) if graph else None
    return static_export.render_html_page(diff.title, packed_snapshot, body, _STYLE)


def _pack_graph(graph: Model, diff: Diff, saved_diff: SavedDiff) -> dict[str, Any]:
    error_overlay = overlays.build_error_overlay(graph, diff)
    faulty_ops = (name for fault in diff.faults for name in fault.ops if name in graph.nodes)
    settings = snapshot.ViewSettings(error_overlay.name, next(faulty_ops, None), _GRAPH_HEIGHT, {})
    all_overlays = [error_overlay, overlays.build_parameters_overlay(graph)]
    return snapshot.pack_snapshot(
        snapshot.encode_model_fields(graph), all_overlays, settings, saved_diff
    )


def _render_header(saved_diff: SavedDiff) -> str:
    title = f"{'OK' if saved_diff.ok else 'Not OK'} · {saved_diff.headline}"
    class_name = "ok" if saved_diff.ok else "failed"
    content = _render_element("h1", title) + _render_element("small", saved_diff.subtitle)
    return f'<header class="{class_name}">{content}</header>'


def _render_paragraphs(diff: Diff, saved_diff: SavedDiff) -> str:
    """The score has a section of its own."""
    score_lines = diff.score.describe_lines() if diff.score else []
    return _render_elements("p", (line for line in saved_diff.lines if line not in score_lines))


def _render_score(score: Score) -> str:
    estimates = {"Model": score.model}
    if score.has_labels:
        estimates |= {"Reference": score.reference, "Drop": score.drop}
    tiles = []
    for title, estimate in estimates.items():
        format_value = score.format_drop if estimate is score.drop else score.format_value
        tile = _render_element("small", title) + _render_element("b", format_value(estimate.value))
        if interval := score.format_interval(estimate):
            tile += _render_element("small", f"{CONFIDENCE_LEVEL:.0%} interval {interval}")
        tiles.append(f"<div>{tile}</div>")
    heading = _render_element("h2", f"Score: {score.metric}")
    explanation = _render_element("p", _explain_score(score))
    return f'{heading}<div class="tiles">{"".join(tiles)}</div>{explanation}'


def _explain_score(score: Score) -> str:
    sentences = [f"{score.describe_samples()}."]
    if score.max_drop is not None:
        sentences.append(f"The budget for the drop is {score.format_drop(score.max_drop)}.")
    if score.is_drop_insignificant:
        sentences.append("The drop is not statistically significant on these samples.")
    return "On " + " ".join(sentences)


def _render_fault(fault: SavedFault) -> str:
    ops = _render_element("code", format_names(fault.ops, _MAX_LISTED_OPS)) if fault.ops else ""
    cause = _render_element("div", fault.cause)
    details = _render_element("small", fault.details)
    return f"<li>{cause}{ops}{details}</li>"


def _render_table(table: Table) -> str:
    rows = [
        _render_elements("th", table.columns),
        *(_render_elements("td", row) for row in table.rows),
    ]
    content = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'{_render_element("h2", table.title)}<div class="table"><table>{content}</table></div>'


def _render_footer(saved_diff: SavedDiff) -> str:
    date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    versions = " · ".join([*report_facts.list_versions(), date])
    coverage = _render_elements("p", saved_diff.coverage)
    return f"<h2>Coverage</h2>{coverage}<h2>Versions</h2>{_render_element('p', versions)}"


def _render_element(name: str, text: str) -> str:
    """All text from a model or a sample passes through here, and so stays text."""
    return f"<{name}>{escape(text)}</{name}>"


def _render_elements(name: str, texts: Iterable[str]) -> str:
    return "".join(_render_element(name, text) for text in texts)
