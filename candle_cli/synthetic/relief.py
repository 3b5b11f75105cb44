"""Height fields (reliefs): inventing one for a photo, and computing its shading and shadows.

Heights are in pixels, towards the camera.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.color import brightness
from candle_cli.imaging.sizes import Size


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blur(field: Image, sigma: float) -> Image:
    return cv2.GaussianBlur(field, (0, 0), sigma)


def blur_within(field: Image, mask: Image, sigma: float) -> Image:
    """Blur the part of `field` where `mask` is true, without mixing in the rest."""
    weights = mask.astype(np.float32)
    total = blur(weights, sigma) + 1e-6
    if field.ndim == 3:
        weights, total = weights[..., None], total[..., None]
    return blur(field * weights, sigma) / total


def smooth_noise(size: Size, cells: int, rng: Generator) -> Image:
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)


def coordinates(size: Size) -> tuple[Image, Image]:
    """x and y, which broadcast together. The long side spans -0.5 to 0.5."""
    x, y = ((np.arange(side, dtype=np.float32) - side / 2) / max(size) for side in size)
    return x[None, :], y[:, None]


def dome(mask: Image, rng: Generator) -> Image:
    """A height field with the outline of `mask`: anything from a thin slab to a rounded body."""
    inside = cv2.distanceTransform((mask > 0.5).astype(np.uint8), cv2.DIST_L2, 3)
    inside = np.minimum(inside, max(mask.shape) / 2)
    radius = max(1.0, float(inside.max()) * min(1, rng.uniform(0.1, 1.6)))
    depth = np.minimum(inside, radius)
    body = np.sqrt(depth * (2 * radius - depth)) * rng.uniform(0.3, 1.1)
    return blur(body, 1.0) + mask * (max(mask.shape) * log_uniform(rng, 0.01, 0.15))


def foreground(light: Image, rng: Generator) -> Image:
    """A rough mask of whatever differs in colour from the photo's border."""
    tone = blur(np.sqrt(light), max(light.shape) / 100)
    border = np.concatenate([tone[0], tone[-1], tone[:, 0], tone[:, -1]])
    distance = brightness(np.abs(tone - np.median(border, 0)))
    threshold = max(0.04, float(distance.mean()) * rng.uniform(0.7, 1.3))
    mask = blur((distance > threshold).astype(np.float32), max(light.shape) / 70)
    return np.clip(6 * mask - 2.5, 0, 1)


def guess_height(light: Image, subject: Image, rng: Generator) -> Image:
    """Plausible geometry for a photo: its subject stands out, and its texture has some relief."""
    size, side = size_of(light), max(light.shape)
    tone = np.sqrt(brightness(light))
    cells = int(rng.integers(2, 6))
    height = smooth_noise(size, cells, rng) * (side / cells * log_uniform(rng, 0.01, 0.25))
    if rng.random() < 0.7:
        height += dome(subject, rng)
    for scale in (0.007, 0.025):
        if rng.random() < 0.55:
            height += blur(tone, side * scale) * (side * scale * rng.uniform(-2, 6))
    if rng.random() < 0.25:  # A flat thing, such as a painting or a page.
        height *= 0.05
    if rng.random() < 0.25:
        height += smooth_noise(size, int(rng.integers(15, 50)), rng) * (
            side * rng.uniform(0, 0.004)
        )
    return height


@dataclass(frozen=True)
class Relief:
    height: Image

    @cached_property
    def normals(self) -> Image:
        """3×H×W unit vectors."""
        slopes = (
            cv2.Sobel(self.height, -1, *order, scale=-1 / 8, borderType=cv2.BORDER_REPLICATE)
            for order in ((1, 0), (0, 1))
        )
        vectors = np.stack([*slopes, np.ones_like(self.height)])
        return vectors / np.sqrt((vectors * vectors).sum(0))

    def facing(self, direction: Image) -> Image:
        """The cosine between the surface and a unit `direction`."""
        x, y, z = self.normals
        return x * float(direction[0]) + y * float(direction[1]) + z * float(direction[2])

    def visibility(self, direction: Image, softness: float) -> Image:
        """1 where a distant lamp is visible, and 0 in its cast shadow."""
        run = max(float(np.hypot(*direction[:2])), 1e-3)
        # Each pass doubles how far towards the lamp a blocker may stand.
        ceiling, step = self.height, 1
        while step < max(self.height.shape) / 2:
            shift = np.array(
                [[1, 0, -direction[0] / run * step], [0, 1, -direction[1] / run * step]]
            )
            moved = cv2.warpAffine(
                ceiling, shift, size_of(ceiling), borderMode=cv2.BORDER_REPLICATE
            )
            ceiling = np.maximum(ceiling, moved - float(direction[2] / run * step))
            step *= 2
        return np.clip(1 - (ceiling - self.height - 0.3) / softness, 0, 1)
