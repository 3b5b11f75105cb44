"""The user's own code: finding it among what the user named, loading it, and reporting its errors.

A *reference* is `FILE.py:NAME` or `package.module:NAME`. Its *source* is the file or module.
`code` is always the values of `--code`: files, folders and modules. No other code is ever run.
"""

import importlib
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import Any

from candle_cli.errors import CandleError, first_line, is_out_of_memory
from candle_cli.runtime.code_roots import (
    PRIVATE_PREFIX,
    CodeRoot,
    ImportedFiles,
    find_root,
    is_installed,
    is_users_file,
    module_file,
    places_of,
    source_hash,
)
from candle_cli.storage.hashing import file_hash, json_hash

_MAX_DEPTH = 4
"""How many folders deep a network's file may lie in its repository."""


class MissingCodeError(CandleError):
    """A stored reference matches nothing that the user has named with --code."""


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


def without_folders(reference: str) -> str:
    """Cut a path that leaves the working directory down to the file's name, to store it."""
    source, name = split_reference(reference)
    path = PureWindowsPath(source)
    is_outside = is_file_source(source) and (path.anchor or ".." in path.parts)
    return f"{path.name}:{name}" if is_outside else reference


def with_references(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A copy of a recipe's document, with `change` applied to each reference in it."""
    if isinstance(value, list | tuple):
        return [with_references(item, change, key) for item in value]
    if isinstance(value, dict) and key != "args":
        names = (change(name) if key == "loss" and is_reference(name) else name for name in value)
        items = (with_references(item, change, name) for name, item in value.items())
        return dict(zip(names, items, strict=True))
    is_code = key in ("kind", "metrics", "best_metric") and is_reference(str(value))
    return change(value) if is_code else value


def references_in(document: Mapping[str, Any]) -> list[str]:
    found: list[str] = []

    def collect(reference: str) -> str:
        found.append(reference)
        return reference

    with_references(document, collect)
    return found


@contextmanager
def quietly() -> Iterator[None]:
    """Other people's code prints, and warns of old calls that the user cannot change."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        yield


@dataclass(frozen=True)
class UserCode:
    """A file or module of the user's that has been found, and may be imported."""

    given: str
    """The file, folder or module in `code` that led to it."""
    source: str
    """The file or module itself."""
    file: Path | None = None
    root: CodeRoot | None = None
    """Both are None for a module that is installed."""
    clone: str | None = None
    """Another folder in `code` that the file imports from, as a subclass of their network does."""

    @property
    def folders(self) -> list[Path]:
        """Where the code's authors may have run it from, most likely first."""
        if not (self.root and self.file):
            return []
        given = [Path(self.given)] if Path(self.given).is_dir() else []
        folders = [*self.root.homes, *given]
        for file in self.files().paths.values():
            above = file.parents[:_MAX_DEPTH]
            top = next(
                (n for n, folder in enumerate(above) if (folder / ".git").exists()), _MAX_DEPTH
            )
            folders += above[: top + 1]
        return folders

    @property
    def main_file(self) -> str:
        """The file's path from the root."""
        return self.file.relative_to(self.root.folder).as_posix() if self.root and self.file else ""

    def load(self) -> ModuleType:
        with user_code_errors(f"cannot import {self.source}"), quietly():
            # A script that has imported the module itself must get that one, and not a second.
            imported = getattr(sys.modules.get(self.source), "__file__", None)
            if not (self.root and self.file) or (imported and self.file.samefile(imported)):
                return importlib.import_module(self.source)
            return self.root.import_file(self.file)

    def get(self, name: str) -> Any:
        found = getattr(self.load(), name, None)
        if not callable(found):
            raise CandleError(f"{self.source} defines no class or function called {name}")
        return found

    def import_beside(self, reference: str) -> Any:
        """Import from another file under the same root, as if this file had imported it."""
        source, name = split_reference(reference)
        if not (self.root and self.file):
            raise CandleError(f"{self.source} is installed, and has no {source} beside it")
        module = source.removesuffix(".py").replace("/", ".")
        with user_code_errors(f"cannot import {reference}"):
            return getattr(self.root.import_module(self.file, module), name)

    def files(self, also: Iterable[str] = ()) -> ImportedFiles:
        """The file and all that it imports. `also` names files that it was once seen to import."""
        if not (self.root and self.file):
            return ImportedFiles(libraries={self.source.partition(".")[0]})
        names = (name for name in also if is_file_source(name) and ".." not in name)
        places = ((home, home / name) for name in names for home in self.root.homes)
        inside = (path for home, path in places if home in path.parents and path.is_file())
        return self.root.files_of(self.file, also=inside)


def find_code(
    reference: str, code: Sequence[str], main_file: str = "", hashes: Mapping[str, str] = {}
) -> UserCode:
    """The file or module in `code` that a reference means. Files are read, and not run.

    `main_file` and `hashes` are what a checkpoint recorded of its code. The candidate with the
    most unchanged files wins. After that, the one whose path is most like the reference's wins.
    """
    source, attribute = split_reference(reference)
    place = source.replace(".", "/")
    paths = [source] if is_file_source(source) else [f"{place}.py", f"{place}/__init__.py"]
    paths.append(main_file)

    def rank(found: UserCode) -> tuple[int, int]:
        present = found.files(hashes).hashes.values() if hashes else ()
        unchanged = sum(digest in present for digest in hashes.values())
        if source == found.source or found.file == Path(source).resolve():
            return unchanged, sys.maxsize
        return unchanged, max(_shared_end(found.file, each) for each in paths)

    def is_alike(file: Path) -> bool:
        is_named = any(_shared_end(file, each) for each in paths)
        return is_named or (
            main_file in hashes and source_hash(file.read_bytes()) == hashes[main_file]
        )

    def mentions_name(file: Path) -> bool:
        return re.search(rb"\b%b\b" % attribute.encode(), file.read_bytes()) is not None

    candidates, missing = [], []
    # Folders come first. So if the user names a file and also a folder above it, that is its root.
    for given in sorted(dict.fromkeys(code), key=lambda each: not Path(each).is_dir()):
        if Path(given).is_dir() and given != source:
            folder = Path(given).resolve()
            files = (file for file in sorted(folder.rglob("*.py")) if file.is_file())
            for file in (f for f in files if not is_installed(f) or is_installed(folder)):
                if is_alike(file) and mentions_name(file):
                    root = _recorded_root(file, main_file) or find_root(file, folder)
                    path = str(Path(given, file.relative_to(folder)))
                    candidates.append(UserCode(given, path, file, CodeRoot.at(root)))
        elif is_file_source(given) and not Path(given).is_file():
            missing.append(given)
        else:
            found = open_source(given, main_file)
            if given == source or (
                is_alike(found.file) or mentions_name(found.file)
                if found.file
                else hasattr(found.load(), attribute)
            ):
                candidates.append(found)

    candidates = [_with_its_clone(each, code, hashes) for each in candidates]
    ranks = [rank(each) for each in candidates]
    if missing and not any(map(any, ranks)):
        raise CandleError(f"no Python file at {missing[0]}")
    if not candidates:
        name = PureWindowsPath(source).name
        raise MissingCodeError(
            f"this needs {attribute} from {name}, and stored files never run code on their own; "
            f"add --code {name}, or --code with the folder that holds it (in Python, code=)"
        )
    best, *equals = (each for each, r in zip(candidates, ranks, strict=True) if r == max(ranks))
    for other in (each for each in equals if each.file != best.file):
        if set(other.files().hashes.values()) != set(best.files().hashes.values()):
            raise CandleError(
                f"{attribute} could be from {best.source} or from {other.source}; name only the "
                "right one with --code"
            )
    return best


def _with_its_clone(found: UserCode, code: Sequence[str], hashes: Mapping[str, str]) -> UserCode:
    """Let a file import from the folder in `code` that has its missing files, if one does."""
    folders = {given: Path(given).resolve() for given in code if Path(given).is_dir()}
    if not (folders and found.root and found.file and (missing := found.files().missing)):
        return found

    def completeness(each: UserCode) -> tuple[int, int]:
        files = each.files()
        unchanged = sum(digest in files.hashes.values() for digest in hashes.values())
        return len(missing - files.missing), unchanged

    with_clones = (
        replace(found, root=CodeRoot.at(found.root.folder, folder), clone=given)
        for given, folder in folders.items()
        if folder not in found.file.parents
    )
    best = max([found, *with_clones], key=completeness)
    # An optional import that was missing when the code was recorded stays missing.
    return best if not hashes or hashes.keys() - found.files(hashes).hashes.keys() else found


def _shared_end(file: Path | None, path: str) -> int:
    """How many parts two paths have in common, counted from the file's name upwards."""
    pairs = zip(file.parts[::-1] if file else (), PureWindowsPath(path).parts[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _recorded_root(file: Path, main_file: str) -> Path | None:
    """The root that a checkpoint recorded, if the file still lies in the same folders below it."""
    folders = PurePosixPath(main_file).parts[:-1]
    is_same = main_file and _shared_end(file.parent, "/".join(folders)) == len(folders)
    return file.parents[len(folders)] if is_same and len(file.parents) > len(folders) else None


def open_source(source: str, main_file: str = "") -> UserCode:
    """Find a file, or a module in the working directory or on Python's path. Nothing is run."""
    if is_file_source(source):
        if not Path(source).is_file():
            raise CandleError(f"no Python file at {source}")
        file = Path(source).resolve()
        root = _recorded_root(file, main_file) or find_root(file)
        return UserCode(source, source, file, CodeRoot.at(root))
    is_module = all(part.isidentifier() for part in source.split("."))
    places = places_of(source.partition(".")[0]) if is_module else []
    folders = [place.parent for place in places if not is_installed(place)]
    for folder in (Path.cwd().resolve(), *folders):
        if module := module_file(folder, source):
            return UserCode(source, source, module, CodeRoot.at(folder))
    if not (places or source in sys.modules):
        raise CandleError(f"there is no Python file, folder or module called {source}")
    return UserCode(source, source)


def locate(reference: str, code: Sequence[str]) -> str:
    """Point a stored reference at the matching file or module in `code`."""
    return f"{find_code(reference, code).source}:{split_reference(reference)[1]}"


def import_object(reference: str) -> Any:
    """Import what the user has named. A stored reference must go through `locate` first."""
    if not is_reference(reference):
        raise CandleError(f"{reference} is not of the form FILE.py:NAME or package.module:NAME")
    source, attribute = split_reference(reference)
    return open_source(source).get(attribute)


def code_hashes(references: Iterable[str]) -> list[str]:
    """The hashes of all of the user's files that these references import."""
    sources = (open_source(split_reference(reference)[0]) for reference in references)
    return sorted({digest for source in sources for digest in source.files().hashes.values()})


@cache
def candle_source_hash() -> str:
    """The hash of candle's own source. In a clone, it can change while the version does not."""
    package = Path(__file__).parents[1]
    files = package.rglob("*.py")
    return json_hash({file.relative_to(package).as_posix(): file_hash(file) for file in files})


@contextmanager
def user_code_errors(what: str) -> Iterator[None]:
    """Report an exception in the user's code in one line, with its file and line number."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, CandleError) or is_out_of_memory(error):
            raise
        raise CandleError(f"{what}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """The error, the user's line that caused it, and the remedy for a missing library."""
    text = f"{type(error).__name__}: {PRIVATE_PREFIX.sub('', first_line(error))}"
    if line := find_user_line(error):
        text += f" ({line})"
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    if name and "." not in name:
        text += (
            f".\nIf {name} is a library, install it with pip install. If it is a part of the "
            "repository, name the folder that holds it with --code (--root in candle import)"
        )
    if isinstance(error, FileNotFoundError) and not Path(str(error.filename)).is_absolute():
        text += ".\nIf it is in a clone, name that with --code (--root in candle import)"
    return text


def find_user_line(error: BaseException) -> str | None:
    """The last line of the user's code in an error's traceback, as `FILE, line N`."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(Path(frame.filename)):
            return f"{frame.filename}, line {frame.lineno}"
    return None
