"""Colour: sRGB and linear light, brightness, and comparing ICC profiles."""

import io
from functools import cache, lru_cache
from itertools import product

import numpy as np
import PIL.Image
from PIL import ImageCms

from candle_cli.imaging.arrays import Image, full_scale

_PROBES = np.array([list(product((40, 128, 200), repeat=3))], np.uint8)
_TOLERANCE = 3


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


def _open_profile(profile: bytes | None) -> ImageCms.ImageCmsProfile:
    return ImageCms.ImageCmsProfile(
        io.BytesIO(profile) if profile else ImageCms.createProfile("sRGB")
    )


@lru_cache(64)
def profile_clash(first: bytes | None, second: bytes | None) -> str | None:
    """Describe how two ICC profiles differ, such as "Display P3 against sRGB".

    Return None if they give the same colours. No profile means sRGB. candle only warns about a
    difference, and never converts pixels between profiles.
    """
    if first == second:
        return None
    try:
        profiles = [_open_profile(first), _open_profile(second)]
        converted = ImageCms.profileToProfile(
            PIL.Image.fromarray(_PROBES), profiles[0], profiles[1]
        )
    except (OSError, ImageCms.PyCMSError):
        return None  # A viewer would ignore a damaged profile too.
    if np.abs(np.array(converted, int) - _PROBES).max() <= _TOLERANCE:
        return None
    titles = (
        (opened.profile.profile_description or "an unnamed profile").strip() if data else "sRGB"
        for opened, data in zip(profiles, (first, second), strict=True)
    )
    return " against ".join(titles)
