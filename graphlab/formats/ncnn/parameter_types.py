"""The type of each layer parameter, which a .param file shows only by its spelling."""

import onnx_ir as ir

# ncnn does not convert a parameter: it would reinterpret the bits of an int as a float.
_FLOAT_PARAMETERS = frozenset(
    """alpha b base beta bias coeff confidence_threshold eps height_scale lambd lambda max min
    nms_thresh nms_threshold offset pad_value power scale shift slope spatial_scale step_height
    step_width threshold value variance_h variance_w variance_x variance_y width_scale""".split()
)
_FLOAT_LIST_PARAMETERS = frozenset(
    "activation_params anchors_scale aspect_ratios biases coeffs mask max_sizes min_sizes".split()
)
_INT_LIST_PARAMETERS = frozenset("axes ends equation_mat indices repeats slices starts".split())
_INT_PARAMETERS_BY_EXCEPTION = {("Spectrogram", "power")}


def get_parameter_type(layer_type: str, name: str) -> ir.AttributeType:
    if name in _FLOAT_PARAMETERS and (layer_type, name) not in _INT_PARAMETERS_BY_EXCEPTION:
        return ir.AttributeType.FLOAT
    if name in _FLOAT_LIST_PARAMETERS:
        return ir.AttributeType.FLOATS
    if name in _INT_LIST_PARAMETERS:
        return ir.AttributeType.INTS
    return ir.AttributeType.STRING if name.endswith("_expr") else ir.AttributeType.INT
