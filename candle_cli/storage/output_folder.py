"""How every command writes to its output folder.

    with claim_folder(path, "infer", inputs) as folder:
        for name in folder.begin(settings, {name: fingerprint(input), ...}):
            with folder.writing(name) as path:
                ...
        folder.finish()

The record is written when a run begins and when it ends. In between, each file adds lines to a
journal, so the cost is linear in the files, and a killed run loses none of them.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import WriteError, make_output_folder, partial_path, real_path
from candle_cli.storage.folder_record import RUN_RECORD, FileRecord, FolderRecord, changed_files
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.migrations import unrecorded_outputs

LOCK_FILE = ".candle-lock"
JOURNAL = ".candle-journal"


def _kind(command: str) -> str:
    """Commands of one kind may take over each other's folders."""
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

    `inputs` are the files and folders that the command reads; they are never replaced, and `path`
    may lie in one only with `inside_inputs`. `overwrite` is None if the command has no such option.
    """
    from filelock import FileLock, Timeout  # Slow to import, and readers do not need it.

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
                path.rmdir()  # Only if the command failed before it wrote anything.


class OutputFolder:
    """A locked folder. Names are relative to it, with forward slashes. Threads may share it."""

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
        """What the record accounts for now."""
        earlier_command = self.earlier.command if self.earlier else None
        self.migrate(lambda: unrecorded_outputs(command, path, earlier_command))

    def migrate(self, find: Callable[[], Iterable[str]]) -> None:
        """Add the files that `find` names to the record, unless it has today's format.

        `find` calls a function of `storage.migrations`. Call this method before `begin`.
        """
        if self.earlier is None or self.earlier.format_version == 1:
            self.files = {name: FileRecord() for name in find()} | self.files

    def adopt(self, names: Iterable[str]) -> None:  # TEMPORARY: use migrate
        self.migrate(lambda: names)

    def check(
        self, planned: Iterable[str], *, keep: Iterable[str] = (), protected: Iterable[Path] = ()
    ) -> None:
        """Refuse now what `begin` would refuse, if slow work has to come before `begin`."""
        self._survey(set(planned), set(keep), protected)

    def begin(
        self,
        settings: Mapping[str, Any],
        planned: Mapping[str, str | None] | Collection[str],
        *,
        keep: Collection[str] = (),
        protected: Iterable[Path] = (),
        details: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Mark the folder unfinished, clear out the last run, and return the names to be made.

        `settings` holds all that affects every file, and `planned` maps each file to a fingerprint
        of all else that affects it. A file of the last run stays if both match and it is unchanged,
        or if it is in `keep`. `protected` files are treated as inputs. `details` are further keys
        for the record. If a file that is not ours would be lost, nothing is done.
        """
        sources = dict(planned) if isinstance(planned, Mapping) else dict.fromkeys(planned)
        record = FolderRecord(
            **(details or {}),
            command=self.command,
            inputs=tuple(map(os.path.abspath, self._inputs)),
            settings=json.loads(json.dumps(dict(settings))),
        )
        keep = set(keep)
        ours, at_risk, changed, inputs = self._survey(sources, keep, protected)
        reusable = self._has_settings(record.settings) and not self._overwrite
        stays = {
            name
            for name, file in ours.items()
            if name not in changed
            and (name in keep or (reusable and file.source and file.source == sources.get(name)))
        }
        doomed = [name for name in at_risk if name not in stays and name not in inputs]
        for name in self.files.keys() - ours.keys():
            self._delete(name)  # Its half-written copy.
        self.files = {name: ours[name] for name in ours if name in stays}
        for name in doomed:  # On record until they are gone, in case this run is killed first.
            self.files[name] = FileRecord(sha256=ours[name].sha256 if name in ours else None)
        record = record.model_copy(update={"missing": tuple(n for n in sources if n not in stays)})
        self._running, self._sources = self._save(record), sources
        for name in doomed:
            self._delete(name)
            del self.files[name]
        if left := [name for name in doomed if name not in sources]:
            self._progress.notice(
                f"removed {counted(len(left), 'file')} of an earlier run from {self.path}: "
                f"{name_some(left, 3)}"
            )
        return [name for name in sources if name not in stays]

    @contextmanager
    def writing(self, name: str, details: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """Yield the file's path. The block writes it whole, through `runtime.files`.

        The name need not have been planned, and may be written many times.
        """
        path = self.path / name
        if name not in self.files and os.path.lexists(path):
            self._refuse_foreign([name], ())
        self._log(name, FileRecord())
        yield path
        source, details = self._sources.get(name), dict(details or {})
        self._log(name, FileRecord(sha256=file_hash(path), source=source, details=details))

    def remove(self, name: str) -> None:
        """Delete a file, if it is ours."""
        if name in self.files:
            self._delete(name)
            with self._mutex:
                self.files.pop(name, None)

    def finish(
        self, details: Mapping[str, Any] | None = None, *, failed: Iterable[str] = ()
    ) -> FolderRecord:
        """Mark the folder finished. `failed` names the files that bad inputs kept from it."""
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
        """Leave an unfinished run's files on record."""
        with self._mutex:
            record, self._running = self._running, None
            if record:
                with suppress(WriteError):  # On a full disk, the journal stays instead.
                    self._save(record)

    def _read_earlier(self) -> FolderRecord | None:
        try:
            record = FolderRecord.beside(self.path)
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

    def _survey(
        self, planned: Collection[str], keep: Collection[str], protected: Iterable[Path]
    ) -> tuple[dict[str, FileRecord], list[str], set[str], set[str]]:
        """Our files that exist; the files at risk; of those, the changed ones and the inputs."""
        present = {name for name in (*self.files, *planned) if os.path.lexists(self.path / name)}
        ours = {name: file for name, file in self.files.items() if name in present}
        at_risk = sorted(name for name in present if name in planned or name not in keep)
        inputs = self._inputs_among(at_risk, protected)
        if lost := [self.path / name for name in at_risk if name in inputs and name in planned]:
            raise CandleError(
                f"this would replace {name_some(lost, 3)}, and inputs and ground truth are never "
                "replaced; choose another folder"
            )
        changed = self._changed({name: ours[name] for name in at_risk if name in ours})
        self._refuse_foreign([name for name in at_risk if name not in ours], changed - inputs)
        return ours, at_risk, changed, inputs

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

    def _refuse_foreign(self, unknown: Sequence[str], changed: Collection[str]) -> None:
        if self._overwrite or not (unknown or changed):
            return
        why = "which no record of this folder accounts for"
        if not unknown:
            why = "changed since candle wrote to this folder"
        flag = "" if self._overwrite is None else ", or add --overwrite"
        paths = name_some((self.path / name for name in unknown or sorted(changed)), 3)
        raise CandleError(f"this would replace {paths}, {why}; choose another folder{flag}")

    def _delete(self, name: str) -> None:
        path = self.path / name
        partial_path(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        with suppress(OSError):  # Up to the first folder that is not empty.
            for parent in PurePosixPath(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _log(self, name: str, file: FileRecord) -> None:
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


from candle_cli.storage.output_folder import (  # noqa: E402  FORWARD
    lock_folder as claim_folder,  # noqa: F401
)
