"""A blend has a weight for each member, or for each member and wavelet band.

This module holds the stored form (`blend.json`), and applies a blend to images.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Self

import cv2
import numpy as np
import pywt
from numpy.typing import DTypeLike
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from candle_cli.imaging.arrays import Image, full_scale
from candle_cli.imaging.sizes import Size
from candle_cli.runtime.settings import Settings, Stored

BLEND_FILE = "blend.json"
WAVELET = "sym4"
LEVELS = 5
_SAME_SCALE = 0.1
"""Image sizes that differ by less than this many octaves count as the same size."""
_STRIP_VALUES = 250_000
"""A strip of this size stays in the CPU's cache."""


class MemberWeights(Settings):
    name: str
    weights_sha256: str | None = None
    weights: tuple[NonNegativeFloat, ...] = Field(min_length=1, max_length=11)
    """One weight for all bands, or one per band: the low band, then details from coarse to fine."""


class Blend(Stored):
    format_version: int = 3
    wavelet: str = WAVELET
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The image size at which the bands are defined. At other sizes, they scale with the image.
    With None, the bands have a fixed size in pixels."""
    extra_data: bool = False
    """Whether it was fitted on extra data."""
    allowed: tuple[str, ...] = ()
    """The checks that were overridden to fit it."""
    members: tuple[MemberWeights, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if len({len(member.weights) for member in self.members}) > 1:
            raise ValueError("every member needs the same number of weights")
        if not all(map(sum, zip(*(member.weights for member in self.members), strict=True))):
            raise ValueError("the weights must not all be 0")
        if self.wavelet not in pywt.wavelist(kind="discrete"):
            raise ValueError(f"{self.wavelet} is not a wavelet of PyWavelets")
        return self

    @property
    def matrix(self) -> Image:
        """The weights as a members × bands array. Each band's weights sum to 1."""
        weights = np.array([member.weights for member in self.members])
        return weights / weights.sum(0)

    @property
    def used(self) -> list[bool]:
        """For each member, whether any of its weights is above 0."""
        return [any(member.weights) for member in self.members]

    def matrix_at(self, size: Size) -> Image:
        """`matrix` for an image of `size`, so that the same details of a scene get each weight."""
        weights = self.matrix
        levels = weights.shape[1] - 1
        return weights @ band_overlaps(levels, self.size, size) if self.size and levels else weights


def band_overlaps(levels: int, size: Size, other: Size) -> Image:
    """Entry [i, j] is the fraction of band j at size `other` that lies in band i at `size`.

    Detail that is finer than `size` can show counts as its finest band.
    """
    octaves = math.log2(math.prod(other) / math.prod(size)) / 2
    if abs(octaves - round(octaves)) < _SAME_SCALE:
        octaves = round(octaves)
    count = max(0, math.ceil(levels + octaves))
    # Level n of `other` spans n - 1 to n. The edges of the bands of `size` lie `octaves` higher.
    edges = np.array([-np.inf, *(np.arange(1, levels + 1) + octaves), np.inf])
    details = np.diff(np.clip(edges[:, None] - np.arange(count), 0, 1), axis=0)
    low = np.eye(levels + 1)[:, -1:]
    return np.hstack([details, low])[::-1, ::-1]


def blend_images(
    images: Sequence[Image], weights: Image, wavelet: str = WAVELET, dtype: DTypeLike = np.uint8
) -> Image:
    """Blend images into one of `dtype`, rounding only at the end. `weights` is members × bands.

    Each detail band is the difference of two low bands, so only low bands are computed. Start with
    the images' sum under the finest band's weights. Then, for each coarser level, add the images'
    low bands times the change of the weights at that level.
    """
    scales = np.array([full_scale(dtype) / full_scale(image.dtype) for image in images])
    steps = np.diff(weights[:, ::-1] * scales[:, None], prepend=0).T
    depth = max(np.flatnonzero(steps.any(1)))
    pyramid = [list(images)]
    for _ in range(depth):
        pyramid.append([low_band(image, wavelet) for image in pyramid[-1]])
    coarser = None
    for level in range(depth, -1, -1):
        bands = pyramid.pop()
        height, width = bands[0].shape[:2]
        result = np.empty((height, width, 3), np.float32 if level else dtype)
        step = 2 * max(8, 50_000 // width)
        for top in range(0, height, step):
            rows = slice(top, min(top + step, height))
            if coarser is None:
                total: Image = np.zeros(result[rows].shape, np.float32)
            else:
                total = upsample_band(coarser, wavelet, rows, width)
            for band, weight in zip(bands, steps[level], strict=True):
                if weight:
                    total = cv2.scaleAdd(band[rows].astype(np.float32, copy=False), weight, total)
            result[rows] = (
                total if level else np.rint(total.clip(0, full_scale(dtype), total), total)
            )
        coarser = result
    return result


# The low band of a 2-D wavelet transform as PyWavelets defines it, with OpenCV's faster filters.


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


def upsample_band(low: Image, wavelet: str, rows: slice, width: int) -> Image:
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
