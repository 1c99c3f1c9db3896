"""The kernel's side of a JupyterLab tab. widgets/src/lab/explorer-tab.ts calls it."""

import gc
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphlab.ui.explorer import Explorer


def create_tab_explorer(previous: Explorer | None) -> Explorer:
    """A new widget, which takes over the workspace of `previous` after a page reload."""
    # The imports are most of a tab's start-up time, and collections would add an eighth to them.
    gc.disable()
    try:
        from graphlab.ui.explorer import Explorer
        from graphlab.ui.workspace import Workspace
    finally:
        gc.enable()
    if previous is None:
        gc.freeze()
        return Explorer(Workspace())
    previous.close()
    return Explorer(previous.workspace)
