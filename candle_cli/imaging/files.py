"""Sets of image files in a folder or a zip, and quick checks of their headers."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePath, PurePosixPath

from candle_cli.errors import CandleError, counted, first_line, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.headers import Header
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.reading import IMAGE_SUFFIXES, decode_photo, find_images, read_header
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import is_hidden

MAX_ZIP_ENTRIES = 10_000
MAX_ZIP_BYTES = 8 * 10**9
MAX_ENTRY_BYTES = 10**9


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image in a folder or a zip. It is read only when asked for."""

    name: PurePath
    """Its path relative to the folder or zip."""
    path: Path
    """Its full path, for messages. For an image in a zip, no such file exists."""
    data: Callable[[], bytes]

    def read(self) -> Image:
        """The sRGB pixels that a viewer shows."""
        return self.photo().shown()

    def photo(self, *, holds_colours: bool = True) -> Photo:
        return decode_photo(self.data(), self.path, holds_colours=holds_colours)

    def header(self) -> Header:
        return read_header(self.path if self.path.is_file() else self.data(), self.path)

    def has_16_bits(self) -> bool:
        is_deep = self.header().is_deep
        return self.photo().pixels.itemsize > 1 if is_deep is None else is_deep


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip. One that is over the size limits is refused before anything is unpacked."""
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
            return file.read(entry.file_size + 1)  # Never read past the size that was checked.
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError) as error:
        cause = "it needs a password" if entry.flag_bits & 1 else first_line(error)
        raise CandleError(f"cannot unpack {entry.filename}: {cause}") from error


def is_zip(location: Path) -> bool:
    return location.suffix.lower() == ".zip" and location.is_file()


def list_images(location: Path) -> list[ImageFile]:
    """The images in a folder or a zip, by name. A single file gives a list of one.

    A zip stays open for as long as any of its images is referred to.
    """
    if not location.exists():
        raise CandleError(f"{location} does not exist")
    if location.is_dir():
        paths = find_images(location)
        return [ImageFile(path.relative_to(location), path, path.read_bytes) for path in paths]
    if not is_zip(location):
        return [ImageFile(PurePath(location.name), location, location.read_bytes)]
    archive = open_zip(location)
    names = ((PurePosixPath(entry.filename), entry) for entry in archive.infolist())
    images = [
        ImageFile(name, Path(f"{location}/{name}"), partial(read_entry, archive, entry))
        for name, entry in names
        if name.suffix.lower() in IMAGE_SUFFIXES and not any(map(is_hidden, name.parts))
    ]
    if not images:
        raise CandleError(f"no images in {location}")
    return sorted(images, key=lambda image: image.name)


def check_same_size(
    groups: Sequence[Sequence[Path | ImageFile]], progress: Progress = SILENT
) -> None:
    """Raise unless every file opens and the files of each group have the same size.

    Only the headers are read, so this is quick.
    """

    @cache
    def path_and_size(file: Path | ImageFile) -> tuple[Path, Size]:
        if isinstance(file, ImageFile):
            return file.path, file.header().size
        return file, read_header(file).size

    problems = []
    for group in progress.track("checking", groups, len(groups)):
        try:
            (first, expected), *others = map(path_and_size, group)
        except CandleError as error:
            problems.append(str(error))
            continue
        problems += (
            f"{first} is {format_size(expected)} but {other} is {format_size(size)}"
            for other, size in others
            if size != expected
        )
    if problems:
        raise CandleError(
            f"{counted(len(problems), 'problem')} in the images: {name_some(problems, 3)}"
        )
