"""The check before a command writes a single file that the user named, such as a CSV or a zip.

A command replaces its own earlier output, and nothing else. Such a file has no record beside it, so
the command recognises it by its content:

    check_output_file(path, "score", starts_with(rb"name,.*,protocol"))
    ...
    write_csv(path, header, rows)

The functions of `storage.files` replace the old file only once the new one is complete.
"""

import re
from collections.abc import Callable
from pathlib import Path

from candle_cli.errors import CandleError
from candle_cli.storage.files import make_output_folder, remove_partial_files

_START_BYTES = 2**16


def check_output_file(
    path: Path, command: str, is_own: Callable[[Path], bool], *, overwrite: bool | None = None
) -> None:
    """Refuse a path that holds anything but an empty file or one that `is_own` recognises.

    Call this before slow work. It also creates the file's folder, and checks that it is writable.
    `overwrite` is the command's --overwrite flag, or None if it has no such flag.
    """
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise CandleError(f"{path} is {kind}; name a file to write")
    if path.exists() and not overwrite and path.stat().st_size and not is_own(path):
        remedy = "remove it first" if overwrite is None else "add --overwrite"
        raise CandleError(
            f"{path} exists and is not an earlier output of candle {command}; choose another "
            f"name, or {remedy}"
        )
    make_output_folder(path.parent)
    remove_partial_files([path])


def starts_with(pattern: bytes) -> Callable[[Path], bool]:
    """A test of whether the start of a file matches a regular expression."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_START_BYTES)) is not None

    return matches
