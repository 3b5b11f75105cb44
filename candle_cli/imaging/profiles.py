"""ICC colour profiles, through LittleCMS. The profile None stands for sRGB."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product

import imagecodecs
import numpy as np

from candle_cli.imaging.arrays import Image, convert
from candle_cli.imaging.color import to_linear
from candle_cli.imaging.tiling import strips

_SPACES = {1: "gray", 3: "rgb", 4: "cmyk"}
_PROBES = np.array([list(product((40, 128, 200), repeat=3))], np.uint8)
_TOLERANCE = 3
"""The many copies of sRGB's profile differ by up to this many levels of 255."""
_STRIP_PIXELS = 2_000_000

_D65 = (0.3127, 0.329)
_SRGB_PRIMARIES = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
# The code points of ITU-T H.273. Viewers take an unspecified value, 2, for sRGB's.
_PRIMARIES = {
    1: _SRGB_PRIMARIES,
    2: _SRGB_PRIMARIES,
    5: (0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    12: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0} | dict.fromkeys((1, 2, 6, 13, 14, 15))
"""None is sRGB's tone curve, with which viewers also show the curves of video."""


def transform(pixels: Image, source: bytes | None, target: bytes | None = None) -> Image:
    """Convert grey, RGB or CMYK pixels to the RGB profile `target`, and clip them to its gamut."""
    result = np.empty((*pixels.shape[:2], 3), pixels.dtype)
    space = _SPACES[pixels.shape[2]]
    # In 16 bits, LittleCMS interpolates in a coarse table. Its floating-point path is exact.
    dtype = np.float32 if space == "rgb" and pixels.dtype == np.uint16 else pixels.dtype
    for rows in strips(len(pixels), max(1, _STRIP_PIXELS // pixels.shape[1])):
        strip = np.ascontiguousarray(convert(pixels[rows], dtype))
        converted = imagecodecs.cms_transform(
            strip[..., 0] if space == "gray" else strip,
            source or srgb(),
            target or srgb(),
            colorspace=space,
            outcolorspace="rgb",
        )
        result[rows] = convert(
            converted.clip(0, 1) if dtype == np.float32 else converted, pixels.dtype
        )
    return result


@lru_cache(64)
def can_transform(source: bytes | None, target: bytes | None, channels: int = 3) -> bool:
    try:
        transform(np.zeros((1, 1, channels), np.uint8), source, target)
    except imagecodecs.CmsError:
        return False
    return True


@lru_cache(64)
def same_colours(first: bytes | None, second: bytes | None = None) -> bool:
    """Whether two RGB profiles give each pixel the same colour."""
    if first == second:
        return True
    return bool(np.abs(transform(_PROBES, first, second) - _PROBES.astype(int)).max() <= _TOLERANCE)


@lru_cache(64)
def has_usual_curve(profile: bytes | None) -> bool:
    """Whether its tone curve is near sRGB's. Linear light, for one, needs more than 8 bits."""
    return abs(int(transform(np.full((1, 1, 3), 64, np.uint8), profile)[0, 0, 1]) - 64) < 24


def wide() -> bytes | None:
    """Rec. 2020's primaries with sRGB's curve, for colours that must leave their own profile."""
    return of_code_points(9, 13)


@cache
def srgb() -> bytes:
    return imagecodecs.cms_profile("srgb")


@cache
def adobe_rgb() -> bytes:
    return imagecodecs.cms_profile("adobergb")


def of_code_points(primaries: int, transfer: int) -> bytes | None:
    """The profile that a PNG's cICP or a HEIC's nclx names. HDR raises a `KeyError`."""
    return of_chromaticities((*_D65, *_PRIMARIES[primaries]), _GAMMAS[transfer])


@lru_cache(64)
def of_chromaticities(points: Sequence[float] | None, gamma: float | None) -> bytes | None:
    """`points` are x and y of white, red, green and blue. None stands for sRGB's values."""
    white, *primaries = np.reshape(points or (*_D65, *_SRGB_PRIMARIES), (4, 2)).tolist()
    profile = imagecodecs.cms_profile(
        "rgb",
        whitepoint=[*white, 1],
        primaries=[value for point in primaries for value in (*point, 1)],
        gamma=gamma,
        transferfunction=None if gamma else convert(to_linear(np.linspace(0, 1, 4096)), np.uint16),
    )
    return None if same_colours(profile) else profile
