"""Finding files outside a release that the user's code needs. The organisers will not have them."""

import ast
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from candle_cli.runtime.code_roots import is_installed, is_users_file

LOG_VARIABLE = "CANDLE_READ_LOG"
"""The release's check sets this to a file. The release's launcher then calls `log_reads`."""

_SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")


def log_reads(log: str) -> None:
    """From now on, add a line to `log` for each file that the user's code opens for reading."""
    file = open(log, "a", buffering=1, encoding="utf-8")  # noqa: SIM115

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path, _, flags = arguments
            if not flags & os.O_WRONLY and _is_for_user(sys._getframe().f_back):
                file.write(json.dumps(os.path.abspath(os.fsdecode(path))) + "\n")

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


def find_outside_files(release: Path, log: Path) -> list[str]:
    """The files in `log`, and those that the release's code names by an absolute path.

    The log lacks what compiled libraries read, such as safetensors and OpenCV.
    """
    lines = log.read_text(encoding="utf-8").splitlines() if log.exists() else []
    read: list[str] = [json.loads(line) for line in lines]
    named = (text for path in release.glob("code/**/*.py") for text in _strings_in(path))
    names = (name for name in (*read, *named) if os.path.isabs(name))
    paths = {Path(name).resolve() for name in names if os.path.isfile(name)}
    elsewhere = (release.resolve(), log.parent.resolve(), *_SYSTEM_FOLDERS)
    return sorted(
        str(path)
        for path in paths
        if not (is_installed(path) or any(path.is_relative_to(each) for each in elsewhere))
        and path.suffix != ".pyc"
    )


def _strings_in(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
