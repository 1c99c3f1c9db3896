"""The role of each input of a pnnx op, which is stored in `node.meta["roles"]`."""

from typing import NamedTuple


class Roles(NamedTuple):
    """An op's inputs are its operands, each with a keyword or None, and then its weights."""

    operands: list[str | None]
    weights: list[str]
