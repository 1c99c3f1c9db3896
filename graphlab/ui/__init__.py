"""The Explorer's Python side. It does the analysis, and the front end in `widgets/` draws.

`workspace.py` holds the state and needs no widget library. `explorer.py` is the widget over it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphlab.ui.explorer import Explorer, explore

__all__ = ["Explorer", "explore"]


def __getattr__(name: str) -> Any:
    """Import the widget libraries on first use."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.explorer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
