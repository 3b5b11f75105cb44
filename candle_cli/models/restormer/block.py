"""The transformer block: MDTA, then GDFN, each after a LayerNorm and with a residual."""

from torch import Tensor, nn

from candle_cli.models.layers import ChannelNorm, CheckpointedBlock
from candle_cli.models.restormer.layers import GDFN, MDTA, Steered


class TransformerBlock(CheckpointedBlock):
    """Restormer's block. It maps B×`channels`×H×W to the same shape."""

    def __init__(
        self, channels: int, heads: int, expansion: float = 2.66, steered: Steered | None = None
    ) -> None:
        super().__init__()
        self.attention_norm = ChannelNorm(channels)
        self.attention = MDTA(channels, heads, steered)
        self.feed_forward_norm = ChannelNorm(channels)
        self.feed_forward = GDFN(channels, expansion)

    def compute(self, features: Tensor, guide: Tensor | None = None) -> Tensor:
        features = features + self.attention(self.attention_norm(features), guide)
        return features + self.feed_forward(self.feed_forward_norm(features))


class TransformerBlocks(nn.ModuleList):
    """A sequence of blocks that all take the same guidance map."""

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
