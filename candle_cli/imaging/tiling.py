"""Cutting an image into overlapping tiles, and the weights that join them again."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from candle_cli.imaging.sizes import Size

OnTile = Callable[[int, int], None]
"""A callback that takes the number of finished tiles, and the total."""


class Region(NamedTuple):
    rows: slice
    columns: slice

    def window(self, size: Size) -> tuple[float, float, float, float]:
        """Centre x, centre y, half width and half height, in an image that spans -1 to 1."""
        (x, width), (y, height) = (
            ((span.start + span.stop) / length - 1, (span.stop - span.start) / length)
            for span, length in zip((self.columns, self.rows), size, strict=True)
        )
        return x, y, width, height


def spread(length: int, tile: int, overlap: int) -> list[slice]:
    """Overlapping spans of equal length that cover `length`. They are evenly spaced."""
    if length <= tile:
        return [slice(0, length)]
    count = math.ceil((length - overlap) / (tile - overlap))
    starts = (index * (length - tile) // (count - 1) for index in range(count))
    return [slice(start, start + tile) for start in starts]


def blend_weights(spans: list[slice]) -> list[NDArray[np.float32]]:
    """A weight for each position of each span. They are never zero, and sum to 1 everywhere."""
    tile = spans[0].stop - spans[0].start
    # The weight is almost zero at a tile's edge, where the network has the least context.
    taper = np.sin(np.pi * (np.arange(tile) + 0.5) / tile) ** 2
    total = np.zeros(spans[-1].stop)
    for span in spans:
        total[span] += taper
    return [(taper / total[span]).astype(np.float32) for span in spans]


def strips(length: int, thickness: int) -> list[slice]:
    """Spans that cover `length` without overlap."""
    return [slice(start, min(start + thickness, length)) for start in range(0, length, thickness)]
