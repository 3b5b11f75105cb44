"""PromptNorm's prompt block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import Pointwise, conv3x3
from candle_cli.models.restormer.block import TransformerBlock

PROMPT_COUNT = 5


class PromptBlock(nn.Module):
    """Mix learned maps with weights from the pooled features, and merge them into the features."""

    def __init__(
        self, channels: int, prompt_channels: int, side: int, heads: int, expansion: float
    ) -> None:
        super().__init__()
        self.maps = nn.Parameter(torch.rand(PROMPT_COUNT, prompt_channels, side, side))
        self.choose = nn.Linear(channels, PROMPT_COUNT)
        self.smooth = conv3x3(prompt_channels, prompt_channels)
        self.merge = TransformerBlock(channels + prompt_channels, heads, expansion)
        self.reduce = Pointwise(channels + prompt_channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        weights = self.choose(features.mean((2, 3))).softmax(-1)
        prompt = torch.einsum("bp,pchw->bchw", weights, self.maps)
        prompt = prompt.contiguous(memory_format=torch.channels_last)
        prompt = self.smooth(F.interpolate(prompt, features.shape[2:], mode="bilinear"))
        return self.reduce(self.merge(torch.cat([features, prompt], 1)))
