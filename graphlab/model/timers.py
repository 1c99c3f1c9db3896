"""Timers for one op's kernel, which the profiler enters around each call of it."""

import time
from collections.abc import Callable
from typing import Protocol


class OpTimer(Protocol):
    """A context manager that measures each execution of its body."""

    method: str
    """How it measures, for `Profile.method`."""

    def __enter__(self) -> None: ...

    def __exit__(self, *exception_info: object) -> None: ...

    def read_durations_ms(self) -> list[float]:
        """The duration of each execution so far, in order."""


class ClockTimer:
    """An `OpTimer` on the host's clock, which it reads after `synchronize_device` returns."""

    method = "a clock around each op"

    def __init__(self, synchronize_device: Callable[[], None]) -> None:
        self._synchronize_device = synchronize_device
        self._durations_ms: list[float] = []
        self._start_time = 0.0

    def __enter__(self) -> None:
        self._start_time = time.perf_counter()

    def __exit__(self, *exception_info: object) -> None:
        self._synchronize_device()
        self._durations_ms.append((time.perf_counter() - self._start_time) * 1000)

    def read_durations_ms(self) -> list[float]:
        return self._durations_ms
