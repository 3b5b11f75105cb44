"""Finding the data files that the user's code reads. Its results depend on them too."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from candle_cli.runtime.code_roots import PRIVATE_PREFIX, is_installed, is_users_file
from candle_cli.storage.hashing import content_hash

_SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")


class FilesRead:
    def __init__(self) -> None:
        self.opened: set[str] = set()

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that the code has opened so far, by its absolute path.

        Python does not see what compiled libraries open, such as safetensors and OpenCV. So a file
        also counts if a string in the code names it.
        """
        modules = (each for name, each in sys.modules.copy().items() if PRIVATE_PREFIX.match(name))
        sources = filter(None, (getattr(module, "__file__", None) for module in modules))
        named = (name for source in sources for name in _files_named_in(source))
        paths = {Path(name).resolve() for name in (*self.opened, *named) if os.path.isfile(name)}
        return {str(path): content_hash(path) for path in sorted(paths) if _is_data(path)}


_watching: list[FilesRead] = []


@contextmanager
def files_read() -> Iterator[FilesRead]:
    """Watch the user's code, on every thread, while the block imports, builds and runs it."""
    _add_hook()
    _watching.append(read := FilesRead())
    try:
        yield read
    finally:
        _watching.remove(read)


@cache  # Python cannot remove a hook, so there is only ever one.
def _add_hook() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watching and not isinstance(arguments[0], int):
            path, _, flags = arguments
            if not flags & os.O_WRONLY and _is_for_user(sys._getframe().f_back):
                for read in _watching:
                    read.opened.add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(on_event)


def _is_for_user(frame: FrameType | None) -> bool:
    """Whether the user's code led to this call. What a library reads on import does not count."""
    while frame:
        if is_users_file(Path(frame.f_code.co_filename)):
            return True
        if frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return False


def _is_data(path: Path) -> bool:
    is_system = is_installed(path) or any(map(path.is_relative_to, _SYSTEM_FOLDERS))
    return not (is_system or path.suffix == ".pyc" or is_users_file(path))


@cache
def _files_named_in(source: str) -> list[str]:
    """The files that the strings of a Python file name, absolutely or from its own folder."""
    try:
        nodes = ast.walk(ast.parse(Path(source).read_bytes()))
    except (OSError, SyntaxError, ValueError):  # It is compiled, or has been removed.
        return []
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    paths = (os.path.join(os.path.dirname(source), v) for v in values if isinstance(v, str))
    return list(filter(os.path.isfile, paths))
