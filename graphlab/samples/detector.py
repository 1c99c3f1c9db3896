"""A text detector in the style of PP-OCR, as a Paddle inference model."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from graphlab.errors import GraphlabError
from graphlab.samples.paddle_builder import (
    CPU_PLACE,
    NO_VALUE,
    Json,
    ProgramBuilder,
    make_dtype_attribute,
    make_shape_attribute,
    make_tensor_type,
)
from graphlab.system.atomic_files import report_write_errors, write_file_set
from graphlab.system.paths import expand_path

_WINDOW_ATTRIBUTES = {"paddings": [0, 0], "data_format": "NCHW"}
_CONV_ATTRIBUTES = _WINDOW_ATTRIBUTES | {"dilations": [1, 1], "groups": 1}
_BATCH_NORM_RANGES = {"w_1": (-0.2, 0.2), "w_2": (0.5, 1.5), "w_0": (0.5, 1.5), "b_0": (-0.2, 0.2)}
"""By Paddle's names for the mean, the variance, the scale and the bias."""


def paddle_detector(folder: str | os.PathLike[str]) -> Path:
    """Write a Paddle model from x [N, 3, H, W] to a text score per pixel.

    H and W must be multiples of 4.

    Args:
        folder: The directory for inference.json and inference.npz. It is created if need be.

    Returns:
        That directory, which `gl.load` opens.

    Raises:
        GraphlabError: The directory holds another model, or is not writable.
    """
    builder = _DetectorBuilder()
    fine_features, coarse_features = builder.add_backbone()
    builder.add_head(builder.add_neck(fine_features, coarse_features))
    directory = expand_path(folder)
    _write_files(directory, json.dumps(builder.build_document()).encode(), builder.weights)
    return directory


def _write_files(directory: Path, program: bytes, weights: dict[str, Any]) -> None:
    """Real Paddle models have the same file names, so only a copy of this sample is replaced."""
    path = directory / "inference.json"
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.read_bytes() != program:
            raise GraphlabError(
                f"{directory} holds another model's {path.name}. Choose an empty directory."
            )
    with write_file_set(path, lambda path: [path.with_suffix(".npz")]) as temporary_path:
        temporary_path.write_bytes(program)
        np.savez(temporary_path.with_suffix(".npz"), **weights)


class _DetectorBuilder(ProgramBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._rng = np.random.default_rng(0)

    def add_backbone(self) -> tuple[int, int]:
        """Returns feature maps of 8 channels at stride 2, and of 16 channels at stride 4."""
        x = self.add_op(
            "1.data",
            [],
            _make_image_type(3),
            name="x",
            shape=make_shape_attribute([-1, 3, -1, -1]),
            dtype=make_dtype_attribute("float32"),
            place=CPU_PLACE,
        )
        fine_features = self._add_conv_block("Backbone/Stem", x, 3, 8, stride=2)
        pooled = self.add_op(
            "1.pool2d",
            [fine_features, self.add_int_array([2, 2])],
            _make_image_type(8),
            pooling_type="max",
            padding_algorithm="SAME",
            ceil_mode=True,
            exclusive=True,
            global_pooling=False,
            adaptive=False,
            strides=[2, 2],
            **_WINDOW_ATTRIBUTES,
        )
        return fine_features, self._add_conv_block("Backbone/Stage", pooled, 8, 16)

    def add_neck(self, fine_features: int, coarse_features: int) -> int:
        """Upsample the coarse features, and concatenate them to the fine ones."""
        self.scope = "Neck"
        upsampled = self.add_op(
            "1.nearest_interp",
            [coarse_features, NO_VALUE, NO_VALUE, NO_VALUE],
            _make_image_type(16),
            interp_method="nearest",
            data_format="NCHW",
            out_d=-1,
            out_h=-1,
            out_w=-1,
            scale=[2.0, 2.0],
            align_corners=False,
            align_mode=1,
        )
        scale_inputs = [upsampled, self.add_scalar(0.5, "float32")]
        scaled = self.add_op(
            "1.scale", scale_inputs, _make_image_type(16), bias=0.25, bias_after_scale=False
        )
        list_type = {"#": "0.t_vec", "D": [_make_image_type(8), _make_image_type(16)]}
        feature_list = self.add_op("0.combine", [fine_features, scaled], list_type)
        axis = self.add_scalar(1, "int32")
        return self.add_op("1.concat", [feature_list, axis], _make_image_type(24))

    def add_head(self, features: int) -> None:
        x = self._add_conv_block("Head", features, 24, 8)
        filters = self._rng.standard_normal((8, 1, 2, 2)) / 3
        weight = self.add_weight("conv2d_transpose.w_0", filters)
        output_size = self.add_int_array([])
        logits = self.add_op(
            "1.conv2d_transpose",
            [x, weight, output_size],
            _make_image_type(1),
            strides=[2, 2],
            output_padding=[],
            padding_algorithm="EXPLICIT",
            **_CONV_ATTRIBUTES,
        )
        scores = self.add_op("1.sigmoid", [logits], _make_image_type(1))
        self.add_op("1.fetch", [scores], _make_image_type(1), name="text", col=0)

    def _add_conv_block(
        self, scope: str, x: int, in_channels: int, out_channels: int, stride: int = 1
    ) -> int:
        """A 3×3 convolution with He's initialization, a batch norm and a ReLU."""
        self.scope = scope
        name = scope.rpartition("/")[2].lower()
        fan_in = 3 * 3 * in_channels
        filters = self._rng.standard_normal((out_channels, in_channels, 3, 3))
        weight = self.add_weight(f"{name}_conv.w_0", filters / np.sqrt(fan_in / 2))
        x = self.add_op(
            "1.conv2d",
            [x, weight],
            _make_image_type(out_channels),
            strides=[stride, stride],
            padding_algorithm="SAME",
            **_CONV_ATTRIBUTES,
        )
        x = self._add_batch_norm(f"{name}_norm", x, out_channels)
        return self.add_op("1.relu", [x], _make_image_type(out_channels))

    def _add_batch_norm(self, name: str, x: int, channel_count: int) -> int:
        statistics = []
        for suffix, (low, high) in _BATCH_NORM_RANGES.items():
            values = self._rng.uniform(low, high, channel_count)
            statistics.append(self.add_weight(f"{name}.{suffix}", values))
        # The outputs after the first are for training: four statistics and a workspace.
        training_types = [make_tensor_type([channel_count])] * 4 + [make_tensor_type([-1], "ui8")]
        return self.add_op(
            "1.batch_norm_",
            [x, *statistics],
            _make_image_type(channel_count),
            *training_types,
            epsilon=1e-5,
            data_format="NCHW",
            is_test=True,
            momentum=0.9,
            use_global_stats=True,
            trainable_statistics=False,
        )


def _make_image_type(channel_count: int) -> Json:
    return make_tensor_type([-1, channel_count, -1, -1])
