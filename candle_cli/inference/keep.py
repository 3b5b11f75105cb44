"""`--keep`: giving a result its input's exposure, white balance or shadows back.

Each change is a gain in linear light, as another lamp or another exposure would make it.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from candle_cli.imaging.arrays import Image, convert, resize, shrink, size_of, to_float
from candle_cli.imaging.color import luminance, to_linear, to_srgb
from candle_cli.imaging.tiling import strips
from candle_cli.inference.gamut import SrgbView

_BLACK = 1e-4
"""It is added to both sides of a ratio, so that a black pixel causes no division by zero."""
_ROUNDS = 8
_GAMMA = 2.2
"""To multiply an sRGB value by x, multiply linear light by about x to this power."""
_FIT_SIDE = 96
_STRIP_PIXELS = 500_000


def keep_in_result(
    keep: Collection[str], before: Image, after: Image, view: SrgbView, alpha: Image | None
) -> Image:
    """Change `after` in place. Both images are in the profile of `view`, and may have any size."""
    if not keep:
        return after
    small = [view.to_srgb(to_float(shrink(each, _FIT_SIDE))) for each in (before, after)]
    visible = np.ones((1, 1), np.uint8) if alpha is None else alpha
    kept = _Kept.fit(keep, small[0], small[1], resize(visible, size_of(small[0])))
    for rows in strips(len(after), max(1, _STRIP_PIXELS // after.shape[1])):
        seen = view.to_srgb(pixels := to_float(after[rows]))
        changed = kept.apply(view.to_srgb(to_float(before[rows])), seen)
        after[rows] = convert(view.to_profile(changed, pixels, seen), after.dtype)
    return after


@dataclass(frozen=True)
class _Kept:
    """What is kept of one photo. Its methods take sRGB images of floats."""

    gains: Image
    """For the result's red, green and blue."""
    shadows: bool

    @classmethod
    def fit(cls, keep: Collection[str], before: Image, after: Image, alpha: Image) -> "_Kept":
        """Find the gains. `alpha` is how much of each pixel is visible.

        Exposure is the mean brightness, and white balance is the mean colour over that brightness.
        Gains clip highlights, which changes both, so they are found in several rounds.
        """

        def means(image: Image) -> tuple[Image, Image]:
            values = np.dstack([to_srgb(luminance(to_linear(image))), image])
            mean = np.average(values.reshape(-1, 4), 0, alpha.ravel() + 1e-9) + _BLACK
            return mean[0], mean[1:] / mean[1:].mean()

        kept = cls(np.ones(3, np.float32), "shadows" in keep)
        brightness = means(before if "exposure" in keep else after)[0]
        tint = means(before)[1]
        for _ in range(_ROUNDS if {"exposure", "white-balance"} & set(keep) else 0):
            found_brightness, found_tint = means(kept.apply(before, after))
            error = tint / found_tint if "white-balance" in keep else 1
            error = error * (1 if kept.shadows else brightness / found_brightness)
            gains = np.clip(kept.gains * error**_GAMMA, _BLACK, 1 / _BLACK)
            kept = cls(gains.astype(np.float32), kept.shadows)
        return kept

    def apply(self, before: Image, after: Image) -> Image:
        """Each pixel is changed by itself, so an image can be done in parts."""
        # The gains fade out where the input is nearly white, so that a lamp or a glint stays white.
        original = to_linear(before)
        whiteness = original.min(2, keepdims=True) ** 2
        light = to_linear(after) * self.gains ** (1 - whiteness)
        if self.shadows:
            wanted = luminance(original)
            light = (light + _BLACK) * (wanted + _BLACK) / (luminance(light) + _BLACK) - _BLACK
            # A colour that is now too bright for sRGB turns paler, where clipping would darken it.
            excess = light.max(2, keepdims=True) - wanted
            room = (1 - wanted + _BLACK) / (abs(excess) + _BLACK)
            light = wanted + (light - wanted) * np.minimum(1, room)
        return to_srgb(light)
