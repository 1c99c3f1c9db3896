"""Name the inputs and outputs of a traced module's graph as the module itself does."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from graphlab.formats.torch.caches import get_tensor_input_name
from graphlab.formats.torch.interface import get_interface
from graphlab.formats.torch.nesting import flatten_outputs
from graphlab.model import Model
from graphlab.model.graph import get_output_values, walk_nodes

_POSITIONAL_KEY = re.compile(r"output(_\d+)?(\..*)?")
_CACHE_KEY = re.compile(r"\d+\..+")


def apply_interface_names(model: Model) -> Model:
    """Rename in place each output that has a key, and each tensor of a cache. Returns `model`."""
    graph = model.graph
    interface = get_interface(model.ir)
    used_names = {value.name for value in (*graph.inputs, *graph.initializers.values())}
    for node in walk_nodes(graph):
        used_names.update(value.name for value in get_output_values(node))
    new_names = {}
    candidates = (*_name_cache_inputs(interface.arguments), *flatten_outputs(interface.results))
    for name, value in candidates:
        if not isinstance(value, ir.Value) or _POSITIONAL_KEY.fullmatch(name):
            continue
        if name not in used_names:
            used_names.add(name)
            new_names[str(value.name)] = name
            value.name = name
    for symbol, source in interface.sources.items():
        interface.sources[symbol] = source._replace(name=new_names.get(source.name, source.name))
    interface.rules = [
        rule._replace(name=new_names.get(rule.name, rule.name)) for rule in interface.rules
    ]
    for buffer_name, name in interface.buffer_updates.items():
        interface.buffer_updates[buffer_name] = new_names.get(name, name)
    return model


def _name_cache_inputs(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for parameter_name, argument in arguments.items():
        if isinstance(argument, dict):
            for key, value in argument.items():
                if _CACHE_KEY.fullmatch(str(key)):
                    yield get_tensor_input_name(parameter_name, key), value
