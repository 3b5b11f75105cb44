"""D.O.G., DINO omni-layer guidance (section 3.1)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.candle.guidance import Guidance, TokenProjection
from candle_cli.models.layers import Pointwise, as_map, as_rows, zeroed
from candle_cli.models.priors import Priors

# Which of the four DINO layers each encoder level may choose from.
LAYER_SETS = ((0, 1), (0, 1, 2), (1, 2, 3), (2, 3))
GATE_WIDTH = 64
HEADS = 4


class PSF(nn.Module):
    """PSF (Eq. 1): a soft choice among DINO layers, made from the level's pooled features.

    `layers` are the indices in `semantic` to choose from. The result has the tokens' size.
    """

    def __init__(
        self, token_width: int, channels: int, layers: Sequence[int] = (0, 1, 2, 3)
    ) -> None:
        super().__init__()
        self.layers = layers
        self.project = nn.ModuleList(TokenProjection(token_width, channels) for _ in layers)
        self.gate = nn.Sequential(
            nn.Linear(channels, GATE_WIDTH), nn.GELU(), nn.Linear(GATE_WIDTH, len(layers))
        )

    def forward(self, features: Tensor, semantic: Sequence[Tensor]) -> Tensor:
        weights = self.gate(features.mean((2, 3))).softmax(-1).T[..., None, None, None]
        maps = [phi(semantic[layer]) for phi, layer in zip(self.project, self.layers, strict=True)]
        return (weights * torch.stack(maps)).sum(0)


class DRFB(nn.Module):
    """DRFB (Eqs. 2-3): cross-attention from the features to all the semantic tokens.

    The queries are means over squares of `pooling` pixels a side. It starts as the identity.
    """

    def __init__(self, channels: int, pooling: int = 1) -> None:
        super().__init__()
        self.pooling = pooling
        self.query = nn.Linear(channels, channels, bias=False)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels, bias=False)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, features: Tensor, semantic: Tensor) -> Tensor:
        pooled = F.avg_pool2d(features, self.pooling)
        tokens = as_rows(semantic)
        query, key, value = (
            rows.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for rows in (self.query(as_rows(pooled)), self.key(tokens), self.value(tokens))
        )
        found = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        change = self.gamma * as_map(found, pooled.shape[2])
        return features + F.interpolate(change, features.shape[2:], mode="bilinear")


class DOG(Guidance):
    """PSF, then DRFB, after every encoder level.

    `aligned` is our addition. Eq. 3 ignores positions, so each token is also added at its position.
    """

    def __init__(self, token_width: int, widths: Sequence[int], *, aligned: bool = False) -> None:
        super().__init__()
        self.select = nn.ModuleList(
            PSF(token_width, width, layers)
            for width, layers in zip(widths, LAYER_SETS, strict=True)
        )
        # Every level's queries are pooled to the latent's scale.
        self.fuse = nn.ModuleList(DRFB(width, 8 >> level) for level, width in enumerate(widths))
        self.align = nn.ModuleList(zeroed(Pointwise(width, width)) for width in widths if aligned)

    def after_level(self, level: int, features: Tensor, priors: Priors) -> Tensor:
        if not priors.semantic:  # A training stage may leave the encoder off, for speed.
            return features
        semantic = self.select[level](features, priors.semantic)
        features = self.fuse[level](features, semantic)
        if self.align:
            features = features + priors.aligned(self.align[level](semantic), features.shape[2:])
        return features
