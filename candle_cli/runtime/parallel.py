"""Threads for work that releases the GIL: decoding, filtering, encoding."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CGROUP = Path("/sys/fs/cgroup")


def core_count() -> int:
    """The number of cores that this process may use, within a scheduler's or container's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = cgroup_numbers("cpu.max") or cgroup_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    return min(cores or 1, -(-quota[0] // quota[1])) if quota else cores or 1


def cgroup_numbers(*names: str) -> list[int]:
    """The numbers in a container's limit files. Empty where there is no limit."""
    try:
        words = [word for name in names for word in (CGROUP / name).read_text().split()]
    except OSError:
        return []
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def map_ahead(
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int = 0,
    cancel: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """Like `map`, on threads. At most `workers` results wait, so memory stays flat.

    When the generator ends or is closed, it calls `cancel`, then waits for the running calls.
    """
    workers = workers or core_count()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancel()
        pool.shutdown(cancel_futures=True)
