"""The user's own code: importing it, reporting its errors, and listing its files.

A *reference* is `FILE.py:NAME` or `package.module:NAME`. Its *source* is the file or module.
"""

import ast
import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from candle_cli.errors import CandleError, first_line, is_out_of_memory
from candle_cli.storage.files import find_files
from candle_cli.storage.hashing import file_hash, text_hash

_user_folders: set[Path] = set()
"""The folders from which the user's code has been imported."""


def is_reference(name: str) -> bool:
    """Whether a name refers to the user's code, and not to something built in."""
    source, attribute = split_reference(name)
    return bool(source) and attribute.isidentifier()


def split_reference(reference: str) -> tuple[str, str]:
    """Split into source and name at the last colon, since a Windows path has a colon too."""
    source, _, attribute = reference.rpartition(":")
    return source, attribute


def is_file_source(source: str) -> bool:
    return source.lower().endswith(".py")


def locate(reference: str, code: Sequence[str]) -> str:
    """Point a stored reference at the matching source in `code`. No other code is ever run."""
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
    """Import a file or a module. A file may import the other files in its folder."""
    if is_file_source(source) and not Path(source).is_file():
        raise CandleError(f"no Python file at {source}")
    with user_code_errors(f"cannot import {source}"):
        if is_file_source(source):
            return _import_file(Path(source).resolve())
        if spec := importlib.util.find_spec(source.partition(".")[0]):
            places = spec.submodule_search_locations or filter(None, [spec.origin])
            _user_folders.update(Path(place).resolve().parent for place in places)
        return importlib.import_module(source)


def _import_file(path: Path) -> ModuleType:
    _user_folders.add(path.parent)
    # The name is a hash of path and content: it shadows no real module, and changes with an edit.
    text = path.read_bytes()
    name = f"_candle_code_{text_hash(bytes(path) + text)[:16]}"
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
def user_code_errors(what: str) -> Iterator[None]:
    """Report an exception in the user's code in one line, with its file and line number."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CandleError) or is_out_of_memory(error):
            raise
        where = f" ({line})" if (line := find_user_line(error)) else ""
        raise CandleError(f"{what}: {type(error).__name__}: {first_line(error)}{where}") from error


def find_user_line(error: BaseException) -> str | None:
    """The last line of the user's code in an error's traceback, as `FILE, line N`."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename).resolve()
        # A project folder may also hold a virtual environment, or a clone of candle.
        is_library = _is_installed(path) or path.is_relative_to(Path(__file__).resolve().parents[1])
        if path.is_file() and _user_folders.intersection(path.parents) and not is_library:
            return f"{frame.filename}, line {frame.lineno}"
    return None


def _is_installed(path: Path) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(path.is_relative_to(Path(folder).resolve()) for folder in folders)


@dataclass
class CodeFiles:
    """The sources that the user named, and all of the user's files that those import."""

    files: dict[str, Path] = field(default_factory=dict)
    """Each key is the file's relative path in a folder from which all could be imported."""
    libraries: set[str] = field(default_factory=set)
    """The installed packages that they import, by import name."""

    @classmethod
    def of(cls, sources: Iterable[str]) -> "CodeFiles":
        """Follow `import` statements. A module that is imported by a computed name is missed."""
        found = cls()
        for source in sources:
            import_source(source)  # This also makes the files beside it importable.
            if is_file_source(source):
                found._add_file(Path(source).name, Path(source).resolve())
            else:
                found._add_package(source.partition(".")[0])
        return found

    def hashes(self) -> dict[str, str]:
        return {name: file_hash(path) for name, path in sorted(self.files.items())}

    def _add_file(self, name: str, path: Path) -> None:
        if name not in self.files:
            self.files[name] = path
            for package in _imported_by(path):
                self._add_package(package)
        elif self.files[name] != path:
            raise CandleError(f"{self.files[name]} and {path} have the same name; rename one")

    def _add_package(self, name: str) -> None:
        if name in (*sys.stdlib_module_names, "candle_cli", "__main__"):
            return
        spec = importlib.util.find_spec(name)
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        for place in (Path(place).resolve() for place in places or () if place):
            if _is_installed(place):
                self.libraries.add(name)
            else:
                for path in find_files(place, {".py"}) if place.is_dir() else [place]:
                    self._add_file(path.relative_to(place.parent).as_posix(), path)


def _imported_by(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # A compiled module, or a draft that nothing imports.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
