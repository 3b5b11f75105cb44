"""Contact sheets."""

from collections.abc import Sequence

import cv2
import numpy as np

from candle_cli.imaging.images import Image, convert, resize, scaled_size, size_of

_GAP = 4
_LINE = 20


def contact_sheet(
    rows: Sequence[Sequence[Image]],
    headings: Sequence[str] = (),
    captions: Sequence[Sequence[str]] = (),
    side: int = 256,
) -> Image:
    """Pictures in a grid, each fitted into a cell `side` wide. Rows may differ in length."""
    tallest = max(picture.shape[0] / picture.shape[1] for row in rows for picture in row)
    height = max(1, round(side * min(1, tallest)))
    top, pitch = _LINE * bool(headings), height + _GAP + _LINE * bool(captions)
    sheet = np.full(
        (top + pitch * len(rows), (side + _GAP) * max(map(len, rows)), 3), 255, np.uint8
    )
    for column, heading in enumerate(headings):
        _write(sheet[:top, column * (side + _GAP) :][:, :side], heading)
    for number, row in enumerate(rows):
        for column, picture in enumerate(row):
            cell = sheet[top + number * pitch :, column * (side + _GAP) :][:pitch, :side]
            size = size_of(picture)
            fitted = resize(picture, scaled_size(size, min(side / size[0], height / size[1])))
            cell[: fitted.shape[0], : fitted.shape[1]] = convert(fitted, np.uint8)
            if captions:
                _write(cell[height : height + _LINE], captions[number][column])
    return sheet


def _write(strip: Image, text: str) -> None:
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
