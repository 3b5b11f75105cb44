"""From linear light to the picture that a camera saves."""

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert
from candle_cli.imaging.color import brightest_channel, brightness, to_srgb
from candle_cli.imaging.tiling import strips
from candle_cli.synthetic.relief import log_uniform

TRUTH_LEVEL = 0.85
STUDIO_LEVEL = 0.72
"""The truth of a scene on white paper is exposed as the challenge's are: to about 0.87 in sRGB."""


def white_level(light: Image) -> float:
    """The 99th percentile of the brightest channel, from a sample of a large image."""
    step = 1 + max(light.shape) // 512
    values = brightest_channel(light[::step, ::step]).ravel()
    rank = int(0.99 * (len(values) - 1))
    return max(float(np.partition(values, rank)[rank]), 1e-4)


def expose(light: Image, level: float = TRUTH_LEVEL) -> Image:
    """One exposure rule for every truth, so that a model need not guess at the photographer's."""
    return light * (level / white_level(light))


def draw_level(rng: Generator, *, harsh: bool = False) -> float:
    """Mostly metered well; sometimes dim, sometimes clipped. Harsh light clips more often."""
    if harsh and rng.random() < 0.85:
        return log_uniform(rng, 0.55, 1.7)
    return rng.uniform(0.5, 1.15) if rng.random() < 0.6 else log_uniform(rng, 0.15, 1.4)


def outside_gamut(colours: Image, rng: Generator) -> Image:
    """Colours as a camera sees narrow-band LEDs: so far from grey that a channel is negative."""
    top = colours.max(1, keepdims=True)
    saturated = top * (colours - colours.min(1, keepdims=True)) / np.ptp(colours, axis=1)[:, None]
    return top + (saturated - top) * np.float32(rng.triangular(0.95, 1, 1.25))


def develop(light: Image, rng: Generator, *, harsh: bool = False) -> Image:
    """Clip and encode to 8-bit sRGB, with crosstalk, a tone curve, noise and JPEG at times.

    `harsh` light mostly gets a steep S-shaped curve, which deepens its shadows further.
    """
    if not harsh and rng.random() < 0.15:
        light = light + (brightness(light)[..., None] - light) * rng.uniform(0, 0.06)
    picture = np.empty_like(light)
    for rows in strips(len(light), 256):  # Spares a 24 MP photo several temporary copies.
        picture[rows] = to_srgb(light[rows])
    if rng.random() < (0.75 if harsh else 0.15):
        contrast = rng.uniform(0, 0.7 if harsh else 0.3)
        for rows in strips(len(light), 256):
            part = picture[rows]
            part += (part * part * (3 - 2 * part) - part) * contrast
    if rng.random() < 0.2:
        picture += rng.standard_normal(picture.shape, np.float32) * rng.uniform(0, 0.008)
    stored = convert(picture, np.uint8)
    if rng.random() < 0.08:
        full_chroma = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(80, 98)), *full_chroma]
        saved = cv2.imdecode(cv2.imencode(".jpg", stored, options)[1], cv2.IMREAD_COLOR)
        stored = stored if saved is None else saved
    return stored
