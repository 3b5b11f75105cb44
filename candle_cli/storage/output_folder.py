"""How every command writes to its output folder.

    with lock_folder(path, "infer", inputs) as folder:
        for name in folder.begin(settings, {name: file_hash(input), ...}):
            with folder.writing(name) as path:
                ...
        folder.finish()

The folder's record lists the files that candle wrote. With it, a second run skips the files that
are up to date. Without --overwrite, it replaces or deletes nothing that it is not making again.

A finished folder is replaced only by a complete one. A run that would replace or delete any file
writes its own files to a hidden staging folder, and `finish` moves them into place. If that run
fails, the earlier output is untouched. Repeating it reuses the files that are already staged.

The record is saved when a run begins and when it ends. In between, each file adds lines to a
journal. So a killed run forgets no file, and the record is not rewritten for every file.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any

from candle_cli.errors import CandleError, name_some
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import (
    WriteError,
    hidden_name,
    make_output_folder,
    real_path,
    remove_partial_files,
    replace_file,
)
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.locking import locked
from candle_cli.storage.records import (
    RESULT_COMMANDS,
    RUN_RECORD,
    STAGING,
    WORKSPACE,
    FileRecord,
    FolderRecord,
    changed_files,
)

JOURNAL = ".candle-journal"
_NOT_OURS = "would be replaced, but candle did not write that"


def _kind(command: str) -> str:
    """Commands of the same kind may write to each other's folders."""
    return {"ensemble": "infer", "finetune": "train"}.get(command, command)


@contextmanager
def lock_folder(
    path: Path,
    command: str,
    inputs: Sequence[Path] = (),
    *,
    overwrite: bool | None = None,
    inside_inputs: bool = False,
    progress: Progress = SILENT,
) -> Iterator["OutputFolder"]:
    """Lock `path` for one command. Nothing in it changes until `begin`.

    `inputs` are the files and folders that the command reads. They are never replaced.
    `inside_inputs` allows `path` to be inside one of them.
    `overwrite` is the command's --overwrite flag, or None if it has no such flag.
    """
    is_new = not os.path.lexists(path)
    make_output_folder(path, apart_from=() if inside_inputs else inputs)
    try:
        with locked(path, progress):
            folder = OutputFolder(path, command, inputs, overwrite)
            try:
                yield folder
            except KeyboardInterrupt:
                if command in RESULT_COMMANDS and folder.earlier:
                    (path / WORKSPACE).mkdir(exist_ok=True)  # It tells readers of this run.
                raise
            finally:
                folder.close()
    finally:
        if is_new:
            with suppress(OSError):
                path.rmdir()  # This succeeds only if the command wrote nothing.


class OutputFolder:
    """A locked folder. File names are relative to it, with forward slashes. It is thread-safe."""

    def __init__(
        self,
        path: Path,
        command: str,
        inputs: Sequence[Path],
        overwrite: bool | None,
    ) -> None:
        self.path, self.command = path, command
        self._inputs, self._overwrite = inputs, overwrite
        self._mutex = Lock()
        self._running: FolderRecord | None = None
        self._sources: Mapping[str, str | None] = {}
        self._stale: dict[str, FileRecord] = {}
        """The earlier output that this run replaces. While there is any, new files are staged."""
        self._staged: set[str] = set()
        self._still_missing: set[str] = set()
        self.earlier = self._read_earlier()
        """The record that the last run left, if any."""
        self.files = dict(self.earlier.files) if self.earlier else {}
        """The files that candle wrote here, kept up to date as this run goes on."""

    def adopt(self, names: Iterable[str]) -> None:
        """In a folder without a record, count these files of an old release as candle's own."""
        if self.earlier is None:
            self.files = dict.fromkeys(names, FileRecord())

    def check(
        self, planned: Iterable[str], *, keep: Iterable[str] = (), protected: Iterable[Path] = ()
    ) -> tuple[set[str], set[str]]:
        """Refuse to put an input or a user's file at risk. Call this before slow work.

        Returns the files that are as candle wrote them, and those that may be replaced or deleted.
        """
        planned, keep = set(planned), set(keep)
        present = {name for name in (*self.files, *planned) if os.path.lexists(self.path / name)}
        recorded, at_risk = present & self.files.keys(), present - (keep - planned)
        inputs = self._inputs_among(at_risk, protected)
        if lost := [self.path / name for name in sorted(inputs & planned)]:
            raise CandleError(
                f"this would replace {name_some(lost, 3)}, but inputs and ground truth are never "
                "replaced; choose another folder"
            )
        changed = _changed({name: self.files[name] for name in at_risk & recorded}, self.location)
        self.refuse_loss(at_risk - recorded, _NOT_OURS)
        self.refuse_loss(changed - inputs, "changed since candle wrote to this folder")
        if not self._remakes_folder():
            dropped = at_risk - planned - inputs
            self.refuse_loss(dropped, "came from an earlier run, and would be deleted")
        return recorded - changed, at_risk - inputs

    def refuse_loss(self, names: Collection[str], why: str) -> None:
        """Without --overwrite, refuse to replace or delete these files."""
        if names and not self._overwrite:
            paths = name_some((self.path / name for name in sorted(names)), 3)
            flag = "" if self._overwrite is None else ", or add --overwrite"
            raise CandleError(f"{paths} {why}; choose another folder{flag}")

    def begin(
        self,
        settings: Mapping[str, Any],
        planned: Mapping[str, str | None] | Collection[str],
        *,
        keep: Collection[str] = (),
        adds: bool = False,
        protected: Iterable[Path] = (),
        details: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Start a run, and return the names of the files that are still to be made.

        - `settings` are the options that affect every file.
        - `planned` maps each file's name to a hash of its inputs. An earlier run's file is up to
          date if the settings and this hash are the same, and nobody has edited the file.
        - `keep` names files of the earlier run that stay although they are not planned.
        - With `adds`, all such files stay, if they have the same settings.
        - `protected` are further inputs, which are never replaced.
        - `details` are further keys for the record.

        If a user's file would be lost, this raises an error and changes nothing.
        """
        sources = dict(planned) if isinstance(planned, Mapping) else dict.fromkeys(planned)
        record = FolderRecord(
            **(details or {}),
            command=self.command,
            inputs=tuple(map(os.path.abspath, self._inputs)),
            settings=json.loads(json.dumps(dict(settings))),
        )
        is_same = _has_same_settings(self.earlier, record)
        keep = set(keep)
        if self.earlier and adds and is_same:
            keep |= {n for n, file in self.files.items() if file.is_repeatable} - sources.keys()
            self._still_missing = set(self.earlier.missing) - sources.keys()
        intact, replaceable = self.check(sources, keep=keep, protected=protected)
        may_reuse = is_same and not self._overwrite

        def is_up_to_date(name: str, file: FileRecord) -> bool:
            return file.source == sources.get(name) and file.is_repeatable

        remove_partial_files(self.path / name for name in (*self.files, RUN_RECORD))
        before, self._sources = self.files, sources
        self.files = {
            name: before[name]
            for name in intact
            if name in keep or (may_reuse and is_up_to_date(name, before[name]))
        }
        self._stale = {
            name: FileRecord(sha256=before.get(name, FileRecord()).sha256)
            for name in replaceable - self.files.keys()
        }
        staging = bool(self._stale) and (self.earlier is None or self.earlier.finished)
        if staging:
            for name, file in self._staged_by_earlier_run(record).items():
                if name not in self.files and is_up_to_date(name, file):
                    self.files[name] = file
                    self._staged.add(name)
        todo = [name for name in sources if name not in self.files]
        self._running = record.model_copy(update={"missing": tuple(todo)})
        if staging:
            self._save(self._running)
        else:
            self.replace_earlier()
        return todo

    def location(self, name: str) -> Path:
        """Where this run's file is now. Use it to read a file back before `finish`."""
        return self._staged_path(name) if name in self._staged else self.path / name

    @contextmanager
    def writing(self, name: str, details: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """Yield the file's path, and record the file after the block has written it.

        The block must write atomically, with `storage.files`. The name need not have been planned,
        and may be written many times.
        """
        is_known = name in self.files or name in self._stale
        if not is_known and os.path.lexists(self.path / name):
            self.refuse_loss([name], _NOT_OURS)
        if self._stale:
            self._staged.add(name)
        path = self.location(name)
        self._add_to_journal(name, FileRecord())
        yield path
        source, details = self._sources.get(name), dict(details or {})
        self._add_to_journal(
            name, FileRecord(sha256=file_hash(path), source=source, details=details)
        )

    @contextmanager
    def workspace(self, planned: Collection[str], protected: Iterable[Path] = ()) -> Iterator[Path]:
        """Yield an empty folder, in which the block makes and tests all the `planned` files.

        If the block succeeds, they replace the earlier output. This calls `begin` and `finish`.
        """
        protected = list(protected)
        self.check(planned, protected=protected)
        workspace = self.path / WORKSPACE
        shutil.rmtree(workspace, ignore_errors=True)
        make_output_folder(workspace)
        try:
            yield workspace
            for name in self.begin({}, planned, protected=protected):
                with self.writing(name) as path:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    (workspace / name).replace(path)
            self.finish()
        finally:
            shutil.rmtree(workspace, ignore_errors=True)

    def remove(self, name: str) -> None:
        """Delete a file, if candle wrote it."""
        with self._mutex:
            if (file := self.files.pop(name, None)) is None:
                return
            if name in self._staged:
                self._staged.remove(name)
            elif self._stale:
                self._stale[name] = file
            else:
                self._delete(name)

    def replace_earlier(self) -> None:
        """Move the staged files into place, and delete the rest of the earlier output.

        `finish` does this. Training does it sooner, as soon as it has saved a state.
        """
        if self._running is None:
            raise RuntimeError("the run has not begun")
        stale, staged, files = self._stale, self._staged, self.files
        self._stale, self._staged = {}, set()
        # In case this run is killed now, the record lists every file that may be there.
        self.files = stale | files | dict.fromkeys(staged, FileRecord())
        self._save(self._running)
        for name in sorted(stale.keys() - staged):
            self._delete(name)
        for name in staged:
            if (path := self._staged_path(name)).is_file():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                replace_file(path, self.path / name)
        self.files = files
        if stale:
            self._save(self._running)
        shutil.rmtree(self.path / STAGING, ignore_errors=True)

    @property
    def is_staging(self) -> bool:
        """Whether the folder still holds the earlier output, which this run will replace."""
        return bool(self._stale)

    def finish(
        self,
        details: Mapping[str, Any] | None = None,
        *,
        failed: Collection[str] = (),
        why: str = "",
    ) -> FolderRecord:
        """Mark the folder finished. `failed` names the files that could not be made."""
        with self._mutex:
            if lost := sorted(self._stale.keys() & failed):
                why = why or f"cannot make {name_some(lost, 3)}"
                raise CandleError(
                    f"{why}\nThe earlier output in {self.path} was kept. "
                    "Mend that and repeat the command, which reuses the files that it has finished"
                )
            if self.is_staging:
                self.replace_earlier()
            record, self._running = self._running, None
            if record is None:
                raise RuntimeError("finish() needs begin()")
            for name, file in list(self.files.items()):
                if not (path := self.path / name).is_file():
                    del self.files[name]
                elif file.sha256 is None:
                    self.files[name] = FileRecord(sha256=file_hash(path))
            shutil.rmtree(self.path / WORKSPACE, ignore_errors=True)
            missing = tuple(sorted({*failed, *self._still_missing}))
            update = {**(details or {}), "finished": True, "missing": missing}
            return self._save(record.model_copy(update=update))

    def close(self) -> None:
        """If the run did not finish, save the record of the files that it has written so far."""
        with self._mutex:
            record, self._running = self._running, None
            if record is None:
                return
            complete = {name for name, file in self.files.items() if file.source}
            # Even with nothing to reuse, a staging folder shows that results are out of date.
            is_useful = complete & self._staged or self.command in RESULT_COMMANDS
            if self.is_staging and not is_useful:
                shutil.rmtree(self.path / STAGING, ignore_errors=True)
                return
            with suppress(WriteError):  # On a full disk, the journal stays instead.
                self._save(record)

    def _read_earlier(self) -> FolderRecord | None:
        """Read the last run's record. If that run was killed, add the files in its journal."""
        try:
            record = FolderRecord.read_in(self.path)
        except CandleError as error:
            if not self._overwrite:
                remedy = "choose another folder" if self._overwrite is None else "add --overwrite"
                raise CandleError(f"{error}. To start again, {remedy}") from error
            record = None
        if record and _kind(record.command) != _kind(self.command):
            raise CandleError(
                f"{self.path} holds the output of candle {record.command}; choose another folder"
            )
        if record and not record.finished and (self.path / JOURNAL).is_file():
            self.files = _with_journal(record, self.path)
            return self._save(record)
        return record

    def _staged_path(self, name: str) -> Path:
        return self.path / STAGING / (hidden_name(name) + PurePosixPath(name).suffix)

    def _staged_by_earlier_run(self, record: FolderRecord) -> dict[str, FileRecord]:
        """The intact files that an unfinished run with the same settings has staged."""
        try:
            earlier = FolderRecord.read_in(self.path / STAGING)
        except CandleError:
            return {}
        if earlier is None or self._overwrite or not _has_same_settings(earlier, record):
            return {}
        files = _with_journal(earlier, self.path / STAGING)
        changed = _changed(files, self._staged_path)
        return {name: file for name, file in files.items() if name not in changed}

    def _inputs_among(self, names: Collection[str], protected: Iterable[Path]) -> set[str]:
        if not names:
            return set()
        home = real_path(self.path)
        inputs = {real_path(path) for path in (*self._inputs, *protected)}
        inputs -= set(home.parents)
        paths = {name: real_path(home / name) for name in names}
        return {name for name, path in paths.items() if inputs & {path, *path.parents}}

    def _remakes_folder(self) -> bool:
        """Whether this run makes the earlier output again as a whole, from the same data."""
        if self.command in (*RESULT_COMMANDS, "release"):
            return False
        before = set(self.earlier.inputs if self.earlier else ())
        return not before or not before.isdisjoint(map(os.path.abspath, self._inputs))

    def _delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # Remove parent folders until one is not empty.
            for parent in PurePosixPath(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _add_to_journal(self, name: str, file: FileRecord) -> None:
        line = json.dumps({name: file.model_dump()}) + "\n"
        with self._mutex:
            if self._running is None:
                raise InterruptedError(f"{self.path} is not being written to")
            try:
                with (self._record_folder / JOURNAL).open("a", encoding="utf-8") as journal:
                    journal.write(line)
            except OSError as error:
                raise WriteError(f"cannot write to {self.path}: {error.strerror}") from error
            self.files[name] = file

    @property
    def _record_folder(self) -> Path:
        return self.path / STAGING if self.is_staging else self.path

    def _save(self, record: FolderRecord) -> FolderRecord:
        missing = tuple(name for name in record.missing if name not in self.files)
        record = record.model_copy(
            update={"files": dict(sorted(self.files.items())), "missing": missing}
        )
        record.write(self._record_folder / RUN_RECORD)
        (self._record_folder / JOURNAL).unlink(missing_ok=True)
        return record


def _changed(files: Mapping[str, FileRecord], locate: Callable[[str], Path]) -> set[str]:
    changed = set(changed_files({locate(name): file.sha256 for name, file in files.items()}))
    return {name for name in files if locate(name) in changed}


def _has_same_settings(earlier: FolderRecord | None, record: FolderRecord) -> bool:
    keys = ("command", "settings", "fingerprint")
    return all(getattr(earlier, key, None) == getattr(record, key) for key in keys)


def _with_journal(record: FolderRecord, folder: Path) -> dict[str, FileRecord]:
    """The files of a record, and those that a killed run added to the journal beside it."""
    files = dict(record.files)
    if (journal := folder / JOURNAL).is_file():
        for line in journal.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # The last line may be cut off.
                files |= FolderRecord(command="", files=json.loads(line)).files
    return files
