"""Finding files, and writing them atomically, so that a half-written file is never seen."""

import csv
import json
import os
import secrets
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from candle_cli.errors import CandleError
from candle_cli.storage.hashing import text_hash

if TYPE_CHECKING:
    from numpy.typing import NDArray

_RETRY_SECONDS = (0.1, 0.4, 1.5) if sys.platform == "win32" else ()
"""Windows cannot replace a file while another program, such as `candle infer`, is reading it."""


class WriteError(CandleError):
    """A file cannot be written, for example because the disk is full or read-only."""


def is_hidden(name: str) -> bool:
    """Whether a file is skipped: dot files, including our partial files, and macOS's zip folder."""
    return name.startswith(".") or name == "__MACOSX"


def find_files(folder: Path, suffixes: Collection[str], *, each_once: bool = False) -> list[Path]:
    """Every visible file below `folder` with one of `suffixes`, in any letter case, sorted.

    Links are followed, except in a loop. With `each_once`, a second link to a folder is skipped.
    """
    if not folder.is_dir():
        raise CandleError(f"{folder} is not a folder")
    found: list[Path] = []
    above: dict[str, set[str]] = {os.fspath(folder): set()}
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        visited = above.pop(parent)
        visited.add(os.path.realpath(parent))
        paths = {name: os.path.join(parent, name) for name in folders if not is_hidden(name)}
        folders[:] = sorted(name for name in paths if os.path.realpath(paths[name]) not in visited)
        above |= {paths[name]: visited if each_once else set(visited) for name in folders}
        base = Path(parent)
        found += (
            base / name
            for name in sorted(names)
            if not is_hidden(name) and os.path.splitext(name)[1].lower() in suffixes
        )
    return found


def _raise(error: OSError) -> None:
    raise error


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, but it does not raise on a symlink loop."""
    return Path(os.path.realpath(path))


def check_apart(folder: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if source.is_dir() and real_path(folder).is_relative_to(real_path(source)):
            raise CandleError(
                f"the output folder {folder} lies in the input folder {source}, where results "
                "would be taken for inputs; choose a folder outside it"
            )


def make_output_folder(folder: Path, *, apart_from: Iterable[Path] = ()) -> None:
    """Create `folder`, and check that it is writable and not inside a folder of `apart_from`."""
    check_apart(folder, apart_from)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise WriteError(
            f"cannot write to {folder}: {error.strerror}; choose another folder"
        ) from error


def hidden_name(name: str) -> str:
    """A short hidden name that stands for a file until it is complete."""
    return f".{text_hash(os.fsencode(name))[:16]}"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    The temporary name is random, so several processes may write the same file of a shared cache.
    """
    partial = path.with_name(f"{hidden_name(path.name)}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        replace_file(partial, path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_file(new: Path, path: Path) -> None:
    """Rename `new` to `path`, such that a power cut leaves either the old file or the new one."""
    if path.exists():
        with new.open("rb+") as file:
            os.fsync(file.fileno())
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            new.replace(path)
            return
        time.sleep(seconds)
    new.replace(path)


def remove_partial_files(paths: Iterable[Path]) -> None:
    """Delete the temporary files that a killed process left while it was writing `paths`."""
    names = defaultdict(set)
    for path in paths:
        names[path.parent].add(path.name)
    for folder in names:
        if leftovers := list(folder.glob(".*.partial")):
            prefixes = tuple(map(hidden_name, names[folder]))
            for leftover in leftovers:
                if leftover.name.startswith(prefixes):
                    leftover.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_array(path: Path, array: "NDArray[Any]") -> None:
    import numpy as np  # The command line imports this module before it shows its help.

    with atomic_write(path) as partial, partial.open("wb") as file:
        np.save(file, array)


def to_json(document: Any) -> str:
    """Strict JSON: infinities and NaN become null."""
    finite = json.loads(json.dumps(document), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic_write(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        csv.writer(file).writerows([_as_text(cell) for cell in row] for row in (header, *rows))


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running a file name as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "candle"
    return Path(os.environ.get("CANDLE_CACHE") or default)
