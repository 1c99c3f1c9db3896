"""The canonical functions, and each dialect's mapping onto them."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch

import graphlab as gl
from graphlab.formats.c.calls import KERNELS
from graphlab.formats.c.dialect import DIALECT as C
from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.dialect import DIALECT as NCNN
from graphlab.formats.onnx.dialect import DIALECT as ONNX
from graphlab.formats.paddle.dialect import DIALECT as PADDLE
from graphlab.formats.pnnx.dialect import DIALECT as PNNX
from graphlab.formats.torch.dialect import DIALECT as TORCH
from graphlab.model.dialect import Dialect, make_op_key
from graphlab.model.functions import FUNCTIONS
from graphlab.model.traits import Category
from tests.support.builders import parse_model


def make_node(op_type, domain="", /, **attributes):
    attribute_list = [
        ir.Attr(name, ir.AttributeType.UNDEFINED, value) for name, value in attributes.items()
    ]
    return ir.Node(domain, op_type, [ir.Value(name="x")], attribute_list)


def is_random(dialect, node):
    return dialect.is_random(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10), node)


@pytest.mark.parametrize(
    ("function", "op_types"),
    [
        ("conv", "Conv conv2d depthwise_conv2d ConvolutionDepthWise1D nn.Conv2d pointwise"),
        ("softmax", "Softmax _softmax softmax Softmax F.softmax softmax"),
        ("silu", "Swish silu_ swish Swish nn.SiLU swish"),
        ("concat", "Concat cat concat Concat torch.cat concat"),
        ("resize", "Resize upsample_nearest2d nearest_interp Interp nn.Upsample resample"),
    ],
)
def test_each_dialect_maps_its_op_type_to_the_same_function(function, op_types):
    dialects = [ONNX, TORCH, PADDLE, NCNN, PNNX, C]
    for dialect, op_type in zip(dialects, op_types.split(), strict=True):
        assert dialect.get_traits_by_op_type(op_type).function == function


def test_undeclared_op_falls_back_to_its_normalized_name():
    assert Dialect().get_traits(make_node("Relu")) == FUNCTIONS["relu"]
    assert Dialect().get_traits(make_node("MAX_POOL_2D")) == FUNCTIONS["max_pool"]
    traits = Dialect().get_traits(make_node("acme.FancyLayer"))
    assert (traits.function, traits.category) == ("fancy_layer", Category.OTHER)


def test_canonical_functions_have_distinct_keys():
    assert len({make_op_key(function) for function in FUNCTIONS}) == len(FUNCTIONS)


@pytest.mark.parametrize(
    ("dialect", "op_type", "attributes", "function"),
    [
        (TORCH, "convolution", {"transposed": False}, "conv"),
        (TORCH, "convolution", {"transposed": True}, "conv_transpose"),
        (NCNN, "BinaryOp", {}, "add"),
        (NCNN, "BinaryOp", {"op_type": 8}, "div"),
        (NCNN, "UnaryOp", {"op_type": 16}, "tanh"),
        (NCNN, "Reduction", {"operation": 3}, "reduce_mean"),
        (NCNN, "Pooling", {"pooling_type": 1, "global_pooling": 1}, "global_average_pool"),
        (NCNN, "ReLU", {"slope": 0.1}, "leaky_relu"),
        (PADDLE, "pool2d", {"pooling_type": "max"}, "max_pool"),
        (PADDLE, "pool2d", {"pooling_type": "avg", "adaptive": True}, "adaptive_average_pool"),
        (PNNX, "pnnx.Expression", {"expr": "add(@0,@1)"}, "add"),
        (PNNX, "pnnx.Expression", {"expr": "[int(size(@0,0)),-1]"}, "shape"),
        (PNNX, "pnnx.Expression", {"expr": "add(@0"}, "expression"),
    ],
)
def test_attributes_select_the_function(dialect, op_type, attributes, function):
    assert dialect.get_traits(make_node(op_type, **attributes)).function == function


def test_domain_and_op_type_show_quantization_fusion_and_in_place_updates():
    fused = TORCH.get_traits(make_node("conv2d_add_relu", "quantized"))
    assert (fused.function, fused.fused_functions) == ("conv", ("add", "relu"))
    assert TORCH.get_traits(make_node("add", "quantized")).is_quantized
    assert not TORCH.get_traits(make_node("add", "aten")).is_quantized
    assert TORCH.get_traits(make_node("linear_dynamic", "quantized")).is_dynamically_quantized
    assert TORCH.get_traits_by_op_type("add_").is_in_place
    assert not TORCH.get_traits_by_op_type("__and__").is_in_place


def test_every_paddle_op_c_kernel_and_ncnn_operation_has_a_canonical_function():
    from graphlab.formats.paddle import builtin_ops  # noqa: F401 (registers the ops)
    from graphlab.formats.paddle.registry import BUILTIN_OPS

    cases = [
        (PADDLE, BUILTIN_OPS),
        (C, KERNELS),
        (NCNN, [*layers.BINARY_OPERATIONS, *layers.UNARY_OPERATIONS]),
    ]
    for dialect, op_types in cases:
        for op_type in op_types:
            assert dialect.get_traits_by_op_type(op_type).function in FUNCTIONS, op_type


def list_aten_overloads():
    for qualified_name in torch._C._dispatch_get_all_op_names():
        domain, _, name = qualified_name.partition("::")
        op_type, _, overload_name = name.partition(".")
        if domain == "aten":
            yield op_type, getattr(getattr(torch.ops.aten, op_type), overload_name or "default")


def test_random_aten_ops_are_those_that_pytorch_tags_as_seeded():
    seeded_op_types = set()
    declared_op_types = set()
    for op_type, overload in list_aten_overloads():
        if torch.Tag.nondeterministic_seeded in overload.tags:
            seeded_op_types.add(op_type)
        if TORCH.get_traits_by_op_type(op_type, "aten").may_be_random:
            declared_op_types.add(op_type)
    assert declared_op_types == seeded_op_types


def test_seeded_aten_op_is_deterministic_where_its_default_arguments_disable_sampling():
    for op_type, overload in list_aten_overloads():
        if torch.Tag.nondeterministic_seeded in overload.tags:
            defaults = {item.name: item.default_value for item in overload._schema.arguments}
            switches = ("train", "training", "dropout_p", "p", "dropout")
            if any(defaults.get(name) == 0 for name in switches):
                assert not is_random(TORCH, make_node(op_type, "aten")), op_type


def test_aten_dropout_is_random_only_in_training_mode():
    assert is_random(TORCH, make_node("dropout", "aten", p=0.5, train=True))
    assert not is_random(TORCH, make_node("dropout", "aten", p=0.5, train=False))
    assert not is_random(TORCH, make_node("dropout", "aten", p=0.0, train=True))
    assert is_random(TORCH, make_node("scaled_dot_product_attention", "aten", dropout_p=0.1))


def test_onnx_op_is_random_in_training_mode_or_through_a_subgraph_or_function():
    text = """(float[2] x, bool flag) => (float[2] y) {
        plain = Dropout(x)
        evaluation = Dropout(x, ratio, off)
        training = Dropout(x, ratio, on)
        unknown = Dropout(x, ratio, flag)
        call = local.Noise(x)
        y = If(flag) <
            then_branch = first () => (float[2] a) { a = local.Noise(x) },
            else_branch = second () => (float[2] b) { b = Identity(x) }>
    }
    <domain: "local", opset_import: ["": 18]> Noise (x) => (y) { y = RandomUniformLike(x) }"""
    model = gl.load(parse_model(text, ratio=np.float32(0.5), off=False, on=True))
    random_names = [node.name for node in model.graph if ONNX.is_random(model.ir, node)]
    assert random_names == ["training_op", "unknown_op", "call_op", "y_op"]


def test_dialects_import_no_runtime():
    script = """
import importlib, sys
for name in ("onnx", "torch", "paddle", "ncnn", "pnnx", "c"):
    importlib.import_module(f"graphlab.formats.{name}.dialect")
assert not {"torch", "onnxruntime", "ncnn"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
