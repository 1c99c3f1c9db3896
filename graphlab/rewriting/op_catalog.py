"""What a dialect offers in place of an op: other attribute values, other op types and new ops.

The root-cause search draws its edits from here. A format returns its subclass from
`Context.create_catalog`.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.graph import get_attributes
from graphlab.rewriting.pass_types import MatchFailure

if TYPE_CHECKING:
    from graphlab.rewriting.context import Context


class AttributeDomain(NamedTuple):
    """The value of one attribute of an op, and the values that it may take."""

    value: Any
    """The stated value or else the default. None if the default depends on the inputs."""
    element_type: type
    choices: Sequence[Any] = ()
    """Every valid value of a flag or an enumeration. Empty for a number or a list."""
    labels: Mapping[Any, str] = {}
    """The names of the `choices` that are only numbers in the file."""

    @classmethod
    def from_value(cls, value: Any) -> AttributeDomain | None:
        """The domain that the type of `value` implies. None unless it is a number or has those."""
        if isinstance(value, bool):
            return cls(value, bool, (False, True))
        element = value[0] if isinstance(value, list) and value else value
        if type(element) in (int, float):
            return cls(value, type(element))
        return None


class OpCatalog:
    """This base class knows only the attributes that an op states, and creates no op."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def get_attribute_domains(self, node: ir.Node) -> dict[str, AttributeDomain]:
        """The attributes of `node` that may be set, including those that it does not state."""
        domains = {}
        for name, value in get_attributes(node).items():
            if domain := AttributeDomain.from_value(value):
                domains[name] = domain
        return domains

    def get_input_name(self, node: ir.Node, index: int) -> str | None:
        """The name of the parameter that input `index` of `node` is passed for."""
        return None

    def is_optional_input(self, node: ir.Node, index: int) -> bool:
        """Whether a copy of `node` may have None for input `index`."""
        return False

    def get_gate_names(self, node: ir.Node) -> Sequence[str]:
        """The gates of a recurrent op, in the order of the blocks of its weights."""
        return ()

    def list_alternative_op_types(self, node: ir.Node) -> list[str]:
        """The op types of the other functions in the category of `node` that take its inputs."""
        return []

    def create_alternative(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None]
    ) -> ir.Value:
        """The output of a new op of `op_type`, with the attributes of `node` that it takes."""
        raise MatchFailure(f"{self.context.model.format.name} ops cannot change their type")

    def create_function(
        self,
        function: str,
        operands: Sequence[ir.Value],
        dtype: np.dtype[Any],
        settings: Mapping[str, Any],
    ) -> ir.Value:
        """The output, of `dtype`, of new ops that compute a canonical function.

        Raises:
            MatchFailure: The dialect has no op for `function`.
        """
        raise MatchFailure(f"{self.context.model.format.name} has no op for {function}")

    def adapt_model(self, model: Model) -> Model:
        """`model`, which is of this format, with ops that may be copied into the graph."""
        return model
