"""Lamps: their colours, where they stand, and what they do to a relief."""

import colorsys
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from pydantic import Field, NonNegativeFloat, model_validator

from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.sizes import Size
from candle_cli.runtime.settings import Settings
from candle_cli.synthetic import camera
from candle_cli.synthetic.relief import Relief, blur, coordinates, log_uniform, smooth_noise


class LightMix(Settings):
    """How often each kind of light is drawn. The shares are relative."""

    even: NonNegativeFloat = 0.12
    """No lamps: the photo needs no change of colour."""
    white: NonNegativeFloat = 0.06
    pale: NonNegativeFloat = 0.24
    coloured: NonNegativeFloat = 0.51
    pure: NonNegativeFloat = 0.07
    """Lamps that leave a channel almost empty."""
    soft: NonNegativeFloat = 0.12
    """Broad pale lamps, as in most rooms, whose shadows are faint."""
    night: NonNegativeFloat = 0.06
    """Pure lamps that each rule a part of a dim scene, beside a patch of bright white."""
    led: float = Field(default=0.5, ge=0, le=1)
    """Not a kind: the chance that coloured, pure or night lamps are LEDs outside the gamut."""
    rendered_white: float = Field(default=0.0, ge=0, le=1)
    """Not a kind: the chance that a rendered table-top gets white lamps, whatever the shares."""

    @property
    def shares(self) -> dict[str, float]:
        return {kind: getattr(self, kind) for kind in ("even", *SATURATIONS)}

    @model_validator(mode="after")
    def _check_some(self) -> "LightMix":
        if not any(self.shares.values()):
            raise ValueError("at least one kind of light needs a share above 0")
        return self

    def draw(self, rng: Generator) -> str:
        kinds, shares = zip(*self.shares.items(), strict=True)
        return str(rng.choice(kinds, p=np.array(shares) / sum(shares)))


SATURATIONS = {
    "white": (0, 0.03),
    "soft": (0.05, 0.7),
    "pale": (0.1, 0.65),
    "coloured": (0.65, 1),
    "pure": (0.97, 1),
    "night": (0.9, 1),
}


SATURATED = ("coloured", "pure", "night")


def draw_colours(kind: str, count: int, rng: Generator, *, led: bool = False) -> Image:
    """count×3 lamp colours in linear light. Their powers vary too."""
    hues = rng.random(count)
    if kind in ("pale", "soft") and rng.random() < 0.5:  # Warm bulbs beside cool daylight.
        hues = (0.1 + 0.53 * (np.arange(count) + rng.integers(2)) + rng.normal(0, 0.04, count)) % 1
    if led and rng.random() < 0.25:  # Lamps of like hues, which together still miss a channel.
        hues = (hues[0] + rng.normal(0, 0.12, count)) % 1
    colours = [
        colorsys.hsv_to_rgb(hue, rng.uniform(*SATURATIONS[kind]), rng.uniform(0.4, 1))
        for hue in hues
    ]
    powers = np.array(colours, np.float32)
    return camera.outside_gamut(powers, rng) if led else powers


def draw_lamp_count(rng: Generator) -> int:
    return int(rng.choice([1, 2, 3], p=[0.15, 0.45, 0.4]))


def draw_fill(kind: str, rng: Generator, *, led: bool = False) -> float:
    """The white light that reaches everywhere, as a share of the lamps'."""
    if kind in ("pure", "night"):
        return log_uniform(rng, 0.003, 0.03)
    return log_uniform(rng, 0.005, 0.12) if led or kind == "white" else log_uniform(rng, 0.02, 0.25)


def draw_direction(rng: Generator) -> Image:
    azimuth, elevation = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(20, 75))
    level = np.cos(elevation)
    return np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])


def draw_beam(size: Size, rng: Generator) -> Image:
    """How a lamp's light falls off across the scene, perhaps past something out of view."""
    x, y = coordinates(size)
    tilt = rng.normal(0, 1, 2) * log_uniform(rng, 0.1, 1.5)
    beam = np.exp(x * float(tilt[0]) + y * float(tilt[1]))
    if rng.random() < 0.3:
        centre, width = rng.uniform(-0.5, 0.5, 2), rng.uniform(0.25, 0.8)
        away = (x - float(centre[0])) ** 2 + (y - float(centre[1])) ** 2
        beam *= 1.5 / (1 + away / width**2) ** 1.5
    if rng.random() < 0.15:
        edge = smooth_noise(size, int(rng.integers(2, 6)), rng) + rng.uniform(0, 1)
        beam *= np.clip(0.5 + edge * log_uniform(rng, 0.7, 15), 0, 1)
    return beam


@dataclass(frozen=True)
class Shine:
    """What one lamp gives each pixel: diffuse light, and a highlight in the lamp's own colour."""

    diffuse: Image
    highlight: Image


def shine(relief: Relief, sharpness: float, rng: Generator) -> Shine:
    size = size_of(relief.height)
    direction = draw_direction(rng)
    seen = relief.visibility(direction, max(size) * log_uniform(rng, 0.004, 0.06))
    arriving = blur(seen, max(size) * log_uniform(rng, 0.003, 0.015)) * draw_beam(size, rng)
    diffuse = np.maximum(relief.facing(direction), 0) * arriving
    # Bounced light keeps a real shadow from being black.
    diffuse += float(diffuse.mean()) * rng.uniform(0, 0.2)
    return Shine(diffuse, highlight(relief, direction, sharpness) * arriving)


def highlight(relief: Relief, direction: Image, sharpness: float) -> Image:
    halfway = direction + np.array([0, 0, 1])
    return np.exp(
        np.maximum(sharpness * (relief.facing(halfway / np.linalg.norm(halfway)) - 1), -20)
    )
