"""Lays out the figure of `candle figure` at a paper's width, as a PDF or a PNG."""

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, resize, size_of
from candle_cli.imaging.sizes import Size, scaled_size

# Lengths are in points. The widths are those of a CVPR paper's text, and of one of its columns.
_TEXT_WIDTH, _COLUMN_WIDTH = 495, 236
_GAP = 1.5
_FONT_SIZE = 8
_LINE_HEIGHT = 1.25
_LETTER_WIDTH = 0.5
"""The width of an average letter, as a fraction of the font size."""
_LONGEST_WORD = 24
_BOX_COLOUR = "#ff2a1a"
_MAX_DPI = 600
_MAX_PIXELS = 3_100_000
"""A PDF stores pixels without loss, so this many take at most 9.3 MB."""


def _font_families() -> list[str]:
    """STIX, which suits a paper in Times. Letters that it lacks come from the user's font."""
    import matplotlib  # Slow to import.

    return ["STIXGeneral", *matplotlib.rcParams["font.family"]]


def check_letters(labels: Sequence[str]) -> None:
    """Refuse a label that would be drawn with empty boxes."""
    from matplotlib.font_manager import FontProperties, findfont
    from matplotlib.ft2font import FT2Font

    fonts = [FT2Font(findfont(FontProperties(family=[family]))) for family in _font_families()]
    for label in labels:
        for letter in "".join(label.split()):
            if not any(font.get_char_index(ord(letter)) for font in fonts):
                raise CandleError(
                    f"the figure's font has no {letter}, for the label {label}; choose another "
                    "label with NAME=DIR, or set font.family in your matplotlibrc to a font with it"
                )


class Box(NamedTuple):
    """A part of an image, in pixels from its top left corner."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, self))

    def crop(self, image: Image) -> Image:
        return image[self.y : self.y + self.height, self.x : self.x + self.width]


@dataclass(frozen=True)
class Panel:
    """One image and its crop, no larger than they will be printed."""

    whole: Image
    crop: Image


class FigureGrid:
    """A column for each label, and a row for each image. A row has an image size and a box."""

    def __init__(self, labels: Sequence[str], rows: Sequence[tuple[Size, Box]]) -> None:
        self._labels, self._rows = labels, rows
        self.width = _COLUMN_WIDTH if len(labels) <= 3 else _TEXT_WIDTH
        self._cell = self.width / len(labels) - _GAP
        self._font_size = min(_FONT_SIZE, self._cell / (_LETTER_WIDTH * len("Ground truth ")))
        area = len(labels) * self._cell * sum(sum(self._heights(*row)) for row in rows) / 72**2
        self._dpi = min(_MAX_DPI, math.sqrt(_MAX_PIXELS / area))

    def _heights(self, size: Size, box: Box) -> tuple[float, float]:
        return self._cell * size[1] / size[0], self._cell * box.height / box.width

    def panel(self, image: Image, box: Box) -> Panel:
        """Keep only what will be printed, so that the caller can let go of a large image."""

        def printed(part: Image) -> Image:
            scale = min(1, self._cell / 72 * self._dpi / part.shape[1])
            return convert(resize(part, scaled_size(size_of(part), scale)), np.uint8).copy()

        return Panel(printed(image), printed(box.crop(image)))

    def draw(
        self,
        panels: Sequence[Sequence[Panel]],
        captions: Sequence[Sequence[str]],
        kind: str,
        footnotes: Sequence[str] = (),
    ) -> bytes:
        """The file's content. `kind` is "pdf" or "png"."""
        import matplotlib  # Slow to import.

        settings = {
            "font.family": _font_families(),
            "font.size": self._font_size,
            "pdf.fonttype": 42,  # Conferences refuse the default, Type 3 fonts.
            "text.parse_math": False,
        }
        file = io.BytesIO()
        with matplotlib.rc_context():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(settings)
            # A PDF takes each panel's pixels as they are. For a PNG, matplotlib resamples them.
            sampling = "none" if kind == "pdf" else "antialiased"
            self._figure(panels, captions, footnotes, sampling).savefig(file, format=kind)
        return file.getvalue()

    def _heading_lines(self, label: str) -> list[str]:
        """Break a label between its words. Only a very long word, such as a path, is split."""
        letters = int(self._cell / (_LETTER_WIDTH * self._font_size))
        longest_word = max(map(len, label.split()), default=0)
        return textwrap.wrap(label, max(letters, min(longest_word, _LONGEST_WORD)))

    def _figure(
        self,
        panels: Sequence[Sequence[Panel]],
        captions: Sequence[Sequence[str]],
        footnotes: Sequence[str],
        sampling: str,
    ) -> Any:
        from matplotlib.figure import Figure
        from matplotlib.patches import Rectangle

        figure = Figure(dpi=self._dpi)
        page = figure.add_axes((0, 0, 1, 1))
        page.set_axis_off()
        cell, line = self._cell, _LINE_HEIGHT * self._font_size
        lefts = [(cell + _GAP) * column + _GAP / 2 for column in range(len(self._labels))]

        def place(image: Image, left: float, top: float, height: float) -> None:
            extent = (left, left + cell, top + height, top)
            page.imshow(image, extent=extent, interpolation=sampling, aspect="auto")

        def outline(left: float, top: float, width: float, height: float) -> None:
            style = {"fill": False, "edgecolor": _BOX_COLOUR, "linewidth": 0.6}
            page.add_patch(Rectangle((left, top), width, height, **style))

        def write(text: str, left: float, top: float) -> None:
            """Centre a line in its column. A line that is too wide gets a smaller font."""
            written = page.text(left + cell / 2, top + 0.9 * self._font_size, text, ha="center")
            width = written.get_window_extent().width * 72 / self._dpi
            written.set_fontsize(self._font_size * min(1, 0.96 * cell / max(width, 1)))

        headings = [self._heading_lines(label) for label in self._labels]
        top = line * max(map(len, headings))
        for left, heading in zip(lefts, headings, strict=True):
            for number, text in enumerate(reversed(heading), 1):
                write(text, left, top - number * line)
        for (size, box), row, texts in zip(self._rows, panels, captions, strict=True):
            whole_height, crop_height = self._heights(size, box)
            x, y, width, height = (length * cell / size[0] for length in box)
            crop_top = top + whole_height + _GAP
            for left, panel in zip(lefts, row, strict=True):
                place(panel.whole, left, top, whole_height)
                outline(left + x, top + y, width, height)
                place(panel.crop, left, crop_top, crop_height)
                outline(left, crop_top, cell, crop_height)
            for left, text in zip(lefts, texts, strict=False):  # The ground truth has none.
                write(text, left, crop_top + crop_height + _GAP)
            top = crop_top + crop_height + 2 * _GAP + line * any(texts)
        letters = int(self.width / (_LETTER_WIDTH * self._font_size))
        for text in (text for note in footnotes for text in textwrap.wrap(note, letters)):
            page.text(_GAP / 2, top + 0.9 * self._font_size, text)
            top += line
        page.set(xlim=(0, self.width), ylim=(top, 0))
        figure.set_size_inches(self.width / 72, top / 72)
        return figure
