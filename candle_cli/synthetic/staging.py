"""Composing new scenes from a few photos, so that a model cannot memorise a small set.

A photo may stay as it is, get a dark background, or become a table with objects on it.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.color import brightest_channel, brightness
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic import camera, lamps
from candle_cli.synthetic.relief import (
    Relief,
    blur,
    dome,
    foreground,
    guess_height,
    log_uniform,
    smooth_noise,
)
from candle_cli.synthetic.scenes import SculptedScene

View = Callable[[float, float], Image]
"""Returns a linear crop of a random photo. The arguments bound its side, as fractions of the
photo's.
"""


def neutralise(photo: Image) -> Image:
    """Remove a mild colour cast from a linear photo, estimated from its bright grey pixels."""
    pixels = photo[::4, ::4]
    top, level = brightest_channel(pixels), brightness(pixels)
    is_grey = (
        (pixels.min(2) > 0.55 * top) & (level > 0.35 * camera.white_level(pixels)) & (top < 0.98)
    )
    if is_grey.mean() < 0.03:
        return photo
    cast = np.median(pixels[is_grey] / level[is_grey][:, None], 0)
    # Remove only most of the cast: cream and pale wood are real colours too.
    return photo / cast**0.8


def _outline(size: Size, radius: float, rng: Generator) -> Image:
    """The mask of one object: a blob, a polygon, or a bent rod."""
    mask = np.zeros(size[::-1], np.uint8)
    shape = rng.choice(["blob", "polygon", "rod"], p=[0.4, 0.35, 0.25])
    corners = 24 if shape == "blob" else int(rng.choice([3, 4, 4, 4, 5, 6]))
    angles = np.arange(corners) * 2 * np.pi / corners + np.pi / 4
    wobble = sum(rng.normal(0, 0.07) * np.sin(n * angles + rng.uniform(0, 7)) for n in (2, 3, 5))
    points = radius * (1 + wobble) * (np.cos(angles) + 1j * np.sin(angles) * rng.uniform(0.4, 1))
    spread = 0.4 if radius < 0.3 * max(size) else 0.1
    centre = complex(*(np.array(size) * rng.uniform(0.5 - spread, 0.5 + spread, 2)))
    points = points * np.exp(1j * rng.uniform(0, 7)) + centre
    path = [np.stack([points.real, points.imag], 1).round().astype(np.int32)]
    if shape == "rod":
        cv2.polylines(mask, path, False, 255, 1 + int(radius * rng.uniform(0.05, 0.4)), cv2.LINE_AA)
    else:
        cv2.fillPoly(mask, path, 255, cv2.LINE_AA)
    return mask.astype(np.float32) / 255


def material(view: View, rng: Generator) -> Image:
    """A random surface: a close-up of a photo, one colour from a photo, or a grey."""
    texture = view(0.12, 0.5)
    kind = rng.random()
    if kind < 0.5:
        return texture
    colour = texture[rng.integers(texture.shape[0]), rng.integers(texture.shape[1])] + 0.01
    if kind > 0.8:
        colour = np.full(3, log_uniform(rng, 0.08, 0.9), np.float32)
    grain = brightness(texture) + 0.02
    return (grain / grain.mean())[..., None] ** rng.uniform(0, 0.4) * colour


def _paint(below: Image, above: Image, mask: Image) -> Image:
    return below + (above - below) * mask[..., None]


def stage(view: View, rng: Generator) -> SculptedScene:
    """Compose a random scene."""
    layout = rng.choice(["photo", "table", "dark"], p=[0.58, 0.27, 0.15])
    is_photo = layout == "photo" or (layout == "dark" and rng.random() < 0.4)
    albedo = view(0.35, 1.0) if is_photo else material(view, rng)
    size, side = size_of(albedo), max(albedo.shape)
    if rng.random() < 0.06:
        albedo = albedo[..., rng.permutation(3)]

    subject = foreground(albedo, rng) if is_photo else np.zeros(size[::-1], np.float32)
    if layout == "dark" and not 0.15 < subject.mean() < 0.8:
        subject = np.maximum(*(_outline(size, side * rng.uniform(0.3, 0.5), rng) for _ in range(2)))
    height = guess_height(albedo, subject, rng)
    if layout == "dark":
        backdrop = np.full(3, float(albedo.mean()) * log_uniform(rng, 0.001, 0.04), np.float32)
        albedo = _paint(backdrop, albedo, subject)
        folds = smooth_noise(size, int(rng.integers(5, 14)), rng) * (side * rng.uniform(0, 0.025))
        height += dome(subject, rng) * 0.6 + folds * subject

    built = np.zeros_like(height) if is_photo else height.copy()
    gloss = np.full_like(height, rng.uniform(0, 0.4) * (rng.random() < 0.3))
    if layout == "dark":
        gloss *= subject
    object_count = rng.integers(1, 6) if layout == "table" else rng.random() < 0.15
    for _ in range(int(object_count)):
        paint, mask = _object(view, size, rng)
        body = dome(mask, rng)
        albedo, height, built = _paint(albedo, paint, mask), height + body, built + body
        gloss += (rng.uniform(0, 0.7) * (rng.random() < 0.5) - gloss) * mask

    # A photo already holds its own ambient shading; only what we built needs ours.
    relief, sharpness = Relief(height), log_uniform(rng, 20, 200)
    albedo = camera.expose(albedo)
    gt = albedo * Relief(built).ambient()[..., None]
    if gloss.any():
        sheen = lamps.highlight(relief, np.array([0, 0, 1]), 8.0) * (8 / sharpness) * 0.5
        gt += blur(sheen * gloss, 0.7)[..., None]
    exposure = camera.GT_LEVEL / camera.white_level(gt)
    return SculptedScene(gt * exposure, albedo * exposure, relief, gloss * exposure, sharpness)


def _object(view: View, size: Size, rng: Generator) -> tuple[Image, Image]:
    """The colours and the mask of an object for the table: a photo's subject, or a shape."""
    if rng.random() < 0.35:
        photo = view(0.7, 1.0)
        scale = rng.uniform(0.35, 0.8)
        x, y = np.array(size) * rng.uniform(0, 1 - scale, 2)
        place = np.array([[scale, 0, x], [0, scale, y]])
        paint = cv2.warpAffine(photo, place, size, borderMode=cv2.BORDER_REPLICATE)
        return paint, cv2.warpAffine(foreground(photo, rng), place, size)
    return material(view, rng), _outline(size, max(size) * log_uniform(rng, 0.07, 0.32), rng)
