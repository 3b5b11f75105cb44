"""Noting which files the user's code reads, such as a lookup table or a teacher's checkpoint.

Python reports each `open` to an audit hook. It does not see what compiled code opens by itself, as
`cv2.imread` does. So a file also counts if a string in the code names it.
"""

import ast
import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

OPENED_AS_WEIGHTS: set[Path] = set()
"""The absolute path of each file that candle has opened as a model."""
_opened_by: dict[str, set[str]] = {}
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")


def watch(source: Path) -> None:
    """From now on, note the files that are opened for reading while this source file runs."""
    _add_hook()
    _opened_by[str(source)] = set()


def opened_by(sources: Iterable[Path]) -> list[Path]:
    """The files, other than Python code, that these source files have read."""
    names = {
        name
        for source in sources
        for name in (*_opened_by.get(str(source), ()), *_named_in(source))
    }
    paths = (Path(name) for name in sorted(names) if not name.startswith(_SYSTEM_FOLDERS))
    return [path for path in paths if path.suffix not in (".py", ".pyc") and os.path.isfile(path)]


def _named_in(source: Path) -> list[str]:
    """Each string of a source file, as a path from that file's folder."""
    try:
        strings = _strings_in(source.read_bytes())
    except (OSError, SyntaxError, ValueError):  # It is compiled, or has been removed.
        return []
    return [os.path.abspath(source.parent / each) for each in strings]


@cache
def _strings_in(text: bytes) -> set[str]:
    values = (node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant))
    return {value for value in values if isinstance(value, str)}


@cache
def _add_hook() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or arguments[2] & os.O_WRONLY:
        return
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        # The user's script may be the same file, and all that candle reads is read below it.
        if frame.f_code.co_filename in _opened_by and frame.f_globals["__name__"] != "__main__":
            _opened_by[frame.f_code.co_filename].add(os.path.abspath(os.fsdecode(arguments[0])))
            return
