"""Serve the front end's requests on a worker thread, so that they report progress and can stop."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from graphlab.display import redirect_progress
from graphlab.errors import GraphlabError

type Request = Mapping[str, Any]
"""It has the keys "id", "method" and "params"."""

type SendMessage = Callable[[dict[str, Any], list[bytes]], None]

_STOP_METHOD = "stop_request"
_UNQUEUED_METHODS = ("get_op_details", "list_directory")
"""These only read, so they need not wait for a running request."""
_BACKGROUND_METHODS = ("summarize_findings", "rank_layers")
"""A panel sends these by itself, so they stop when a request of the user is queued."""


class BinaryResponse(NamedTuple):
    """A result that comes with binary data, such as heat maps."""

    result: object
    buffers: list[bytes]


@dataclass(eq=False)
class _Job:
    request: Request
    buffers: Sequence[memoryview]
    stop_event: threading.Event = field(default_factory=threading.Event)


class RequestServer:
    """Each response has the result as JSON in its first buffer, or else an "error" message.

    Args:
        handler: The object whose public methods the requests name. A request's buffers are the
            method's first arguments.
        lock: Held while a queued request runs.
        send_message: Sends a message and its buffers to the front end.
    """

    def __init__(
        self, handler: object, lock: AbstractContextManager[object], send_message: SendMessage
    ) -> None:
        self._handler = handler
        self._lock = lock
        self._send_message = send_message
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="graphlab")
        self._unfinished_jobs: list[_Job] = []
        """The first is the one that runs."""

    def receive_request(self, request: Request, buffers: Sequence[memoryview] = ()) -> None:
        job = _Job(request, buffers)
        if request["method"] == _STOP_METHOD:
            for running_job in self._unfinished_jobs[:1]:
                running_job.stop_event.set()
        elif request["method"] in _UNQUEUED_METHODS:
            self._send_response(job)
        else:
            if request["method"] not in _BACKGROUND_METHODS:
                self._stop_background_jobs()
            self._unfinished_jobs.append(job)
            self._executor.submit(self._run_queued_job, job)

    def close(self) -> None:
        for job in self._unfinished_jobs.copy():
            job.stop_event.set()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _stop_background_jobs(self) -> None:
        for job in self._unfinished_jobs.copy():
            if job.request["method"] in _BACKGROUND_METHODS:
                job.stop_event.set()

    def _run_queued_job(self, job: _Job) -> None:
        try:
            with self._lock, redirect_progress(functools.partial(self._report_progress, job)):
                self._send_response(job)
        finally:
            self._unfinished_jobs.remove(job)

    def _report_progress(
        self, job: _Job, description: str, finished_count: int, total: int | None
    ) -> None:
        if job.stop_event.is_set():
            job.stop_event.clear()  # like Ctrl+C it interrupts once, so a search can return
            raise KeyboardInterrupt
        text = f"{description} {finished_count:,}"
        if total:
            text += f"/{total:,}"
        self._send_message({"progress": text}, [])

    def _send_response(self, job: _Job) -> None:
        message = {"id": job.request["id"]}
        buffers = []
        try:
            buffers = self._call_handler(job)
        except KeyboardInterrupt:
            message["error"] = "Stopped."
        except GraphlabError as error:
            message["error"] = str(error)
        except Exception as error:  # the executor would discard it, and the front end would wait
            message["error"] = f"{type(error).__name__}: {error}"
        self._send_message(message, buffers)

    def _call_handler(self, job: _Job) -> list[bytes]:
        method = job.request["method"]
        if method.startswith("_"):
            raise GraphlabError(f"There is no request {method!r}.")
        if job.stop_event.is_set():
            raise KeyboardInterrupt
        response = getattr(self._handler, method)(*job.buffers, **job.request["params"])
        if isinstance(response, BinaryResponse):
            return [msgspec.json.encode(response.result), *response.buffers]
        return [msgspec.json.encode(response)]
