"""All checks of ONNX models, root causes first."""

from graphlab.compatibility.checker import Check, Checker
from graphlab.formats.onnx.checks import (
    declared_types,
    inputs,
    op_support,
    quantization,
    shapes,
    validity,
    versions,
)
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext
from graphlab.formats.onnx.checks.float16_range import check_float16_range
from graphlab.formats.onnx.checks.loading import check_session_loads
from graphlab.formats.onnx.checks.redundancy import check_redundant_ops

CHECKER = Checker(
    format_key="onnx",
    checks=[
        Check("invalid", validity.check_file, overrides_lowering=True),
        Check("declared-type", declared_types.check_declared_types),
        Check("invalid", validity.check_ops, overrides_lowering=True),
        Check("ir-version", versions.check_ir_version),
        Check("opset", versions.check_opset),
        Check("weights-as-inputs", inputs.check_overridable_weights),
        Check("custom-domain", op_support.check_custom_domains),
        Check("dynamic-shape", shapes.check_dynamic_shapes, overrides_lowering=True),
        Check("dynamic-quant-scale", quantization.check_dynamic_quant_scales),
        Check("branch-input", inputs.check_branch_inputs),
        Check("control-flow", op_support.check_control_flow),
        Check("container-type", op_support.check_container_types),
        Check("per-channel-quant", quantization.check_per_channel_quant),
        Check("unsupported-op", op_support.check_op_support),
        Check("session-load", check_session_loads),
        Check("shape-inference", shapes.check_shape_inference),
        Check("float16-range", check_float16_range, has_fixes=False),
        Check("redundant-ops", check_redundant_ops, is_optimization=True),
    ],
    context_class=OnnxCheckContext,
    target_names=("onnxruntime", "tensorrt"),
)
