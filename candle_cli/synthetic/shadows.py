"""Real shadows: measuring the one in a pair of photos, varying it, and casting it on any scene.

A shadow is an H×W×3 map of the fraction of linear light that still arrives.
"""

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert
from candle_cli.imaging.color import brightness, to_linear, to_srgb
from candle_cli.synthetic.camera import LINEAR_BLACK
from candle_cli.synthetic.relief import blur


def measure_shadow(gt: Image, shadowed: Image) -> Image:
    """The shadow of a pair, without the pair's own texture and change of exposure."""
    sigma = max(gt.shape) / 100
    ratio = (blur(shadowed, sigma) + LINEAR_BLACK) / (blur(gt, sigma) + LINEAR_BLACK)
    lit = np.percentile(brightness(ratio), 85).astype(np.float32)
    level = np.minimum(brightness(ratio)[..., None] / lit, 1)
    # A shadow outdoors is lit by the sky. Each channel's exponent gives it that tint.
    log_level, log_ratio = np.log(level), np.log(ratio / lit)
    exponents = (log_level * log_ratio).sum((0, 1)) / ((log_level**2).sum() + 1e-6)
    return level ** exponents.clip(0.6, 1.4)


def cast_shadow(gt: Image, shadow: Image, rng: Generator) -> Image:
    """The scene in linear light, with the shadow made lighter or deeper and tinted a little."""
    strength = np.exp(rng.uniform(-0.7, 0.35) + rng.normal(0, 0.06, 3)).astype(np.float32)
    return (gt + LINEAR_BLACK) * shadow**strength - LINEAR_BLACK


def vary_shadow(gt: Image, shadowed: Image, rng: Generator) -> Image:
    """A real pair's input in linear light, with a lighter or a deeper shadow."""
    return cast_shadow(gt, (shadowed + LINEAR_BLACK) / (gt + LINEAR_BLACK), rng)


def jitter_pair(image: Image, gt: Image, rng: Generator) -> tuple[Image, Image]:
    """The same sRGB pair on another day, and from a camera with another colour and tone."""
    light = to_linear(gt)
    pair = to_srgb(np.stack([vary_shadow(light, to_linear(image), rng), light]))
    grey = pair.mean(-1, keepdims=True)
    pair = grey + (pair - grey) * np.float32(rng.uniform(0.6, 1.5))
    if rng.random() < 0.25:
        pair = pair[..., rng.permutation(3)]
    gains = np.exp(rng.uniform(-0.3, 0.35) + rng.normal(0, 0.06, 3)).astype(np.float32)
    pair = (pair * gains).clip(0, 1) ** np.float32(np.exp(rng.uniform(-0.35, 0.25)))
    return convert(pair[0], np.uint8), convert(pair[1], np.uint8)
