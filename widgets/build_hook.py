"""The Hatch hook that puts a current front-end bundle in every wheel and source archive."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hatch loads this file by path, so its directory is not importable.
        runpy.run_path(str(Path(self.root, "widgets", "bundle.py")), run_name="__main__")
