"""Whether an input and its truth look misaligned, whatever their light."""

import math
from itertools import product

import cv2
import numpy as np

from candle_cli.imaging.arrays import Image, shrink, size_of, to_float
from candle_cli.imaging.color import brightness

SIDE = 384
"""Images are compared with no side longer than this."""
LEAST_SHIFT = 2
LEAST_LIKENESS = 0.35
LEAST_GAIN = 1.25
"""A move must bring the edges' correlation to `LEAST_LIKENESS`, and raise it by this factor."""
_GRID = 4


def misalignment(image: Image, gt: Image, native_width: int = 0) -> str | None:
    """How the two differ, or None if no shift or flip fits their edges clearly better.

    Shifts are in the pixels of `native_width`, if the images have been shrunk from it.
    """
    a, b = _edges(image), _edges(gt)
    height, width = a.shape[:2]
    if min(height, width) < 24 or a.shape != b.shape:
        return None
    scale = (native_width or size_of(gt)[0]) / width
    if shift := _shift(a, b, (0, 0, width, height), max(width, height) // 4):
        return f"shifted by about {shift * scale:.0f} px"
    still = _likeness(a, b)
    for how, axes in (("mirrored", (1,)), ("upside down", (0,)), ("turned by 180°", (0, 1))):
        signs = np.array([-1 if axis in axes else 1 for axis in (1, 0)], np.float32)
        if _likeness(np.flip(a, axes) * signs, b) > max(LEAST_LIKENESS, 2 * still):
            return how
    if min(height, width) < 24 * _GRID:
        return None
    # A zoom or a turn moves each cell its own way. A few cells alone may be moving shadows.
    across, down = width // _GRID, height // _GRID
    cells = [
        _shift(a, b, (column * across, row * down, across, down), max(width, height) // 24)
        for row, column in product(range(_GRID), repeat=2)
    ]
    if 2 * len(shifts := list(filter(None, cells))) >= len(cells):
        return f"parts are shifted by about {np.median(shifts) * scale:.0f} px"
    return None


def _edges(image: Image) -> Image:
    """Gradients of the log brightness, evened out so that no shadow's edge outweighs the rest."""
    grey = np.log(brightness(to_float(shrink(image, SIDE))) + 0.03)
    grey = cv2.GaussianBlur(grey, (0, 0), 0.8)
    grey = cv2.subtract(grey, cv2.GaussianBlur(grey, (0, 0), 3))
    slopes = np.dstack([cv2.Sobel(grey, -1, 1, 0), cv2.Sobel(grey, -1, 0, 1)])
    strength = cv2.magnitude(slopes[..., 0], slopes[..., 1])
    return slopes / (strength + strength.mean() + 1e-3)[..., None]


def _likeness(a: Image, b: Image) -> float:
    return float((a * b).sum() / max(math.sqrt((a * a).sum() * (b * b).sum()), 1e-6))


def _shift(a: Image, b: Image, box: tuple[int, int, int, int], reach: int) -> float | None:
    """The length of the shift that clearly fits a box of `a` best onto `b`, if there is one."""
    left, top, width, height = box
    part = np.ascontiguousarray(a[top : top + height, left : left + width])
    padded = cv2.copyMakeBorder(b, reach, reach, reach, reach, cv2.BORDER_CONSTANT)
    around = padded[top : top + height + 2 * reach, left : left + width + 2 * reach]
    likeness = cv2.matchTemplate(around, part, cv2.TM_CCORR_NORMED)
    _, best, _, (x, y) = cv2.minMaxLoc(likeness)
    length = math.hypot(x - reach, y - reach)
    is_clear = best > max(LEAST_LIKENESS, LEAST_GAIN * likeness[reach, reach])
    return length if is_clear and length >= LEAST_SHIFT else None
