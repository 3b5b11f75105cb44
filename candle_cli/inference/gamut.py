"""Showing a network sRGB, whatever a photo's colour profile, without losing the wider colours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from candle_cli.imaging.arrays import Image
from candle_cli.imaging.color import brightness, to_linear, to_srgb
from candle_cli.imaging.profiles import same_colours, transform
from candle_cli.imaging.tensors import to_image, to_tensor
from candle_cli.inference.restorer import Restorer

_NEARLY_GREY = 1e-4


@dataclass(frozen=True)
class SrgbView:
    """Converts float images between a photo's profile and sRGB. It leaves an sRGB photo alone."""

    profile: bytes | None

    def to_srgb(self, pixels: Image) -> Image:
        return pixels if same_colours(self.profile) else transform(pixels, self.profile)

    def to_profile(self, result: Image, pixels: Image, seen: Image) -> Image:
        """`result` in the photo's profile. It was made from `seen`, which is `pixels` in sRGB.

        What sRGB clipped is added again, as far as the result still has that colour. So red paint
        stays as red as it was, and the red of a lamp that has been removed does not come back.
        """
        if same_colours(self.profile):
            return result
        clipped = to_linear(pixels) - to_linear(transform(seen, None, self.profile))
        old, new = (each - brightness(each)[..., None] for each in map(to_linear, (seen, result)))
        share = (brightness(old * new) + _NEARLY_GREY) / (brightness(old * old) + _NEARLY_GREY)
        light = to_linear(transform(result, None, self.profile))
        return to_srgb(light + np.maximum(share, 0)[..., None] * clipped)

    def around(self, restorer: Restorer) -> Restorer:
        return restorer if same_colours(self.profile) else _InProfile(restorer, self)


@dataclass(frozen=True)
class _InProfile:
    """A restorer for pixels in a photo's profile. Guided mode converts only a small image."""

    restorer: Restorer
    view: SrgbView

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> Any:
        seen = self.view.to_srgb(to_image(downscaled))
        return self.restorer.prepare(to_tensor(seen, downscaled.device), geometry)

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        def batch(images: list[Image]) -> Tensor:
            return torch.cat([to_tensor(image, regions.device) for image in images])

        pixels = [to_image(each) for each in regions.split(1)]
        seen = [self.view.to_srgb(each) for each in pixels]
        results = map(to_image, self.restorer.restore(batch(seen), windows, context).split(1))
        return batch(list(map(self.view.to_profile, results, pixels, seen)))
