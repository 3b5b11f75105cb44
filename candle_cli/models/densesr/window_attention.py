"""DenseSR's window attention, weighted by semantic and planar affinity."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 32


@dataclass(frozen=True)
class Affinities:
    """The maps, at one scale, that tell which pixels of a window belong together."""

    semantic: Tensor
    geometry: Tensor | None
    """Normals, then points."""


def _to_windows(features: Tensor, side: int, shift: int) -> Tensor:
    """B×C×H×W to B×windows×side²×C."""
    pixels = features.roll((-shift, -shift), (2, 3)).permute(0, 2, 3, 1)
    grid = pixels.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _from_windows(windows: Tensor, height: int, side: int, shift: int) -> Tensor:
    grid = windows.unflatten(2, (side, side)).unflatten(1, (height // side, -1))
    pixels = grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return pixels.permute(0, 3, 1, 2).roll((shift, shift), (2, 3))


class WindowAttention(nn.Module):
    def __init__(self, channels: int, side: int, *, shifted: bool) -> None:
        super().__init__()
        self.side = side
        self.shift = side // 2 if shifted else 0
        self.heads = max(1, channels // HEAD_WIDTH)
        self.query = nn.Linear(channels, channels)
        self.key_value = nn.Linear(channels, 2 * channels)
        self.close = nn.Linear(channels, channels)
        table = torch.empty((2 * side - 1) ** 2, self.heads)
        self.relative_bias = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def forward(self, features: Tensor, affinities: Affinities) -> Tensor:
        pixels = self._windows(features)
        query, key, value = (
            rows.unflatten(-1, (self.heads, -1)).transpose(2, 3)
            for rows in (self.query(pixels), *self.key_value(pixels).chunk(2, -1))
        )
        # The affinity multiplies the logits, which fused attention cannot express.
        logits = (query * query.shape[-1] ** -0.5) @ key.mT * self._affinity(affinities)[:, :, None]
        weights = (logits + self._bias() + self._wrap_mask(features)).softmax(-1)
        attended = self.close((weights @ value).transpose(2, 3).flatten(3))
        return _from_windows(attended, features.shape[2], self.side, self.shift)

    def _windows(self, features: Tensor) -> Tensor:
        return _to_windows(features, self.side, self.shift)

    def _affinity(self, affinities: Affinities) -> Tensor:
        tokens = F.normalize(self._windows(affinities.semantic), dim=-1)
        semantic = (tokens @ tokens.mT).clamp(min=0)
        if affinities.geometry is None:
            return semantic
        normals, points = self._windows(affinities.geometry).chunk(2, -1)
        offsets = points[..., :, None, :] - points[..., None, :, :]
        off_plane = (normals[..., :, None, :] * offsets).sum(-1).abs()
        return semantic * (-(off_plane + off_plane.mT) / 2).exp()

    def _bias(self) -> Tensor:
        pixel = torch.arange(self.side**2, device=self.relative_bias.device)
        rows, columns = (
            place[:, None] - place + self.side - 1
            for place in (pixel // self.side, pixel % self.side)
        )
        return self.relative_bias[rows * (2 * self.side - 1) + columns].permute(2, 0, 1)

    def _wrap_mask(self, features: Tensor) -> Tensor:
        """Keep apart the pixels that only the shift has brought together."""
        rows, columns = (
            torch.arange(length, device=features.device) < self.shift
            for length in features.shape[2:]
        )
        region = self._windows((2 * rows[:, None] + columns)[None, None])
        return -100.0 * (region != region.mT)[:, :, None]
