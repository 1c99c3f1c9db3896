"""How often `gl.diff` passes a broken export or rejects a correct one.

    python benchmarks/run.py exports                    # every case
    python benchmarks/run.py 'exports:traced_*,zipmap'  # by name or glob
    python benchmarks/run.py exports:broken             # by label: "broken" or "correct"

Real exporters write the files, and native runtimes confirm each label. The files are cached in
$XDG_CACHE_HOME/graphlab-benchmarks/exports, by default under ~/.cache.
"""

from exports import cases
from exports.report import generate_rows

__all__ = ["cases", "generate_rows"]
