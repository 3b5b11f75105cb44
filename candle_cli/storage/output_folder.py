"""How every command writes to its output folder.

    with lock_folder(path, "infer", inputs) as folder:
        for name in folder.begin(settings, {name: file_hash(input), ...}):
            with folder.writing(name) as path:
                ...
        folder.finish()

The folder's record lists the files that candle wrote. With it, a second run skips the files that
are up to date, deletes those that are stale, and never replaces a user's file without --overwrite.

The record is saved when a run begins and when it ends. In between, each file adds lines to a
journal. So a killed run forgets no file, and the record is not rewritten for every file.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any, NamedTuple

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import WriteError, make_output_folder, partial_path, real_path
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.migrations import unrecorded_outputs
from candle_cli.storage.records import RUN_RECORD, FileRecord, FolderRecord, changed_files

LOCK_FILE = ".candle-lock"
JOURNAL = ".candle-journal"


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
    from filelock import FileLock, Timeout  # It is slow to import.

    is_new = not os.path.lexists(path)
    make_output_folder(path, apart_from=() if inside_inputs else inputs)
    lock = FileLock(path / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise CandleError(
            f"{path} is in use by another candle command; wait for it, or choose another folder"
        ) from None
    try:
        folder = OutputFolder(path, command, inputs, overwrite, progress)
        try:
            yield folder
        finally:
            folder.close()
    finally:
        with suppress(OSError):
            (path / LOCK_FILE).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                path.rmdir()  # This succeeds only if the command wrote nothing.


class _Existing(NamedTuple):
    """The files that are in a folder before a run begins."""

    recorded: dict[str, FileRecord]
    """The files that candle wrote."""
    at_risk: list[str]
    """The files that the run could replace or delete."""
    changed: set[str]
    """The files at risk that were edited after candle wrote them."""
    inputs: set[str]
    """The files at risk that the run reads. They must stay."""


class OutputFolder:
    """A locked folder. File names are relative to it, with forward slashes. It is thread-safe."""

    def __init__(
        self,
        path: Path,
        command: str,
        inputs: Sequence[Path],
        overwrite: bool | None,
        progress: Progress,
    ) -> None:
        self.path, self.command = path, command
        self._inputs, self._overwrite, self._progress = inputs, overwrite, progress
        self._mutex = Lock()
        self._running: FolderRecord | None = None
        self._sources: Mapping[str, str | None] = {}
        self.earlier = self._read_earlier()
        """The record that the last run left, if any."""
        self.files = dict(self.earlier.files) if self.earlier else {}
        """The files that candle wrote here, kept up to date as this run goes on."""
        earlier_command = self.earlier.command if self.earlier else None
        self.migrate(lambda: unrecorded_outputs(command, path, earlier_command))

    def migrate(self, find: Callable[[], Iterable[str]]) -> None:
        """Add the files that `find` names to the record, unless it has today's format.

        `find` calls a function of `storage.migrations`. Call this method before `begin`.
        """
        if self.earlier is None or self.earlier.format_version == 1:
            self.files = {name: FileRecord() for name in find()} | self.files

    def check(
        self, planned: Iterable[str], *, keep: Iterable[str] = (), protected: Iterable[Path] = ()
    ) -> None:
        """Raise the errors that `begin` would raise. Call this before slow work such as loading."""
        self._check_existing(set(planned), set(keep), protected)

    def begin(
        self,
        settings: Mapping[str, Any],
        planned: Mapping[str, str | None] | Collection[str],
        *,
        keep: Collection[str] = (),
        protected: Iterable[Path] = (),
        details: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Mark the folder unfinished, delete stale files, and return the names still to be made.

        - `settings` are the options that affect every file.
        - `planned` maps each file's name to a hash of its inputs. An earlier run's file is up to
          date if the settings and this hash are the same, and nobody has edited the file.
        - `keep` names files of the earlier run that stay although they are not planned.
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
        keep = set(keep)
        recorded, at_risk, changed, inputs = self._check_existing(sources, keep, protected)
        may_reuse = self._has_settings(record.settings) and not self._overwrite

        def stays(name: str, file: FileRecord) -> bool:
            is_up_to_date = may_reuse and file.source and file.source == sources.get(name)
            return name not in changed and (name in keep or bool(is_up_to_date))

        for name in self.files.keys() - recorded.keys():
            self._delete(name)  # The file is gone, but a partial file may be left.
        self.files = {name: file for name, file in recorded.items() if stays(name, file)}
        todo = [name for name in sources if name not in self.files]
        stale = [name for name in at_risk if name not in self.files and name not in inputs]

        # Stale files stay on the record until they are deleted, in case this run is killed first.
        for name in stale:
            self.files[name] = FileRecord(sha256=recorded.get(name, FileRecord()).sha256)
        self._running = self._save(record.model_copy(update={"missing": tuple(todo)}))
        self._sources = sources
        for name in stale:
            self._delete(name)
            del self.files[name]
        if removed := [name for name in stale if name not in sources]:
            self._progress.notice(
                f"removed {counted(len(removed), 'file')} of an earlier run from {self.path}: "
                f"{name_some(removed, 3)}"
            )
        return todo

    @contextmanager
    def writing(self, name: str, details: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """Yield the file's path, and record the file after the block has written it.

        The block must write atomically, with `storage.files`. The name need not have been planned,
        and may be written many times.
        """
        path = self.path / name
        if name not in self.files and os.path.lexists(path):
            self._refuse_user_files([name], ())
        self._add_to_journal(name, FileRecord())
        yield path
        source, details = self._sources.get(name), dict(details or {})
        self._add_to_journal(
            name, FileRecord(sha256=file_hash(path), source=source, details=details)
        )

    def remove(self, name: str) -> None:
        """Delete a file, if candle wrote it."""
        if name in self.files:
            self._delete(name)
            with self._mutex:
                self.files.pop(name, None)

    def finish(
        self, details: Mapping[str, Any] | None = None, *, failed: Iterable[str] = ()
    ) -> FolderRecord:
        """Mark the folder finished. `failed` names the files that could not be made."""
        with self._mutex:
            record, self._running = self._running, None
            if record is None:
                raise RuntimeError("finish() needs begin()")
            for name, file in list(self.files.items()):
                if not (path := self.path / name).is_file():
                    del self.files[name]
                elif file.sha256 is None:
                    self.files[name] = FileRecord(sha256=file_hash(path))
            update = {**(details or {}), "finished": True, "missing": tuple(sorted(failed))}
            return self._save(record.model_copy(update=update))

    def close(self) -> None:
        """If the run did not finish, save the record of the files that it has written so far."""
        with self._mutex:
            record, self._running = self._running, None
            if record:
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
        journal = self.path / JOURNAL
        if record and not record.finished and journal.is_file():
            self.files = dict(record.files)
            for line in journal.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # The last line may be cut off.
                    self.files |= FolderRecord(command="", files=json.loads(line)).files
            return self._save(record)
        return record

    def _check_existing(
        self, planned: Collection[str], keep: Collection[str], protected: Iterable[Path]
    ) -> _Existing:
        """Sort the existing files, and raise an error if an input or a user's file is at risk."""
        present = {name for name in (*self.files, *planned) if os.path.lexists(self.path / name)}
        recorded = {name: file for name, file in self.files.items() if name in present}
        at_risk = sorted(name for name in present if name in planned or name not in keep)
        inputs = self._inputs_among(at_risk, protected)
        if lost := [self.path / name for name in at_risk if name in inputs and name in planned]:
            raise CandleError(
                f"this would replace {name_some(lost, 3)}, but inputs and ground truth are never "
                "replaced; choose another folder"
            )
        changed = self._changed({name: recorded[name] for name in at_risk if name in recorded})
        self._refuse_user_files(
            [name for name in at_risk if name not in recorded], changed - inputs
        )
        return _Existing(recorded, at_risk, changed, inputs)

    def _has_settings(self, settings: Mapping[str, Any]) -> bool:
        earlier = self.earlier
        return bool(earlier and (earlier.command, earlier.settings) == (self.command, settings))

    def _changed(self, files: Mapping[str, FileRecord]) -> set[str]:
        names = {self.path / name: name for name in files}
        hashes = {path: files[name].sha256 for path, name in names.items()}
        return {names[path] for path in changed_files(hashes)}

    def _inputs_among(self, names: Sequence[str], protected: Iterable[Path]) -> set[str]:
        if not names:
            return set()
        home = real_path(self.path)
        inputs = {real_path(path) for path in (*self._inputs, *protected)}
        inputs -= set(home.parents)
        paths = {name: real_path(home / name) for name in names}
        return {name for name, path in paths.items() if inputs & {path, *path.parents}}

    def _refuse_user_files(self, unknown: Sequence[str], changed: Collection[str]) -> None:
        if self._overwrite or not (unknown or changed):
            return
        names = unknown or sorted(changed)
        paths = name_some((self.path / name for name in names), 3)
        exists, was = ("exists", "was") if len(names) == 1 else ("exist", "were")
        problem = f"{exists} and {was} not written by candle"
        if not unknown:
            problem = f"{was} changed since candle wrote to this folder"
        flag = "" if self._overwrite is None else ", or add --overwrite"
        raise CandleError(f"{paths} {problem}; choose another folder{flag}")

    def _delete(self, name: str) -> None:
        path = self.path / name
        partial_path(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        with suppress(OSError):  # Remove parent folders until one is not empty.
            for parent in PurePosixPath(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _add_to_journal(self, name: str, file: FileRecord) -> None:
        line = json.dumps({name: file.model_dump()}) + "\n"
        with self._mutex:
            if self._running is None:
                raise InterruptedError(f"{self.path} is not being written to")
            try:
                with (self.path / JOURNAL).open("a", encoding="utf-8") as journal:
                    journal.write(line)
            except OSError as error:
                raise WriteError(f"cannot write to {self.path}: {error.strerror}") from error
            self.files[name] = file

    def _save(self, record: FolderRecord) -> FolderRecord:
        missing = tuple(name for name in record.missing if name not in self.files)
        record = record.model_copy(
            update={"files": dict(sorted(self.files.items())), "missing": missing}
        )
        record.write(self.path / RUN_RECORD)
        (self.path / JOURNAL).unlink(missing_ok=True)
        return record
