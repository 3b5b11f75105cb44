"""The files that make up a user's code: what they named, and what it imports of their own."""

import ast
import importlib.util
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from candle_cli.errors import CandleError
from candle_cli.runtime.user_code import import_source, is_file_source
from candle_cli.storage.files import file_hash, find_files


@dataclass
class CodeFiles:
    files: dict[str, Path] = field(default_factory=dict)
    """By their path in one folder from which they could all be imported."""
    libraries: set[str] = field(default_factory=set)
    """The installed packages that they import, by import name."""

    @classmethod
    def of(cls, sources: Iterable[str]) -> "CodeFiles":
        """Follows import statements, so a module that is imported by a computed name is missed."""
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
        installed = [*site.getsitepackages(), site.getusersitepackages()]
        for place in (Path(place).resolve() for place in places or () if place):
            if any(place.is_relative_to(Path(folder).resolve()) for folder in installed):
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
