"""Display helpers that all results share: counts, HTML summaries and progress bars."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextvars import ContextVar
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

ProgressCallback = Callable[[str, int, int | None], None]
"""Takes a description, the count of finished items, and the total if it is known."""

_SI_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_ROUNDS_UP_TO_ONE = 0.9995
"""From this fraction of a prefix's scale, three significant digits show 1."""
_MAX_TABLE_ROWS = 20

# Work that ends within these delays shows no progress. A bar is more intrusive than a callback.
_PROGRESS_BAR_DELAY_SECONDS = 2
_CALLBACK_DELAY_SECONDS = 0.3
_CALLBACK_INTERVAL_SECONDS = 0.2

_progress_callback: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


def format_count(count: int, noun: str) -> str:
    """'1 op' or '1,200 ops'."""
    plural_suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_suffix}"


def abbreviate_number(number: float) -> str:
    """124439808 as '124 M'."""
    for scale, prefix in _SI_PREFIXES:
        if number >= _ROUNDS_UP_TO_ONE * scale:
            return f"{number / scale:.3g} {prefix}"
    return f"{number:.0f}"


def render_html_summary(
    title: str, lines: Iterable[str] = (), table: pd.DataFrame | None = None
) -> str:
    """A result as HTML. Text from a model is escaped, and is hidden from MathJax."""
    parts = [f"<b>{escape(title)}</b>"]
    parts += [f"<div>{escape(line)}</div>" for line in lines]
    if table is not None and not table.empty:
        format_float = "{:.3g}".format
        parts.append(
            table.to_html(float_format=format_float, border=0, na_rep="", max_rows=_MAX_TABLE_ROWS)
        )
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def iterate_with_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Generator[T]:
    """Yield `items`, and show progress once they take long. Until then tqdm is not imported."""
    callback = _progress_callback.get()
    if isinstance(items, Sized):
        total = len(items)
    delay = _CALLBACK_DELAY_SECONDS if callback else _PROGRESS_BAR_DELAY_SECONDS
    next_report_time = time.monotonic() + delay
    iterator = iter(items)
    for finished_count, item in enumerate(iterator, 1):
        yield item
        if time.monotonic() <= next_report_time:
            continue
        if callback is None:
            from tqdm.auto import tqdm

            yield from tqdm(iterator, description, total, initial=finished_count, leave=False)
            return
        callback(description, finished_count, total)
        next_report_time = time.monotonic() + _CALLBACK_INTERVAL_SECONDS


@contextlib.contextmanager
def track_progress(description: str) -> Iterator[Callable[[], object]]:
    """Yield a function to call before each unit of work, for work that is not an iterable."""
    with contextlib.closing(iterate_with_progress(itertools.count(), description)) as counter:
        yield lambda: next(counter)


@contextlib.contextmanager
def redirect_progress(callback: ProgressCallback) -> Iterator[None]:
    """Send progress to `callback` instead of a bar, as the Explorer does."""
    token = _progress_callback.set(callback)
    try:
        yield
    finally:
        _progress_callback.reset(token)
