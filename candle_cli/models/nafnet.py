"""NAFNet (Chen et al., 2022): the paper's refiner, and one of its baselines."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, nn, zeros

from candle_cli.models.layers import (
    ChannelNorm,
    CheckpointedBlock,
    Pointwise,
    conv3x3,
    depthwise3x3,
    zeroed,
)
from candle_cli.models.runner import NetworkSettings

Count = Annotated[int, Field(ge=0, le=256)]
MAX_WIDTH = 8192


class NafNetConfig(NetworkSettings):
    """The defaults give the refiner that the CANDLE authors used."""

    kind: Literal["nafnet"] = "nafnet"
    width: int = Field(default=48, gt=0, multiple_of=2)
    encoders: tuple[Count, ...] = (1, 2, 4, 8)
    middle: Count = 6
    decoders: tuple[Count, ...] = (1, 1, 2, 2)

    dino: ClassVar[bool] = False
    geometry: ClassVar[str] = "none"

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if len(self.encoders) != len(self.decoders):
            raise ValueError("encoders and decoders must have the same number of levels")
        if self.width << len(self.encoders) > MAX_WIDTH:
            raise ValueError(f"the width doubles at each level, and may reach {MAX_WIDTH} at most")
        return self

    def build(self, token_width: int = 0, weights: object = None) -> nn.Module:
        return NAFNet(**dict(self))


class SimpleGate(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        first, second = features.chunk(2, 1)
        return first * second


class NafBlock(CheckpointedBlock):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            ChannelNorm(channels, eps=1e-6),
            Pointwise(channels, 2 * channels, bias=True),
            depthwise3x3(2 * channels, bias=True),
            SimpleGate(),
        )
        self.attend = Pointwise(channels, channels, bias=True)
        self.close = Pointwise(channels, channels, bias=True)  # The output projection.
        self.feed_forward = nn.Sequential(
            ChannelNorm(channels, eps=1e-6),
            Pointwise(channels, 2 * channels, bias=True),
            SimpleGate(),
            Pointwise(channels, channels, bias=True),
        )
        self.beta = nn.Parameter(zeros(channels))
        self.gamma = nn.Parameter(zeros(channels))

    def compute(self, features: Tensor) -> Tensor:
        mixed = self.mix(features)
        mixed = self.close(mixed * self.attend(mixed.mean((2, 3), keepdim=True)))
        features = features + mixed * self.beta[:, None, None]
        return features + self.feed_forward(features) * self.gamma[:, None, None]


def _blocks(depth: int, channels: int) -> nn.Sequential:
    return nn.Sequential(*(NafBlock(channels) for _ in range(depth)))


class NAFNet(nn.Module):
    """Maps B×3×H×W to the same shape. It starts as the identity, so a new refiner does no harm."""

    channels_last = True

    def __init__(self, **settings: Any) -> None:
        """`settings` are those of the kind `nafnet` in a recipe."""
        super().__init__()
        config = NafNetConfig.parse(settings, "NAFNet")
        self.size_multiple = 1 << len(config.encoders)
        widths = [config.width << level for level in range(len(config.encoders))]
        self.stem = conv3x3(3, config.width, bias=True)
        self.encoder = nn.ModuleList(map(_blocks, config.encoders, widths))
        self.down = nn.ModuleList(nn.Conv2d(width, 2 * width, 2, 2) for width in widths)
        self.middle = _blocks(config.middle, config.width << len(widths))
        self.up = nn.ModuleList(
            nn.Sequential(Pointwise(2 * width, 4 * width), nn.PixelShuffle(2))
            for width in widths[::-1]
        )
        self.decoder = nn.ModuleList(map(_blocks, config.decoders, widths[::-1]))
        self.head = zeroed(conv3x3(config.width, 3, bias=True))

    def forward(self, image: Tensor) -> Tensor:
        features = self.stem(image)
        skips = []
        for encode, down in zip(self.encoder, self.down, strict=True):
            skips.append(encode(features))
            features = down(skips[-1])
        features = self.middle(features)
        for up, decode in zip(self.up, self.decoder, strict=True):
            features = decode(up(features) + skips.pop())
        return image + self.head(features)
