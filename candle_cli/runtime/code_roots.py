"""Importing the user's files, with each repository in a namespace of its own.

A *root* is the folder from which a repository's imports start. Many repositories have a `model.py`
or their own `basicsr`, and Python would give them all the first one that it imported. So a root's
modules live in a private package, and each gets an `__import__` that looks in its own root first.
This also covers an import that runs later, inside a function.
"""

import ast
import builtins
import importlib
import importlib.util
import itertools
import re
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from candle_cli.runtime.opened_files import OPENED_AS_WEIGHTS, opened_by, watch
from candle_cli.storage.files import find_files
from candle_cli.storage.hashing import text_hash

PRIVATE_PREFIX = re.compile(r"_candle_code_\d+\.")
"""What the private package adds to a module's name."""

_NEVER_THE_USERS = {*sys.stdlib_module_names, "candle_cli", "__main__"}
_package_numbers = itertools.count()
_roots: dict[tuple[Path, Path | None], "CodeRoot"] = {}
_root_of_package: dict[str, "CodeRoot"] = {}


def source_hash(text: bytes) -> str:
    """Line endings do not count, since Git changes them in a clone on Windows."""
    return text_hash(text.replace(b"\r\n", b"\n"))


@dataclass
class ImportedFiles:
    """A file of the user's, and all of the user's files that it imports."""

    paths: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    """The files as they were imported. The keys of both are paths relative to the root."""
    libraries: set[str] = field(default_factory=set)
    """The installed packages that they import, by import name."""
    missing: set[str] = field(default_factory=set)
    """The names that they import, and that are nowhere to be found."""

    @property
    def hashes(self) -> dict[str, str]:
        return {name: source_hash(text) for name, text in sorted(self.texts.items())}

    @property
    def data_files(self) -> list[Path]:
        """The other files that this code has read so far, apart from those of libraries."""
        return [path for path in opened_by(self.paths.values()) if not is_installed(path)]

    @property
    def checkpoints(self) -> list[Path]:
        """The files that this code has opened as weights through candle, wherever they lie."""
        return [path for path in opened_by(self.paths.values()) if path in OPENED_AS_WEIGHTS]


def folders_for(parts: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Where the files of each part go in one folder, given their texts or hashes by their names.

    That is the top, unless another file there has the name of one. Then it is `PART/`.
    """
    at_top: dict[str, Any] = {}
    folders = {}
    for part, files in parts.items():
        has_clash = any(at_top.get(name, content) != content for name, content in files.items())
        folders[part] = f"{part}/" if has_clash else ""
        at_top |= {} if has_clash else files
    return folders


def merged_files(parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The files of all the parts, by their names in one folder."""
    folders = folders_for(parts)
    return {folders[part] + name: each for part in parts for name, each in parts[part].items()}


class CodeRoot:
    """One root and its modules. Use `CodeRoot.at` to get one."""

    def __init__(self, folder: Path, clone: Path | None, added_folders: Sequence[Path]) -> None:
        self.folder = folder
        self.homes = [*filter(None, [clone]), folder]
        """Where imports start. A file that lies outside a clone gets the clone's modules first."""
        self._added_folders = list(added_folders)
        """The folders that the code has put on `sys.path`."""
        self._known_sys_path = set(sys.path)
        self._packages: dict[Path, str] = {}
        self._texts: dict[Path, bytes] = {}
        self._imported_by: dict[Path, set[Path]] = defaultdict(set)

    @classmethod
    def at(cls, folder: Path, clone: Path | None = None) -> "CodeRoot":
        """The root in `folder`. It starts afresh if a file that it has read was edited since."""
        root = _roots.get((folder, clone))
        if root is None or root._is_edited():
            importlib.invalidate_caches()
            root = _roots[folder, clone] = cls(folder, clone, root._added_folders if root else ())
        return root

    def _is_edited(self) -> bool:
        return any(not p.is_file() or p.read_bytes() != text for p, text in self._texts.items())

    def read(self, path: Path) -> bytes:
        """A file is read once, so that its hash and its copy are those of the code that runs."""
        if path not in self._texts:
            self._texts[path] = path.read_bytes()
        return self._texts[path]

    def import_file(self, path: Path) -> ModuleType:
        name = ".".join(path.relative_to(self.folder).with_suffix("").parts)
        name = name.removesuffix(".__init__")
        if module_file(self.folder, name) == path and not self._stands_alone(path):
            return self.import_module(path, name, folder=self.folder)
        # The file needs no package, or has a name that cannot be imported, such as `net.v2.py`.
        name = f"{self._package(path.parent)}.{path.name.replace('.', '_')}"
        if name not in sys.modules:
            loader = _Loader(name, str(path))
            spec = importlib.util.spec_from_file_location(name, path, loader=loader)
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]

    def _stands_alone(self, path: Path) -> bool:
        """Whether a file lies in a package, but imports nothing of the repository's."""
        imports = _imports_in(self.read(path))
        is_in_package = path.name != "__init__.py" and bool(_package_files(path, self.folder))
        return is_in_package and not any(
            level or self.folder_of(module.partition(".")[0], path) for module, level in imports
        )

    def files_of(self, main: Path, also: Iterable[Path] = ()) -> ImportedFiles:
        """`main` and `also`, and the files that they import. Nothing is run.

        That is every file that an import statement names, even in a function that has not been
        called, and every file that has been imported by a computed name so far.
        """
        found = ImportedFiles()
        pending = [(self.folder, path) for path in (*also, main)]
        while pending:
            folder, path = pending.pop()
            folder = next(filter(path.is_relative_to, self.homes), folder)
            if not path.is_relative_to(folder):
                folder = next(filter(path.is_relative_to, self._added_folders), path.parent)
            if (name := path.relative_to(folder).as_posix()) in found.paths:
                continue
            found.paths[name], found.texts[name] = path, self.read(path)
            is_alone = path == main and self._stands_alone(path)
            files = [*self._imported_by[path], *([] if is_alone else _package_files(path, folder))]
            pending += ((folder, file) for file in files)
            for module, level in _imports_in(self.read(path)):
                package = module.partition(".")[0]
                if level:
                    start = path.parents[min(level, len(path.parents)) - 1]
                    pending += [(folder, file) for file in [module_file(start, module)] if file]
                elif home := self.folder_of(package, path):
                    pending += [(home, file) for file in [module_file(home, module)] if file]
                elif is_library(package):
                    found.libraries.add(package)
                elif package not in _NEVER_THE_USERS:
                    pending += _files_on_python_path(package)
                    found.missing |= set() if places_of(package) else {package}
        return found

    def folder_of(self, package: str, importer: Path) -> Path | None:
        """The folder that `importer` gets a top-level name from. None leaves the name to Python."""
        if package in _NEVER_THE_USERS:
            return None
        for entry in [entry for entry in sys.path if entry not in self._known_sys_path]:
            self._known_sys_path.add(entry)
            if not is_installed(Path(entry).resolve()):
                self._added_folders.append(Path(entry).resolve())
        first = [*self.homes, *self._added_folders]
        beside = [
            folder for folder in importer.parents if any(map(folder.is_relative_to, self.homes))
        ]
        for folder in (*first, *beside):
            file, place = module_file(folder, package), folder / package
            is_own_package = importer.is_relative_to(place)
            exists = file != importer if file else place.is_dir() and any(place.rglob("*.py"))
            # An installed library wins over a plain folder of its name, such as logs in wandb/.
            beats_library = is_own_package or (file and folder in first)
            if is_own_package or (exists and (beats_library or not is_library(package))):
                return folder
        return None

    def _package(self, folder: Path) -> str:
        """The name of the private package whose modules are the files in `folder`."""
        if folder not in self._packages:
            name = self._packages[folder] = f"_candle_code_{next(_package_numbers)}"
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
            sys.modules[name], _root_of_package[name] = importlib.util.module_from_spec(spec), self
            if _Finder not in sys.meta_path:
                sys.meta_path.insert(0, _Finder)
        return self._packages[folder]

    # What the user's modules get in place of `__import__` and `importlib.import_module`.

    def builtins_for(self, importer: Path) -> dict[str, Any]:
        return vars(builtins) | {"__import__": partial(self._import, importer)}

    def _import(
        self,
        importer: Path,
        name: str,
        globals: Any = None,  # noqa: A002
        locals: Any = None,  # noqa: A002
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package = name.partition(".")[0]
        folder = None if level else self.folder_of(package, importer)
        prefix = f"{self._package(folder)}." if folder else ""
        module = builtins.__import__(prefix + name, globals, locals, fromlist or (), level)
        if module is importlib:
            module = ModuleType("importlib")
            vars(module).update(
                __getattr__=partial(getattr, importlib),
                import_module=partial(self.import_module, importer),
            )
        elif folder or level:
            self._record(importer, module if fromlist else sys.modules[prefix + name], fromlist)
        return sys.modules[prefix + package] if folder and not fromlist else module

    def import_module(
        self, importer: Path, name: str, package: str | None = None, *, folder: Path | None = None
    ) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        folder = folder or self.folder_of(name.partition(".")[0], importer)
        module = importlib.import_module(f"{self._package(folder)}.{name}" if folder else name)
        if PRIVATE_PREFIX.match(module.__name__):
            self._record(importer, module)
        return module

    def _record(self, importer: Path, module: ModuleType, names: Sequence[str] | None = ()) -> None:
        """Note an import. It fails if it needs an `__init__.py` that has failed."""
        error = vars(module).get("__candle_error__")
        if error and not (names and all(hasattr(module, name) for name in names)):
            raise error
        if file := vars(module).get("__file__"):
            self._imported_by[importer].add(Path(file))


class _Finder:
    """Finds the modules of the private packages as Python would, and gives them `_Loader`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if PRIVATE_PREFIX.match(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        root, path = _root_of_package[self.name.partition(".")[0]], Path(self.path)
        vars(module)["__builtins__"] = root.builtins_for(path)
        watch(path)
        try:
            exec(compile(root.read(path), path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            if path.name != "__init__.py":
                raise
            # It often imports a whole training framework, which the network does not need.
            vars(module)["__candle_error__"] = error


def find_root(file: Path, start: Path | None = None) -> Path:
    """The lowest folder, from `start` or the file's own upwards, from which its imports work."""
    folders = list(file.parents)
    top = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), len(folders))
    root = start or file.parent
    found = CodeRoot.at(root).files_of(file)
    for name, path in found.paths.items():
        for module, level in _imports_in(found.texts[name]) if path.is_relative_to(root) else ():
            package = module.partition(".")[0]
            if level:
                homes = list(path.parents[level : level + 1])
            elif package in _NEVER_THE_USERS or CodeRoot.at(root).folder_of(package, path):
                continue
            else:
                # A file's own package may have a library's name, as a copy of basicsr does.
                others = [] if is_library(package) else folders[: top + 1]
                own = [folder.parent for folder in folders if folder.name == package]
                homes = [folder for folder in (*own, *others) if module_file(folder, module)]
            if homes and homes[0] in root.parents:
                return find_root(file, homes[0])
    return root


def module_file(folder: Path, name: str) -> Path | None:
    """The file that `import name` would run, if it started in `folder`."""
    place = folder.joinpath(*name.split("."))
    suffixes = (".py", *EXTENSION_SUFFIXES) if name else ()
    files = (place / "__init__.py", *(Path(f"{place}{suffix}") for suffix in suffixes))
    return next(filter(Path.is_file, files), None)


def _package_files(path: Path, folder: Path) -> list[Path]:
    """Each `__init__.py` on the way from `folder` to a file."""
    packages = (parent for parent in path.parents if folder in parent.parents)
    return list(filter(Path.is_file, (package / "__init__.py" for package in packages)))


@cache
def _imports_in(text: bytes) -> list[tuple[str, int]]:
    """Each name that may be a module, with its number of leading dots."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # A compiled module, or a draft that is never imported.
        return []
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(alias.name, 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            inside = (f"{module}.{alias.name}".lstrip(".") for alias in node.names)
            found += [(name, node.level) for name in (module, *inside) if "*" not in name]
    return found


def places_of(package: str) -> list[Path]:
    """The file or the folders from which Python itself would import a top-level name."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # A module that was made by hand.
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    return [Path(place).resolve() for place in places]


def _files_on_python_path(package: str) -> Iterator[tuple[Path, Path]]:
    """All of a package on PYTHONPATH or in an editable install, since pip cannot fetch it."""
    for place in places_of(package):
        for path in find_files(place, {".py"}) if place.is_dir() else [place]:
            yield place.parent, path


def is_library(package: str) -> bool:
    return package not in _NEVER_THE_USERS and any(map(is_installed, places_of(package)))


def is_installed(path: Path) -> bool:
    """A cluster's modules put further `site-packages` folders on Python's path."""
    return "site-packages" in path.parts or any(map(path.is_relative_to, _library_folders()))


@cache
def _library_folders() -> list[Path]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return [Path(folder).resolve() for folder in folders]


def is_users_file(path: Path) -> bool:
    """Whether a file has been read as part of the user's code."""
    return any(path in root._texts for root in (*_roots.values(), *_root_of_package.values()))
