"""A blend: a weight for each member, or for each member and wavelet band."""

from collections.abc import Sequence
from typing import Self

import cv2
import numpy as np
import pywt
from pydantic import Field, NonNegativeFloat, model_validator

from candle_cli.imaging.images import Image, convert, full_scale, to_float
from candle_cli.imaging.tiling import strips
from candle_cli.runtime.schema import Settings, Stored

BLEND_FILE = "blend.json"
WAVELET = "sym4"
LEVELS = 5


class MemberWeights(Settings):
    name: str
    weights_sha256: str | None = None
    weights: tuple[NonNegativeFloat, ...] = Field(min_length=1, max_length=11)
    """One for all bands; or the low band's, then each level's detail from coarse to fine."""


class Blend(Stored):
    wavelet: str = WAVELET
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


def decompose(plane: Image, levels: int, wavelet: str = WAVELET) -> list[Image]:
    """The low band, then each level's three detail bands stacked, from coarse to fine."""
    bands = []
    for _ in range(levels):
        plane, details = pywt.dwt2(plane, wavelet)
        bands.append(np.stack(details))
    return [plane, *reversed(bands)]


def blend_images(images: Sequence[Image], weights: Image, wavelet: str = WAVELET) -> Image:
    """The 8-bit blend. `weights` is members × bands, and nothing is rounded before the end."""
    height, width = images[0].shape[:2]
    result = np.empty((height, width, 3), np.uint8)
    if weights.shape[1] == 1:
        for rows in strips(height, max(1, 100_000 // width)):
            result[rows] = _weighted_mean([image[rows] for image in images], weights[:, 0])
        return result
    for channel in range(3):
        total: list[Image] = []
        for image, shares in zip(images, weights.tolist(), strict=True):
            bands = decompose(to_float(image[..., channel]), len(shares) - 1, wavelet)
            for index, (band, share) in enumerate(zip(bands, shares, strict=True)):
                band *= share
                if total:
                    band += total[index]
            total = bands
        plane = pywt.waverec2([total[0], *map(tuple, total[1:])], wavelet)
        result[..., channel] = convert(plane[:height, :width], np.uint8)
    return result


def _weighted_mean(images: Sequence[Image], weights: Image) -> Image:
    total = np.zeros(images[0].shape, np.float32)
    for image, weight in zip(images, weights, strict=True):
        cv2.scaleAdd(
            image.astype(np.float32), weight * 255 / full_scale(image.dtype), total, dst=total
        )
    return cv2.convertScaleAbs(total)
