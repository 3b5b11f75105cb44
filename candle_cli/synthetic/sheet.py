"""The contact sheet of a synthetic set."""

from collections.abc import Sequence

from candle_cli.data.manifest import SYNTHETIC_SHEET
from candle_cli.imaging.arrays import shrink
from candle_cli.imaging.io import read_image, write_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.storage.output_folder import OutputFolder

_PAIRS = 12


def write_sheet(folder: OutputFolder, pairs: Sequence[tuple[str, str]]) -> None:
    """`pairs` holds the names of an input and its truth."""
    names = [name for pair in pairs[:_PAIRS] for name in pair]
    pictures = [shrink(read_image(folder.path / name), 256) for name in names]
    if pictures:
        rows = [pictures[start : start + 6] for start in range(0, len(pictures), 6)]
        with folder.writing(SYNTHETIC_SHEET) as path:
            write_image(path, contact_sheet(rows, (("input", "truth") * 3)[: len(rows[0])]))
