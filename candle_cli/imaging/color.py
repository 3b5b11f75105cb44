"""Colour: sRGB and linear light, and brightness."""

from functools import cache

import numpy as np

from candle_cli.imaging.arrays import Image, full_scale


def to_linear(image: Image) -> Image:
    """Decode an sRGB image of any dtype to linear light from 0 to 1."""
    if np.issubdtype(image.dtype, np.integer):
        return _linear_table(int(full_scale(image.dtype))).take(image)
    return np.where(image <= 0.04045, image / 12.92, ((image + 0.055) / 1.055) ** 2.4)


@cache
def _linear_table(white: int) -> Image:
    return to_linear(np.arange(white + 1) / white).astype(np.float32)


def to_srgb(light: Image) -> Image:
    """Encode linear light as sRGB. Values outside 0 to 1 are clipped, as by a sensor."""
    light = np.clip(light, 0, 1)
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def brightest_channel(image: Image) -> Image:
    # Many times faster than reducing the last axis.
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def brightness(image: Image) -> Image:
    return (image[..., 0] + image[..., 1] + image[..., 2]) / 3


def luminance(light: Image) -> Image:
    """H×W×1: how bright linear sRGB looks."""
    return light @ np.array([[0.2126], [0.7152], [0.0722]], np.float32)


def luma(image: Image) -> Image:
    """H×W×1 float32: the Y of BT.601's YCbCr, from 16/255 to 235/255, not rounded."""
    weights = np.array([65.481, 128.553, 24.966], np.float32) / np.float32(
        255 * full_scale(image.dtype)
    )
    y = np.full(image.shape[:2], 16 / 255, np.float32)
    for channel, weight in enumerate(weights):
        y += image[..., channel] * weight
    return y[..., None]


def mean_saturation(light: Image) -> float:
    """The saturation of an image's mean colour: 0 if it averages to grey, and at most 1."""
    mean = light.reshape(-1, 3).mean(0)
    return float(np.ptp(mean) / max(mean.max(), 1e-6))
