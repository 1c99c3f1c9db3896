"""The functions that `runtime` calls in the worker process."""

import time
from typing import Any

import ncnn
import numpy as np

_NETS_BY_ID: dict[int, ncnn.Net] = {}
_EXTRACT_UNCONVERTED = 1
"""The `type` with which an extractor neither unpacks a blob nor converts it to float32."""
_MILLISECONDS_PER_SECOND = 1000


def load_net(
    net_id: int, param_text: str, weights: bytes, options: dict[str, Any], released_ids: list[int]
) -> None:
    for released_id in released_ids:
        _NETS_BY_ID.pop(released_id, None)
    net = ncnn.Net()
    for name, value in options.items():
        setattr(net.opt, name, value)
    if net.load_param_mem(param_text) != 0:
        raise ValueError("This build of ncnn lacks the layer, or rejects its parameters")
    net.load_model_mem(weights)
    _NETS_BY_ID[net_id] = net


def run_net(
    net_id: int, feeds: dict[str, np.ndarray], output_names: list[str]
) -> list[np.ndarray] | None:
    """The blobs of `output_names`, or None if the net is not loaded, as after a crash."""
    if net_id not in _NETS_BY_ID:
        return None
    extractor = _create_extractor(net_id, feeds)
    return [_extract_array(extractor, name) for name in output_names]


def time_layers(
    net_id: int, feeds: dict[str, np.ndarray], blob_names: list[str]
) -> list[float] | None:
    """The milliseconds to extract each blob in turn, or None if the net is not loaded.

    All earlier blobs are cached by then, so each extraction runs one layer.
    """
    if net_id not in _NETS_BY_ID:
        return None
    extractor = _create_extractor(net_id, feeds)
    timestamps = [time.perf_counter()]
    for name in blob_names:
        extractor.extract(name, ncnn.Mat(), _EXTRACT_UNCONVERTED)
        timestamps.append(time.perf_counter())
    return (np.diff(timestamps) * _MILLISECONDS_PER_SECOND).tolist()


def _create_extractor(net_id: int, feeds: dict[str, np.ndarray]) -> ncnn.Extractor:
    extractor = _NETS_BY_ID[net_id].create_extractor()
    for name, array in feeds.items():
        # A Mat borrows the array's memory, and ignores its strides.
        contiguous_array = np.array(array, order="C", ndmin=1)
        extractor.input(name, ncnn.Mat(contiguous_array).clone())
    return extractor


def _extract_array(extractor: ncnn.Extractor, name: str) -> np.ndarray:
    stored_blob = ncnn.Mat()
    status = extractor.extract(name, stored_blob, _EXTRACT_UNCONVERTED)
    if status != 0:
        raise ValueError(f"ncnn returned error {status}")
    if stored_blob.empty():  # a detection layer with no detections
        return np.zeros(0, np.float32)

    unpacked_blob = ncnn.Mat()
    extractor.extract(name, unpacked_blob)
    # Unpacking widens int8 to float32, which the next layer would quantize a second time.
    is_int8 = stored_blob.elemsize == stored_blob.elempack
    return np.array(unpacked_blob).astype(np.int8 if is_int8 else np.float32, copy=False)
