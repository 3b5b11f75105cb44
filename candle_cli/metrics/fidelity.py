"""PSNR, SSIM and colour error. They work in strips, so a 24 MP pair needs little memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

import cv2
import numpy as np

from candle_cli.imaging.colour import brightest_channel, to_linear
from candle_cli.imaging.images import Image, full_scale
from candle_cli.runtime.parallel import map_ahead

T = TypeVar("T")
Window = Literal["gaussian", "uniform"]

WINDOW_SIDES = {"gaussian": 11, "uniform": 7}
LIT_LEVEL = 40 / 255
MAX_PSNR = 60.0
"""A cap for choosing between models, where one perfect image would make a mean infinite."""
_STRIP_PIXELS = 400_000


def _over_strips(
    measure: Callable[[Image, Image], T], a: Image, b: Image, halo: int = 0
) -> list[T]:
    rows = max(32, _STRIP_PIXELS // a.shape[1])
    strips = [slice(top, top + rows + halo) for top in range(0, a.shape[0] - halo, rows)]
    if len(strips) == 1:
        return [measure(a, b)]
    return list(map_ahead(lambda strip: measure(a[strip], b[strip]), strips))


def _unit_range(image: Image) -> Image:
    return np.divide(image, full_scale(image.dtype), dtype=np.float64)


def _squared_error(a: Image, b: Image) -> float:
    if a.dtype == b.dtype:
        return cv2.norm(a, b, cv2.NORM_L2SQR) / full_scale(a.dtype) ** 2
    return cv2.norm(_unit_range(a), _unit_range(b), cv2.NORM_L2SQR)


def psnr(prediction: Image, gt: Image) -> float:
    """Over all channels, in dB. Infinite for equal images."""
    error = sum(_over_strips(_squared_error, prediction, gt)) / gt.size
    return -10 * math.log10(error) if error else math.inf


def ssim(prediction: Image, gt: Image, window: Window = "gaussian") -> float:
    """scikit-image's value: the mean over channels, wherever the window fits."""
    halo = WINDOW_SIDES[window] - 1
    height, width = gt.shape[0] - halo, gt.shape[1] - halo
    return sum(_over_strips(partial(_ssim_sum, window), prediction, gt, halo)) / (
        gt.shape[2] * height * width
    )


def _ssim_sum(window: Window, a: Image, b: Image) -> float:
    side = WINDOW_SIDES[window]
    is_gaussian = window == "gaussian"
    taps = cv2.getGaussianKernel(side, 1.5) if is_gaussian else np.full(side, 1 / side)
    # scikit-image's default window takes the sample covariance; the Gaussian, the population's.
    unbias = 1 if is_gaussian else side**2 / (side**2 - 1)
    inside = slice(side // 2, -(side // 2))

    def local_mean(values: Image) -> Image:
        return cv2.sepFilter2D(values, -1, taps, taps)[inside, inside]

    total = 0.0
    # Blocks small enough to stay in the cache.
    for left in range(0, a.shape[1] - side + 1, 256):
        x, y = (_unit_range(image[:, left : left + 255 + side]) for image in (a, b))
        mean_x, mean_y = local_mean(x), local_mean(y)
        means, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
        covariance = unbias * (local_mean(x * y) - means)
        variances = unbias * (local_mean(x * x + y * y) - squares)
        above = (2 * means + 0.01**2) * (2 * covariance + 0.03**2)
        total += float((above / ((squares + 0.01**2) * (variances + 0.03**2))).sum())
    return total


def colour_error(prediction: Image, gt: Image) -> float:
    """The mean angle between linear RGB pixels, in degrees, where the truth is not dark.

    NaN if the truth is dark everywhere. A black pixel has no colour, and counts as 90°.
    """
    total, count = np.sum(_over_strips(_angle_sum, prediction, gt), 0)
    return float(total / count) if count else math.nan


def _angle_sum(prediction: Image, gt: Image) -> tuple[float, int]:
    is_lit = brightest_channel(gt) > round(LIT_LEVEL * full_scale(gt.dtype), 6)
    a, b = (to_linear(image[is_lit]).astype(np.float64) for image in (prediction, gt))
    dot, a_square, b_square = (np.einsum("ij,ij->i", *pair) for pair in ((a, b), (a, a), (b, b)))
    cosines = dot / np.maximum(np.sqrt(a_square * b_square), 1e-30)
    return float(np.degrees(np.arccos(np.clip(cosines, -1, 1))).sum()), len(cosines)
