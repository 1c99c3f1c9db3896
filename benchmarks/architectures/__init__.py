"""Every job on 25 architectures from timm, torchvision and transformers.

    python benchmarks/run.py architectures                  # every cell
    python benchmarks/run.py 'architectures:swin,wav2vec*'  # rows, by name or glob
    python benchmarks/run.py architectures:speech,ncnn,c    # a domain's rows, and two columns

The code is each library's own. The weights are random, and depths and inputs are reduced. A saved
file passes if its native runtime reproduces the eager module on other inputs than the example.
The files stay in $XDG_CACHE_HOME/graphlab-benchmarks/architectures, by default under ~/.cache.
"""

from architectures.jobs import generate_rows

__all__ = ["generate_rows"]
