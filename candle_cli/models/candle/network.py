"""CANDLE (Figure 3): PromptNorm's U-net, with guidance and colour-frequency refinement."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.models.candle.colour_frequency import BFACG, SFFB
from candle_cli.models.candle.guidance import Guidance
from candle_cli.models.candle.guidance_part import GuidancePart, checked, checked_list
from candle_cli.models.candle.heads import GainHead, ResidualHead
from candle_cli.models.candle.prompt import PromptBlock
from candle_cli.models.layers import Downsample, Pointwise, Upsample, conv3x3
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.block import TransformerBlocks
from candle_cli.models.runner import NetworkSettings
from candle_cli.runtime.parts import asked_for

Width = Annotated[int, Field(ge=1, le=4096)]
Count = Annotated[int, Field(ge=1, le=256)]
PROMPT_HEADS = 4
PROMPT_SIDES = (64, 32, 16)


class CandleConfig(NetworkSettings):
    """The defaults are the paper's network."""

    kind: Literal["candle"] = "candle"
    widths: tuple[Width, Width, Width, Width] = (32, 64, 128, 256)
    blocks: tuple[Count, Count, Count, Count] = (4, 6, 6, 8)
    heads: tuple[Count, Count, Count, Count] = (1, 2, 4, 8)
    refinement_blocks: int = Field(default=4, ge=0, le=256)
    expansion: float = Field(default=2.66, ge=0.25, le=16)
    prompt_channels: tuple[Width, ...] = (64, 128, 320)
    """One width for each decoder level, from the top level down. Empty means no prompt blocks."""
    guidance: GuidancePart = GuidancePart(kind="dog")
    bfacg: bool = True
    sffb: bool = True
    # Our additions.
    stride: Literal[1, 2, 4] = 1
    head: Literal["residual", "gain"] = "residual"
    aligned: bool = False

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if len(self.prompt_channels) not in (0, 3):
            raise ValueError("prompt_channels takes three numbers, or none")
        if any(width % 4 for width in (*self.widths, *self.prompt_channels)):
            raise ValueError("widths and prompt_channels must be multiples of 4")
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise ValueError("each width must be a multiple of its level's heads")
        return self

    @property
    def dino(self) -> bool:
        return self.guidance.dino

    @property
    def geometry(self) -> str:
        return self.guidance.geometry

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        return CANDLE(token_width, **dict(self))


class DecoderLevel(nn.Module):
    """Add a prompt to the level below, upsample it, concatenate the filtered skip, and decode."""

    def __init__(self, config: CandleConfig, level: int) -> None:
        super().__init__()
        width, below = config.widths[level : level + 2]
        is_top = level == 0
        decoded = 2 * width if is_top else width
        self.prompt: nn.Module = nn.Identity()
        if config.prompt_channels:
            channels, side = config.prompt_channels[level], PROMPT_SIDES[level]
            self.prompt = PromptBlock(below, channels, side, PROMPT_HEADS, config.expansion)
        self.up = Upsample(below, width)
        self.sffb = SFFB(width) if config.sffb else nn.Identity()
        self.reduce = nn.Identity() if is_top else Pointwise(2 * width, width)
        self.blocks = TransformerBlocks(
            config.blocks[level], decoded, config.heads[level], config.expansion, None
        )
        self.bfacg = BFACG(decoded) if config.bfacg and level < 2 else nn.Identity()

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        joined = torch.cat([self.up(self.prompt(below)), self.sffb(skip)], 1)
        return self.bfacg(self.blocks(self.reduce(joined)))


class CANDLE(nn.Module):
    """Maps B×3×H×W in [0, 1] to the same shape. The result is not clamped."""

    channels_last = True

    def __init__(self, token_width: int = 0, **settings: Any) -> None:
        """`settings` are those of the kind `candle` in a recipe. `guidance` may also be a class."""
        super().__init__()
        guidance = settings.pop("guidance") if callable(settings.get("guidance")) else None
        config = CandleConfig.parse(settings, "CANDLE")
        if config.guidance.is_own and not config.guidance.code:
            raise CandleError(
                f"a subclass of CANDLE cannot name the guidance {config.guidance.kind}. Import "
                "that class, and pass it to CANDLE's constructor as the setting guidance"
            )
        if not token_width and (guidance or config.dino):
            raise CandleError("CANDLE needs token_width, the number of channels of DINO's features")
        self.size_multiple, self.widths = 8 * config.stride, config.widths
        widths, top = config.widths, 2 * config.widths[0]
        self.head = (
            GainHead(top, config.stride, widths[-1])
            if config.head == "gain"
            else ResidualHead(top, config.stride)
        )
        offered = {"token_width": token_width, "widths": widths, "aligned": config.aligned}
        self.guidance: Guidance = (
            guidance(**asked_for(guidance, offered))
            if guidance
            else config.guidance.build(**offered)
        )
        self.uses_dino, self.uses_geometry = self.guidance.uses_dino, self.guidance.uses_geometry
        self.fold = nn.PixelUnshuffle(config.stride)
        inputs = self.head.input_channels * config.stride**2 + self.guidance.input_channels
        self.stem = conv3x3(inputs, widths[0])
        self.down = nn.ModuleList([nn.Identity(), *map(Downsample, widths[:-1], widths[1:])])
        self.encoder = nn.ModuleList(
            TransformerBlocks(depth, width, heads, config.expansion, self.guidance.steers)
            for depth, width, heads in zip(config.blocks, widths, config.heads, strict=True)
        )
        self.decoder = nn.ModuleList(DecoderLevel(config, level) for level in (2, 1, 0))
        self.refinement = TransformerBlocks(
            config.refinement_blocks, top, config.heads[0], config.expansion, None
        )

    def forward(self, image: Tensor, priors: Priors) -> Tensor:
        whole = image if priors.overview is None else priors.overview
        pixels = self.fold(self.head.input_features(image, whole))
        skips = self._encode(pixels, priors)
        features, image_gain = self.head.global_gain(skips.pop(), whole)
        for decode in self.decoder:
            features = decode(features, skips.pop())
        return self.head(image, self.refinement(features), image_gain)

    def _encode(self, pixels: Tensor, priors: Priors) -> list[Tensor]:
        """The features of each level, with the guidance's three methods applied."""
        guidance, (batch, _, height, width) = self.guidance, pixels.shape
        shape = (batch, self.stem.in_channels, height, width)
        features = self.stem(
            checked(guidance, "at_input", guidance.at_input(pixels, priors), shape)
        )
        sizes = [(height >> level, width >> level) for level in range(len(self.encoder))]
        guides = checked_list(guidance, guidance.guides(priors, sizes), len(sizes))
        skips = []
        for level, (down, blocks) in enumerate(zip(self.down, self.encoder, strict=True)):
            features, guide = down(features), guides[level]
            if guide is not None:
                guide = checked(guidance, "guides", guide, features.shape)
            features = blocks(features, guide)
            guided = guidance.after_level(level, features, priors)
            features = checked(guidance, "after_level", guided, features.shape)
            skips.append(features)
        return skips
