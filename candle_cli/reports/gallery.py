"""The before-and-after page of `infer` and `ensemble`. It needs no ground truth."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, resize, shrink, size_of, to_float
from candle_cli.imaging.io import read_image
from candle_cli.reports.pages import jpeg_url, write_page
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress

# Thumbnails shrink as the set grows, from 700 px for 100 images to 255 px for 750.
_SIDE_OF_ONE = 7000
_SIDES = (192, 960)


@dataclass(frozen=True)
class BeforeAfter:
    name: str
    before: Path | None
    """None when the input is not known."""
    after: Path
    notes: Sequence[str] = ()


def write_gallery(
    path: Path, items: Sequence[BeforeAfter], title: str, progress: Progress = SILENT
) -> None:
    """The page holds thumbnails, and links to the files for viewing at native size."""
    side = int(np.clip(_SIDE_OF_ONE / math.sqrt(max(1, len(items))), *_SIDES))
    made = map_ahead(lambda each: _gallery_entry(each, side, path.parent), items)
    entries = list(progress.track("drawing the page", made, len(items)))
    write_page(path, "gallery.html", title=title, cards=entries)


def _gallery_entry(item: BeforeAfter, side: int, folder: Path) -> dict[str, Any]:
    after = read_image(item.after)
    size, after = size_of(after), to_float(shrink(after, side))
    before, notes = None, list(item.notes)
    try:
        if item.before:
            before = to_float(resize(read_image(item.before), size_of(after)))
    except CandleError as error:
        notes.append(str(error))
    return {
        "name": item.name,
        "notes": notes,
        "size": size,
        "before": None if before is None else jpeg_url(before, 75),
        "after": jpeg_url(after, 75),
        "files": [_link(file, folder) for file in (item.before, item.after)],
        "change": None if before is None else 100 * float(np.abs(after - before).mean()),
        "cast": _colour_cast(after),
        "clipped": 100 * float(((after.min(2) > 0.99) | (after.max(2) < 0.01)).mean()),
    }


def _colour_cast(image: Image) -> float:
    """How far the mean colour is from grey: its saturation, in per cent."""
    mean = image.mean((0, 1), dtype=np.float64)
    return 100 * float(np.ptp(mean) / max(mean.max(), 1e-6))


def _link(file: Path | None, folder: Path) -> str:
    if file is None:
        return ""
    try:
        relative = os.path.relpath(file.resolve(), folder.resolve())
    except ValueError:  # Another drive, on Windows.
        return file.resolve().as_uri()
    return quote(os.fsencode(Path(relative).as_posix()))
