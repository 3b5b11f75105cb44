"""Contact sheets (grids of labelled images) and heat maps."""

from collections.abc import Sequence

import cv2
import numpy as np

from candle_cli.imaging.arrays import Image, convert, resize, size_of
from candle_cli.imaging.sizes import scaled_size

_GAP = 4
_LINE = 20


def contact_sheet(
    rows: Sequence[Sequence[Image]],
    headings: Sequence[str] = (),
    captions: Sequence[Sequence[str]] = (),
    side: int = 256,
) -> Image:
    """Lay images out in a grid, each in a cell `side` pixels wide. Rows may differ in length."""
    tallest = max(image.shape[0] / image.shape[1] for row in rows for image in row)
    height = max(1, round(side * min(1, tallest)))
    top, pitch = _LINE * bool(headings), height + _GAP + _LINE * bool(captions)
    sheet = np.full(
        (top + pitch * len(rows), (side + _GAP) * max(map(len, rows)), 3), 255, np.uint8
    )
    for column, heading in enumerate(headings):
        _draw_text(sheet[:top, column * (side + _GAP) :][:, :side], heading)
    for number, row in enumerate(rows):
        for column, image in enumerate(row):
            cell = sheet[top + number * pitch :, column * (side + _GAP) :][:pitch, :side]
            size = size_of(image)
            fitted = resize(image, scaled_size(size, min(side / size[0], height / size[1])))
            cell[: fitted.shape[0], : fitted.shape[1]] = convert(fitted, np.uint8)
            if captions:
                _draw_text(cell[height : height + _LINE], captions[number][column])
    return sheet


def _draw_text(strip: Image, text: str) -> None:
    printable = text.encode("ascii", "replace").decode()
    canvas = strip.copy()
    cv2.putText(
        canvas, printable, (2, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA
    )
    strip[:] = canvas


def heat_map(values: Image) -> Image:
    """Values from 0 to 1 as colours from dark to bright."""
    coloured = cv2.applyColorMap(convert(values.astype(np.float32), np.uint8), cv2.COLORMAP_INFERNO)
    return cv2.cvtColor(coloured, cv2.COLOR_BGR2RGB)
