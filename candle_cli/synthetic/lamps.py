"""Random lamps: their colours, directions and beams, and how they light a height field."""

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
    """How often each kind of light is drawn. The weights are relative, and need not sum to 1."""

    even: NonNegativeFloat = 0.12
    """No lamps: the input already has the right colours."""
    white: NonNegativeFloat = 0.06
    pale: NonNegativeFloat = 0.24
    coloured: NonNegativeFloat = 0.51
    pure: NonNegativeFloat = 0.07
    """Lamps that leave a channel almost empty."""
    soft: NonNegativeFloat = 0.12
    """Broad pale lamps, as in most rooms, whose shadows are faint."""
    night: NonNegativeFloat = 0.06
    """Pure lamps that each light one part of a dim scene, next to a bright white patch."""
    led: float = Field(default=0.5, ge=0, le=1)
    """The probability that coloured, pure or night lamps are LEDs outside the sRGB gamut."""
    rendered_white: float = Field(default=0.0, ge=0, le=1)
    """The probability that a rendered scene gets white lamps, whatever the weights above."""
    close_up: float = Field(default=0.0, ge=0, le=1)
    """The probability of a tight crop under lamps that all have one saturated colour."""
    own_shadow: float = Field(default=0.0, ge=0, le=1)
    """The probability that a real pair keeps its own shadow, and gets no lamps."""
    borrowed_shadow: float = Field(default=0.0, ge=0, le=1)
    """The probability that a photo or a rendered scene gets the shadow of a real pair."""

    @property
    def shares(self) -> dict[str, float]:
        return {kind: getattr(self, kind) for kind in ("even", *SATURATIONS)}

    @model_validator(mode="after")
    def _check_some(self) -> "LightMix":
        if not any(self.shares.values()):
            raise ValueError("at least one kind of light needs a weight above 0")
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
    """Draw a count×3 array of lamp colours in linear light. Their brightness varies too."""
    hues = rng.random(count)
    if kind in ("pale", "soft") and rng.random() < 0.5:  # Warm bulbs beside cool daylight.
        hues = (0.1 + 0.53 * (np.arange(count) + rng.integers(2)) + rng.normal(0, 0.04, count)) % 1
    if led and rng.random() < 0.25:  # Similar hues, so that one channel stays dark.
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
    """Draw the strength of the white ambient light, as a fraction of the lamps' light."""
    if kind in ("pure", "night"):
        return log_uniform(rng, 0.003, 0.03)
    return log_uniform(rng, 0.005, 0.12) if led or kind == "white" else log_uniform(rng, 0.02, 0.25)


def draw_direction(rng: Generator) -> Image:
    azimuth, elevation = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(20, 75))
    level = np.cos(elevation)
    return np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])


def draw_beam(size: Size, rng: Generator) -> Image:
    """Draw a map of how a lamp's light falls off, sometimes with a shadow from outside the view."""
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
    """One lamp's light at each pixel: the diffuse part and the specular highlight."""

    diffuse: Image
    highlight: Image


def shine(relief: Relief, sharpness: float, rng: Generator) -> Shine:
    """Light a height field with one random lamp. `sharpness` is the specular exponent."""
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
