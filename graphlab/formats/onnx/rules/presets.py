"""The passes that the Explorer offers for an ONNX model, each with its description."""

PRESETS = {
    "simplify": (
        "Every rule below, until none matches. "
        "The opset, the inputs and the outputs stay as they are."
    ),
    "fix_shapes": (
        "Give the inputs the sizes that the model is shown with, "
        "so that shape arithmetic can be folded."
    ),
    "float16": "Compute in 16 bits where that is safe. The inputs and outputs stay float32.",
    "quantize": (
        "Compute in 8 bits, with ranges taken from the inputs that the model was loaded with."
    ),
    "strip_quantization": "Go back from integers to floats.",
    "unroll_loop": "Replace each Loop that has a fixed count by copies of its body.",
    "onnxruntime": "See what ONNX Runtime does at each optimisation level.",
}
