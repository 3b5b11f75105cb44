"""Random colours and patterns. Their dark parts are paint, which a model must leave alone."""

import colorsys
import string

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image
from candle_cli.synthetic.relief import log_uniform


def plain_colours(count: int, rng: Generator) -> Image:
    """Linear albedos: vivid plastics, muted warm materials, and black to white."""
    colours = []
    for kind, hue, strength, level in rng.random((count, 4)).tolist():
        if kind < 0.35:
            colours.append(colorsys.hsv_to_rgb(hue, 0.99 - 0.3 * strength**2, 0.08 + 0.7 * level))
        elif kind < 0.62:
            hue = 0.02 + 0.1 * hue if kind < 0.52 else hue
            colours.append(colorsys.hsv_to_rgb(hue, 0.15 + 0.7 * strength, 0.04 + 0.7 * level**2))
        else:
            grey = 0.005 * 8**level if kind < 0.8 else 0.85 - 0.75 * level**2
            colours.append(colorsys.hsv_to_rgb(hue, 0.08 * strength, grey))
    return np.array(colours, np.float32)


def _ink(rng: Generator) -> list[float]:
    return list((255 * plain_colours(1, rng)[0] ** (1 / 2.2)).tolist())


def _write(
    pattern: Image, place: list[int], scale: float, ink: list[float], rng: Generator
) -> None:
    text = "".join(rng.choice(list(string.ascii_letters + " " * 9), rng.integers(4, 50)))
    cv2.putText(pattern, text, place, cv2.FONT_HERSHEY_SIMPLEX, scale, ink, 1, cv2.LINE_AA)


def draw_print(side: int, rng: Generator) -> Image:
    """An 8-bit texture: a page of writing, or blocks and words as on packaging."""
    if rng.random() < 0.45:
        page, spacing = np.full((side, side, 3), 245, np.uint8), int(rng.integers(5, 12))
        ink = (rng.uniform(20, 150) + rng.uniform(0, [10, 10, 60])).tolist()
        for row in range(0, side, spacing):
            _write(page, [int(rng.integers(side // 3 + 1)), row], spacing / 40, ink, rng)
        return page
    pattern = np.full((side, side, 3), _ink(rng), np.uint8)
    for _ in range(rng.integers(3, 25)):
        corner, extent = rng.integers(0, side, 2), 1 + rng.exponential(side / 6, 2).astype(int)
        if rng.random() < 0.7:
            cv2.rectangle(pattern, corner.tolist(), (corner + extent).tolist(), _ink(rng), -1)
        else:
            cv2.circle(pattern, corner.tolist(), int(extent[0] // 2), _ink(rng), -1, cv2.LINE_AA)
    for _ in range(rng.integers(4, 12)):
        place = rng.integers(-side // 4, side, 2).tolist()
        _write(pattern, place, side / 128 * log_uniform(rng, 0.2, 0.8), _ink(rng), rng)
    return pattern


def draw_cloth(side: int, rng: Generator) -> Image:
    """An 8-bit texture of cloth: striped, checked, flowered, or ribbed in one colour."""
    kind = rng.choice(["stripes", "checks", "flowers", "ribs"], p=[0.35, 0.2, 0.17, 0.28])
    colours = np.array([_ink(rng) for _ in range(rng.integers(2, 6))], np.float32)
    if kind != "ribs" and rng.random() < 0.6:
        colours[0] = rng.uniform(205, 240) + rng.normal(0, 3, 3)
    if kind != "ribs" and rng.random() < 0.4:  # Black threads, which are easily taken for shadows.
        colours[1::2] = rng.uniform(12, 45) + rng.uniform(0, [4, 4, 14])
    widths = rng.uniform(0.4, 1.6, len(colours))
    if kind == "ribs":
        colours = colours[0] * rng.uniform(0.85, 1, (len(colours), 1)).astype(np.float32)
    elif kind == "checks" or rng.random() < 0.3:
        widths[0] *= rng.uniform(1, 6)
    # The threads are drawn four times too fine and then averaged, which smooths their edges.
    period = side * log_uniform(rng, 0.025, 0.25)
    phase = np.arange(4 * side) / (4 * period) % 1
    bands = np.searchsorted(np.cumsum(widths)[:-1] / widths.sum(), phase)
    threads = colours[bands].reshape(side, 4, 3).mean(1)
    if kind == "checks":
        crossing = np.minimum if rng.random() < 0.5 else lambda a, b: (a + b) / 2
        return np.asarray(crossing(threads[None], threads[:, None]), np.uint8)
    if kind != "flowers":
        return threads[None].repeat(side, 0).astype(np.uint8)
    pattern = np.full((side, side, 3), colours[0], np.uint8)
    for _ in range(rng.integers(30, 150)):
        centre = rng.integers(0, side, 2).tolist()
        axes = (1 + rng.exponential([period / 4, period / 12])).astype(int).tolist()
        colour = colours[rng.integers(1, len(colours))].tolist()
        cv2.ellipse(pattern, centre, axes, rng.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)
    return pattern


def dye(material: Image, rng: Generator) -> Image:
    """An 8-bit texture in one strong colour, with the material's grain or with woven ribs."""
    hue = rng.normal(0, 0.04) % 1 if rng.random() < 0.35 else rng.random()  # Red is common.
    colour = colorsys.hsv_to_rgb(hue, rng.triangular(0.4, 0.9, 0.97), rng.uniform(110, 225))
    grain = material.mean(2) + 20
    grain = (grain / grain.mean()) ** rng.uniform(0, 1)
    if rng.random() < 0.5:
        ribs = np.sin(np.arange(len(grain)) * log_uniform(rng, 0.8, 2.5))
        grain = grain * (1 + rng.uniform(0, 0.25) * ribs)
    return np.clip(grain[..., None] * colour, 0, 255).astype(np.uint8)
