"""Carrying a change of light from a small picture to a large one.

Around each small pixel, the change is fitted as an affine map of colour (a guided filter). Where a
shadow's edge crosses that neighbourhood, the map tells its two sides apart by their colours, so
the edge stays as sharp as the large picture has it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tiling import Region
from candle_cli.models.candle.heads import BLACK_LEVEL

STIFFNESS = 0.015**2
"""Colour variance below which the map falls back to a plain gain, which keeps all detail."""


def _local_mean(maps: Tensor) -> Tensor:
    flat = maps.flatten(1, -3)
    return F.avg_pool2d(flat, 3, 1, 1, count_include_pad=False).view(maps.shape)


def _times(matrices: Tensor, colours: Tensor) -> Tensor:
    return (matrices * colours[:, None]).sum(2)


@dataclass(frozen=True)
class ColourMap:
    coefficients: Tensor
    """N×3×4×h×w: for each output channel, three weights and an offset."""

    @classmethod
    def fit(cls, before: Tensor, after: Tensor) -> "ColourMap":
        """From N×3×h×w pictures."""
        mean_before, mean_after = _local_mean(before), _local_mean(after)
        spread = (
            _local_mean(before[:, :, None] * before[:, None])
            - mean_before[:, :, None] * mean_before[:, None]
        )
        joint = (
            _local_mean(after[:, :, None] * before[:, None])
            - mean_after[:, :, None] * mean_before[:, None]
        )
        identity = torch.eye(3, device=before.device)[..., None, None]
        gain = identity * ((mean_after + BLACK_LEVEL) / (mean_before + BLACK_LEVEL))[:, None]
        # Ridge regression towards the gain, not towards zero, which would blur.
        inverse = _invert(spread + STIFFNESS * identity)
        weights = ((joint + STIFFNESS * gain)[:, :, :, None] * inverse[:, None]).sum(2)
        weights = _local_mean(weights)
        offset = after - _times(weights, before)
        return cls(torch.cat([weights, offset[:, :, None]], 2))

    def apply(self, pixels: Tensor, region: Region, size: Size) -> Tensor:
        """Map N×3×H×W `pixels`, which are `region` of a picture of `size`."""
        height = self.coefficients.shape[-2]
        down = _positions(region.rows, size[1], height)
        # Bilinear enlargement, one axis at a time and of the rows in use alone.
        near = torch.arange(int(down[0]), min(int(down[-1]) + 2, height))
        rows = self.coefficients[..., int(near[0]) : int(near[-1]) + 1, :]
        wide = F.interpolate(rows.flatten(1, 3), size[0], mode="linear")
        wide = wide[..., region.columns].unflatten(1, rows.shape[1:4])
        maps = (1 - (down[:, None] - near).abs()).clamp(min=0).to(pixels.device) @ wide

        planes, result = pixels.contiguous(), maps[:, :, 3]
        for channel in range(3):
            result.addcmul_(maps[:, :, channel], planes[:, channel, None])
        return result


def _positions(span: slice, length: int, cells: int) -> Tensor:
    """Where the pixels of `span` lie on an axis of `cells` cells."""
    return ((torch.arange(span.start, span.stop) + 0.5) * (cells / length) - 0.5).clamp(
        0, cells - 1
    )


def _invert(matrices: Tensor) -> Tensor:
    """Symmetric N×3×3×h×w matrices, by cofactors: a batched solver is far slower."""
    a, b, c = matrices.unbind(1)
    cofactors = torch.stack([torch.cross(*pair, dim=1) for pair in ((b, c), (c, a), (a, b))], 1)
    return cofactors / (a * cofactors[:, 0]).sum(1)[:, None, None]
