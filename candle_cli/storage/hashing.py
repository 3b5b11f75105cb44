"""Every way in which candle identifies a file or a value. All hashes are SHA-256, in hex.

These hashes are stored in checkpoints and records, so their values must never change.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import BinaryIO

from candle_cli.errors import CandleError

SHORT_DIGITS = 12
_SAMPLE_BYTES = 2**14


def text_hash(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()


def json_hash(value: object) -> str:
    """The hash of anything that JSON can hold. The order of a dict's keys does not matter."""
    return text_hash(json.dumps(value, sort_keys=True))


def file_hash(path: Path) -> str:
    """The hash of a whole file, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joined_hashes(*paths: Path | None) -> str:
    """The `file_hash` of each path, separated by spaces. An unreadable file gives `?`."""
    hashes = []
    for path in filter(None, paths):
        try:
            hashes.append(file_hash(path))
        except OSError:
            hashes.append("?")
    return " ".join(hashes)


def sampled_hash(path: Path) -> str:
    """A quick hash for the images of a data set: the file's size and three 16 KiB samples of it."""
    try:
        with path.open("rb") as file:
            return sampled_hash_of_stream(file)
    except OSError as error:
        raise CandleError(f"cannot read {path}: {error.strerror}") from error


def short_hash(path: Path) -> str:
    """The hash by which checkpoints and results list the images that were trained on."""
    return sampled_hash(path)[:SHORT_DIGITS]


def sampled_hash_of_stream(file: BinaryIO) -> str:
    size = file.seek(0, 2)
    digest = hashlib.sha256(str(size).encode())
    is_small = size <= 4 * _SAMPLE_BYTES
    for start in (0,) if is_small else (size // 4, size // 2, 3 * size // 4):
        file.seek(start)
        digest.update(file.read(size if is_small else _SAMPLE_BYTES))
    return digest.hexdigest()[:24]


def content_hash(path: Path) -> str:
    """The hash of a weights file, or of the visible files directly in a model's folder.

    Such files are large, so a process reads each only once while its `file_stamp` stays the same.
    """
    if not path.is_dir():
        return _cached_file_hash(path.resolve(), file_stamp(path))
    visible = (file for file in sorted(path.iterdir()) if not file.name.startswith("."))
    return text_hash("".join(content_hash(file) for file in visible if file.is_file()))


@cache
def _cached_file_hash(path: Path, stamp: str) -> str:
    return file_hash(path)


def file_stamp(path: Path) -> str:
    """A file's size and modification time. It reads nothing, but two files can have the same."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
