"""The eight flips and 90° rotations, for augmentation in training and at test time."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor


class FlipRotation(NamedTuple):
    """One of the eight: flip left-right, flip up-down, then swap the x and y axes.

    Each step is optional. Tensors have the shape (..., C, H, W).
    """

    flip_x: bool = False
    flip_y: bool = False
    swap: bool = False

    def apply(self, image: Tensor) -> Tensor:
        flipped = self._flip(image)
        return flipped.transpose(-1, -2) if self.swap else flipped

    def undo(self, image: Tensor) -> Tensor:
        return self._flip(image.transpose(-1, -2) if self.swap else image)

    def apply_to_vectors(self, field: Tensor) -> Tensor:
        """Transform a map of (x, y, z) vectors, such as normals, and each vector's direction."""
        x, y, z = self.apply(field).unflatten(-3, (-1, 3)).unbind(-3)
        return torch.stack([*self._map_xy(x, y), z], -3).flatten(-4, -3)

    def apply_to_windows(self, windows: Tensor) -> Tensor:
        """Transform N×4 windows, as `Priors` defines them."""
        x, y, width, height = windows.unbind(-1)
        sides = (height, width) if self.swap else (width, height)
        return torch.stack([*self._map_xy(x, y), *sides], -1)

    def _flip(self, image: Tensor) -> Tensor:
        axes = [axis for axis, flips in ((-1, self.flip_x), (-2, self.flip_y)) if flips]
        return image.flip(axes) if axes else image

    def _map_xy(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = -x if self.flip_x else x, -y if self.flip_y else y
        return (y, x) if self.swap else (x, y)


D4 = tuple(FlipRotation(x, y, swap) for swap, y, x in product((False, True), repeat=3))
FLIPS = D4[:4]
"""The four that keep the image's shape."""
