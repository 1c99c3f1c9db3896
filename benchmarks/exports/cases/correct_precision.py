"""Float16 conversions and quantisations whose outputs are at most 4% off."""

import torch
from onnxruntime.quantization import QuantFormat
from torch import nn

from exports.case import Case, register_correct
from exports.converters import (
    convert_to_float16,
    convert_to_float16_with_interface,
    make_static_quantizer,
    quantize_dynamically,
)
from exports.exporters import Pnnx, Tracer
from exports.networks import (
    BATCH,
    apply_attention,
    make_cnn,
    make_image,
    make_mask,
    make_mlp,
    make_module,
)


@register_correct
def build_float16_cnn() -> Case:
    probes = [(make_image(batch_size=3),)]
    return Case(
        make_cnn(),
        Tracer({"x": BATCH}),
        (make_image(),),
        probes,
        converters=[convert_to_float16],
        is_lossy=True,
    )


@register_correct
def build_float16_interface() -> Case:
    """The example is float32, as the reference needs, and the file takes float16."""
    converters = [convert_to_float16_with_interface]
    return Case(make_mlp(), Tracer(), (torch.randn(4, 16),), converters=converters, is_lossy=True)


@register_correct
def build_float16_masked_attention() -> Case:
    module = make_module(
        lambda self, x, mask: apply_attention(self.norm(x), mask), norm=nn.LayerNorm(8)
    )
    x = torch.randn(1, 6, 8)
    probes = [(x, make_mask(row)) for row in ("111100", "001111", "000000")]
    return Case(
        module,
        Tracer(),
        (x, make_mask("111111")),
        probes,
        converters=[convert_to_float16],
        is_lossy=True,
    )


@register_correct
def build_ncnn_float16_weights() -> Case:
    probes = [(make_image(13, 7),)]
    return Case(make_cnn(), Pnnx(has_float16_weights=True), (make_image(),), probes, is_lossy=True)


@register_correct
def build_int8_qdq_cnn() -> Case:
    quantizer = make_static_quantizer([make_image() for _ in range(32)], per_channel=True)
    return Case(
        make_cnn(),
        Tracer(),
        (make_image(),),
        [(make_image(),)],
        converters=[quantizer],
        is_lossy=True,
    )


@register_correct
def build_int8_qoperator_mlp() -> Case:
    quantizer = make_static_quantizer(
        [torch.randn(8, 16) for _ in range(32)], quant_format=QuantFormat.QOperator
    )
    example = (torch.randn(8, 16),)
    return Case(
        make_mlp(),
        Tracer(),
        example,
        converters=[quantizer],
        reference_converters=[],
        is_lossy=True,
    )


@register_correct
def build_int8_dynamic_mlp() -> Case:
    example = (torch.randn(1, 4, 16),)
    probes = [(torch.randn(3, 4, 16) * 10,)]
    return Case(
        make_mlp(),
        Tracer({"x": BATCH}),
        example,
        probes,
        converters=[quantize_dynamically],
        is_lossy=True,
    )
