"""Varying a photo before it is lit, so that a model cannot memorise a small set."""

import colorsys

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.color import brightness
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic.camera import LINEAR_BLACK, expose
from candle_cli.synthetic.relief import (
    Relief,
    blur,
    coordinates,
    dome,
    foreground,
    guess_height,
    log_uniform,
    smooth_noise,
)
from candle_cli.synthetic.scenes import SculptedScene


def stage(photo: Image, rng: Generator) -> SculptedScene:
    """Make a scene of a linear photo. It may lose some saturation, or get a black background."""
    size, side = size_of(photo), max(photo.shape)
    if rng.random() < 0.15:  # A camera's raw colours are duller than its JPEGs'.
        photo = photo + (brightness(photo)[..., None] - photo) * rng.uniform(0.1, 0.6)
    subject, is_on_black = foreground(photo, rng), rng.random() < 0.16
    if is_on_black:
        subject = _as_one_object(subject, rng)
    height = guess_height(photo, subject, rng)
    gloss = np.full_like(height, rng.uniform(0, 0.4) * (rng.random() < 0.3))
    if not is_on_black:
        return SculptedScene(photo, Relief(height), gloss, log_uniform(rng, 20, 200))

    if rng.random() < 0.5:
        photo = _in_one_material(photo, rng)
    folds = smooth_noise(size, int(rng.integers(5, 14)), rng) * (side * rng.uniform(0, 0.025))
    height += dome(subject, rng) * 0.6 + folds * subject
    relief = Relief(height)
    # The ground truth is lit from the front, so the sides of the object are dimmer.
    facing = relief.facing(np.array([0, 0, 1])) ** rng.uniform(0.3, 1.5)
    backdrop = float(photo.mean()) * log_uniform(rng, 0.001, 0.04)
    photo = backdrop + (photo * facing[..., None] - backdrop) * subject[..., None]
    return SculptedScene(photo, relief, gloss * subject, log_uniform(rng, 20, 200))


def _in_one_material(photo: Image, rng: Generator) -> Image:
    """The photo as if it were made of clay, wood or plastic.

    Nearly every photo has something white in it. Without objects that have nothing white, a model
    would learn to bleach whatever is brightest.
    """
    hue = rng.uniform(0.02, 0.13) if rng.random() < 0.7 else rng.random()
    colour = colorsys.hsv_to_rgb(hue, rng.uniform(0.3, 0.95), rng.uniform(0.5, 0.85))
    grain = (photo + LINEAR_BLACK) ** rng.uniform(0.35, 1)
    return expose(grain * np.array(colour, np.float32), max(colour))


def _as_one_object(mask: Image, rng: Generator) -> Image:
    """The convex hull of the mask's largest part, or a blob if that is too small or too large."""
    is_inside = (mask > 0.5).astype(np.uint8)
    outlines, _ = cv2.findContours(is_inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = np.zeros_like(is_inside)
    if outlines:
        hull = cv2.convexHull(max(outlines, key=cv2.contourArea))
        cv2.fillConvexPoly(filled, hull, 255, cv2.LINE_AA)
    shape = filled / np.float32(255)
    return shape if 0.15 < shape.mean() < 0.75 else _draw_blob(size_of(mask), rng)


def _draw_blob(size: Size, rng: Generator) -> Image:
    x, y = coordinates(size)
    edge = rng.uniform(0.3, 0.5) + 0.08 * smooth_noise(size, 5, rng)
    return np.clip((edge - np.hypot(x, y)) * max(size), 0, 1)


def draw_glints(size: Size, rng: Generator) -> Image:
    """A mask of lamps, reflections and light trails, which look white under any light."""
    mask = np.zeros(size[::-1], np.uint8)
    for _ in range(rng.integers(1, 8)):
        start = rng.uniform(0, size)
        end = start + rng.normal(0, max(size) * log_uniform(rng, 0.002, 0.2), 2)
        width = 1 + int(max(size) * log_uniform(rng, 0.003, 0.04))
        cv2.line(
            mask, start.astype(int).tolist(), end.astype(int).tolist(), 255, width, cv2.LINE_AA
        )
    return np.minimum(blur(mask / np.float32(200), rng.uniform(0.4, 1.2)), 1)[..., None]
