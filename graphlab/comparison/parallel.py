"""Submit batches of samples to a `concurrent.futures` executor."""

import collections
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

SAMPLES_PER_TASK = 8
"""Each task pickles both models and opens their sessions, so several samples share that cost."""
MAX_PENDING_TASKS = 32
"""Keeps the workers busy, and bounds the samples that are held in memory."""


@dataclass
class _Task[Item, Result]:
    """Is pickled by value, since a worker that is not forked cannot import a notebook's classes."""

    function: Callable[[list[Item]], Result]
    batch: list[Item]

    def __call__(self) -> Result:
        return self.function(self.batch)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickle_task, (cloudpickle.dumps(self.function), self.batch)


def _unpickle_task(pickled_function: bytes, batch: list[Any]) -> _Task[Any, Any]:
    return _Task(pickle.loads(pickled_function), batch)


def map_batches[Item, Result](
    function: Callable[[list[Item]], Result], items: Iterable[Item], executor: Executor
) -> Iterator[Result]:
    """Yield the result of `function` for each batch of `items` in order, reading `items` lazily."""
    pending_futures: collections.deque[Future[Result]] = collections.deque()
    try:
        for batch in itertools.batched(items, SAMPLES_PER_TASK, strict=False):
            pending_futures.append(executor.submit(_Task(function, list(batch))))
            if len(pending_futures) >= MAX_PENDING_TASKS:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        for future in pending_futures:
            future.cancel()
