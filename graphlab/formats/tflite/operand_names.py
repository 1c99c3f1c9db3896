"""The names of the inputs of the ops that have several, for the Op tab."""

_LSTM_GATES = ("input", "forget", "cell", "output")
_LSTM_INPUTS = (
    "input",
    *(f"input_to_{gate}_weights" for gate in _LSTM_GATES),
    *(f"recurrent_to_{gate}_weights" for gate in _LSTM_GATES),
    *(f"cell_to_{gate}_weights" for gate in ("input", "forget", "output")),
    *(f"{gate}_gate_bias" for gate in _LSTM_GATES),
    "projection_weights",
    "projection_bias",
    "output_state",
    "cell_state",
    "layer_norm_coefficients",
)

_OP_TYPES_BY_INPUTS = {
    "input filter bias": "CONV_2D CONV_3D DEPTHWISE_CONV_2D Convolution2DTransposeBias",
    "input weights bias": "FULLY_CONNECTED",
    "output_shape filter input bias": "CONV_3D_TRANSPOSE TRANSPOSE_CONV",
    "input alpha": "PRELU",
    "input axis": "ARG_MAX ARG_MIN CUMSUM EXPAND_DIMS REVERSE_V2",
    "input axes": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "input begin size": "SLICE",
    "input begin end strides": "STRIDED_SLICE",
    "input block_shape crops": "BATCH_TO_SPACE_ND",
    "input block_shape paddings": "SPACE_TO_BATCH_ND",
    "input indices": "GATHER GATHER_ND",
    "input k": "TOPK_V2",
    "input multiples": "TILE",
    "input paddings constant_value": "MIRROR_PAD PAD PADV2",
    "input permutation": "TRANSPOSE",
    "input shape": "BROADCAST_TO RESHAPE",
    "input size": "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    "input size_splits axis": "SPLIT_V",
    "input update start_indices": "DYNAMIC_UPDATE_SLICE",
    "input weights recurrent_weights bias hidden_state": "RNN UNIDIRECTIONAL_SEQUENCE_RNN",
    "axis input": "SPLIT",
    "condition operand": "IF",
    "condition if_true if_false": "SELECT SELECT_V2",
    "handle value": "ASSIGN_VARIABLE READ_VARIABLE",
    "indices table": "EMBEDDING_LOOKUP",
    "shape value": "FILL",
    "start limit delta": "RANGE",
    " ".join(_LSTM_INPUTS): "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
INPUT_NAMES = {
    op_type: names.split()
    for names, op_types in _OP_TYPES_BY_INPUTS.items()
    for op_type in op_types.split()
}
