"""How long work reports to its caller. The library itself prints nothing."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Ignores every report. Subclass it to show them."""

    def update(self, task: str, done: int, total: int, detail: str = "") -> None:
        """`done` of the task's `total` steps are finished."""

    def notice(self, message: str) -> None:
        """Something that the user should know, and that stops nothing."""

    def line(self, message: str) -> None:
        """A line for the log of a long run, such as its header or a validation."""

    def track(self, task: str, items: Iterable[T], total: int) -> Iterator[T]:
        self.update(task, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            self.update(task, done, total)


SILENT = Progress()
