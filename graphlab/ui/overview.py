"""What the side panel shows while nothing is selected."""

from collections import Counter
from typing import Any

from graphlab.execution.dimensions import get_input_shapes, resolve_dims
from graphlab.model import Model, TensorType, costs
from graphlab.model.graph import get_input_values, get_stored_tensor
from graphlab.ui.graph_view import NO_PARENT, GraphView

_LISTED_BLOCK_COUNT = 5
_MAX_BLOCK_SHARE = 0.4
"""A heavier group, such as an entire encoder, says little, so its children are listed instead."""


def describe_model(model: Model, main_view: GraphView) -> dict[str, Any]:
    """The `Overview` of widgets/src/protocol.ts."""
    flop_counts = [costs.count_flops(model, node) for node in model.graph]
    has_flops = _has_static_inputs(model) and any(flop_counts)
    if has_flops:
        op_costs = [count or 0 for count in flop_counts]
    else:
        op_costs = [model.parameter_counts[node] for node in model.graph]
    producer = f"{model.ir.producer_name or ''} {model.ir.producer_version or ''}"
    return {
        "format": model.format.name,
        "producer": producer.strip(),
        "opsets": _list_opsets(model),
        "op_count": len(model.graph),
        "parameters": model.parameters,
        "weight_bytes": count_weight_bytes(model),
        "flops": sum(op_costs) if has_flops else None,
        "inputs": _list_types(model.inputs),
        "outputs": _list_types(model.outputs),
        "op_types": Counter(node.op_type for node in model.nodes.values()).most_common(),
        "blocks": _find_heaviest_blocks(main_view, op_costs),
    }


def get_dynamic_dims(model: Model) -> dict[str, int]:
    """The size of each dynamic dimension: that of the example inputs, or else the default."""
    sizes = resolve_dims(model)
    feeds = model.example_inputs or {}
    for value, declared_shape in get_input_shapes(model).items():
        actual_shape = getattr(feeds.get(str(value.name)), "shape", ())
        for dim, size in zip(declared_shape or (), actual_shape, strict=False):
            if isinstance(dim, str) and dim in sizes:
                sizes[dim] = size
    return sizes


def _has_static_inputs(model: Model) -> bool:
    return all(tensor_type.size is not None for tensor_type in model.inputs.values())


def _list_types(types: dict[str, TensorType]) -> list[tuple[str, str]]:
    return [(name, str(tensor_type)) for name, tensor_type in types.items()]


def _list_opsets(model: Model) -> list[str]:
    """Only those in use: some exporters declare every domain that they know."""
    used_domains = {node.domain for node in model.nodes.values()}
    return [
        f"{domain} {version}".strip()
        for domain, version in model.ir.opset_imports.items()
        if domain in used_domains
    ]


def count_weight_bytes(model: Model) -> int:
    values = {value for node in model.nodes.values() for value in get_input_values(node)}
    weights = [value for value in values if get_stored_tensor(value) is not None]
    return sum(model.types[value].nbytes or 0 for value in weights if value in model.types)


def _find_heaviest_blocks(view: GraphView, op_costs: list[int]) -> list[tuple[int, float]]:
    """Disjoint items of `view`, each with its share of the total cost, the largest first."""
    total_cost = sum(op_costs)
    if not total_cost:
        return []
    item_costs = [0] * len(view.parent)
    for op, cost in enumerate(op_costs):
        item = op
        while cost and item != NO_PARENT:
            item_costs[item] += cost
            item = view.parent[item]

    def is_split(item: int) -> bool:
        return item >= view.op_count and item_costs[item] > _MAX_BLOCK_SHARE * total_cost

    blocks = []
    for item, parent in enumerate(view.parent):
        if item_costs[item] and parent != NO_PARENT and is_split(parent) and not is_split(item):
            blocks.append((item, item_costs[item] / total_cost))
    blocks.sort(key=lambda block: block[1], reverse=True)
    return blocks[:_LISTED_BLOCK_COUNT]
