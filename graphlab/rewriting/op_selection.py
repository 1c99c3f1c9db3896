"""Select ops by name, op type or scope pattern, as the `keep=` option of a pass does."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.model import Model
from graphlab.rewriting.provenance import PROVENANCE_KEY

_WILDCARD = re.compile(r"[*?]")


class OpSelection:
    """A list of selectors. Each is an op's name, an op type, or a scope with all that it holds.

    In a selector, `*` matches any text and `?` matches one character. An op that a rewrite has
    just created is also selected by the names of the ops that it replaced.
    """

    def __init__(self, selectors: str | Iterable[str]) -> None:
        if isinstance(selectors, str) or not isinstance(selectors, Iterable):
            selectors = [selectors]
        self.selectors = tuple(selectors)
        for selector in self.selectors:
            if not isinstance(selector, str) or not selector:
                raise GraphlabError(
                    f"{selector!r} cannot select ops. Give op names, op types, or scope patterns "
                    "such as '*/ffn/lin2'."
                )
        self._literals = frozenset(self.selectors)
        # A bracket is part of many op names, so it starts no character class.
        self._patterns = {
            selector: re.compile(fnmatch.translate(selector.replace("[", "[[]")))
            for selector in self.selectors
            if _WILDCARD.search(selector)
        }

    def find_selectors(self, node: ir.Node, model: Model) -> set[str]:
        """The selectors that match `node`, an op of `model`."""
        if not self.selectors:
            return set()
        keys = {node.op_type}
        source_names = node.meta.get(PROVENANCE_KEY, ())
        for path in (str(node.name), model.format.get_scope(node), *source_names):
            keys.update(_generate_subpaths(path))
        selectors = keys & self._literals
        for selector, pattern in self._patterns.items():
            if any(map(pattern.match, keys)):
                selectors.add(selector)
        return selectors

    def select_nodes(self, model: Model, is_op_type: Callable[[str], bool]) -> list[ir.Node]:
        """The ops of `model` that are selected, including those in subgraphs.

        Raises:
            GraphlabError: A selector matches no op. One that satisfies `is_op_type` need not.
        """
        nodes = []
        matched_selectors: set[str] = set()
        for node in model.nodes.values():
            if selectors := self.find_selectors(node, model):
                nodes.append(node)
                matched_selectors |= selectors
        for selector in self.selectors:
            if selector not in matched_selectors and not is_op_type(selector):
                raise _make_unmatched_error(selector, model)
        return nodes


def _generate_subpaths(path: str) -> Iterator[str]:
    """Each enclosing scope of `path`, and each suffix, since an inlined op is named 'call/op'."""
    parts = path.split("/")
    for index in range(len(parts)):
        prefix = "/".join(parts[: index + 1])
        yield from (prefix, f"/{prefix}", "/".join(parts[index:]))


def _make_unmatched_error(selector: str, model: Model) -> GraphlabError:
    scopes = dict.fromkeys(filter(None, map(model.format.get_scope, model.nodes.values())))
    suggestion = format_name_suggestion(selector, [*scopes, *model.nodes])
    return GraphlabError(
        f"{model.name} has no op whose name, op type or scope matches {selector!r}. {suggestion}"
    )
