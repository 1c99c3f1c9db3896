"""The opsets and the IR version that the installed ONNX Runtime reads."""

import functools

import onnx

from graphlab.formats.onnx import op_versions, private_api, sessions

BASELINE_OPSETS = {"": 23, "ai.onnx.ml": 5}
BASELINE_IR_VERSION = 11
"""Every supported ONNX Runtime reads these versions, so most models need no probe."""

_SWISH_BASED_OPS = ("Swish", "SwiGLU")
_SWISH_OPSET = 24
"""Swish has no kernel in version 1.32, and its function body loads only in its first opset."""
_UNBOUNDED_VERSION = 2**31 - 1
"""The end of the version range of a kernel for an op's newest version."""
_PROBE_OPSET = 13
_PROBE_IR_VERSION = 7
"""Versions that cannot be the reason why a probe fails."""


@functools.cache
def get_max_opset(domain: str = "") -> int:
    """The newest opset of a standard `domain` that both ONNX Runtime and `onnx` define."""
    for opset in range(op_versions.get_installed_opset(domain) or 1, 1, -1):
        if _can_load_model({"": _PROBE_OPSET, domain: opset}, _PROBE_IR_VERSION):
            return opset
    return 1


@functools.cache
def get_max_ir_version() -> int:
    """The newest IR version that both ONNX Runtime and `onnx` define."""
    for ir_version in range(onnx.IR_VERSION, BASELINE_IR_VERSION, -1):
        if _can_load_model({"": _PROBE_OPSET}, ir_version):
            return ir_version
    return BASELINE_IR_VERSION


@functools.lru_cache(maxsize=4096)
def get_max_opset_for_op(op_type: str, opset: int) -> int:
    """The newest opset, up to `opset`, in which a standard op has a CPU kernel or a function body.

    ONNX Runtime may read an opset before all its kernels cover it: version 1.32 has no
    QuantizeLinear for opset 28.
    """
    if opset <= BASELINE_OPSETS[""]:
        return opset
    max_opset = min(opset, get_max_opset())
    if op_type in _SWISH_BASED_OPS:
        return _find_max_swish_opset(max_opset)
    for candidate_opset in range(max_opset, BASELINE_OPSETS[""] - 1, -1):
        schema = op_versions.find_schema("", op_type, candidate_opset)
        if schema is None or schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
            break
        if _has_cpu_kernel(op_type, schema.since_version):
            return candidate_opset
    return max_opset


def _find_max_swish_opset(max_opset: int) -> int:
    for opset in range(max_opset, _SWISH_OPSET, -1):
        if _can_load_model({"": opset}, BASELINE_IR_VERSION, "Swish"):
            return opset
    return _SWISH_OPSET


def _has_cpu_kernel(op_type: str, version: int) -> bool:
    for first_version, last_version in _get_kernel_version_ranges().get(op_type, []):
        if last_version >= _UNBOUNDED_VERSION:  # such a range covers its first version only
            last_version = first_version
        if first_version <= version <= last_version:
            return True
    return False


@functools.cache
def _get_kernel_version_ranges() -> dict[str, list[tuple[int, int]]]:
    version_ranges: dict[str, list[tuple[int, int]]] = {}
    for kernel in private_api.iterate_kernel_definitions():
        if kernel.provider == sessions.CPU_PROVIDER and not kernel.domain:
            version_ranges.setdefault(kernel.op_type, []).append(kernel.version_range)
    return version_ranges


def _can_load_model(opsets: dict[str, int], ir_version: int, op_type: str = "Relu") -> bool:
    input_info = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    output_info = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1])
    node = onnx.helper.make_node(op_type, ["x"], ["y"])
    graph = onnx.helper.make_graph([node], "probe", [input_info], [output_info])
    imports = [onnx.helper.make_opsetid(domain, opset) for domain, opset in opsets.items()]
    proto = onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
    try:
        sessions.create_probe_session(proto)
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True
