"""`gl.tune_quantization`: search for the smallest quantized model within an accuracy budget."""
