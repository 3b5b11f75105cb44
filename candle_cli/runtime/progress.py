"""Progress reports from long jobs to their caller. The library itself prints nothing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar
from unicodedata import combining, east_asian_width

T = TypeVar("T")


class Progress:
    """This base class ignores every report. Subclass it to show them."""

    def update(self, task: str, done: int, total: int, detail: str = "") -> None:
        """`done` of the task's `total` steps are finished."""

    def notice(self, message: str) -> None:
        """A warning or remark for the user. The job continues."""

    def line(self, message: str) -> None:
        """A line for the log of a long run, such as its header or a validation."""

    def track(self, task: str, items: Iterable[T], total: int) -> Iterator[T]:
        self.update(task, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            self.update(task, done, total)


SILENT = Progress()


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines of a plain table. The first column is aligned left, and the others right."""
    lines = [header, *rows]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    formatted = []
    for name, *cells in lines:
        name_gap, *gaps = (
            " " * (width - _width(cell)) for cell, width in zip((name, *cells), widths, strict=True)
        )
        padded = (gap + cell for gap, cell in zip(gaps, cells, strict=True))
        formatted.append("  ".join([name + name_gap, *padded]).rstrip())
    return formatted


def _width(text: str) -> int:
    """Terminal columns: a Chinese character takes two, and a combining accent none."""
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if not combining(c))
