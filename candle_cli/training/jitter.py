"""Photometric augmentation: the same pair, as another camera or another day would give it."""

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert, to_float

_BLACK = 0.02
"""Added before dividing one image by the other, so that noise in black pixels stays small."""


def jitter_pair(image: Image, gt: Image, rng: Generator) -> tuple[Image, Image]:
    """Vary the strength and tint of the uneven light, then the camera's response to both."""
    image, gt = to_float(image), to_float(gt)
    shading = (image + _BLACK) / (gt + _BLACK)
    strength = np.exp(rng.uniform(-0.8, 0.35) + rng.normal(0, 0.08, 3)).astype(np.float32)
    image = (gt + _BLACK) * shading**strength - _BLACK

    pair = np.stack([image, gt]).clip(0, 1)
    grey = pair.mean(-1, keepdims=True)
    pair = grey + (pair - grey) * np.float32(rng.uniform(0.6, 1.5))
    if rng.random() < 0.25:
        pair = pair[..., rng.permutation(3)]
    gains = np.exp(rng.uniform(-0.3, 0.35) + rng.normal(0, 0.06, 3)).astype(np.float32)
    pair = (pair * gains).clip(0, 1) ** np.float32(np.exp(rng.uniform(-0.35, 0.25)))
    return convert(pair[0], np.uint8), convert(pair[1], np.uint8)
