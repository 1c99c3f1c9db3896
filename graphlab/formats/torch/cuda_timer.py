"""Time an op on a GPU with CUDA events, without a synchronization after it."""

import functools
import statistics
import time

import torch

from graphlab.formats.torch import private_api

_MAX_LAUNCH_SECONDS = 2e-3
"""An op that holds the host for longer waits for the GPU, which a longer delay would prolong."""
_MIN_DELAY_SECONDS = 50e-6
"""Covers the calls that record the two events."""
_DELAY_MARGIN = 2
"""The factor by which a launch may take longer than the fastest one so far."""
_CYCLES_PER_SECOND = 2e9
"""About the highest clock rate of a GPU. A lower one only makes the delay longer."""
_CALIBRATION_RUN_COUNT = 15

type _EventPair = tuple[torch.cuda.Event, torch.cuda.Event]


class CudaEventTimer:
    """An `OpTimer` for the kernels that an op launches on the current stream of `device`.

    A GPU that is faster than the host would be idle between the two events. So a delay is queued
    before the first, during which the host queues the op's kernels and the second.
    """

    method = "CUDA events around each op"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event_pairs: list[_EventPair] = []
        self._launch_seconds: list[float] = []
        """How long each execution so far has held the host."""
        self._start_time = 0.0

    def __enter__(self) -> None:
        start_event = torch.cuda.Event(enable_timing=True)
        self._event_pairs.append((start_event, torch.cuda.Event(enable_timing=True)))
        launch_seconds = min(min(self._launch_seconds, default=0), _MAX_LAUNCH_SECONDS)
        delay_seconds = _MIN_DELAY_SECONDS + _DELAY_MARGIN * launch_seconds
        with torch.cuda.device(self._device):
            private_api.delay_cuda_stream(int(delay_seconds * _CYCLES_PER_SECOND))
            self._start_time = time.perf_counter()
            start_event.record()

    def __exit__(self, *exception_info: object) -> None:
        _, end_event = self._event_pairs[-1]
        end_event.record(torch.cuda.current_stream(self._device))
        self._launch_seconds.append(time.perf_counter() - self._start_time)

    def read_durations_ms(self) -> list[float]:
        overhead_ms = _measure_overhead_ms(self._device)
        return [max(duration_ms - overhead_ms, 0) for duration_ms in self.read_intervals_ms()]

    def read_intervals_ms(self) -> list[float]:
        """The time between each pair of events, which includes that of recording one."""
        _, last_event = self._event_pairs[-1]
        last_event.synchronize()
        return [start_event.elapsed_time(end_event) for start_event, end_event in self._event_pairs]


@functools.cache
def _measure_overhead_ms(device: torch.device) -> float:
    """The time between two events with no kernel between them."""
    timer = CudaEventTimer(device)
    for _ in range(_CALIBRATION_RUN_COUNT):
        with timer:
            pass
    return statistics.median(timer.read_intervals_ms())
