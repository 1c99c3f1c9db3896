"""Which op of a model corresponds to which op of its reference, for the side-by-side view."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphlab.comparison import Diff
from graphlab.model import Model
from graphlab.model.arrays import read_stored_array
from graphlab.model.graph import (
    get_attributes,
    get_input_values,
    get_stored_tensor,
    get_subgraphs,
    is_constant_op,
)

_MIN_SHARED_OP_FRACTION = 0.5


@dataclass
class OpMatching:
    """Each op is identified by its index in its main graph."""

    op_pairs: list[tuple[int, int]]
    """Pairs of a model op and a reference op."""
    added: list[int]
    """The model's ops that the reference lacks."""
    removed: list[int]
    """The reference's ops that the model lacks."""
    changed: list[int]
    """The model's ops that differ from the reference's."""
    status: str | None = None
    """The status of the diff, if the outputs have been compared."""

    def apply_diff_status(self, diff: Diff) -> OpMatching:
        """Models that compute the same have no differences to mark, however they are written."""
        if diff.ok and not diff.faults:
            return OpMatching(self.op_pairs, [], [], [], diff.status)
        return replace(self, status=diff.status)


def has_shared_names(model: Model, reference: Model) -> bool:
    """Whether enough ops have the same name and type that one model is an edit of the other."""
    if model.format.key != reference.format.key:
        return False
    shared_count = 0
    for name, node in model.nodes.items():
        if name in reference.nodes and reference.nodes[name].op_type == node.op_type:
            shared_count += 1
    smaller_op_count = min(len(model.nodes), len(reference.nodes))
    return shared_count >= _MIN_SHARED_OP_FRACTION * smaller_op_count


def match_by_name(model: Model, reference: Model) -> OpMatching:
    reference_indices = _index_ops_by_name(reference)
    op_pairs = []
    changed = []
    for index, node in enumerate(model.graph):
        if node.name not in reference_indices:
            continue
        op_pairs.append((index, reference_indices[node.name]))
        if not _is_same_op(node, reference.nodes[str(node.name)]):
            changed.append(index)
    return _complete_matching(model, reference, op_pairs, changed)


def match_by_value(model: Model, reference: Model, diff: Diff) -> OpMatching:
    """Ops are paired if `diff` matched their outputs, and changed if they are faulty.

    An op without a match is no difference: each format splits the same function into other ops.
    """
    model_indices = _index_ops_by_name(model)
    reference_producer_indices = {}
    for index, node in enumerate(reference.graph):
        for value in node.outputs:
            reference_producer_indices[value.name] = index
    op_pairs = []
    for row in diff.rows.values():
        if row.op in model_indices and row.reference in reference_producer_indices:
            op_pairs.append((model_indices[row.op], reference_producer_indices[row.reference]))
    changed = []
    for fault in diff.faults:
        changed += [model_indices[name] for name in fault.ops if name in model_indices]
    return OpMatching(op_pairs, [], [], changed, diff.status)


def _index_ops_by_name(model: Model) -> dict[str | None, int]:
    return {node.name: index for index, node in enumerate(model.graph)}


def _complete_matching(
    model: Model, reference: Model, op_pairs: list[tuple[int, int]], changed: list[int]
) -> OpMatching:
    paired_model_ops = {model_op for model_op, _ in op_pairs}
    paired_reference_ops = {reference_op for _, reference_op in op_pairs}
    added = _find_unmatched_ops(model, paired_model_ops.union(changed))
    removed = _find_unmatched_ops(reference, paired_reference_ops)
    return OpMatching(op_pairs, added, removed, changed)


def _find_unmatched_ops(model: Model, matched_ops: set[int]) -> list[int]:
    return [
        index
        for index, node in enumerate(model.graph)
        if index not in matched_ops and not is_constant_op(node)
    ]


def _is_same_op(node: ir.Node, reference_node: ir.Node) -> bool:
    inputs = get_input_values(node)
    reference_inputs = get_input_values(reference_node)
    return (
        node.op_identifier() == reference_node.op_identifier()
        and len(inputs) == len(reference_inputs)
        and _get_comparable_attributes(node) == _get_comparable_attributes(reference_node)
        and _list_subgraph_op_types(node) == _list_subgraph_op_types(reference_node)
        and all(map(_has_same_data, inputs, reference_inputs, strict=True))
    )


def _get_comparable_attributes(node: ir.Node) -> dict[str, object]:
    """Tensors and graphs are left out, since they compare by identity."""
    return {
        name: value
        for name, value in get_attributes(node).items()
        if isinstance(value, int | float | str | list)
    }


def _list_subgraph_op_types(node: ir.Node) -> list[list[str]]:
    op_types = []
    for subgraph in get_subgraphs(node).values():
        op_types.append([inner_node.op_type for inner_node in subgraph])
    return op_types


def _has_same_data(value: ir.Value, reference_value: ir.Value) -> bool:
    """A constant that only one of the models has folded is no change to its consumer."""
    tensor = get_stored_tensor(value)
    reference_tensor = get_stored_tensor(reference_value)
    if tensor is None or reference_tensor is None or tensor is reference_tensor:
        return True
    array = read_stored_array(tensor)
    reference_array = read_stored_array(reference_tensor)
    return np.array_equal(array, reference_array, equal_nan=array.dtype.kind == "f")
