"""PSNR, SSIM and colour errors in NumPy. They work in strips, so 24 MP need little memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

import cv2
import numpy as np

from candle_cli.imaging.arrays import Image, full_scale
from candle_cli.imaging.color import brightest_channel, to_linear
from candle_cli.runtime.parallel import map_ahead

T = TypeVar("T")
Window = Literal["gaussian", "uniform", "volume"]
"""`volume` is MATLAB's: an 11×11×11 Gaussian that also spans the channels, with repeated edges."""

WINDOW_SIDES = {"gaussian": 11, "uniform": 7, "volume": 11}
LIT_LEVEL = 40 / 255
"""Colour error ignores a pixel if no channel of its ground truth is above this."""
MAX_PSNR = 60.0
"""PSNR is clamped to this when models are compared, so one perfect image cannot decide a mean."""
_STRIP_PIXELS = 400_000


def _over_strips(
    measure: Callable[[Image, Image], T], a: Image, b: Image, halo: int = 0
) -> list[T]:
    """Call `measure` on horizontal strips, in threads. The strips overlap by `halo` rows."""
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


def psnr(result: Image, gt: Image) -> float:
    """PSNR over all channels, in dB. It is infinite for equal images."""
    error = sum(_over_strips(_squared_error, result, gt)) / gt.size
    return -10 * math.log10(error) if error else math.inf


def ssim(result: Image, gt: Image, window: Window = "gaussian") -> float:
    """The mean SSIM over all channels. Apart from `volume`, it is scikit-image's, unpadded."""
    halo = WINDOW_SIDES[window] - 1
    if window == "volume":
        margins = [(halo // 2, halo // 2)] * 2 + [(0, 0)]
        result, gt = np.pad(result, margins, "edge"), np.pad(gt, margins, "edge")
    height, width = gt.shape[0] - halo, gt.shape[1] - halo
    return sum(_over_strips(partial(_ssim_sum, window), result, gt, halo)) / (
        gt.shape[2] * height * width
    )


def _ssim_sum(window: Window, a: Image, b: Image) -> float:
    side = WINDOW_SIDES[window]
    is_gaussian = window != "uniform"
    taps = cv2.getGaussianKernel(side, 1.5) if is_gaussian else np.full(side, 1 / side)
    # The uniform window uses the sample covariance, and the Gaussian the population covariance.
    unbias = 1 if is_gaussian else side**2 / (side**2 - 1)
    inside = slice(side // 2, -(side // 2))
    across_channels = cv2.sepFilter2D(
        np.eye(3), -1, taps, np.ones(1), borderType=cv2.BORDER_REPLICATE
    )

    def local_mean(values: Image) -> Image:
        means = cv2.sepFilter2D(values, -1, taps, taps)[inside, inside]
        return means @ across_channels if window == "volume" and means.ndim == 3 else means

    total = 0.0
    # Work in blocks that are small enough for the CPU cache.
    for left in range(0, a.shape[1] - side + 1, 256):
        x, y = (_unit_range(image[:, left : left + 255 + side]) for image in (a, b))
        mean_x, mean_y = local_mean(x), local_mean(y)
        means, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
        covariance = unbias * (local_mean(x * y) - means)
        variances = unbias * (local_mean(x * x + y * y) - squares)
        numerator = (2 * means + 0.01**2) * (2 * covariance + 0.03**2)
        total += float((numerator / ((squares + 0.01**2) * (variances + 0.03**2))).sum())
    return total


def lab_mae(result: Image, gt: Image) -> float:
    """The absolute difference in CIELAB, summed over L, a and b, and averaged over the pixels."""
    from skimage.color import rgb2lab  # Slow to import.

    def error_sum(a: Image, b: Image) -> float:
        return float(np.abs(rgb2lab(_unit_range(a)) - rgb2lab(_unit_range(b))).sum())

    return sum(_over_strips(error_sum, result, gt)) / (gt.shape[0] * gt.shape[1])


def colour_error(result: Image, gt: Image) -> float:
    """The mean angle between linear RGB pixels, in degrees, where the ground truth is not dark.

    It is NaN if the ground truth is dark everywhere. A black pixel in the result counts as 90°.
    """
    total, count = np.sum(_over_strips(_angle_sum, result, gt), 0)
    return float(total / count) if count else math.nan


def _angle_sum(result: Image, gt: Image) -> tuple[float, int]:
    is_lit = brightest_channel(gt) > round(LIT_LEVEL * full_scale(gt.dtype), 6)
    a, b = (to_linear(image[is_lit]).astype(np.float64) for image in (result, gt))
    dot, a_square, b_square = (np.einsum("ij,ij->i", *pair) for pair in ((a, b), (a, a), (b, b)))
    cosines = dot / np.maximum(np.sqrt(a_square * b_square), 1e-30)
    return float(np.degrees(np.arccos(np.clip(cosines, -1, 1))).sum()), len(cosines)
