"""What a network knows about an image besides its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Priors:
    """Maps of a whole image, and the part of it that the network is looking at.

    A batch of tiles shares one image's maps, which then have a batch size of 1.
    """

    semantic: Sequence[Tensor] = ()
    """One B×C×h×w map of tokens per encoder layer."""
    geometry: Tensor | None = None
    """B×3×H×W unit normals, or B×6×H×W normals and points. x is right, and y is down."""
    overview: Tensor | None = None
    """The whole image, downscaled to the working size, when the network sees only a part of it."""
    windows: Tensor | None = None
    """N×4: each part's centre x, centre y, half width and half height. The image spans -1 to 1."""

    def aligned(self, whole: Tensor, size: Sequence[int]) -> Tensor:
        """Resample a map of the whole image onto the network's view, at `size` (rows, columns)."""
        if self.windows is None:
            if whole.shape[-2:] == tuple(size):
                return whole
            return F.interpolate(whole, tuple(size), mode="bilinear")
        # Not `affine_grid`: autocast would round the coordinates of a large image by many pixels.
        x, y, half_width, half_height = self.windows[:, :, None, None].unbind(1)
        rows, columns = ((torch.arange(n, device=whole.device) * 2 + 1) / n - 1 for n in size)
        across, down = x + half_width * columns, y + half_height * rows[:, None]
        grid = torch.stack(torch.broadcast_tensors(across, down), -1).clamp(-1, 1)
        batch = whole.float().expand(grid.shape[0], -1, -1, -1)
        return F.grid_sample(batch, grid, padding_mode="reflection", align_corners=False)

    def required_geometry(self) -> Tensor:
        if self.geometry is None:
            raise ValueError("this network needs geometry, and was given none")
        return self.geometry
