"""Scenes that can be lit in any colours, and `photograph`, which lights one at random.

There is one kind of `Scene` for each kind of source. All images here are in linear RGB, where the
light of several lamps simply adds up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, resize, shrink, size_of
from candle_cli.imaging.color import brightness
from candle_cli.synthetic import camera, lamps
from candle_cli.synthetic.camera import LINEAR_BLACK
from candle_cli.synthetic.relief import (
    Relief,
    blur,
    foreground,
    guess_height,
    log_uniform,
    smooth_noise,
)

SHADING_SIDE = 768
"""Shading is computed with at most this long side, and then upscaled."""


class Scene(Protocol):
    @property
    def gt(self) -> Image:
        """The scene under even white light."""

    def under(self, colours: Image, fill: Image | float, rng: Generator) -> Image:
        """The scene under one lamp per row of `colours`, and the ambient light `fill`."""


def _mix(maps: Sequence[Image], colours: Image) -> Image:
    return np.stack(maps, -1) @ colours


@dataclass(frozen=True)
class SculptedScene:
    """A photo on a height field, which gives the shading and casts the shadows."""

    gt: Image
    relief: Relief
    gloss: Image | float = 0.0
    sharpness: float = 50.0

    @classmethod
    def from_photo(cls, photo: Image, rng: Generator) -> "SculptedScene":
        """Use the photo as the ground truth, and invent a height field for it."""
        small = shrink(photo, SHADING_SIDE)
        return cls(photo, Relief(guess_height(small, foreground(small, rng), rng)))

    def under(self, colours: Image, fill: Image | float, rng: Generator) -> Image:
        is_alone = len(colours) == 1
        shines = [lamps.shine(self.relief, self.sharpness, rng, is_alone=is_alone) for _ in colours]
        diffuse = _mix([shine.diffuse for shine in shines], colours)
        lit = resize(diffuse, size_of(self.gt)) * self.gt
        lit += self.gt * (fill * float(diffuse.mean()))
        if np.any(self.gloss):
            lit += _mix([shine.highlight * self.gloss for shine in shines], colours)
        return lit


@dataclass(frozen=True)
class ShadowedScene:
    """A real white-lit pair. Each brightness range of its shading is given to another lamp."""

    gt: Image
    shadowed: Image

    def under(self, colours: Image, fill: Image | float, rng: Generator) -> Image:
        shadowed, gt = (shrink(image, SHADING_SIDE) for image in (self.shadowed, self.gt))
        sigma = max(gt.shape) / 300
        shading = (blur(brightness(shadowed), sigma) + LINEAR_BLACK) / (
            blur(brightness(gt), sigma) + LINEAR_BLACK
        )
        # The deepest shadows see one lamp, and each brighter layer of the shading sees another.
        levels = np.quantile(shading, np.sort(rng.uniform(0.05, 0.6, len(colours) - 1)))
        floors, ceilings = (0.0, *map(float, levels)), (*map(float, levels), np.inf)
        layers = [
            (np.clip(shading, floor, ceiling) - floor) * lamps.draw_beam(size_of(shading), rng)
            for floor, ceiling in zip(floors, ceilings, strict=True)
        ]
        total = np.sum(layers, 0) + 1e-6
        tint = _mix([layer / total for layer in layers], colours / colours.mean(1, keepdims=True))
        return self.shadowed * resize((tint + fill) / (1 + fill), size_of(self.gt))


@dataclass(frozen=True)
class ShotScene:
    """Shots from one viewpoint, each under another white lamp. They are tinted and summed."""

    gt: Image
    shots: Sequence[Image]

    def under(self, colours: Image, fill: Image | float, rng: Generator) -> Image:
        chosen = rng.permutation(len(self.shots))
        lit = self.gt * (fill * float(colours.sum(0).mean()))
        for index, colour in zip(chosen, colours, strict=False):
            lit += self.shots[index] * colour
        return lit


def scene_from(gt: Image, shots: Sequence[Image], rng: Generator) -> Scene:
    """The most realistic kind of scene that a ground truth and its white-lit shots allow."""
    if len(shots) > 1:
        return ShotScene(gt, shots)
    return ShadowedScene(gt, shots[0]) if shots else SculptedScene.from_photo(gt, rng)


def _flood(gt: Image, colours: Image, rng: Generator) -> Image:
    """The scene under lamps so broad that they cast no shadow."""
    size = size_of(shrink(gt, SHADING_SIDE))
    beams = _mix([lamps.draw_beam(size, rng) for _ in colours], colours)
    return camera.expose(gt * resize(beams, size_of(gt)))


def _at_night(scene: Scene, colours: Image, fill: Image | float, rng: Generator) -> Image:
    """Light each zone with one lamp, and add a white patch, like a shop window or a headlight."""
    size, contrast = size_of(scene.gt), rng.uniform(1.5, 5)
    zones = [np.exp(contrast * smooth_noise(size, 3, rng))[..., None] for _ in colours]
    total, lit = np.sum(zones, 0), np.zeros_like(scene.gt)
    for colour, zone in zip(colours, zones, strict=True):
        lit += scene.under(colour[None], fill, rng) * (zone / total)
    patch = smooth_noise(size, int(rng.integers(4, 12)), rng)
    patch = np.clip(4 * (patch - patch.max() + rng.uniform(0, 1)), 0, 1)[..., None]
    return camera.expose(lit, log_uniform(rng, 0.15, 1)) + scene.gt * patch * rng.uniform(1, 3)


def photograph(scene: Scene, lighting: lamps.Lighting, rng: Generator, gain: float = 1.0) -> Image:
    """Light the scene, and return the 8-bit image. Its ground truth is `gain` times the scene's."""
    kind, colours, fill, gt = lighting.kind, lighting.colours, lighting.fill, scene.gt * gain
    if kind == "even":
        return camera.develop(gt, gt, rng)
    lit = (
        _at_night(scene, colours, fill, rng) if kind == "night" else scene.under(colours, fill, rng)
    )
    if kind == "soft":
        lit = camera.expose(lit, log_uniform(rng, 0.1, 1.2)) + _flood(scene.gt, colours, rng)

    if lighting.hides_exposure:
        error = log_uniform(rng, 0.6, 1.35) if rng.random() < 0.85 else log_uniform(rng, 0.15, 0.8)
        lit = lit * (error * camera.metered_gain(lit, gt))
    elif kind == "sunlit":  # The camera balances the white for what the lamp lights.
        lit = lit * (camera.gain_where_lit(lit, gt) * log_uniform(rng, 1, 1.8))
        lit += rng.uniform(0, 0.012) * float(lit.mean())  # Flare in the lens lifts the blacks.
    else:
        error = log_uniform(rng, 0.33, 1.5) if kind == "white" else log_uniform(rng, 0.8, 1.25)
        lit = lit * (error / float(np.mean(1 / camera.gain_where_lit(lit, gt))))
    is_studio = lighting.led or kind in ("white", "sunlit")
    return camera.develop(lit, gt, rng, curve_probability=0.9 if is_studio else 0.3)
