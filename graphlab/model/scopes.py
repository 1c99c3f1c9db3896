"""Scopes, which are module paths such as 'net/h.0/attn', and source lines from stack traces."""

import functools
import itertools
import linecache
import posixpath
import re

_STACK_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in [^\n]*\n +([^\n]*)')
_DOT_BEFORE_NAME = re.compile(r"\.(?!\d+(\.|$))")
"""A dot before an index, as in 'h.0', stays within one scope."""


@functools.lru_cache(maxsize=4096)
def from_module_stack(modules: tuple[str, ...]) -> str:
    """The stack ('net', 'net.h.0', 'net.h.0.attn') as the scope 'net/h.0/attn'."""
    parts = []
    parent = ""
    for module in filter(None, modules):
        if module != parent:
            parts.append(module.removeprefix(f"{parent}."))
        parent = module
    return "/".join(parts)


def to_module_stack(scope: str) -> list[str]:
    """The inverse of `from_module_stack`, starting with the root module's empty name."""
    parts = scope.split("/") if scope else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def from_dotted_name(module_name: str) -> str:
    """The module name 'net.h.0.attn' as the scope 'net/h.0/attn'."""
    return _DOT_BEFORE_NAME.sub("/", module_name)


def find_common_scope(scopes: list[str]) -> str:
    return posixpath.commonpath(scopes) if scopes else ""


def format_frame(path: str, line_number: int) -> str:
    """One frame of a stack trace, in the form that `find_user_frame` parses."""
    code = linecache.getline(path, line_number).strip()
    return f'File "{path}", line {line_number}, in forward\n    {code}'


def find_user_frame(stack_trace: str, framework_package: str) -> str | None:
    """The innermost frame outside `framework_package`, as 'file.py:12: y = f(x)'."""
    for path, line_number, code in reversed(_STACK_FRAME.findall(stack_trace)):
        *directories, file_name = re.split(r"[/\\]", path)
        if not _is_inside_package(directories, framework_package):
            return f"{file_name}:{line_number}: {code}"
    return None


def _is_inside_package(directories: list[str], package: str) -> bool:
    """The name alone is not enough: a user's project may have a directory called "torch"."""
    markers = {("site-packages", package), ("dist-packages", package), (package, "nn")}
    return not markers.isdisjoint(itertools.pairwise(directories))
