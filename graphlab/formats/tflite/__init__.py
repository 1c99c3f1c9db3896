"""TFLite: .tflite files, which run on LiteRT."""

EXTENSIONS = {
    "formats": {"tflite": f"{__name__}.format:TFLITE"},
    "rewrite_contexts": {"tflite": f"{__name__}.context:TfliteContext"},
}
