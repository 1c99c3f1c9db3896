"""The check that the installed ONNX Runtime loads the entire model, with its optimizer on."""

import re
from collections.abc import Iterator

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import Finding, Fix
from graphlab.errors import GraphlabError
from graphlab.formats.onnx import sessions
from graphlab.formats.onnx.checks import fixes
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext
from graphlab.formats.onnx.full_graph import OnnxSession, SessionError
from graphlab.model import Model

_DEFAULT_LEVEL = "all"
_DELIMITED_NAME = re.compile(r"""(?=['"(]([^'"()]+)['")])""")
"""ONNX Runtime puts a name in quotes or in parentheses."""


def check_session_loads(context: OnnxCheckContext) -> FindingsWithFixes:
    """Each op may load by itself although the graph does not."""
    if not context.targets_installed_runtime or context.has_failure:
        return
    model = context.model
    error = _find_load_error(model, _DEFAULT_LEVEL)
    if error is None:
        return
    lower_levels = [level for level in sessions.OPTIMIZATION_LEVELS if level != _DEFAULT_LEVEL]
    loading_levels = (level for level in lower_levels[::-1] if not _find_load_error(model, level))
    if level := next(loading_levels, None):
        constant_name = sessions.OPTIMIZATION_LEVELS[level].name
        message = (
            f"The file is valid, but the optimizer of a default session fails on it: {error}. "
            f"It loads with graph_optimization_level={constant_name}."
        )
    else:
        message = f"{context.target} does not load the file, even without optimization: {error}."
    op_names = _find_mentioned_ops(error, model)
    yield Finding("session-load", "compile", op_names, message), _propose_fixes(context)


def _find_load_error(model: Model, level: str) -> str | None:
    try:
        OnnxSession(model, sessions.SessionSettings(level, threads=1)).close()
    except SessionError as error:
        return error.description
    except GraphlabError:  # the weights are missing or the disk is full, which proves nothing
        pass
    return None


def _find_mentioned_ops(error: str, model: Model) -> list[str]:
    """The ops whose name, or whose output's name, is in ONNX Runtime's message."""
    op_names = []
    for name in _DELIMITED_NAME.findall(error):
        if name in model.nodes:
            op_names.append(name)
        elif name in model.values and (producer := model.values[name].producer()):
            op_names.append(str(producer.name))
    return list(dict.fromkeys(op_names))


def _propose_fixes(context: OnnxCheckContext) -> Iterator[Fix]:
    """The optimizer fails on a pattern that it removes or fuses, and "simplify" removes many."""
    yield from fixes.propose_simplify_fixes(context)
    yield from fixes.propose_cast_fixes(context)
