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
from candle_cli.synthetic.occluders import draw_shadow
from candle_cli.synthetic.relief import Relief, blur, coordinates, log_uniform


class LightMix(Settings):
    """How often each kind of light is drawn. The weights are relative, and need not sum to 1."""

    even: NonNegativeFloat = 0.12
    """No lamps: the input already has the right colours."""
    white: NonNegativeFloat = 0.06
    """White lamps alone, whose shadows are deep."""
    sunlit: NonNegativeFloat = 0.0
    """One white lamp, or the sun, on top of even light. The lit parts are well exposed."""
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
    """The probability that a rendered scene's light is drawn from `white` and `sunlit` alone."""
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

    def draw(self, rng: Generator, *, is_rendered: bool = False) -> "Lighting":
        shares = self.shares
        if is_rendered and rng.random() < self.rendered_white:
            shares = {"white": self.white, "sunlit": self.sunlit}
            if not any(shares.values()):
                shares["white"] = 1.0
        kind = str(rng.choice(list(shares), p=np.array([*shares.values()]) / sum(shares.values())))
        return self._lamps(kind, rng)

    def draw_one_colour(self, rng: Generator) -> "Lighting":
        """Lamps that all have the same saturated colour."""
        lighting = self._lamps(str(rng.choice(["coloured", "pure"])), rng)
        lighting.colours[1:] = lighting.colours[0]
        return lighting

    def _lamps(self, kind: str, rng: Generator) -> "Lighting":
        if kind == "even":
            return Lighting(kind, np.zeros((0, 3), np.float32), 1.0)
        led = kind in SATURATED and rng.random() < self.led
        count = 1 if kind == "sunlit" else int(rng.choice([1, 2, 3], p=[0.2, 0.45, 0.35]))
        return Lighting(
            kind, draw_colours(kind, count, rng, led=led), _draw_fill(kind, led, rng), led
        )


@dataclass(frozen=True)
class Lighting:
    """The light of one photo."""

    kind: str
    colours: Image
    """One row for each lamp, in linear light."""
    fill: Image | float
    """The ambient light, as a fraction of the lamps' light. It is white if it is one number."""
    led: bool = False

    @property
    def hides_exposure(self) -> bool:
        """Whether coloured lamps make it impossible to tell the scene's exposure in white light."""
        return self.kind in ("pale", *SATURATED)

    @property
    def replaces_room_light(self) -> bool:
        """Whether the lamps light the scene instead of the room's even light, not on top of it."""
        return self.kind == "white" or self.hides_exposure


SATURATIONS = {
    "white": (0, 0.14),
    "sunlit": (0, 0.03),
    "soft": (0.05, 0.7),
    "pale": (0.15, 0.65),
    "coloured": (0.65, 1),
    "pure": (0.97, 1),
    "night": (0.9, 1),
}
SATURATED = ("coloured", "pure", "night")


def draw_colours(kind: str, count: int, rng: Generator, *, led: bool = False) -> Image:
    """Draw a count×3 array of lamp colours in linear light. Their brightness varies too."""
    hues = rng.random(count)
    if kind == "white" or (kind in ("pale", "soft") and rng.random() < 0.5):
        # Warm bulbs beside cool daylight.
        hues = (0.1 + 0.53 * (np.arange(count) + rng.integers(2)) + rng.normal(0, 0.04, count)) % 1
    if led and rng.random() < 0.25:  # Similar hues, so that one channel stays dark.
        hues = (hues[0] + rng.normal(0, 0.12, count)) % 1
    colours = [
        colorsys.hsv_to_rgb(hue, rng.uniform(*SATURATIONS[kind]), rng.uniform(0.4, 1))
        for hue in hues
    ]
    powers = np.array(colours, np.float32)
    return camera.outside_gamut(powers, rng) if led else powers


def _draw_fill(kind: str, led: bool, rng: Generator) -> Image | float:
    if kind == "sunlit":
        is_outdoors = rng.random() < 0.25  # Then the sky makes the shadows blue.
        blue = rng.uniform(0.1, 0.55) if is_outdoors else rng.normal(-0.08, 0.07)
        return log_uniform(rng, 0.06, 0.7) * np.exp(blue * np.array([-1, 0, 1], np.float32))
    if kind in ("pure", "night"):
        return log_uniform(rng, 0.003, 0.03)
    return log_uniform(rng, 0.005, 0.12) if led or kind == "white" else log_uniform(rng, 0.02, 0.25)


def draw_direction(rng: Generator) -> Image:
    azimuth, elevation = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(20, 75))
    level = np.cos(elevation)
    return np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])


def draw_beam(size: Size, rng: Generator, *, is_alone: bool = False) -> Image:
    """Draw a map of how a lamp's light falls off, sometimes with a shadow from outside the view.

    A lamp that `is_alone`, as the only one in its scene, casts that shadow twice as often.
    """
    x, y = coordinates(size)
    tilt = rng.normal(0, 1, 2) * log_uniform(rng, 0.05, 1.4)
    beam = np.exp(x * float(tilt[0]) + y * float(tilt[1]))
    if rng.random() < 0.2:
        centre, width = rng.uniform(-0.5, 0.5, 2), rng.uniform(0.25, 0.8)
        away = (x - float(centre[0])) ** 2 + (y - float(centre[1])) ** 2
        beam *= 1.5 / (1 + away / width**2) ** 1.5
    return beam * draw_shadow(size, rng) if rng.random() < (0.5 if is_alone else 0.25) else beam


@dataclass(frozen=True)
class Shine:
    """One lamp's light at each pixel: the diffuse part and the specular highlight."""

    diffuse: Image
    highlight: Image


def shine(relief: Relief, sharpness: float, rng: Generator, *, is_alone: bool = False) -> Shine:
    """Light a height field with one random lamp. `sharpness` is the specular exponent."""
    size = size_of(relief.height)
    direction = draw_direction(rng)
    seen = relief.visibility(direction, max(size) * log_uniform(rng, 0.004, 0.06))
    arriving = blur(seen, max(size) * log_uniform(rng, 0.003, 0.015))
    arriving = arriving * draw_beam(size, rng, is_alone=is_alone)
    diffuse = np.maximum(relief.facing(direction), 0) * arriving
    # Bounced light keeps a real shadow from being black.
    diffuse += float(diffuse.mean()) * rng.uniform(0, 0.2)
    return Shine(diffuse, highlight(relief, direction, sharpness) * arriving)


def highlight(relief: Relief, direction: Image, sharpness: float) -> Image:
    halfway = direction + np.array([0, 0, 1])
    return np.exp(
        np.maximum(sharpness * (relief.facing(halfway / np.linalg.norm(halfway)) - 1), -20)
    )
