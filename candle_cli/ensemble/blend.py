"""A blend: a weight for each member, or for each member and wavelet band."""

import math
from collections.abc import Sequence
from typing import Self

import cv2
import numpy as np
import pywt
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from candle_cli.ensemble.wavelets import expand, low_band
from candle_cli.imaging.arrays import Image, full_scale
from candle_cli.imaging.sizes import Size
from candle_cli.runtime.settings import Settings, Stored

BLEND_FILE = "blend.json"
WAVELET = "sym4"
LEVELS = 5
_SAME_SCALE = 0.1
"""Sizes that differ by less than this many octaves have the same bands."""


class MemberWeights(Settings):
    name: str
    weights_sha256: str | None = None
    weights: tuple[NonNegativeFloat, ...] = Field(min_length=1, max_length=11)
    """One for all bands; or the low band's, then each level's detail from coarse to fine."""


class Blend(Stored):
    format_version: int = 2
    wavelet: str = WAVELET
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The width and height at which the bands are counted. None counts them in pixels."""
    extra_data: bool = False
    """Whether it was fitted on extra data."""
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
        """members × bands. Each band's weights sum to 1."""
        weights = np.array([member.weights for member in self.members])
        return weights / weights.sum(0)

    @property
    def used(self) -> list[bool]:
        """Whether each member has any weight."""
        return [any(member.weights) for member in self.members]

    def matrix_at(self, size: Size) -> Image:
        """The weights for the same bands of the scene, in an image of another size."""
        weights = self.matrix
        levels = weights.shape[1] - 1
        return weights @ band_shares(levels, self.size, size) if self.size and levels else weights


def band_shares(levels: int, size: Size, other: Size) -> Image:
    """The bands at `size` × the bands at `other`: how much of each of the latter lies in each.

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


def blend_images(images: Sequence[Image], weights: Image, wavelet: str = WAVELET) -> Image:
    """The 8-bit blend. `weights` is members × bands, and nothing is rounded before the end.

    No detail band is computed: each is the difference of two low bands. So the blend is the finest
    band's weighted sum, plus at each level the low bands, weighted by how the weights change there.
    """
    scales = np.array([255 / full_scale(image.dtype) for image in images])
    steps = np.diff(weights[:, ::-1] * scales[:, None], prepend=0).T
    depth = max(np.flatnonzero(steps.any(1)))
    pyramid = [list(images)]
    for _ in range(depth):
        pyramid.append([low_band(image, wavelet) for image in pyramid[-1]])
    coarser = None
    for level in range(depth, -1, -1):
        bands = pyramid.pop()
        height, width = bands[0].shape[:2]
        result = np.empty((height, width, 3), np.float32 if level else np.uint8)
        step = 2 * max(8, 50_000 // width)
        for top in range(0, height, step):
            rows = slice(top, min(top + step, height))
            if coarser is None:
                total: Image = np.zeros(result[rows].shape, np.float32)
            else:
                total = expand(coarser, wavelet, rows, width)
            for band, weight in zip(bands, steps[level], strict=True):
                if weight:
                    total = cv2.scaleAdd(band[rows].astype(np.float32, copy=False), weight, total)
            result[rows] = total if level else cv2.convertScaleAbs(cv2.max(total, (0.0,) * 4))
        coarser = result
    return result
