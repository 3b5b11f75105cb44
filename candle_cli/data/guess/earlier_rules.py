"""Keeping a split that was made before the rules for guessing were improved.

Earlier releases trusted every name's prefix as a scene, and paired a few layouts wrongly. An
unfinished run or a prepared folder of theirs must not get another split, or its validation pairs
would have been trained on. So each improved rule has an `if uses_earlier_rules()` beside it.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

from candle_cli.errors import CandleError

T = TypeVar("T")

_EARLIER = ContextVar("earlier_rules", default=False)


def uses_earlier_rules() -> bool:
    return _EARLIER.get()


def by_earlier_rules(load: Callable[[], T], is_as_before: Callable[[T], bool]) -> T | None:
    """Load a data set by the earlier rules. None if they do not give what it was before either."""
    token = _EARLIER.set(True)
    try:
        with suppress(CandleError):
            if is_as_before(loaded := load()):
                return loaded
        return None
    finally:
        _EARLIER.reset(token)
