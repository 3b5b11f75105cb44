"""Threads for work that releases the GIL: decoding, filtering, encoding."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def core_count() -> int:
    """The cores that this process may use, which a scheduler may have limited."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_ahead(
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int = 0,
    cancel: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """Like `map`, on threads. At most `workers` results wait, so memory stays flat.

    If the caller leaves early, `cancel` is called before the work in hand is waited for.
    """
    workers = workers or core_count()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancel()
        pool.shutdown(cancel_futures=True)
