"""Arguments of the form `NAME=PATH`, which label a row of a table or a column of a figure."""

import os
from dataclasses import dataclass
from pathlib import Path

from candle_cli.checkpoints.assets import bundled_models
from candle_cli.errors import CandleError


@dataclass(frozen=True)
class NamedPath:
    name: str
    """The label or, without one, the location."""
    location: str
    """A path, or the name of a bundled model."""
    is_labelled: bool = False

    @property
    def path(self) -> Path:
        return Path(self.location)


def parse_named_path(argument: str | os.PathLike[str]) -> NamedPath:
    """Read `PATH` or `NAME=PATH`. A path that exists, or a `Path` object, is never split.

    Both parts may contain `=`, as in `lr=0.1=runs/lr=0.1`. The longest path that exists is taken.
    """
    text = os.fspath(argument)
    if not isinstance(argument, str) or "=" not in text[1:] or os.path.exists(text):
        return NamedPath(text, text)
    splits = [(text[:at], text[at + 1 :]) for at in range(1, len(text)) if text[at] == "="]
    for name, rest in splits:
        location = os.path.expanduser(rest)  # Most shells do not expand a `~` after `=`.
        if os.path.exists(location) or location in bundled_models():
            return NamedPath(name, location, is_labelled=True)
    raise CandleError(f"{text} does not exist, and neither does the path after its '='")
