"""DenseSR (Lin et al., 2025), the network that the paper ensembles with CANDLE."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from candle_cli.models.densesr.fusion import DenseFusion
from candle_cli.models.densesr.window_attention import Affinities, WindowAttention
from candle_cli.models.layers import (
    ChannelNorm,
    CheckpointedBlock,
    Pointwise,
    conv3x3,
    depthwise3x3,
)
from candle_cli.models.priors import Priors
from candle_cli.runtime.settings import Settings


class DenseSRConfig(Settings):
    """The defaults are the published network."""

    kind: Literal["densesr"] = "densesr"
    width: Literal[4, 8, 16, 32, 64] = 32
    blocks: int = Field(default=2, ge=1, le=256)
    window: int = Field(default=8, ge=4, le=64, multiple_of=2)
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    geometry: Literal["depth", "none"] = "depth"
    token_resize: Literal["nearest", "bilinear"] = "nearest"
    """How the DINO map is doubled. The published weights learned with bilinear, corners aligned."""

    dino: ClassVar[bool] = True

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        return DenseSR(self, token_width)


class ChannelGate(nn.Module):
    """The CAB unit: a residual, scaled for each channel by its own pooled value."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv3x3(channels, channels), nn.PReLU(), conv3x3(channels, channels)
        )
        self.gate = nn.Sequential(
            Pointwise(channels, channels // 4), nn.ReLU(), Pointwise(channels // 4, channels)
        )

    def forward(self, features: Tensor) -> Tensor:
        residual = self.body(features)
        return features + residual * self.gate(residual.mean((2, 3), keepdim=True)).sigmoid()


class DenseBlock(CheckpointedBlock):
    def __init__(self, channels: int, drop: float, attention: WindowAttention | None) -> None:
        super().__init__()
        self.drop = drop
        self.norm1 = ChannelNorm(channels)
        self.attention = attention
        self.channel_gate = ChannelGate(channels)
        self.norm2 = ChannelNorm(channels)
        self.feed_forward = nn.Sequential(
            Pointwise(channels, 4 * channels, bias=True),
            nn.GELU(),
            depthwise3x3(4 * channels, bias=True),
            nn.GELU(),
            Pointwise(4 * channels, channels, bias=True),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def compute(self, features: Tensor, affinities: Affinities | None) -> Tensor:
        branch = self.norm1(features)
        if self.attention is not None:
            branch = self.attention(branch, affinities)
        features = features + self._drop_path(self.channel_gate(branch))
        return features + self._drop_path(self.feed_forward(self.norm2(features)))

    def _drop_path(self, branch: Tensor) -> Tensor:
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1, 1), self.drop, self.training)


class Stage(nn.ModuleList):
    """Convolution blocks or, given a window, attention blocks of which every second is shifted."""

    def __init__(self, channels: int, drops: Sequence[float], window: int = 0) -> None:
        super().__init__(
            DenseBlock(
                channels,
                drop,
                WindowAttention(channels, window, shifted=index % 2 == 1) if window else None,
            )
            for index, drop in enumerate(drops)
        )

    def forward(self, features: Tensor, affinities: Affinities | None = None) -> Tensor:
        for block in self:
            features = block(features, affinities)
        return features


class DenseSR(nn.Module):
    """B×3×H×W in [0, 1] to the same shape, unclamped."""

    channels_last = True

    def __init__(self, config: DenseSRConfig, token_width: int) -> None:
        super().__init__()
        self.size_multiple = 8 * config.window
        self.token_resize = config.token_resize
        self.has_depth = config.geometry == "depth"
        width, depth, window = config.width, config.blocks, config.window
        rates = [config.drop_path * n / (4 * depth - 1) for n in range(3 * depth)]
        drops = [rates[level * depth :][:depth] for level in range(3)]

        self.stem = nn.Sequential(conv3x3(3 + self.has_depth, width, bias=True), nn.LeakyReLU())
        self.encoder = nn.ModuleList(
            Stage(width << level, drops[level], window if level == 2 else 0) for level in range(3)
        )
        self.down = nn.ModuleList(nn.Conv2d(width << n, 2 * width << n, 4, 2, 1) for n in range(3))
        self.inject = Pointwise(4 * token_width, 8 * width, bias=True)
        self.bottleneck = Stage(16 * width, [config.drop_path] * depth, window)
        levels = (2, 1, 0)
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(4 * width << n, width << n, 2, 2) for n in levels
        )
        self.decoder = nn.ModuleList(
            Stage(2 * width << n, drops[n][::-1], window if n == 2 else 0) for n in levels
        )
        self.fusion = nn.ModuleList(
            DenseFusion(2 * width << n, 4 * width << n, 2 * width) for n in levels
        )
        self.head = conv3x3(2 * width, 3, bias=True)

    def forward(self, image: Tensor, priors: Priors) -> Tensor:
        size = image.shape[2:]
        grid = (size[0] // 8, size[1] // 8)
        geometry = priors.aligned(priors.required_geometry(), size) if self.has_depth else None
        semantic = priors.aligned(priors.semantic[-1], grid)
        corners = True if self.token_resize == "bilinear" else None
        doubled = F.interpolate(semantic, None, 2, self.token_resize, corners)
        quarter = Affinities(doubled, _sample(geometry, 4))
        eighth = Affinities(semantic, _sample(geometry, 8))

        features = self.stem(image if geometry is None else torch.cat([image, geometry[:, 5:]], 1))
        skips = []
        for encode, down in zip(self.encoder, self.down, strict=True):
            skips.append(encode(features, quarter))
            features = down(skips[-1])
        injected = priors.aligned(self.inject(torch.cat([*priors.semantic], 1)), grid)
        features = self.bottleneck(torch.cat([features, F.leaky_relu(injected)], 1), eighth)
        for up, decode, fuse in zip(self.up, self.decoder, self.fusion, strict=True):
            features = fuse(decode(torch.cat([up(features), skips.pop()], 1), quarter), features)
        return image + self.head(features)


def _sample(geometry: Tensor | None, factor: int) -> Tensor | None:
    """Reduce as upstream does. Its last row and column fall outside the map, and are zero."""
    if geometry is None:
        return None
    rows, columns = (
        torch.linspace(-1, 1, side // factor, device=geometry.device) for side in geometry.shape[2:]
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    grid = grid.expand(len(geometry), -1, -1, -1)
    return F.grid_sample(geometry, grid, mode="nearest", align_corners=False)
