"""The transformer block: MDTA, then GDFN, each behind a LayerNorm and with a residual."""

import torch
from torch import Tensor, nn

from candle_cli.models.layers import ChannelNorm, CheckpointedBlock
from candle_cli.models.restormer import strips
from candle_cli.models.restormer.layers import GDFN, MDTA, Steered


class TransformerBlock(CheckpointedBlock):
    def __init__(
        self, channels: int, heads: int, expansion: float, steered: Steered | None = None
    ) -> None:
        super().__init__()
        self.attention_norm = ChannelNorm(channels)
        self.attention = MDTA(channels, heads, steered)
        self.feed_forward_norm = ChannelNorm(channels)
        self.feed_forward = GDFN(channels, expansion)

    def whole(self, features: Tensor, guide: Tensor | None = None) -> Tensor:
        """The block's definition."""
        features = features + self.attention(self.attention_norm(features), guide)
        return features + self.feed_forward(self.feed_forward_norm(features))

    def compute(self, features: Tensor, guide: Tensor | None = None) -> Tensor:
        if guide is None and strips.suits(features) and self._strips_agree(features):
            return self._in_strips(features)
        return self.whole(features, guide)

    def _in_strips(self, features: Tensor) -> Tensor:
        return strips.run_in_strips(
            features, self.attention_norm, self.attention, self.feed_forward_norm, self.feed_forward
        )

    def _strips_agree(self, features: Tensor) -> bool:
        """Compare the fast CPU form with `whole` on a few pixels, so that it hides no edit."""
        shape, generator = (1, features.shape[1], 4, 4), torch.Generator().manual_seed(0)
        sample = torch.randn(shape, generator=generator, dtype=features.dtype)
        try:
            return torch.allclose(self._in_strips(sample), self.whole(sample), 1e-4, 1e-4)
        except (AttributeError, RuntimeError, TypeError):  # A layer has been replaced.
            return False


class TransformerBlocks(nn.ModuleList):
    """A run of blocks that share one guide."""

    def __init__(
        self, depth: int, channels: int, heads: int, expansion: float, steered: Steered | None
    ) -> None:
        super().__init__(
            TransformerBlock(channels, heads, expansion, steered) for _ in range(depth)
        )

    def forward(self, features: Tensor, guide: Tensor | None = None) -> Tensor:
        for block in self:
            features = block(features, guide)
        return features
