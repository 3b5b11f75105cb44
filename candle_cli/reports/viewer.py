"""The images behind `viewer.html`, the full-window viewer that every page shares.

A page embeds each image: whole if it is small, or else as a preview. The more images there are, the
smaller the previews, so that the page's size stays about the same. For native size, the page links
to the file. Results are copied to a folder beside the page, because a later run may replace them.
So is an image that a browser cannot open: a TIFF, or one in a zip.
Only pixels are embedded or copied, since a photo's tags may name a place or owner.
"""

import math
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from candle_cli.errors import CandleError, counted
from candle_cli.imaging.arrays import Image, shrink, size_of
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.reading import decode, read_header
from candle_cli.imaging.writing import encode
from candle_cli.reports.pages import data_url, jpeg_url, write_page
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path, write_bytes
from candle_cli.storage.hashing import text_hash
from candle_cli.storage.output_file import OutputFile

_EMBEDDED_BYTES = 12_000_000
"""An image is embedded whole if it is no larger than an equal share of this."""
_PREVIEW_SCALE = 8000
"""A preview's long side is this over the square root of the number of files: 800 px for 100."""
_MIN_SIDE, _MAX_SIDE = 96, 1280
_BROWSER_FORMATS = {"PNG", "JPEG", "MPO", "WEBP", "AVIF", "BMP", "GIF"}
_COPY_SUFFIX = ".candle-image"
"""A browser knows a copy by its content. With this suffix, no command takes it for a result."""


@dataclass(frozen=True)
class Version:
    """One version of all the images: the inputs, one run's results, or the ground truth."""

    label: str
    files: Sequence[ImageFile]
    are_results: bool = False

    @classmethod
    def of_paths(cls, label: str, paths: Sequence[Path], *, are_results: bool = False) -> "Version":
        files = [ImageFile(Path(path.name), path, path.read_bytes) for path in paths]
        return cls(label, files, are_results)


@dataclass(frozen=True)
class Column:
    """A column of `image_table` in `tables.html`, with a cell for each image."""

    title: str
    subtitle: str
    cells: Sequence[str]
    version: str | None = None
    against: str | None = None
    """The keys of the versions that a click in this column opens, on the right and on the left."""


class Viewer:
    """Reads the images for a page, and then writes that page.

    The page refers to an image by its index in `names`, and to a version by its key. The images
    whose indices are in `large` get previews of the largest size.
    """

    def __init__(
        self,
        page: OutputFile,
        names: Sequence[str],
        versions: Mapping[str, Version],
        *,
        large: Collection[int] = (),
        progress: Progress = SILENT,
    ) -> None:
        self._page, self._names, self._versions, self._progress = page, names, versions, progress
        self._folder = page.path.with_name(f"{page.path.name}_files")
        self._copies: set[Path] = set()
        self._copying = threading.Lock()
        self._previews: dict[Path, Image] = {}
        # Images may share a ground truth, and the page holds it only once.
        self._files = {file.path: file for each in versions.values() for file in each.files}
        self._large = {each.files[index].path for each in versions.values() for index in large}
        self._results = {
            f.path for each in versions.values() if each.are_results for f in each.files
        }
        embedded = map_ahead(self._embed, self._files.values())
        self._embedded = list(progress.track("writing the page", embedded, len(self._files)))

    def preview(self, key: str, index: int) -> Image | None:
        """A small copy of one version of an image, or None if its file cannot be read."""
        return self._previews.get(self._versions[key].files[index].path)

    def write(self, template: str, captions: Mapping[str, Sequence[str]], **values: Any) -> None:
        """`captions` holds, by version, the text to show with each image, such as its scores."""
        numbers = {path: number for number, path in enumerate(self._files)}
        versions = [
            {
                "key": key,
                "label": version.label,
                "files": [numbers[file.path] for file in version.files],
                "captions": captions.get(key, ()),
            }
            for key, version in self._versions.items()
        ]
        viewer = {"names": self._names, "files": self._embedded, "versions": versions}
        write_page(self._page, template, viewer=viewer, names=self._names, **values)
        for old in set(self._folder.glob(f"*{_COPY_SUFFIX}")) - self._copies:
            old.unlink()
        with suppress(OSError):
            self._folder.rmdir()  # This succeeds only if it is empty.
        if self._copies:
            self._progress.line(
                f"copied {counted(len(self._copies), 'image')} to {self._folder}; without that "
                "folder, the page shows previews"
            )

    def _embed(self, file: ImageFile) -> dict[str, Any]:
        """What the page holds for one file."""
        try:
            image = decode(data := file.data(), file.path)
        except (CandleError, OSError):  # One lost input must not cost the user the whole page.
            return {"error": f"Cannot read {file.name}."}
        side = max(round(_PREVIEW_SCALE / math.sqrt(len(self._files))), _MIN_SIDE)
        preview = shrink(image, _MAX_SIDE if file.path in self._large else min(side, _MAX_SIDE))
        self._previews[file.path] = preview
        header, limit = read_header(data), _EMBEDDED_BYTES / len(self._files)
        can_open = header.format in _BROWSER_FORMATS and file.path.is_file()
        link = file.path if can_open and file.path not in self._results else None
        if not link or len(data) <= limit:
            pixels = encode(image, ".png")
            if len(pixels) <= limit:
                return {"size": size_of(image), "embedded": data_url("png", pixels)}
            is_jpeg = header.format == "JPEG"  # As a PNG, it would be ten times as large.
            link = link or self._copy(encode(image, ".jpg", quality=98) if is_jpeg else pixels)
        url = _link(link, self._page.path.parent)
        return {"size": size_of(image), "embedded": jpeg_url(preview, 75), "link": url}

    def _copy(self, data: bytes) -> Path:
        """A copy is named by its content, so that an older page never shows a newer image."""
        target = self._folder / f"{text_hash(data)[:16]}{_COPY_SUFFIX}"
        with self._copying:
            if target not in self._copies:
                write_bytes(target, data)
                self._copies.add(target)
        return target


def _link(file: Path, folder: Path) -> str:
    """The URL of `file`, for a page in `folder`."""
    try:
        relative = os.path.relpath(real_path(file), real_path(folder))
    except ValueError:  # Another drive, on Windows.
        return real_path(file).as_uri()
    return quote(os.fsencode(Path(relative).as_posix()))
