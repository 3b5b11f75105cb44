"""DenseSR (Lin et al., 2025), the network that the paper ensembles with CANDLE."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from candle_cli.models.layers import (
    ChannelNorm,
    CheckpointedBlock,
    Pointwise,
    as_map,
    as_rows,
    conv3x3,
    depthwise3x3,
)
from candle_cli.models.priors import Priors
from candle_cli.models.runner import NetworkSettings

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
    """Attention within square windows, weighted by semantic and planar affinity."""

    def __init__(self, channels: int, side: int, *, shifted: bool) -> None:
        super().__init__()
        self.side = side
        self.shift = side // 2 if shifted else 0
        self.heads = max(1, channels // HEAD_WIDTH)
        self.query = nn.Linear(channels, channels)
        self.key_value = nn.Linear(channels, 2 * channels)
        self.close = nn.Linear(channels, channels)  # The output projection.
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
        """Mask pairs of pixels that share a window only because the shift wraps around."""
        rows, columns = (
            torch.arange(length, device=features.device) < self.shift
            for length in features.shape[2:]
        )
        region = self._windows((2 * rows[:, None] + columns)[None, None])
        return -100.0 * (region != region.mT)[:, :, None]


def softmax_kernels(logits: Tensor) -> Tensor:
    """Softmax over a pixel's taps, tapered by a Hamming window."""
    side = round(logits.shape[1] ** 0.5)
    window = torch.hamming_window(side, periodic=False, device=logits.device)
    return (logits + torch.outer(window, window).log().view(-1, 1, 1)).softmax(1)


def filter_with(features: Tensor, taps: Tensor) -> Tensor:
    """Filter each pixel with its own 3×3 kernel."""
    height, width = taps.shape[2:]
    padded = F.pad(features, (1, 1, 1, 1), mode="reflect")
    # Add one tap at a time, because unfolding would hold nine copies of the features.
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
    """An unsharp mask on the fine features, with per-pixel kernels predicted from both inputs."""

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
        low = low + enlarge_with(self.low(far), softmax_kernels(low))
        high = high + enlarge_with(self.high(far), softmax_kernels(low))
        return _sharpen(fine, high)


def _sharpen(features: Tensor, logits: Tensor) -> Tensor:
    return 2 * features - filter_with(features, softmax_kernels(logits))


class DenseSRConfig(NetworkSettings):
    """The defaults are the published network."""

    kind: Literal["densesr"] = "densesr"
    width: Literal[4, 8, 16, 32, 64] = 32
    blocks: int = Field(default=2, ge=1, le=256)
    window: int = Field(default=8, ge=4, le=64, multiple_of=2)
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    geometry: Literal["depth", "none"] = "depth"
    token_resize: Literal["nearest", "bilinear"] = "nearest"
    """How the DINO tokens are upsampled by 2. The published weights were trained with bilinear."""

    dino: ClassVar[bool] = True

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        return DenseSR(token_width, **dict(self))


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
        return branch * F.dropout(
            branch.new_ones(branch.shape[0], 1, 1, 1), self.drop, self.training
        )


class DenseBlocks(nn.ModuleList):
    """Convolution blocks, or attention blocks if `window` is set. Odd blocks shift the window."""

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
    """Maps B×3×H×W in [0, 1] to the same shape. The result is not clamped."""

    channels_last = True
    uses_geometry = "depth"

    def __init__(self, token_width: int, **settings: Any) -> None:
        """`settings` are those of the kind `densesr` in a recipe."""
        super().__init__()
        config = DenseSRConfig.parse(settings, "DenseSR")
        self.size_multiple = 8 * config.window
        self.token_resize = config.token_resize
        self.uses_geometry, self.has_depth = config.geometry, config.geometry == "depth"
        width, depth, window = config.width, config.blocks, config.window
        rates = [config.drop_path * n / (4 * depth - 1) for n in range(3 * depth)]
        drops = [rates[level * depth :][:depth] for level in range(3)]

        self.stem = nn.Sequential(conv3x3(3 + self.has_depth, width, bias=True), nn.LeakyReLU())
        self.encoder = nn.ModuleList(
            DenseBlocks(width << level, drops[level], window if level == 2 else 0)
            for level in range(3)
        )
        self.down = nn.ModuleList(nn.Conv2d(width << n, 2 * width << n, 4, 2, 1) for n in range(3))
        self.inject = Pointwise(4 * token_width, 8 * width, bias=True)
        self.bottleneck = DenseBlocks(16 * width, [config.drop_path] * depth, window)
        levels = (2, 1, 0)
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(4 * width << n, width << n, 2, 2) for n in levels
        )
        self.decoder = nn.ModuleList(
            DenseBlocks(2 * width << n, drops[n][::-1], window if n == 2 else 0) for n in levels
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
    """Downsample as the authors' code does, which makes the last row and column zero."""
    if geometry is None:
        return None
    rows, columns = (
        torch.linspace(-1, 1, side // factor, device=geometry.device) for side in geometry.shape[2:]
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    grid = grid.expand(geometry.shape[0], -1, -1, -1)
    return F.grid_sample(geometry, grid, mode="nearest", align_corners=False)
