"""Rewrites and conversions, each recorded as a history of small steps."""

from graphlab.deployment.backend_benchmark import Routes, weigh
from graphlab.deployment.memory_planning import plan_memory
from graphlab.deployment.mixed_precision.layer_sensitivity import Sensitivity, sensitivity
from graphlab.deployment.mixed_precision.passes import keep_float
from graphlab.deployment.quantization.passes import quantize
from graphlab.formats.onnx.rules.casting import cast_unsupported_types
from graphlab.formats.onnx.rules.context import OnnxContext as Context
from graphlab.formats.onnx.rules.external_passes import onnxruntime, set_ir_version, set_opset
from graphlab.formats.onnx.rules.interface import pin_inputs
from graphlab.formats.onnx.rules.precision import float16
from graphlab.rewriting.catalog import PASSES
from graphlab.rewriting.conversion import convert
from graphlab.rewriting.edits import add_output, bypass, replace_weight, set_attribute
from graphlab.rewriting.history import History, rewrite
from graphlab.rewriting.input_shapes import fix_shapes
from graphlab.rewriting.pass_types import Rule, Step, require, rule
from graphlab.rewriting.verification import Verification

__all__ = [
    "PASSES",
    "Context",
    "History",
    "Routes",
    "Rule",
    "Sensitivity",
    "Step",
    "Verification",
    "add_output",
    "bypass",
    "cast_unsupported_types",
    "convert",
    "fix_shapes",
    "float16",
    "keep_float",
    "onnxruntime",
    "pin_inputs",
    "plan_memory",
    "quantize",
    "replace_weight",
    "require",
    "rewrite",
    "rule",
    "sensitivity",
    "set_attribute",
    "set_ir_version",
    "set_opset",
    "weigh",
]
