"""Short-time Fourier transforms and their windows."""

from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import (
    aten,
    call_without_decomposition,
    compute_constant,
    decomposes,
    decomposes_each,
    is_static,
)

_WINDOWS = (
    aten.hann_window,
    aten.hamming_window,
    aten.blackman_window,
    aten.bartlett_window,
    aten.kaiser_window,
)
_WINDOW_OVERLOADS = [
    getattr(op, name) for op in _WINDOWS for name in op.overloads() if "out" not in name
]


@decomposes(aten.istft.default)
def invert_stft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Tensor:
    """signal = overlap_add(window * ifft(spectrum)) / overlap_add(window ** 2)"""
    hop_length = hop_length or n_fft // 4
    norm = "ortho" if normalized else "backward"
    batch = spectrum if spectrum.dim() == 3 else spectrum[None]
    if return_complex:
        frames = torch.fft.ifft(batch, n_fft, 1, norm)
    else:
        frames = torch.fft.irfft(batch[:, : n_fft // 2 + 1], n_fft, 1, norm)
    if window is None:
        window = torch.ones(win_length or n_fft, dtype=frames.dtype.to_real())
    margin = n_fft - window.shape[0]
    window = aten.constant_pad_nd(window, [margin // 2, margin - margin // 2])[:, None]

    start = n_fft // 2 if center else 0
    full_length = n_fft + hop_length * (frames.shape[-1] - 1)
    if length is None:
        length = full_length - 2 * start
    stop = torch.sym_min(start + length, full_length)

    def overlap_frames(columns: Tensor) -> Any:
        signal = aten.col2im(columns, [1, full_length], [1, n_fft], [1, 1], [0, 0], [1, hop_length])
        return signal[:, 0, 0, start:stop]

    envelope = overlap_frames((window * window).expand(1, *frames.shape[1:]))
    parts = []
    for part in (frames.real, frames.imag) if return_complex else (frames,):
        signal = overlap_frames(part * window) / envelope
        signal = aten.constant_pad_nd(signal, [0, start + length - stop])
        parts.append(signal if spectrum.dim() == 3 else signal[0])
    return torch.complex(*parts) if return_complex else parts[0]


@decomposes_each(aten._fft_c2r.default)
def invert_real_fft(op: Any, spectrum: Tensor, dims: list[int], norm: int, length: int) -> Any:
    """For a dynamic `length`, ONNX infers that the axis keeps its size, so that size is hidden."""
    if is_static(length):
        return NotImplemented
    bin_count = torch.sym_min(length // 2 + 1, spectrum.shape[dims[-1]])
    bins = spectrum.index_select(dims[-1], torch.arange(bin_count))
    return call_without_decomposition(op, bins, dims, norm, length)


@decomposes_each(*_WINDOW_OVERLOADS)
def compute_window(op: Any, length: int, *args: Any, **options: Any) -> Any:
    """A window of a static length is a constant, so PyTorch's own kernel computes it.

    The exporter lacks most windows that are not periodic.
    """
    return compute_constant(op, length, *args, **options) if is_static(length) else NotImplemented
