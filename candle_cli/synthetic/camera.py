"""A simple camera model: exposure, and the steps from linear light to a saved 8-bit image."""

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert
from candle_cli.imaging.color import brightest_channel, brightness, to_srgb
from candle_cli.imaging.tiling import strips
from candle_cli.synthetic.relief import log_uniform

GT_LEVEL = 0.85
"""The `white_level` that a ground truth is exposed to, in linear light."""
STUDIO_LEVEL = 0.72
"""The same for a scene on white paper. It is about 0.87 in sRGB, as in the challenge's data."""


def white_level(light: Image) -> float:
    """The 99th percentile of the brightest channel, from a sample of a large image."""
    step = 1 + max(light.shape) // 512
    values = brightest_channel(light[::step, ::step]).ravel()
    rank = int(0.99 * (len(values) - 1))
    return max(float(np.partition(values, rank)[rank]), 1e-4)


def expose(light: Image, level: float = GT_LEVEL) -> Image:
    """Scale an image to a `white_level`. With one fixed level, a model need not guess exposure."""
    return light * (level / white_level(light))


def draw_level(rng: Generator, *, harsh: bool = False) -> float:
    """A random exposure: mostly correct, sometimes dim or clipped. Harsh light clips more often."""
    if harsh and rng.random() < 0.85:
        return log_uniform(rng, 0.55, 1.7)
    return rng.uniform(0.5, 1.15) if rng.random() < 0.6 else log_uniform(rng, 0.15, 1.4)


def outside_gamut(colours: Image, rng: Generator) -> Image:
    """Saturate colours as narrow-band LEDs are: so much that one channel can be negative."""
    top = colours.max(1, keepdims=True)
    saturated = top * (colours - colours.min(1, keepdims=True)) / np.ptp(colours, axis=1)[:, None]
    return top + (saturated - top) * np.float32(rng.triangular(0.95, 1, 1.25))


def develop(light: Image, rng: Generator, *, harsh: bool = False) -> Image:
    """Clip and encode as 8-bit sRGB, with random crosstalk, tone curve, noise and JPEG artefacts.

    `harsh` light usually gets a steep S-shaped tone curve, which deepens its shadows.
    """
    if not harsh and rng.random() < 0.15:
        light = light + (brightness(light)[..., None] - light) * rng.uniform(0, 0.06)
    image = np.empty_like(light)
    for rows in strips(len(light), 256):  # Strips save memory on large images.
        image[rows] = to_srgb(light[rows])
    if rng.random() < (0.75 if harsh else 0.15):
        contrast = rng.uniform(0, 0.7 if harsh else 0.3)
        for rows in strips(len(light), 256):
            part = image[rows]
            part += (part * part * (3 - 2 * part) - part) * contrast
    if rng.random() < 0.2:
        image += rng.standard_normal(image.shape, np.float32) * rng.uniform(0, 0.008)
    stored = convert(image, np.uint8)
    if rng.random() < 0.08:
        full_chroma = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(80, 98)), *full_chroma]
        saved = cv2.imdecode(cv2.imencode(".jpg", stored, options)[1], cv2.IMREAD_COLOR)
        stored = stored if saved is None else saved
    return stored
