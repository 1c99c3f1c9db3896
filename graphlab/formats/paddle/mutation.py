"""Turn the effects of Paddle's in-place ops into edges of the graph.

An op that reads a tensor after an in-place op has changed it gets that op's output instead. Where a
block changes a tensor of an outer block, the `if` or `while` op gets a further output for it.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphlab.formats.paddle.operation import get_mutated_input
from graphlab.model.graph import walk_nodes

type Mutations = dict[ir.Value, ir.Value]
"""For each tensor that was changed, the value that holds its later contents."""


class MutationTracker:
    def __init__(self) -> None:
        self._scopes: list[Mutations] = [{}]

    def get_current_value(self, value: ir.Value) -> ir.Value:
        for mutations in self._scopes:
            value = _follow_mutations(mutations, value)
        return value

    def record_op(self, node: ir.Node) -> None:
        mutated_input = get_mutated_input(node)
        if mutated_input is not None and node.outputs:
            self.record_mutation(mutated_input, node.outputs[0])

    def record_mutation(self, value: ir.Value, result: ir.Value) -> None:
        self._scopes[-1][value] = result

    def enter_block(self) -> None:
        self._scopes.append({})

    def exit_block(self, local_values: Iterable[ir.Value]) -> Mutations:
        """Returns the final contents of each outer tensor that the block changes."""
        mutations = self._scopes.pop()
        local_values = set(local_values)
        outer_values = [value for value in mutations if value not in local_values]
        return {value: _follow_mutations(mutations, value) for value in outer_values}


def _follow_mutations(mutations: Mutations, value: ir.Value) -> ir.Value:
    final_value = value
    while final_value in mutations:
        final_value = mutations[final_value]
    if final_value is not value:
        mutations[value] = final_value  # keeps a long chain of in-place ops linear in time
    return final_value


def expose_mutations(
    block: ir.Graph,
    outer_values: list[ir.Value],
    mutations: Mutations,
    create_copy: Callable[[ir.Value], ir.Node],
) -> None:
    """Make `block` return the final contents of `outer_values`, after its own outputs."""
    for value in outer_values:
        copy = create_copy(mutations.get(value, value))
        block.append(copy)
        block.outputs.append(copy.outputs[0])


def carry_values(body: ir.Graph, arguments: dict[ir.Value, ir.Value]) -> None:
    """Make a loop's `body` read each of the outer values as the corresponding new argument."""
    body.inputs.extend(arguments.values())
    for node in walk_nodes(body):
        for index, value in enumerate(node.inputs):
            if value in arguments:
                node.replace_input_with(index, arguments[value])
