"""Arguments of the form `NAME=PATH`, which label a row of a table or a column of a figure."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from candle_cli.checkpoints.assets import find_checkpoint, is_model_name
from candle_cli.errors import CandleError
from candle_cli.imaging.files import is_zip
from candle_cli.storage.records import is_run_folder


@dataclass(frozen=True)
class NamedPath:
    name: str
    """The label or, without one, the location."""
    location: str
    """A path, a bundled model, or a file on the hub."""
    is_labelled: bool = False
    short_name: str = ""

    @property
    def label(self) -> str:
        """What tables, figures and pages call it."""
        return self.short_name or self.name

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def is_checkpoint(self) -> bool:
        """Whether it names weights, and not results."""
        if self.path.is_dir() and not is_model_name(self.location):
            return is_run_folder(self.path) or any(self.path.glob("*.safetensors"))
        return not is_zip(self.path)

    def with_best_of_run(self) -> "NamedPath":
        """The folder of a training run stands for its `best.safetensors`."""
        is_run = self.is_checkpoint and self.path.is_dir() and not is_model_name(self.location)
        return replace(self, location=str(find_checkpoint(self.location))) if is_run else self


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """Names for a paper, which must not give away its author's home folder.

    A path that leaves the working folder is cut to the shortest ending that the others lack.
    """
    split = [PurePath(path).parts for path in paths]
    names = []
    for path, own in zip(paths, split, strict=True):
        if PurePath(path).is_absolute() or ".." in own:
            endings = (own[-count:] for count in range(1, len(own)))
            others = [parts for parts in split if parts != own]
            unique = (end for end in endings if all(each[-len(end) :] != end for each in others))
            path = Path(*next(unique, own))
        names.append(str(path))
    return names


def with_short_names(given: Sequence[NamedPath]) -> list[NamedPath]:
    names = iter(short_names([each.name for each in given if not each.is_labelled]))
    return [each if each.is_labelled else replace(each, short_name=next(names)) for each in given]


def parse_named_paths(arguments: Sequence[str]) -> list[NamedPath]:
    """A shell does not expand the `*` in `NAME=runs/a-*`, so it is expanded here."""
    found = []
    for text in arguments:
        name, _, pattern = text.partition("=")
        is_pattern = name and "*" in pattern and not os.path.exists(text)
        paths = sorted(glob.glob(os.path.expanduser(pattern))) if is_pattern else []
        found += [NamedPath(name, path, is_labelled=True) for path in paths] or [
            parse_named_path(text)
        ]
    return found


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
        if os.path.exists(location) or is_model_name(location):
            return NamedPath(name, location, is_labelled=True)
    raise CandleError(f"{text} does not exist, and neither does the path after its '='")
