"""The checkpoints that a user's network takes in with `candle_cli.module`, as a cascade does.

The network's own checkpoint holds their weights and lists their architectures. So it opens without
their files, and after those have changed.
"""

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from candle_cli.runtime.settings import Settings


class Member(Settings):
    sha256: str
    """The hash of the checkpoint that it started from."""
    model: dict[str, Any]
    """That checkpoint's `model` table."""


@dataclass
class Members:
    """The calls of `candle_cli.module` while one model is built, in their order."""

    stored: Sequence[Member | None]
    """What each call gave in training. None if it must open its file again."""
    _opened: list[tuple[Member | None, list[weakref.ref[Tensor]]]] = field(default_factory=list)

    def next_stored(self) -> Member | None:
        return next(iter(self.stored[len(self._opened) :]), None)

    def add(self, member: Member | None, module: nn.Module) -> None:
        self._opened.append((member, [weakref.ref(weight) for weight in module.parameters()]))

    def saved_with(self, model: nn.Module) -> tuple[Member | None, ...]:
        """A member counts only if `model` saves all of its weights that are still in use.

        That is not so for one that the network keeps in a plain list.
        """
        if self._opened:
            gc.collect()
        saved, found = set(model.parameters()), []
        for member, references in self._opened:
            in_use = {weight for each in references if (weight := each()) is not None}
            found.append(member if in_use and in_use <= saved else None)
        return tuple(found)


_current: ContextVar[Members | None] = ContextVar("members", default=None)


def current_members() -> Members:
    """Those of the model that is being built. Outside of a build, nobody keeps them."""
    return _current.get() or Members(())


@contextmanager
def collecting(stored: Sequence[Member | None]) -> Iterator[Members]:
    members = Members(stored)
    token = _current.set(members)
    try:
        yield members
    finally:
        _current.reset(token)
