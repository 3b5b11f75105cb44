"""How every command writes a single file that the user named, such as a table or a zip.

    table = OutputFile.claim(path, "evaluate", overwrite=overwrite)  # before the work
    table.write(text)

A command replaces only what it wrote itself, and what nobody has edited since. To tell, it adds the
hash of each file that it writes to `.candle-files`, in the same folder.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from candle_cli.errors import CandleError
from candle_cli.storage.files import (
    WriteError,
    atomic_write,
    remove_partial_files,
)
from candle_cli.storage.hashing import file_hash

FILE_RECORD = ".candle-files"


@dataclass(frozen=True)
class OutputFile:
    path: Path
    command: str
    overwrite: bool = False

    @classmethod
    def claim(
        cls, path: Path, command: str, *, overwrite: bool = False, inputs: Iterable[Path] = ()
    ) -> "OutputFile":
        """Check that the file may be written, and change nothing. `inputs` are never replaced."""
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise CandleError(f"{path} is an input, and inputs are never replaced; choose another")
        folder = next(filter(os.path.lexists, path.absolute().parents))
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise WriteError(f"cannot write to {path.parent}; choose another folder")
        claimed = cls(path, command, overwrite)
        claimed._check()
        return claimed

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary path. If the block succeeds, that file replaces the old one."""
        remove_partial_files([self.path])
        with atomic_write(self.path) as partial:
            yield partial
            self._check()  # The user may have edited it during a long run.
            with (self.path.parent / FILE_RECORD).open("ab") as record:
                record.write(self._line(partial) + b"\n")

    def write(self, content: str | bytes) -> None:
        data = content.encode(errors="replace") if isinstance(content, str) else content
        with self.writing() as partial:
            partial.write_bytes(data)

    def _line(self, file: Path) -> bytes:
        return f"{file_hash(file)} {self.command}".encode()

    def _check(self) -> None:
        path, record = self.path, self.path.parent / FILE_RECORD
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise CandleError(f"{path} is {kind}; name a file to write")
        if self.overwrite or not (path.exists() and path.stat().st_size):
            return
        if not (record.is_file() and self._line(path) in record.read_bytes().splitlines()):
            raise CandleError(
                f"{path} exists, and was edited or is not an earlier output of candle "
                f"{self.command}; choose another name, or add --overwrite"
            )
