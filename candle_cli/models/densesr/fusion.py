"""DenseSR's dense fusion: an unsharp mask whose kernels are predicted for each pixel."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import Pointwise, as_map, as_rows, conv3x3


def kernels(logits: Tensor) -> Tensor:
    """Softmax over a pixel's taps, tapered by a Hamming window."""
    side = round(logits.shape[1] ** 0.5)
    window = torch.hamming_window(side, periodic=False, device=logits.device)
    return (logits + torch.outer(window, window).log().view(-1, 1, 1)).softmax(1)


def filter_with(features: Tensor, taps: Tensor) -> Tensor:
    """Filter each pixel with its own 3×3 kernel."""
    height, width = taps.shape[2:]
    padded = F.pad(features, (1, 1, 1, 1), mode="reflect")
    # Tap by tap: unfolding would hold nine copies of wide features.
    total = padded.new_zeros(())
    for tap, (row, column) in zip(taps.split(1, 1), product(range(3), repeat=2), strict=True):
        total = torch.addcmul(total, padded[..., row : row + height, column : column + width], tap)
    return total


def enlarge_with(coarse: Tensor, taps: Tensor) -> Tensor:
    """CARAFE: each fine pixel weighs the 5×5 coarse pixels around it with its own kernel."""
    batch, channels, height, width = coarse.shape
    patches = F.unfold(F.pad(coarse, (2, 2, 2, 2), mode="reflect"), 5).mT
    quads = as_rows(F.pixel_unshuffle(taps, 2))
    fine = patches.reshape(-1, channels, 25) @ quads.reshape(-1, 25, 4)
    return F.pixel_shuffle(as_map(fine.view(batch, height * width, -1), height), 2)


class DenseFusion(nn.Module):
    """Sharpen the fine features, with kernels that the coarse features help to choose."""

    def __init__(self, fine_channels: int, coarse_channels: int, hidden: int) -> None:
        super().__init__()
        self.compress_fine = Pointwise(fine_channels, hidden, bias=True)
        self.compress_coarse = Pointwise(coarse_channels, hidden, bias=True)
        self.low = conv3x3(hidden, 25, bias=True)
        self.high = conv3x3(hidden, 9, bias=True)
        for compressor in (self.compress_fine, self.compress_coarse):
            nn.init.xavier_uniform_(compressor.weight)
        for predictor in (self.low, self.high):
            nn.init.normal_(predictor.weight, std=0.001)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        near, far = self.compress_fine(fine), self.compress_coarse(coarse)
        high = self.high(near)
        low = self.low(_sharpen(near, high))
        low = low + enlarge_with(self.low(far), kernels(low))
        high = high + enlarge_with(self.high(far), kernels(low))
        return _sharpen(fine, high)


def _sharpen(features: Tensor, logits: Tensor) -> Tensor:
    return 2 * features - filter_with(features, kernels(logits))
