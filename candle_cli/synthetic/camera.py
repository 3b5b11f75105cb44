"""A simple camera model: exposure, and the steps from linear light to a saved 8-bit image."""

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert
from candle_cli.imaging.color import brightest_channel, brightness, to_srgb
from candle_cli.imaging.tiling import strips
from candle_cli.synthetic.relief import log_uniform

GT_LEVEL = 0.8
"""The `white_level` of a well exposed image, in linear light."""
LINEAR_BLACK = 0.004
"""Added before dividing one image by another, so that noise in black pixels stays small."""
_TOE = 0.01
"""Below this level of linear light, a tone curve adds little contrast."""


def _meter_readings(light: Image) -> Image:
    """The brightest channel of each pixel or, in a large image, of a sample of the pixels."""
    step = 1 + max(light.shape) // 512
    return brightest_channel(light[::step, ::step])


def white_level(light: Image) -> float:
    """The 99th percentile of the brightest channel."""
    values = _meter_readings(light).ravel()
    rank = int(0.99 * (len(values) - 1))
    return max(float(np.partition(values, rank)[rank]), 1e-4)


def expose(light: Image, level: float = GT_LEVEL) -> Image:
    """Scale an image to a `white_level`."""
    return light * (level / white_level(light))


def metered_gain(light: Image, gt: Image) -> float:
    """The gain that makes `light` as bright as `gt` on average, as a camera's meter would.

    It is lower if the highlights would then be more than a stop brighter than those of `gt`.
    """
    mean, wanted = (float(_meter_readings(each).mean()) for each in (light, gt))
    return min(wanted / max(mean, 1e-6), 2 * white_level(gt) / white_level(light))


def gain_where_lit(light: Image, gt: Image) -> Image:
    """The gain for each channel that makes the well lit parts of `light` equal to `gt`."""
    step = 1 + max(light.shape) // 64
    light, gt = (image[::step, ::step].reshape(-1, 3) + LINEAR_BLACK for image in (light, gt))
    # Bright surfaces count most, as they do for a camera's meter.
    order = np.argsort(brightness(light) / brightness(gt))
    share = np.cumsum(brightness(gt)[order]) / brightness(gt).sum()
    first, last = np.searchsorted(share, [0.55, 0.85])
    lit = order[first : last + 1]
    return np.asarray(gt[lit].sum(0) / np.maximum(light[lit].sum(0), 1e-6))


def outside_gamut(colours: Image, rng: Generator) -> Image:
    """Saturate colours as narrow-band LEDs are: so much that one channel can be negative."""
    top = colours.max(1, keepdims=True)
    saturated = top * (colours - colours.min(1, keepdims=True)) / np.ptp(colours, axis=1)[:, None]
    return top + (saturated - top) * np.float32(rng.triangular(0.95, 1, 1.25))


def _through_tone_curve(light: Image, gt: Image, contrast: float, ceiling: float) -> Image:
    """Apply a camera's S-shaped curve to the difference in exposure between `light` and `gt`.

    The ground truth has been through that curve already, so it is the curve's fixed point. A shadow
    comes out deeper on a dark surface and lighter on a white one, and highlights roll off towards
    `ceiling`, or towards a little above the ground truth where that is brighter.
    """
    gt = np.minimum(gt, 1) + 1e-6
    slope = 1 + (contrast - 1) * gt / (gt + _TOE)
    exposed = gt * (np.maximum(light + 1e-6, 0) / gt) ** slope
    headroom = np.maximum(ceiling - gt, 0.1)
    return (gt + headroom) * exposed / (headroom + exposed)


def develop(light: Image, gt: Image, rng: Generator, *, curve_probability: float = 0.0) -> Image:
    """Clip and encode as 8-bit sRGB, with a random tone curve, noise and JPEG artefacts."""
    has_curve = rng.random() < curve_probability
    contrast, ceiling = rng.triangular(1, 1.3, 1.45), 0.85 + log_uniform(rng, 0.06, 0.6)
    image = np.empty_like(light)
    for rows in strips(len(light), 256):  # Strips save memory on large images.
        part = light[rows]
        image[rows] = to_srgb(
            _through_tone_curve(part, gt[rows], contrast, ceiling) if has_curve else part
        )
    if rng.random() < 0.2:
        image += rng.standard_normal(image.shape, np.float32) * rng.uniform(0, 0.008)
    stored = convert(image, np.uint8)
    if rng.random() < 0.08:
        full_chroma = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(80, 98)), *full_chroma]
        saved = cv2.imdecode(cv2.imencode(".jpg", stored, options)[1], cv2.IMREAD_COLOR)
        stored = stored if saved is None else saved
    return stored
