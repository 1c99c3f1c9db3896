"""The Python that does what a user has done in the Explorer."""

import os
from collections.abc import Mapping

_IMPORT_STATEMENT = "import graphlab as gl"


class Script:
    """Statements in the order of the actions. They assign `model`, `reference` and `history`."""

    def __init__(self) -> None:
        self._changes: list[str] = []
        self._queries: dict[str, str] = {}
        """The statements since the last change, by topic. They leave the model as it is."""
        self.has_history = False

    def add_change(self, statement: str) -> Script:
        """Return a longer script, which ends with `statement`. Undo returns to this one."""
        script = Script()
        script._changes = [*self._list_statements(), statement]
        script.has_history = self.has_history
        return script

    def add_rewrite(self, calls: str) -> Script:
        """Like `add_change`, for `calls` on the history such as '.apply("simplify")'."""
        script = self if self.has_history else self.add_change("history = gl.History(model)")
        script = script.add_change(f"model = history{calls}.model")
        script.has_history = True
        return script

    def record_query(self, topic: str, statement: str) -> None:
        """Append `statement`, and drop the earlier one on `topic`, as each step would add one."""
        self._queries.pop(topic, None)
        self._queries[topic] = statement

    def has_query(self, topic: str) -> bool:
        return topic in self._queries

    def _list_statements(self) -> list[str]:
        return [*self._changes, *self._queries.values()]

    def __str__(self) -> str:
        return "\n".join([_IMPORT_STATEMENT, "", *self._list_statements()])


def format_call(function_name: str, *arguments: str | None, **options: object) -> str:
    """A call with the expressions `arguments`. Those that are None, and false options, are omitted.

    The options must be literals.
    """
    expressions = [argument for argument in arguments if argument is not None]
    expressions += [f"{name}={value!r}" for name, value in options.items() if value]
    return f"{function_name}({', '.join(expressions)})"


def format_argument(value: object, variable_name: str) -> str | None:
    """A literal for `value`, or `variable_name` if it has none. None stays None."""
    if value is None:
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return repr(value) if _is_text_literal(value) else variable_name


def _is_text_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_text_literal, value))
    if isinstance(value, Mapping):
        return type(value) is dict and all(map(_is_text_literal, value.items()))
    return type(value) is str
