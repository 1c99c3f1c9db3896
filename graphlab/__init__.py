"""Explore, step, time, compare and rewrite neural networks in Jupyter."""

import importlib
from typing import TYPE_CHECKING, Any

from graphlab.errors import GraphlabError

if TYPE_CHECKING:
    from graphlab import passes, samples
    from graphlab.comparison import Diff, Fault, diff
    from graphlab.compatibility.findings import Finding
    from graphlab.compatibility.report import Report, check
    from graphlab.compatibility.targets import Target
    from graphlab.deployment.backend_benchmark import Routes, weigh
    from graphlab.deployment.memory_planning import plan_memory
    from graphlab.deployment.mixed_precision.layer_sensitivity import Sensitivity, sensitivity
    from graphlab.deployment.tuning.result import TuningResult
    from graphlab.deployment.tuning.tune import tune_quantization
    from graphlab.execution import Profile, Stepper, load, profile, run, step
    from graphlab.formats.c.writer import save_dump_header
    from graphlab.formats.paddle.registry import paddle_op
    from graphlab.formats.torch.user_decompositions import torch_decomposition
    from graphlab.model import Model
    from graphlab.rewriting.conversion import convert
    from graphlab.rewriting.history import History, rewrite
    from graphlab.rewriting.pass_types import Step, require, rule
    from graphlab.rewriting.verification import Verification
    from graphlab.ui import Explorer, explore

__version__ = "0.1.0"

__all__ = [
    "Diff",
    "Explorer",
    "Fault",
    "Finding",
    "GraphlabError",
    "History",
    "Model",
    "Profile",
    "Report",
    "Routes",
    "Sensitivity",
    "Step",
    "Stepper",
    "Target",
    "TuningResult",
    "Verification",
    "check",
    "convert",
    "diff",
    "explore",
    "load",
    "paddle_op",
    "passes",
    "plan_memory",
    "profile",
    "require",
    "rewrite",
    "rule",
    "run",
    "samples",
    "save_dump_header",
    "sensitivity",
    "step",
    "torch_decomposition",
    "tune_quantization",
    "weigh",
]

_SUBMODULES = ("passes", "samples")
_NAMES_BY_MODULE = {
    "comparison": ("Diff", "Fault", "diff"),
    "compatibility.findings": ("Finding",),
    "compatibility.report": ("Report", "check"),
    "compatibility.targets": ("Target",),
    "deployment.backend_benchmark": ("Routes", "weigh"),
    "deployment.mixed_precision.layer_sensitivity": ("Sensitivity", "sensitivity"),
    "deployment.memory_planning": ("plan_memory",),
    "deployment.tuning.result": ("TuningResult",),
    "deployment.tuning.tune": ("tune_quantization",),
    "execution": ("Profile", "Stepper", "load", "profile", "run", "step"),
    "formats.c.writer": ("save_dump_header",),
    "formats.paddle.registry": ("paddle_op",),
    "formats.torch.user_decompositions": ("torch_decomposition",),
    "model": ("Model",),
    "rewriting.conversion": ("convert",),
    "rewriting.history": ("History", "rewrite"),
    "rewriting.pass_types": ("Step", "require", "rule"),
    "rewriting.verification": ("Verification",),
    "ui": ("Explorer", "explore"),
}


def __getattr__(name: str) -> Any:
    """Import the module of a public name on first use, so that `import graphlab` is instant."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
