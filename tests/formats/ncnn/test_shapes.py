"""The shape rules, on single layers."""

import onnx_ir as ir
import pytest

from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.layers import PAD_SAME_UPPER, UNSET, PoolingPadMode
from graphlab.formats.ncnn.shapes.blob_shape import UNKNOWN_SIZE, ShapeMismatchError, format_shape
from graphlab.formats.ncnn.shapes.inference import SHAPE_RULES, infer_output_shapes

IMAGE = (3, 7, 9)
DYNAMIC_IMAGE = (3, UNKNOWN_SIZE, 9)
CONVOLUTION = {"num_output": 4, "kernel_w": 3, "stride_w": 2, "weight_data_size": 4 * 3 * 3 * 3}
POOLING = {"kernel_w": 2, "stride_w": 2}


def create_layer(layer_type, params, output_count=1):
    attributes = ir.convenience.convert_attributes(params)
    return ir.Node(layers.DOMAIN, layer_type, [], attributes, num_outputs=output_count)


def test_every_shape_rule_belongs_to_a_built_in_layer():
    assert [layer_type for layer_type in SHAPE_RULES if not layers.is_built_in(layer_type)] == []


@pytest.mark.parametrize(
    ("layer_type", "params", "input_shapes", "expected"),
    [
        ("Convolution", CONVOLUTION, [IMAGE], "[4, 3, 4]"),
        ("Convolution", CONVOLUTION, [DYNAMIC_IMAGE], "[4, ?, 4]"),
        ("Convolution", CONVOLUTION | {"pad_left": PAD_SAME_UPPER}, [IMAGE], "[4, 4, 5]"),
        ("Deconvolution", CONVOLUTION, [IMAGE], "[4, 15, 19]"),
        ("Pooling", POOLING | {"pad_mode": PoolingPadMode.CEIL}, [IMAGE], "[3, 4, 5]"),
        ("Pooling", POOLING | {"pad_mode": PoolingPadMode.FLOOR}, [IMAGE], "[3, 3, 4]"),
        ("Pooling", {"global_pooling": 1}, [IMAGE], "[3]"),
        ("BinaryOp", {}, [IMAGE, (3,)], "[3, 7, 9]"),
        ("BinaryOp", {}, [(3, 1, 1), (9,)], "[3, 1, 9]"),
        ("BinaryOp", {}, [DYNAMIC_IMAGE, IMAGE], "[3, 7, 9]"),
        ("Reshape", {"w": 0, "h": -1}, [IMAGE], "[21, 9]"),
        ("Reshape", {"shape_expr": "*(0w,0h),0c"}, [IMAGE], "[3, 63]"),
        ("Crop", {"starts": [-4], "ends": [UNSET], "axes": [2]}, [IMAGE], "[3, 7, 4]"),
        ("Interp", {"height_scale": 2.0, "width_scale": 1 / 3}, [IMAGE], "[3, 14, 3]"),
        ("MatMul", {"transB": 1}, [IMAGE, (5, 9)], "[3, 7, 5]"),
        ("Reduction", {"reduce_all": 0, "axes": [-1]}, [IMAGE], "[3, 7]"),
    ],
)
def test_output_shape_is_inferred(layer_type, params, input_shapes, expected):
    (actual,) = infer_output_shapes(create_layer(layer_type, params), input_shapes)
    assert format_shape(actual) == expected


def test_unset_slice_sizes_share_the_remaining_elements():
    layer = create_layer("Slice", {"slices": [2, UNSET, UNSET], "axis": 2}, output_count=3)
    assert infer_output_shapes(layer, [IMAGE]) == [(3, 7, 2), (3, 7, 3), (3, 7, 4)]


@pytest.mark.parametrize(
    ("layer_type", "params", "input_shapes", "message"),
    [
        ("Convolution", CONVOLUTION, [(2, 7, 9)], "takes 3 channels, but gets 2"),
        ("Convolution", CONVOLUTION, [(3, 2, 9)], "empty result"),
        ("BinaryOp", {}, [IMAGE, (3, 7, 8)], "do not match"),
        ("Reshape", {"w": 10}, [IMAGE], "cannot reshape"),
        ("Softmax", {"axis": 3}, [IMAGE], "has no axis 3"),
        ("Reshape", {"shape_expr": "+(0," * 101 + "0w" + ")" * 101}, [IMAGE], "over 100 deep"),
        ("Softmax", {"axis": "last"}, [IMAGE], "parameters do not suit"),
    ],
)
def test_incompatible_input_raises_shape_mismatch(layer_type, params, input_shapes, message):
    with pytest.raises(ShapeMismatchError, match=message):
        infer_output_shapes(create_layer(layer_type, params), input_shapes)
