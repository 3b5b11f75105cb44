"""Small shifts of an image, for augmentation at test time.

An encoder's tokens and a network's strides lie on a grid, so a result depends on where the image
lies on that grid. The mean over a few shifts depends on it far less.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MARGIN = 11


class Shift(NamedTuple):
    """Moves an image by padding it. Tensors have the shape N×C×H×W."""

    left: int
    top: int

    def apply(self, image: Tensor) -> Tensor:
        padding = self.left, _MARGIN - self.left, self.top, _MARGIN - self.top
        # Replicate padding makes streaks, near which the network removes shadows less well.
        # Reflection needs an image that is larger than the padding.
        can_reflect = min(image.shape[2:]) > _MARGIN
        return F.pad(image, padding, "reflect" if can_reflect else "replicate")

    def undo(self, image: Tensor) -> Tensor:
        height, width = (side - _MARGIN for side in image.shape[2:])
        return image[..., self.top : self.top + height, self.left : self.left + width]

    def apply_to_windows(self, windows: Tensor, width: int, height: int) -> Tensor:
        """Find N×4 windows of an image of this size in the padded image. `Priors` defines them."""
        sides = windows.new_tensor([width, height])
        centres = windows[:, :2] * sides + 2 * windows.new_tensor(self) - _MARGIN
        return torch.cat([centres, windows[:, 2:] * sides], 1) / (sides + _MARGIN).repeat(2)


SHIFTS = (Shift(0, 0), Shift(7, 4), Shift(4, 11), Shift(11, 7))
"""On each axis, they are about a quarter of a token apart. A token of DINOv2 is 14 pixels wide."""
