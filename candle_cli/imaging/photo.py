"""A photo with all that its file holds beside the colours: alpha, a colour profile and tags."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import DTypeLike

from candle_cli.imaging.arrays import Image, convert, full_scale
from candle_cli.imaging.profiles import has_usual_curve, same_colours, transform, wide
from candle_cli.imaging.tags import Tags


@dataclass(frozen=True, eq=False)
class Photo:
    pixels: Image
    """H×W×3, upright, and in the colours of `profile`."""
    alpha: Image | None = None
    """H×W, of the same dtype. The pixels are not multiplied by it."""
    profile: bytes | None = None
    """An RGB profile that LittleCMS can convert from and to. None is sRGB."""
    tags: Tags = field(default_factory=Tags)
    notes: tuple[str, ...] = ()
    """What has been left out: the damaged parts of its file, and what a format cannot hold."""

    @property
    def is_opaque(self) -> bool:
        return self.alpha is None or self.alpha.min() == full_scale(self.alpha.dtype)

    def as_dtype(self, dtype: DTypeLike) -> "Photo":
        """Linear light would lose its dark levels in 8 bits, so it first gets sRGB's tone curve."""
        if (
            self.pixels.dtype == np.uint16
            and dtype == np.uint8
            and not has_usual_curve(self.profile)
        ):
            return self.in_profile(wide()).as_dtype(dtype)
        alpha = None if self.alpha is None else convert(self.alpha, dtype)
        return replace(self, pixels=convert(self.pixels, dtype), alpha=alpha)

    def in_profile(self, profile: bytes | None) -> "Photo":
        if same_colours(self.profile, profile):
            return replace(self, profile=profile)
        return replace(self, pixels=transform(self.pixels, self.profile, profile), profile=profile)

    def on_white(self) -> "Photo":
        """The photo without alpha, as it looks on a white page."""
        if self.alpha is None or self.is_opaque:
            return replace(self, alpha=None)
        scale = 1 / full_scale(self.alpha.dtype)
        ink = cv2.multiply(~self.pixels, cv2.merge([self.alpha] * 3), scale=scale)
        return replace(self, pixels=cv2.bitwise_not(ink), alpha=None)

    def shown(self, profile: bytes | None = None) -> Image:
        """The pixels that a viewer shows on a white page, in sRGB or in `profile`."""
        return self.on_white().in_profile(profile).pixels

    def without_hidden_colours(self) -> Image:
        """The pixels, with the mean of the visible ones wherever alpha is 0."""
        if self.alpha is None or self.alpha.all():
            return self.pixels
        is_visible = self.alpha > 0
        mean = np.rint(cv2.mean(self.pixels, is_visible.view(np.uint8))[:3])
        return np.where(is_visible[..., None], self.pixels, mean.astype(self.pixels.dtype))
