"""The terminal: results on stdout; progress and notices on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from candle_cli.runtime.progress import Progress

PLAIN_LINE_SECONDS = 30


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def say_loading(then: str) -> None:
    """Explain the wait for `import torch`, which takes seconds. Call this before that import."""
    if "torch" not in sys.modules:
        say(f"Loading PyTorch, then {then}")


def print_json(document: Any) -> None:
    from candle_cli.storage.files import to_json

    print(to_json(document))


class _Lines(Progress):
    """Progress as an occasional plain line, for when stderr is a log file."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}
        self._last_line = time.monotonic()

    def notice(self, message: str) -> None:
        say(f"note: {message}")

    def line(self, message: str) -> None:
        say(message)

    def update(self, task: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        if done == 0 or task not in self._starts:
            self._starts[task] = (now, done)
        started, first = self._starts[task]
        if now - self._last_line > PLAIN_LINE_SECONDS and done > first:
            left = timedelta(seconds=round((now - started) / (done - first) * (total - done)))
            say(f"{task}: {done}/{total}, {left} left" + (f", {detail}" if detail else ""))
            self._last_line = now


class _Bars(_Lines):
    """Progress bars, for when stderr is a terminal."""

    def __init__(self, display: Any) -> None:
        self._display = display
        self._tasks: dict[str, int] = {}

    def update(self, task: str, done: int, total: int, detail: str = "") -> None:
        if task not in self._tasks:
            self._display.start()
            self._tasks[task] = self._display.add_task(task, total=total, completed=done, detail="")
        self._display.update(self._tasks[task], completed=done, total=total, detail=detail)
        if done >= total:
            self._display.remove_task(self._tasks.pop(task))


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich import progress as bars  # It is slow to import.
    from rich.console import Console

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    try:
        yield _Bars(display)
    finally:
        if display.live.is_started:
            display.stop()
