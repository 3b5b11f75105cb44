"""Where this machine keeps local encoders and depth models.

A checkpoint names such a file by the hash of its content, and never by its path. The cache maps
that hash to the place where the file was last used.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from candle_cli.storage.files import (
    WriteError,
    cache_folder,
    file_hash,
    file_stamp,
    is_hidden,
    write_bytes,
)


def content_hash(path: Path) -> str:
    """The SHA-256 of a file, or one hash of the files directly in a folder."""
    if not path.is_dir():
        return _hash_once(path.resolve(), file_stamp(path))
    files = (file for file in sorted(path.iterdir()) if file.is_file() and not is_hidden(file.name))
    return hashlib.sha256("".join(map(content_hash, files)).encode()).hexdigest()


@cache
def _hash_once(path: Path, stamp: str) -> str:
    return file_hash(path)


def remember(path: Path) -> str:
    """Note where a file or folder lies, and return its hash."""
    digest = content_hash(path)
    with suppress(WriteError):  # With a read-only cache, the user names the file each time.
        write_bytes(_entry(digest), os.fsencode(path.absolute()))
    return digest


def recall(digest: str) -> Path | None:
    """The file or folder with this hash, if it is still where it was last used."""
    try:
        path = Path(os.fsdecode(_entry(digest).read_bytes()))
        return path if content_hash(path) == digest else None
    except OSError:
        return None


def _entry(digest: str) -> Path:
    return cache_folder() / "locations" / digest
