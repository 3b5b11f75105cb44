"""The low band of a 2-D wavelet transform, as PyWavelets defines it, with OpenCV's filters."""

from functools import cache

import cv2
import numpy as np
import pywt

from candle_cli.imaging.arrays import Image

_STRIP_VALUES = 250_000
"""A strip of this size stays in the CPU's cache."""


@cache
def _filters(wavelet: str) -> tuple[Image, Image]:
    """The analysis and synthesis low-pass filters, reversed, since OpenCV correlates."""
    bank = pywt.Wavelet(wavelet)
    return np.array(bank.dec_lo[::-1], np.float32), np.array(bank.rec_lo[::-1], np.float32)


def _strips(count: int, values_per_row: int) -> list[tuple[int, int]]:
    step = max(32, _STRIP_VALUES // values_per_row)
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def _correlate(image: Image, across: Image, down: Image) -> Image:
    return cv2.sepFilter2D(image, cv2.CV_32F, across, down, anchor=(0, 0))


def low_band(image: Image, wavelet: str) -> Image:
    """`pywt.dwt2(image, wavelet, axes=(0, 1))[0]` of an H×W×3 image, in float32."""
    taps = _filters(wavelet)[0]
    size = len(taps)
    height, width = ((side + size - 1) // 2 for side in image.shape[:2])
    rows = np.pad(np.arange(len(image)), (size - 2, size - 1), "symmetric")
    low = np.empty((height, width, 3), np.float32)
    for top, bottom in _strips(height, image[0].size):
        strip = image[rows[2 * top : 2 * bottom + size - 2]]
        strip = cv2.copyMakeBorder(strip, 0, 0, size - 2, size - 1, cv2.BORDER_REFLECT)
        filtered = _correlate(strip, taps, taps)[: 2 * (bottom - top) : 2, : 2 * width]
        # Every other column. OpenCV copies pixels several times as fast as NumPy does.
        low[top:bottom] = cv2.resize(
            filtered, (width, bottom - top), interpolation=cv2.INTER_NEAREST
        )
    return low


def expand(low: Image, wavelet: str, rows: slice, width: int) -> Image:
    """The inverse transform of a low band with no detail, in `rows`. Their start must be even."""
    taps = _filters(wavelet)[1]
    count = rows.stop - rows.start
    strip = low[rows.start // 2 : (rows.stop + len(taps) - 1) // 2]
    result = np.empty((count, strip.shape[1], 6), np.float32)
    phases = taps[1::2], taps[::2]
    for row, down in enumerate(phases):
        pair = cv2.merge([_correlate(strip, across, down) for across in phases])
        result[row::2] = pair[: (count - row + 1) // 2]
    return result.reshape(count, -1, 3)[:, :width]
