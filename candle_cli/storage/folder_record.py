"""The record of an output folder, and the check that every reader of such a folder makes."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import ConfigDict, Field, field_validator, model_validator

from candle_cli.errors import CandleError, name_some
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.settings import Settings, Stored
from candle_cli.storage.files import real_path
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.migrations import migrate_folder_record

RUN_RECORD = "candle-run.json"
_HASHES_PER_TASK = 64


class FileRecord(Settings):
    sha256: str | None = None
    """None while the file is being written, and in records of version 1."""
    source: str | None = None
    """A fingerprint of what it was made from. Without one, the next run makes it again."""
    details: dict[str, Any] = Field(default_factory=dict)


class FolderRecord(Stored):
    """`candle-run.json`. A command may add keys of its own."""

    model_config = ConfigDict(extra="allow")

    format_version: int = 2
    command: str
    finished: bool = False
    inputs: tuple[str, ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    missing: tuple[str, ...] = ()
    """Files that the run has yet to make or, once it is finished, could not make."""
    files: dict[str, FileRecord] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, document: Any) -> Any:
        return migrate_folder_record(document)

    @field_validator("files")
    @classmethod
    def _check_names(cls, files: dict[str, FileRecord]) -> dict[str, FileRecord]:
        """A later run deletes these files, so none may lie outside the folder."""
        flavour = PureWindowsPath if os.name == "nt" else PurePosixPath
        for name in files:
            if not (path := flavour(name)).parts or path.anchor or ".." in path.parts:
                raise ValueError(f"{name} is not a path inside the folder")
        return files

    @staticmethod
    def beside(folder: Path) -> "FolderRecord | None":
        path = folder / RUN_RECORD
        return FolderRecord.read(path) if path.is_file() else None

    def document(self) -> dict[str, Any]:
        # Pydantic's JSON mode refuses file names that are not UTF-8.
        return json.loads(json.dumps(self.model_dump()))


@dataclass
class Inspection:
    """How the files of a folder differ from what its records say."""

    records: dict[Path, FolderRecord] = field(default_factory=dict)
    """By folder. Empty for another tool's files."""
    names: dict[Path, dict[Path, str]] = field(default_factory=dict)
    """By folder, the name that each file has in that folder's record."""
    changed: list[Path] = field(default_factory=list)
    added: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    failed: list[Path] = field(default_factory=list)

    @property
    def differences(self) -> list[str]:
        """Empty if the files are as their commands left them."""
        kinds = {"changed": self.changed, "added": self.added, "removed": self.removed}
        commands = " and ".join(sorted({record.command for record in self.records.values()}))
        return [
            f"{kind} since candle {commands} ran: {name_some(paths)}"
            for kind, paths in kinds.items()
            if paths
        ]


def inspect_folder(folder: Path, files: Iterable[Path], progress: Progress = SILENT) -> Inspection:
    """Check the `files` that are about to be read from `folder` against their records.

    An unfinished folder is refused. Each file that was changed, added or removed is named in a
    notice. A record may lie in `folder`, below it, or above it, as that of `ready/train` does.
    """
    is_whole = folder.is_dir()
    given = folder if is_whole else folder.parent
    top, start = real_path(given), os.path.abspath(given)
    asked = top if is_whole else top / folder.name

    @cache
    def owner(place: Path) -> tuple[Path, FolderRecord] | None:
        """The nearest record. One above `folder` counts only if it lists something in it."""
        if record := FolderRecord.beside(place):
            if place.is_relative_to(asked):
                return place, record
            part = f"{asked.relative_to(place).as_posix()}/" if place in asked.parents else "/"
            if any(f"{name}/".startswith(part) for name in (*record.files, *record.missing)):
                return place, record
        return owner(place.parent) if place != place.parent else None

    def shown(path: Path) -> Path:
        return given / path.relative_to(top) if path.is_relative_to(top) else path

    names: dict[Path, dict[Path, str]] = defaultdict(dict)
    records = dict(filter(None, [owner(top)]))
    for file in files:
        path = Path(os.path.normpath(top / os.path.relpath(file, start)))
        if found := owner(path.parent):
            records[found[0]] = found[1]
            names[found[0]][file] = path.relative_to(found[0]).as_posix()

    result = Inspection()
    for place, record in records.items():
        if not record.finished:
            flag = " with --resume" if record.command in ("train", "finetune") else ""
            raise CandleError(
                f"{shown(place)} is unfinished: candle {record.command} was stopped there, or is "
                f"still running; finish that run first, by repeating the command{flag}"
            )
        result.records[shown(place)] = record
        result.names[shown(place)] = read = names[place]
        known = {file: record.files[name] for file, name in read.items() if name in record.files}
        result.added += (file for file in read if file not in known)
        result.changed += changed_files({file: entry.sha256 for file, entry in known.items()})
        unread = (place / name for name in sorted(record.files.keys() - read.values()))
        result.removed += (
            shown(path) for path in unread if path.is_relative_to(asked) and not path.exists()
        )
        failed = (place / name for name in record.missing)
        result.failed += (shown(path) for path in failed if path.is_relative_to(asked))
    for difference in result.differences:
        progress.notice(difference)
    if result.failed:
        progress.notice(f"the run that wrote {folder} failed to make {name_some(result.failed)}")
    return result


def require_finished(folder: Path) -> None:
    """Refuse an unfinished folder, which may not hold a file yet, before searching it."""
    inspect_folder(folder, ())


def changed_files(hashes: dict[Path, str | None]) -> list[Path]:
    """The files that no longer have their hash. One without a hash cannot be checked."""
    known = [path for path, sha256 in hashes.items() if sha256]

    def check(start: int) -> list[Path]:
        paths = known[start : start + _HASHES_PER_TASK]
        return [path for path in paths if not path.is_file() or file_hash(path) != hashes[path]]

    starts = range(0, len(known), _HASHES_PER_TASK)
    return [path for paths in map_ahead(check, starts) for path in paths]
