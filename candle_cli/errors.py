"""The one exception that users are meant to see."""

from collections.abc import Iterable


class CandleError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def name_some(names: Iterable[object], limit: int = 5) -> str:
    """List the first few names, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:160] if lines else type(error).__name__
