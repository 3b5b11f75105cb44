"""Records of what a command wrote, and of where weights and results came from.

Every output folder has a `candle-run.json`, which lists its files with their hashes. A command that
reads such a folder calls `verify_folder` first, or `ResultSet.open` if the folder holds results.
This module never imports torch.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, field_validator, model_validator

from candle_cli.doubts import overridden, refuse
from candle_cli.errors import CandleError
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.settings import Settings, Stored
from candle_cli.storage.files import real_path
from candle_cli.storage.hashing import content_hash, file_hash, json_hash
from candle_cli.storage.locking import LOCK_FILE
from candle_cli.storage.migrations import migrate_folder_record

RUN_RECORD = "candle-run.json"
STAGING = ".candle-new"
"""The subfolder that holds a new run's files, until they replace the earlier output."""
RESULT_COMMANDS = ("infer", "ensemble")
WORKSPACE = ".candle-workspace"
"""The subfolder for a run's temporary files."""
_HASHES_PER_TASK = 64


def any_edited(data_files: Mapping[str, str]) -> bool:
    """Whether a file that the user's code read is gone, or no longer has its recorded hash."""
    paths = ((Path(name), old) for name, old in data_files.items())
    return any(not os.path.isfile(path) or content_hash(path) != old for path, old in paths)


class FileRecord(Settings):
    sha256: str | None = None
    """None while the file is being written, and in records of version 1."""
    source: str | None = None
    """A hash of what the file was made from. If it is None, the next run makes the file again."""
    details: dict[str, Any] = Field(default_factory=dict)
    """For a result, its `ImageRecord`."""

    @property
    def is_repeatable(self) -> bool:
        """Whether the same source and settings would still give this file."""
        is_edited = any_edited(self.details.get("data_files", {}))
        return bool(self.source) and not (is_edited or self.details.get("is_fallback"))


class FolderRecord(Stored):
    """The content of `candle-run.json`. A command may add keys of its own."""

    model_config = ConfigDict(extra="allow")

    format_version: int = 3
    command: str
    finished: bool = False
    inputs: tuple[str, ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    fingerprint: str = ""
    """A hash of whatever else affects every file, such as the model."""
    missing: tuple[str, ...] = ()
    """The files that are still to be made. In a finished run, the files that failed."""
    files: dict[str, FileRecord] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, document: Any) -> Any:
        return migrate_folder_record(document)

    @field_validator("files")
    @classmethod
    def _check_names(cls, files: dict[str, FileRecord]) -> dict[str, FileRecord]:
        """Refuse paths outside the folder, because a later run deletes the listed files."""
        flavour = PureWindowsPath if os.name == "nt" else PurePosixPath
        for name in files:
            if not (path := flavour(name)).parts or path.anchor or ".." in path.parts:
                raise ValueError(f"{name} is not a path inside the folder")
        return files

    @staticmethod
    def read_in(folder: Path) -> "FolderRecord | None":
        path = folder / RUN_RECORD
        return FolderRecord.read(path) if path.is_file() else None

    def document(self) -> dict[str, Any]:
        # Pydantic's JSON mode refuses file names that are not UTF-8.
        return json.loads(json.dumps(self.model_dump()))


def is_run_folder(folder: Path) -> bool:
    """Whether training wrote the folder. It may not hold any weights yet."""
    if (folder / "best.safetensors").is_file() or (folder / "state.pt").is_file():
        return True
    record = FolderRecord.read_in(folder)
    return bool(record and record.command in ("train", "finetune"))


@dataclass
class FolderStatus:
    """How the files in a folder differ from its records."""

    records: dict[Path, FolderRecord] = field(default_factory=dict)
    """Each record, by its folder. It is empty if candle did not write the files."""
    names: dict[Path, dict[Path, str]] = field(default_factory=dict)
    """For each of those folders, the name under which its record would list each file."""
    changed: list[Path] = field(default_factory=list)
    added: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    failed: list[Path] = field(default_factory=list)


def verify_folder(folder: Path, files: Iterable[Path]) -> FolderStatus:
    """Compare `files`, which are about to be read from `folder`, with their records.

    An unfinished run is refused. The caller decides which other differences it must refuse.
    The record may be in `folder`, below it or above it: that of `ready/train` is in `ready`.
    `folder` may also be a single file.
    """
    given = folder if folder.is_dir() else folder.parent
    top, start = real_path(given), os.path.abspath(given)
    asked = top if folder.is_dir() else top / folder.name

    @cache
    def nearest_record(place: Path) -> tuple[Path, FolderRecord] | None:
        """Search upwards. A record above `folder` counts only if it lists a file in `folder`."""
        if record := FolderRecord.read_in(place):
            if place.is_relative_to(asked):
                return place, record
            part = f"{asked.relative_to(place).as_posix()}/" if place in asked.parents else "/"
            if any(f"{name}/".startswith(part) for name in (*record.files, *record.missing)):
                return place, record
        return nearest_record(place.parent) if place != place.parent else None

    def as_given(path: Path) -> Path:
        """A resolved path, spelled for messages as the user spelled `folder`."""
        return given / path.relative_to(top) if path.is_relative_to(top) else path

    names: dict[Path, dict[Path, str]] = defaultdict(dict)
    records = dict(filter(None, [nearest_record(top)]))
    by_folder: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[os.path.dirname(file)].append(file)
    for parent, own in by_folder.items():
        path = Path(os.path.normpath(top / os.path.relpath(parent or ".", start)))
        if found := nearest_record(path):
            place, record = found
            records[place] = record
            below = path.relative_to(place)
            names[place] |= {file: (below / file.name).as_posix() for file in own}

    status = FolderStatus()
    for place, record in records.items():
        if not record.finished:
            flag = " with --resume" if record.command in ("train", "finetune") else ""
            raise CandleError(
                f"{as_given(place)} is unfinished: candle {record.command} was stopped there, or "
                f"is still running; finish that run first, by repeating the command{flag}"
            )
        # Results are also out of date if a later run stopped before it staged any.
        traces = (
            (STAGING, WORKSPACE, LOCK_FILE) if record.command in RESULT_COMMANDS else (STAGING,)
        )
        if any((place / trace).exists() for trace in traces):
            refuse(
                "unfinished",
                f"a later run into {as_given(place)} has not finished, so the folder still holds "
                "the earlier run's files. Repeat the command whose output you want",
            )
        status.records[as_given(place)] = record
        status.names[as_given(place)] = read = names[place]
        known = {file: record.files[name] for file, name in read.items() if name in record.files}
        status.added += (file for file in read if file not in known)
        status.changed += changed_files({file: entry.sha256 for file, entry in known.items()})
        unread = (place / name for name in sorted(record.files.keys() - read.values()))
        status.removed += (
            as_given(path) for path in unread if path.is_relative_to(asked) and not path.exists()
        )
        failed = (place / name for name in record.missing)
        status.failed += (as_given(path) for path in failed if path.is_relative_to(asked))
    return status


def require_finished(folder: Path) -> None:
    """Refuse an unfinished folder. Call this before searching it, since it may still be empty."""
    verify_folder(folder, ())


def changed_files(hashes: dict[Path, str | None]) -> list[Path]:
    """The files that are missing or have another hash. Files whose hash is None are skipped."""
    known = [path for path, sha256 in hashes.items() if sha256]

    def check(start: int) -> list[Path]:
        paths = known[start : start + _HASHES_PER_TASK]
        return [path for path in paths if not path.is_file() or file_hash(path) != hashes[path]]

    starts = range(0, len(known), _HASHES_PER_TASK)
    return [path for paths in map_ahead(check, starts) for path in paths]


class Provenance(Settings):
    """What must be declared about weights or results. All that is made from them inherits it."""

    extra_data: bool | None = None
    """None when it is not known."""
    used_test_inputs: bool = False
    allowed: tuple[str, ...] = ()
    """The checks that failed on the way, and were overridden with --allow."""

    @classmethod
    def of(cls, parts: Iterable["Provenance"]) -> Self:
        """What something inherits that was made from all of `parts`."""
        parts = list(parts)
        extra = {part.extra_data for part in parts}
        lists = {
            key: tuple(sorted({each for part in parts for each in getattr(part, key, ())}))
            for key in ("allowed", "trained_on", "trained_inputs", "test_overlap")
            if key in cls.model_fields
        }
        return cls(
            extra_data=True if True in extra else None if None in extra else False,
            used_test_inputs=any(part.used_test_inputs for part in parts),
            **lists,
        )

    def with_overridden(self) -> Self:
        """Add the checks that the running command has overridden so far."""
        return self.model_copy(update={"allowed": tuple(sorted({*self.allowed, *overridden()}))})


class Lineage(Provenance):
    """A provenance, with the short hashes of all the images that were trained on."""

    trained_on: tuple[str, ...] = ()
    """The ground truth images."""
    trained_inputs: tuple[str, ...] = ()
    test_overlap: tuple[str, ...] = ()
    """The ground truth images that their own benchmark has in its test split too."""


class TrainingRecord(Lineage):
    """How a checkpoint's weights were trained. It is stored in the checkpoint."""

    recipe: dict[str, Any] = Field(default_factory=dict)
    data: tuple[str, ...] = ()
    steps: int = 0
    samples: int = 0
    earlier_samples: int = 0
    """The number of samples that the starting weights had been trained on."""
    validation: dict[str, float | None] = Field(default_factory=dict)
    device_name: str = ""
    devices: int | None = None
    precision: str = ""
    hours: float | None = None
    teachers: tuple[str, ...] = ()
    """The names of other checkpoints that training opened, for example in a loss."""
    imported_from: str | None = None
    """The file that `candle import` read. If it is set, someone else trained these weights."""
    downloaded_from: str | None = None
    """The address and the commit of these very weights, if they were opened from the hub."""
    started_from: "TrainingRecord | None" = None
    """The record of the weights that training started from."""


class ImageRecord(Settings):
    """How one result was made."""

    seconds: NonNegativeFloat | None = None
    """The computing time, without reading or writing files."""
    input: str = ""
    """The input's absolute path."""
    source: str = ""
    """The input's SHA-256. In version 1, its size and modification time."""
    origins: tuple[str, ...] = ()
    """The short hashes of the input and, if that is itself a result, of the inputs before it."""
    data_files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file that the user's code read, by its path."""
    mode: str = ""
    tile: int | None = None
    is_fallback: bool = False
    """Whether a lack of memory changed the result."""
    notes: tuple[str, ...] = ()

    def may_share_input(self, other: "ImageRecord") -> bool:
        """False if the two results are known to come from different images."""
        is_same = self.source == other.source or not set(self.origins).isdisjoint(other.origins)
        return is_same or not (self.input and other.input)


class RunRecord(FolderRecord, Lineage):
    """The record of `infer` or `ensemble`: enough to submit the results and to reproduce them."""

    weights: str
    """The file's name, or the names of an ensemble's members."""
    weights_sha256: str
    weights_path: str | None = None
    training_run: str = ""
    """A hash that all checkpoints of one training run share."""
    recipe: dict[str, Any] = Field(default_factory=dict)
    """The recipe of those weights, as `evaluate` compares it."""
    code: tuple[str, ...] = ()
    encoder_weights: str | None = None
    depth_model: str | None = None
    maps: str | None = None
    sources: dict[str, str] = Field(default_factory=dict)
    """The hashes of the code, encoder and depth model, where they are not the checkpoint's own."""
    compiled: bool = False
    members: tuple["RunRecord | None", ...] = ()
    """The records of an ensemble's members, in the blend's order and without their lists of files.
    An entry is None if the member has weight 0, or has no record that matches its images."""
    candle_version: str = ""
    device: str | None
    """cpu, cuda or mps; None when an ensemble's members left no record."""
    device_name: str = ""
    seconds_per_image: NonNegativeFloat | None = None
    images: dict[str, ImageRecord] = Field(default_factory=dict)

    @classmethod
    def of_folder(cls, record: FolderRecord, folder: Path) -> "RunRecord | None":
        """Parse a folder's record as a run record. None if another command wrote the folder."""
        if record.command not in RESULT_COMMANDS:
            return None
        return cls.parse(record.model_dump(), folder / RUN_RECORD)

    @staticmethod
    def read_in(folder: Path) -> "RunRecord | None":
        """Read the record without verifying the files. `ResultSet.open` verifies them too."""
        record = FolderRecord.read_in(folder)
        return RunRecord.of_folder(record, folder) if record else None

    def details(self) -> dict[str, Any]:
        """The keys that an `OutputFolder` does not fill in by itself."""
        return self.model_dump(exclude=FolderRecord.model_fields.keys() - {"fingerprint"})

    def with_fingerprint(self) -> "RunRecord":
        """Identify everything that affects a result or its lineage, but no input and no path."""
        keys = {"weights_sha256", "sources", "compiled", "device", *Lineage.model_fields}
        return self.model_copy(update={"fingerprint": json_hash(self.model_dump(include=keys))})

    def without_lists(self) -> "RunRecord":
        """The record as an ensemble keeps it of a member."""
        hashes = Lineage.model_fields.keys() - Provenance.model_fields.keys()
        return self.model_copy(update={"files": {}, "images": {}} | dict.fromkeys(hashes, ()))

    def with_images(self, images: Mapping[str, ImageRecord]) -> "RunRecord":
        times = [image.seconds for image in images.values() if image.seconds is not None]
        mean = sum(times) / len(times) if times and len(times) == len(images) else None
        return self.model_copy(
            update={"images": dict(sorted(images.items())), "seconds_per_image": mean}
        )
