"""Named pictures, in a folder or in a zip."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath

from candle_cli.errors import CandleError, first_line
from candle_cli.imaging.images import (
    IMAGE_SUFFIXES,
    Header,
    Image,
    decode,
    find_images,
    read_header,
)
from candle_cli.storage.files import is_hidden

MAX_ZIP_ENTRIES = 10_000
MAX_ZIP_BYTES = 8 * 10**9
MAX_ENTRY_BYTES = 10**9


@dataclass(frozen=True, eq=False)
class Picture:
    name: PurePath
    """Its path in its folder or zip."""
    path: Path
    """For messages; inside a zip it is not a real path."""
    data: Callable[[], bytes]

    def read(self) -> Image:
        return decode(self.data(), self.path)

    def header(self) -> Header:
        return read_header(self.path if self.path.is_file() else self.data(), self.path)


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip, unless it is past our limits. Nothing is unpacked to find that out."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise CandleError(f"{path} is not a zip file, or is cut off") from error
    sizes = [entry.file_size for entry in archive.infolist()]
    for found, limit, what in (
        (len(sizes), MAX_ZIP_ENTRIES, "entries"),
        (sum(sizes), MAX_ZIP_BYTES, "bytes unpacked"),
        (max(sizes, default=0), MAX_ENTRY_BYTES, "bytes in one entry"),
    ):
        if found > limit:
            archive.close()
            raise CandleError(f"{path} has {found:,} {what}, over the limit of {limit:,}")
    return archive


def read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    try:
        with archive.open(entry) as file:
            return file.read(entry.file_size + 1)  # The stated size was checked; believe no other.
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError) as error:
        cause = "it needs a password" if entry.flag_bits & 1 else first_line(error)
        raise CandleError(f"cannot unpack {entry.filename}: {cause}") from error


def folder_pictures(folder: Path) -> list[Picture]:
    if not folder.exists():
        raise CandleError(f"{folder} does not exist")
    if folder.is_file():
        return [Picture(PurePath(folder.name), folder, folder.read_bytes)]
    return [
        Picture(path.relative_to(folder), path, path.read_bytes) for path in find_images(folder)
    ]


@contextmanager
def open_pictures(location: Path) -> Iterator[list[Picture]]:
    """The images of a folder or a zip, in the order of their names."""
    if location.suffix.lower() != ".zip" or not location.is_file():
        yield folder_pictures(location)
        return
    with open_zip(location) as archive:
        names = ((PurePosixPath(entry.filename), entry) for entry in archive.infolist())
        pictures = [
            Picture(name, Path(f"{location}/{name}"), partial(read_entry, archive, entry))
            for name, entry in names
            if name.suffix.lower() in IMAGE_SUFFIXES and not any(map(is_hidden, name.parts))
        ]
        if not pictures:
            raise CandleError(f"no images in {location}")
        yield sorted(pictures, key=lambda picture: picture.name)
