"""The result of translating a model to another format."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphlab.model.model import Model


class Lowering(NamedTuple):
    """What a function in the extension group "lowerings" returns, named "<source>-to-<target>"."""

    model: Model
    lowered_nodes_by_source: Mapping[ir.Node, list[ir.Node]]
    """For each op of the source model, the ops of `model` that it became."""
