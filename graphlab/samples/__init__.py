"""Small seeded models that need no download, for the lessons and for trying things out."""

from graphlab.samples.classifier import cnn, image, images, torch_cnn
from graphlab.samples.detector import paddle_detector

__all__ = ["cnn", "image", "images", "paddle_detector", "torch_cnn"]
