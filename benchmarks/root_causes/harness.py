"""Build one class of fault, and judge the cause and the fix without graphlab."""

import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import nn

import graphlab as gl

OPSET = 18
MAX_FIXED_ERROR = 1e-4
"""The largest error of a fixed file, as a share of the peak of the module's output."""
CHECK_SEEDS = (1, 2)
UNKNOWN_CAUSE = re.compile(r"(\w+ mistake: )?unknown")


class FaultClass(NamedTuple):
    name: str
    create_module: Callable[[str], nn.Module]
    """Takes `name` for the faulty module, and "" for the reference."""
    create_inputs: Callable[[], tuple[torch.Tensor, ...]]
    true_cause: str
    """A regular expression that each cause which is not "unknown" must match."""
    edit_file: Callable[[onnx.GraphProto], None] | None = None
    """Makes the fault in the exported file, if the module does not have it."""


class Outcome(NamedTuple):
    verdict: str
    fixed: str
    causes: str


def judge_fault_class(fault_class: FaultClass, mode: str = "") -> Outcome | None:
    """Return None if the class does not apply to `mode`."""
    if mode in ("module", "dynamo") and fault_class.edit_file:
        return None
    reference = create_seeded_module(fault_class, "")
    module = create_seeded_module(fault_class, fault_class.name)
    torch.manual_seed(0)
    inputs = fault_class.create_inputs()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        export_without_names(module, inputs, path, fault_class.edit_file, mode == "dynamo")
        if measure_file_error(path, reference, fault_class) <= MAX_FIXED_ERROR:
            raise AssertionError(f"{fault_class.name!r} does not change the output.")
        model = gl.load(module, inputs) if mode == "module" else path
        source = dump_tensors(reference, inputs) if mode == "dumps" else reference
        diff = gl.diff(model, source, inputs)
        history = diff.apply_fixes()
        fixed_path = Path(directory, "fixed.onnx")
        if mode == "module":
            gl.convert(history.model, "onnx", verify=False).model.save(fixed_path)
        else:
            history.model.save(fixed_path)
        is_fixed = measure_file_error(fixed_path, reference, fault_class) <= MAX_FIXED_ERROR
    fixed = "yes" if is_fixed else "no"
    if history.verified and not is_fixed:
        fixed = "FALSELY VERIFIED"
    causes = [finding.cause for finding in diff.findings]
    return Outcome(judge_causes(causes, fault_class.true_cause), fixed, " // ".join(causes))


def judge_causes(causes: list[str], true_cause: str) -> str:
    stated_causes = [cause for cause in causes if not UNKNOWN_CAUSE.match(cause)]
    if not all(re.search(true_cause, cause) for cause in stated_causes):
        return "false"
    return "true" if stated_causes else "unknown"


def create_seeded_module(fault_class: FaultClass, mistake: str) -> nn.Module:
    """Both sides get the same weights, and no vector keeps its neutral initial value."""
    torch.manual_seed(0)
    module = fault_class.create_module(mistake).eval()
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            generator = torch.Generator().manual_seed(sum(name.encode()) + 1000 * len(name))
            tensor += 0.3 * torch.rand(tensor.shape, generator=generator)
    if hasattr(module, "edit_weights"):
        with torch.no_grad():
            module.edit_weights()
    return module


def export_without_names(
    module: nn.Module,
    inputs: tuple[torch.Tensor, ...],
    path: Path,
    edit_file: Callable[[onnx.GraphProto], None] | None,
    dynamo: bool,
) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, inputs, path, opset_version=OPSET, dynamo=dynamo, verbose=False)
    model = onnx.load(path)
    graph = model.graph
    if edit_file:
        edit_file(graph)
    del graph.value_info[:]
    names = {"": ""}
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = names.setdefault(item.name, f"t{len(names)}")
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        node.ClearField("metadata_props")
        for operands in (node.input, node.output):
            operands[:] = [names.setdefault(name, f"t{len(names)}") for name in operands]
    onnx.save(model, path)


def dump_tensors(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> dict[str, np.ndarray]:
    """The inputs and outputs of each leaf module, as forward hooks give them."""
    tensors = list(inputs)

    def record_tensors(_: nn.Module, arguments: tuple, output: object) -> None:
        first_output = output[0] if isinstance(output, tuple) else output
        tensors.extend([arguments[0], first_output])

    leaves = [item for item in module.modules() if not list(item.children())]
    hooks = [leaf.register_forward_hook(record_tensors) for leaf in leaves]
    tensors.append(module(*inputs))
    for hook in hooks:
        hook.remove()
    unique_tensors = {id(tensor): tensor for tensor in tensors}.values()
    return {f"dump{index}": item.detach().numpy() for index, item in enumerate(unique_tensors)}


def measure_file_error(path: Path, reference: nn.Module, fault_class: FaultClass) -> float:
    """The oracle: plain ONNX Runtime on the saved file, with inputs that the diff never saw."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(path, options)
    errors = []
    for seed in CHECK_SEEDS:
        torch.manual_seed(seed)
        inputs = fault_class.create_inputs()
        expected = reference(*inputs).detach().numpy()
        pairs = zip(session.get_inputs(), inputs, strict=False)
        (actual,) = session.run(None, {item.name: tensor.numpy() for item, tensor in pairs})
        if actual.shape != expected.shape:
            return np.inf
        if expected.dtype.kind == "i":
            errors.append(np.mean(actual != expected))
        else:
            errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def find_op(graph: onnx.GraphProto, op_type: str, index: int = 0) -> onnx.NodeProto:
    return [node for node in graph.node if node.op_type == op_type][index]


def set_attributes(op_type: str, index: int = 0, **values: object) -> Callable:
    """Return the `edit_file` that sets attributes of one op."""

    def edit_file(graph: onnx.GraphProto) -> None:
        node = find_op(graph, op_type, index)
        attributes = [item for item in node.attribute if item.name not in values]
        attributes += [onnx.helper.make_attribute(*item) for item in values.items()]
        node.ClearField("attribute")
        node.attribute.extend(attributes)

    return edit_file


def transform_weights(
    op_type: str, index: int, transforms: dict[int, Callable[[np.ndarray], np.ndarray]]
) -> Callable:
    """Return the `edit_file` that changes weights of one op, by the index of the input."""

    def edit_file(graph: onnx.GraphProto) -> None:
        node = find_op(graph, op_type, index)
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for input_index, transform in transforms.items():
            tensor = tensors[node.input[input_index]]
            array = transform(onnx.numpy_helper.to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))

    return edit_file
