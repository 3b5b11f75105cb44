"""Real shadows: measuring the one in a pair of photos, and casting it on any scene.

A shadow is an H×W×3 map of the fraction of linear light that still arrives.
"""

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image
from candle_cli.imaging.color import brightness
from candle_cli.synthetic import camera, lamps
from candle_cli.synthetic.relief import blur, log_uniform
from candle_cli.synthetic.scenes import LINEAR_BLACK, Scene, ShadowedScene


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


def with_own_shadow(scene: ShadowedScene, rng: Generator) -> Image:
    """The 8-bit image of a real pair's input, with a lighter or a deeper shadow."""
    return _develop(scene.gt, (scene.shadowed + LINEAR_BLACK) / (scene.gt + LINEAR_BLACK), rng)


def with_borrowed_shadow(scene: Scene, shadow: Image, rng: Generator) -> Image:
    """The 8-bit image of a scene under even light or white lamps, with another scene's shadow."""
    lit = scene.gt
    if rng.random() < 0.4:
        colours = lamps.draw_colours("white", lamps.draw_lamp_count(rng), rng)
        lit = camera.expose(scene.under(colours, log_uniform(rng, 0.05, 0.5), rng))
    return _develop(lit, shadow, rng)


def _develop(light: Image, shadow: Image, rng: Generator) -> Image:
    strength = np.exp(rng.uniform(-0.7, 0.3) + rng.normal(0, 0.06, 3)).astype(np.float32)
    return camera.develop(light * shadow**strength * log_uniform(rng, 0.35, 1.15), rng)
