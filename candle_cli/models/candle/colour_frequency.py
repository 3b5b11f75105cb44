"""Colour-frequency refinement (section 3.2): BFACG and SFFB."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import conv3x3


def haar_low_band(features: Tensor) -> Tensor:
    """F_LL of Eq. 6, for the orthonormal Haar wavelet."""
    return 2 * F.avg_pool2d(features, 2)


class SFFB(nn.Module):
    """SFFB (Eqs. 6-8): damp the low band of a skip, which carries the lamps' colour."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = conv3x3(channels, channels)

    def forward(self, skip: Tensor) -> Tensor:
        # The detail bands pass unchanged, so only the low band's loss needs transforming back.
        low = haar_low_band(skip)
        removed = low * (1 - self.gate(low).sigmoid())
        return skip - F.interpolate(removed / 2, scale_factor=2)


class BFACG(nn.Module):
    """BFACG (Eqs. 4-5): edges take the structure branch, and flat areas the colour branch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.structure = conv3x3(channels, channels)
        self.colour = conv3x3(channels, channels)
        # Eq. 5 has no residual, so the branches start close to passing their input on.
        with torch.no_grad():
            for branch in (self.structure, self.colour):
                branch.weight.mul_(0.1).add_(nn.init.dirac_(torch.empty_like(branch.weight)))

    def forward(self, features: Tensor) -> Tensor:
        colour = self.colour(features)
        return colour + edge_map(features) * (self.structure(features) - colour)


def edge_map(features: Tensor) -> Tensor:
    """The gradient magnitude of the channel mean, squashed into [0, 1).

    It is not divided by its maximum, which would make each tile depend on its own strongest edge.
    """
    level = F.pad(features.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    across = level[..., 1:-1, 2:] - level[..., 1:-1, :-2]
    down = level[..., 2:, 1:-1] - level[..., :-2, 1:-1]
    return (4 * (across.square() + down.square() + 1e-6).sqrt()).tanh()
