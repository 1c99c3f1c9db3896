"""Free an Explorer, and its model, once no variable and no cell's output refers to it.

ipywidgets keeps every widget alive, and IPython every cell's result. Here the cells that created
or displayed a widget hold it instead, until they run again or are deleted.
"""

import functools
import gc
import weakref
from collections import defaultdict
from typing import Any

import ipywidgets
from IPython import get_ipython

_RECENT_RESULT_NAMES = ("_", "__", "___")


def hold_in_current_cell(widget: ipywidgets.Widget) -> None:
    """Make the running cell an owner of `widget`, which it creates or displays."""
    shell = get_ipython()
    if shell is not None:
        _get_cell_outputs(shell).add_widget(widget)
        proxy = weakref.proxy(widget)
        widget.comm.on_msg(lambda message: proxy._handle_msg(message))


def _free_unused_widgets(model_ids: set[str]) -> set[str]:
    """Free the widgets that only ipywidgets' registry refers to. Returns the IDs of the others."""
    registry = ipywidgets.widgets.widget._instances
    survivors = weakref.WeakValueDictionary[str, ipywidgets.Widget]()
    for model_id in model_ids & registry.keys():
        survivors[model_id] = registry.pop(model_id)
    gc.collect()  # a widget is in reference cycles; its destructor closes the comm
    registry.update(survivors)
    return set(survivors)


@functools.cache
def _get_cell_outputs(shell: Any) -> _CellOutputs:
    return _CellOutputs(shell)


class _CellOutputs:
    """The widgets that each cell displays."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._widgets_by_cell: dict[str, list[ipywidgets.Widget]] = defaultdict(list)
        self._widgets_of_running_cell: list[ipywidgets.Widget] = []
        self._released_ids: set[str] = set()
        """Of the widgets that left a cell's output, but were still in use."""
        self._has_changed_outputs = False
        shell.events.register("pre_run_cell", self._release_old_outputs)
        shell.events.register("post_run_cell", self._store_new_outputs)

    def add_widget(self, widget: ipywidgets.Widget) -> None:
        self._widgets_of_running_cell.append(widget)
        self._has_changed_outputs = True

    def _release_old_outputs(self, info: Any) -> None:
        # A callback displayed these between cells, so no cell replaces them.
        self._widgets_by_cell[""] += self._widgets_of_running_cell
        self._widgets_of_running_cell = []
        deleted_cell_ids = (info.cell_meta or {}).get("deletedCells", [])
        for cell_key in (_get_cell_key(info), *deleted_cell_ids):
            for widget in self._widgets_by_cell.pop(cell_key, []):
                self._remove_from_result_cache(widget)
                self._has_changed_outputs = True
                if widget.comm is not None:
                    self._released_ids.add(widget.model_id)

    def _store_new_outputs(self, result: Any) -> None:
        if result is not None and self._widgets_of_running_cell:
            self._widgets_by_cell[_get_cell_key(result.info)] += self._widgets_of_running_cell
            self._widgets_of_running_cell = []
        # A collection takes tens of milliseconds, so other cells do not pay for one.
        if self._has_changed_outputs and self._released_ids:
            self._released_ids = _free_unused_widgets(self._released_ids)
        self._has_changed_outputs = False

    def _remove_from_result_cache(self, widget: ipywidgets.Widget) -> None:
        shell = self._shell
        results = shell.user_ns["_oh"]
        for execution_count in [count for count in results if results[count] is widget]:
            del results[execution_count]
            shell.drop_by_id({f"_{execution_count}": widget})
        for name in _RECENT_RESULT_NAMES:
            if getattr(shell.displayhook, name) is widget:
                setattr(shell.displayhook, name, "")
            if shell.user_ns_hidden.get(name) is widget:
                shell.push({name: ""}, interactive=False)


def _get_cell_key(info: Any) -> str:
    """A client without cell IDs repeats a cell by sending its source again."""
    return info.cell_id or f"source:{info.raw_cell}"
