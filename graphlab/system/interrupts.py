"""Defer Ctrl+C in code that an exception at an arbitrary bytecode would leave invalid."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

SafePointTest = Callable[[FrameType, bool], bool]
"""Whether an exception may be raised in a frame. The flag is true on entry to its function."""


@contextlib.contextmanager
def defer_interrupts(is_safe_point: SafePointTest | None = None) -> Iterator[None]:
    """Run the SIGINT handler at the next safe point, or else when the block ends.

    The handler's exception propagates unchanged, even if code in the block catches or wraps it.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # no Python handler can run in this block
        return
    interrupt = _DeferredInterrupt(handler, is_safe_point)
    try:
        signal.signal(signal.SIGINT, interrupt.receive_signal)
        yield
    finally:
        try:
            interrupt.stop_polling()
        finally:
            signal.signal(signal.SIGINT, handler)
        if interrupt.error is not None:
            raise interrupt.error from None
        if interrupt.is_pending:
            handler(signal.SIGINT, sys._getframe())


class _DeferredInterrupt:
    def __init__(
        self, handler: Callable[[int, FrameType | None], Any], is_safe_point: SafePointTest | None
    ) -> None:
        self.is_pending = False
        self.error: BaseException | None = None
        self._handler = handler
        self._is_safe_point = is_safe_point
        self._previous_profiler = sys.getprofile()

    def receive_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        if self._is_safe_point is None:
            return
        if frame is not None and self._is_safe_point(frame, False):
            self._call_handler(frame)
        else:
            sys.setprofile(self._poll_safe_point)

    def stop_polling(self) -> None:
        self._is_safe_point = None
        if self.is_pending or self.error is not None:
            sys.setprofile(self._previous_profiler)

    def _poll_safe_point(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_safe_point is not None and self._is_safe_point(frame, True):
            self._call_handler(frame)

    def _call_handler(self, frame: FrameType) -> None:
        sys.setprofile(self._previous_profiler)
        self.is_pending = False
        try:
            self._handler(signal.SIGINT, frame)
        except BaseException as error:
            self.error = error
            raise
