"""Run ops in Paddle itself: each as a program of its own, in a worker process."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.paddle import builtin_ops, registry  # noqa: F401  (registers the ops)
from graphlab.formats.paddle.environment import start_worker
from graphlab.formats.paddle.operation import Json, get_operation, list_indices, select_operand
from graphlab.formats.paddle.worker import EncodedArray, decode_array, encode_array
from graphlab.model import Kernel, OpRuntime, TensorType
from graphlab.model.graph import get_input_values, get_output_values

_FIRST_GENERATED_ID = 2**31
"""Above the IDs in any file, and above those that the deserializer generates."""
_OMITTED_OPERAND = {"%": 0}
_UNDEFINED_PLACE = [0, 0, ""]


class PaddleRuntime(OpRuntime):
    name = "paddle"

    def __init__(
        self, model: ir.Model, *, python_executable: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(model)
        self._worker = start_worker(python_executable)

    def create_kernel(self, node: ir.Node) -> Kernel:
        return lambda *inputs: self._run_node(node, inputs)

    def _run_node(self, node: ir.Node, inputs: Sequence[Any]) -> list[np.ndarray]:
        # Paddle has ops that read and write files. Those with a PyTorch function do neither.
        if registry.find_unsupported_nodes([node]):
            raise GraphlabError(
                f"{registry.describe_unsupported_ops(self.ir.graph)} "
                "Paddle is given only such ops, as others may touch files."
            )
        _require_own_operands(node)
        feeds = {}
        for value, array in zip(get_input_values(node), inputs, strict=True):
            feeds[_get_feed_name(value)] = encode_array(np.asarray(array))
        program = _build_single_op_program(node, self.ir.graph.meta["base_code"])
        outputs = self._worker.call_function("run_program", msgspec.json.encode(program), feeds)
        return list(map(_decode_output, get_output_values(node), outputs, strict=True))


def _require_own_operands(node: ir.Node) -> None:
    """A program of one op can feed and fetch only the dense tensors that the file's op has."""
    declared_output_count = sum(map(len, map(list_indices, get_operation(node).results)))
    values = [*get_input_values(node), *get_output_values(node)]
    if len(node.outputs) > declared_output_count or any(value.dtype is None for value in values):
        raise GraphlabError(
            "Paddle cannot run this op by itself, as it uses a tensor array or changes a tensor of "
            'an outer block. Run it with model.on("torch").'
        )


def _decode_output(value: ir.Value, encoded: EncodedArray) -> np.ndarray:
    array = decode_array(encoded)
    if value.dtype == ir.DataType.BFLOAT16:
        return array.view(value.dtype.numpy())
    return array


def _build_single_op_program(node: ir.Node, base_code: Json) -> Json:
    """The op as the file has it, after a `data` op per input and before a `fetch` op per output."""
    operation = get_operation(node)
    new_ids = itertools.count(_FIRST_GENERATED_ID)
    ops = [_make_data_op(value) for value in dict.fromkeys(get_input_values(node))]
    operands = []
    for indices in operation.arguments:
        operand = select_operand(node.inputs, indices)
        if operand is None:
            operands.append(_OMITTED_OPERAND)
        elif isinstance(operand, list):
            list_id = next(new_ids)
            ops.append(_make_combine_op(operand, list_id))
            operands.append({"%": list_id})
        else:
            operands.append(_make_operand(operand))
    ops.append(operation.json | {"I": operands, "O": _make_op_results(node)})
    for indices, result in zip(operation.results, operation.json["O"], strict=True):
        if isinstance(indices, list):
            items = [_make_result(value) for value in select_operand(node.outputs, indices)]
            ops.append(_make_op("0.split", [{"%": result["%"]}], items))
    ops += _make_fetch_ops(get_output_values(node), new_ids)
    block = {"#": "block_0", "args": [], "ops": ops}
    return {"base_code": base_code, "program": {"regions": [{"#": "region_0", "blocks": [block]}]}}


def _make_op_results(node: ir.Node) -> list[Json]:
    """An edit may have changed the id or the type of a tensor, but not those of a list."""
    operation = get_operation(node)
    results = []
    for indices, result in zip(operation.results, operation.json["O"], strict=True):
        results.append(_make_result(node.outputs[indices]) if isinstance(indices, int) else result)
    return results


def _make_data_op(value: ir.Value) -> Json:
    return _make_op(
        "1.data",
        [],
        [_make_result(value)],
        name=("0.a_str", _get_feed_name(value)),
        shape=("1.a_intarray", value.meta["type"]["D"][1]),
        dtype=("1.a_dtype", TensorType.from_value(value).dtype),
        place=("1.a_place", _UNDEFINED_PLACE),
    )


def _make_combine_op(values: list[ir.Value], list_id: int) -> Json:
    list_type = {"#": "0.t_vec", "D": [value.meta["type"] for value in values]}
    operands = list(map(_make_operand, values))
    return _make_op("0.combine", operands, [{"%": list_id, "TT": list_type}])


def _make_fetch_ops(values: list[ir.Value], new_ids: Iterator[int]) -> Iterator[Json]:
    for column, value in enumerate(values):
        result = _make_result(value) | {"%": next(new_ids)}
        name = ("0.a_str", f"output {column}")
        yield _make_op(
            "1.fetch", [_make_operand(value)], [result], name=name, col=("0.a_i32", column)
        )


def _make_op(
    op_type: str, operands: list[Json], results: list[Json], **attributes: tuple[str, Any]
) -> Json:
    """Each attribute is a type tag and its data."""
    encoded_attributes = [
        {"N": name, "AT": {"#": tag, "D": data}} for name, (tag, data) in attributes.items()
    ]
    return {"#": op_type, "A": encoded_attributes, "I": operands, "O": results, "OA": []}


def _make_operand(value: ir.Value) -> Json:
    return {"%": value.meta["id"]}


def _make_result(value: ir.Value) -> Json:
    return {"%": value.meta["id"], "TT": value.meta["type"]}


def _get_feed_name(value: ir.Value) -> str:
    return f"input {value.meta['id']}"
