"""Importing what a user names as `FILE.py:NAME` or `package.module:NAME`."""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from candle_cli.errors import CandleError, first_line


def is_reference(name: str) -> bool:
    """Whether a name stands for the user's code, and not for a built-in part."""
    source, attribute = split_reference(name)
    return bool(source) and attribute.isidentifier()


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it. A Windows drive's colon stays in the file."""
    source, _, attribute = reference.rpartition(":")
    return source, attribute


def is_file_source(source: str) -> bool:
    return source.lower().endswith(".py")


def locate(reference: str, code: Sequence[str]) -> str:
    """A stored reference, pointed at the user's copy among `code`. No other code is ever run."""
    source, attribute = split_reference(reference)
    name = PureWindowsPath(source).name  # Takes both kinds of separator.
    alike = [given for given in code if given == source]
    alike += [given for given in code if PureWindowsPath(given).name == name]
    # A file may have been renamed, and a module may be given as its file.
    if found := alike or [given for given in code if hasattr(import_source(given), attribute)]:
        return f"{found[0]}:{attribute}"
    raise CandleError(
        f"this needs {attribute} from {name}, and stored files never run code on their own; "
        f"add --code {name} (in Python, code=)"
    )


def import_object(reference: str) -> Any:
    source, attribute = split_reference(reference)
    if not is_reference(reference):
        raise CandleError(f"{reference} is not of the form FILE.py:NAME or package.module:NAME")
    found = getattr(import_source(source), attribute, None)
    if not callable(found):
        raise CandleError(f"{source} defines no class or function called {attribute}")
    return found


def import_source(source: str) -> ModuleType:
    """Run a file or a module, once. A file may import the files beside it."""
    if is_file_source(source) and not Path(source).is_file():
        raise CandleError(f"no Python file at {source}")
    with blaming(f"cannot import {source}"):
        if is_file_source(source):
            return _import_file(Path(source).resolve())
        return importlib.import_module(source)


def _import_file(path: Path) -> ModuleType:
    # Named by path and content, so that it hides no real module and an edit is never missed.
    text = path.read_bytes()
    name = f"_candle_code_{hashlib.sha256(bytes(path) + text).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[name] = module
        try:
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report an exception in the user's code in one line, with its file and line number."""
    try:
        yield
    except (CandleError, MemoryError):
        raise
    except Exception as error:
        frames = [
            f" ({frame.f_code.co_filename}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").startswith("_candle_code_")
        ]
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise CandleError(f"{what}: {problem}{''.join(frames[-1:])}") from error
