"""The shadows of things outside the view: hands, plants, bars, furniture and flying things."""

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, resize
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic.relief import blur, log_uniform, smooth_noise

MASK_SIDE = 192


def draw_shadow(size: Size, rng: Generator) -> Image:
    """The fraction of a lamp's light that passes a random occluder."""
    mask = np.zeros((MASK_SIDE, MASK_SIDE), np.uint8)
    kinds = (_draw_branches, _draw_branches, _draw_bars, _draw_slab, _draw_blots, draw_island)
    for _ in range(rng.integers(1, 3)):
        kinds[rng.integers(len(kinds))](mask, rng)
    # The penumbra widens with the distance from the occluder, so it differs across the view.
    width = MASK_SIDE * log_uniform(rng, 0.002, 0.025)
    near, far = (blur(mask / np.float32(255), sigma) for sigma in (width, 2 * width))
    distance = np.clip(0.5 + 0.5 * smooth_noise((MASK_SIDE, MASK_SIDE), 2, rng), 0, 1)
    return resize(np.clip(1 - near - (far - near) * distance, 0, 1), size)


def _pixel(point: complex) -> tuple[int, int]:
    return round(point.real * MASK_SIDE), round(point.imag * MASK_SIDE)


def _line(mask: Image, start: complex, end: complex, width: float) -> None:
    cv2.line(mask, _pixel(start), _pixel(end), 255, max(1, round(width * MASK_SIDE)), cv2.LINE_AA)


def _polygon(mask: Image, corners: list[complex]) -> None:
    cv2.fillPoly(mask, [np.array([_pixel(corner) for corner in corners])], 255, cv2.LINE_AA)


def _draw_branches(mask: Image, rng: Generator) -> None:
    """A limb that reaches into the view and forks, like an arm with fingers or a leafy stem."""
    has_leaves = rng.random() < 0.4

    def grow(start: complex, step: complex, width: float, forks: int) -> None:
        end = start + step
        _line(mask, start, end, width)
        if has_leaves:
            axes = (MASK_SIDE * rng.uniform([0.03, 0.01], [0.1, 0.05])).astype(int).tolist()
            cv2.ellipse(mask, _pixel(end), axes, rng.uniform(0, 180), 0, 360, 255, -1, cv2.LINE_AA)
        for _ in range(rng.integers(2, 6) if forks else 0):
            turn = np.exp(1j * rng.normal(0, 0.7)) * rng.uniform(0.4, 0.8)
            grow(
                end - step * rng.uniform(0, 0.3),
                step * turn,
                width * rng.uniform(0.2, 0.6),
                forks - 1,
            )

    inwards = np.exp(2j * np.pi * rng.random())
    start = 0.5 + 0.5j - 0.65 * inwards + 0.2j * inwards * rng.normal()
    width = log_uniform(rng, 0.01, 0.05) if has_leaves else log_uniform(rng, 0.06, 0.35)
    grow(start, inwards * rng.uniform(0.3, 0.65), width, int(rng.integers(1, 3)))


def _draw_bars(mask: Image, rng: Generator) -> None:
    """Nearly parallel bars, like legs or a railing."""
    along, spacing = np.exp(2j * np.pi * rng.random()), log_uniform(rng, 0.08, 0.5)
    first = complex(*rng.random(2))
    for number in range(rng.integers(1, 6)):
        middle, turned = first + 1j * along * spacing * number, along * np.exp(0.1j * rng.normal())
        end = middle + turned * rng.uniform(0, 1.5)
        _line(mask, middle - 1.5 * turned, end, spacing * rng.uniform(0.1, 0.6))


def _draw_slab(mask: Image, rng: Generator) -> None:
    """A corner or an edge of something large."""
    corner = complex(*rng.uniform(0.15, 0.85, 2))
    angles = 2 * np.pi * rng.random() + rng.uniform(1, np.pi) * np.array([0, 0.5, 1])
    _polygon(mask, [corner, *(corner + 3 * np.exp(1j * angles))])


def draw_island(mask: Image, rng: Generator) -> None:
    """A rounded or angular shape with light all around it, which could pass for a dark object."""
    corners = 48 if rng.random() < 0.5 else int(rng.integers(3, 8))
    angles = 2 * np.pi * np.arange(corners) / corners
    outline = np.cos(angles) + 1j * np.sin(angles) * rng.uniform(0.4, 1)
    outline *= rng.uniform(0.1, 0.4) * np.exp(2j * np.pi * rng.random())
    centre = complex(*rng.uniform(0.25, 0.75, 2))
    _polygon(mask, list(centre + outline))


def _draw_blots(mask: Image, rng: Generator) -> None:
    """Irregular patches, as under a tree."""
    size = MASK_SIDE, MASK_SIDE
    noise = smooth_noise(size, int(rng.integers(2, 6)), rng)
    noise += smooth_noise(size, int(rng.integers(8, 24)), rng) * rng.uniform(0, 0.6)
    mask[noise > np.quantile(noise[::8, ::8], rng.uniform(0.45, 0.85))] = 255
