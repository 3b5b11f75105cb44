"""The before-and-after page of `infer` and `ensemble`. It needs no ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.doubts import describe
from candle_cli.imaging.arrays import Image, resize, size_of, to_float
from candle_cli.imaging.color import mean_saturation
from candle_cli.reports.viewer import Version, Viewer
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.output_file import OutputFile
from candle_cli.storage.records import RunRecord


@dataclass(frozen=True)
class BeforeAfter:
    name: str
    before: Path
    after: Path
    notes: Sequence[str] = ()


def write_results_page(
    page: OutputFile, output: Path, record: RunRecord, befores: dict[str, Path], progress: Progress
) -> None:
    """Each result of a run beside its recorded input, or beside its file in `befores`."""
    items = [
        BeforeAfter(name, befores.get(name, Path(image.input)), output / name, image.notes)
        for name, image in record.images.items()
    ]
    if items:
        write_gallery(page, items, record.weights, progress, describe(record.allowed))


def write_gallery(
    page: OutputFile,
    items: Sequence[BeforeAfter],
    title: str,
    progress: Progress = SILENT,
    notes: Sequence[str] = (),
) -> None:
    """`notes` are shown above the images. They say which checks were overridden."""
    versions = {
        "input": Version.of_paths("Input", [item.before for item in items]),
        "result": Version.of_paths("Result", [item.after for item in items], are_results=True),
    }
    viewer = Viewer(page, [item.name for item in items], versions, progress=progress)
    cards = [
        _card(item, viewer.preview("input", index), viewer.preview("result", index))
        for index, item in enumerate(items)
    ]
    captions = {"result": [" · ".join([card["caption"], *card["notes"]]) for card in cards]}
    viewer.write("gallery.html", captions, title=title, cards=cards, notes=notes)


def _card(item: BeforeAfter, before: Image | None, after: Image | None) -> dict[str, Any]:
    """The percentages that gallery.html explains and sorts by, and the notes."""
    shares = {}
    if after is not None:
        after = to_float(after)
        if before is not None:
            shares["change"] = np.abs(after - to_float(resize(before, size_of(after)))).mean()
        shares["cast"] = mean_saturation(after.astype(np.float64))
        shares["clipped"] = ((after.min(2) > 0.99) | (after.max(2) < 0.01)).mean()
    files = ((item.before, before), (item.after, after))
    return {
        "shares": {name: float(share) for name, share in shares.items()},
        "caption": " · ".join(f"{name} {share:.0%}" for name, share in shares.items()),
        "notes": [
            *item.notes,
            *(f"cannot read {file.name}" for file, image in files if image is None),
        ],
    }
