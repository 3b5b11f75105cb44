"""The frozen DINO encoder, whose tokens guide the networks."""

from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from candle_cli.encoders import pretrained
from candle_cli.errors import CandleError
from candle_cli.runtime.schema import Settings

_REMEDY = (
    ", or name a local file (--encoder-weights FILE; in a recipe, model.encoder.file). "
    "A new model can use DINOv2 instead: --set model.encoder.name=vit_large_patch14_dinov2.lvd142m"
)


class EncoderConfig(Settings):
    name: str = pretrained.DINOV3_LARGE
    file: Path | None = None
    """Local weights for `name`, instead of a download."""
    layers: (
        Literal["quarters", "last"] | tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    ) = "quarters"
    """Four blocks, counted from 1: evenly spaced, the last four, or those listed."""
    tokens: Literal["unit", "normed"] = "unit"
    """Raw hidden states at unit length (CANDLE), or after the final LayerNorm (DenseSR)."""
    pixels_per_token: PositiveInt | None = None
    """Resize the image so that a token covers this many pixels. By default, the patch size."""
    grid: PositiveInt | None = None
    """Instead, resize every image to about grid² tokens."""
    normalise: bool = True
    """ImageNet normalisation. The published DenseSR was trained without it."""


class Encoder(nn.Module):
    """B×3×H×W in [0, 1] to four B×`width`×h×w maps of tokens."""

    def __init__(self, config: EncoderConfig, network: Any) -> None:
        super().__init__()
        if not hasattr(network, "patch_embed"):
            raise CandleError(f"the encoder {config.name} is not a vision transformer")
        self.config = config
        self.network = network
        self.width: int = network.embed_dim
        self.patch: int = network.patch_embed.patch_size[0]
        depth = len(network.blocks)
        if config.layers == "quarters":
            self.layers = [depth * quarter // 4 for quarter in (1, 2, 3, 4)]
        else:
            self.layers = list(
                range(depth - 3, depth + 1) if config.layers == "last" else config.layers
            )
        if self.layers != sorted(set(self.layers) & set(range(1, depth + 1))):
            raise CandleError(f"model.encoder.layers must rise, and lie between 1 and {depth}")

    @classmethod
    def load(cls, config: EncoderConfig) -> "Encoder":
        return cls(config, pretrained.load_pretrained(config.name, config.file, _REMEDY))

    @classmethod
    def untrained(cls, config: EncoderConfig) -> "Encoder":
        """The architecture alone, for counting and timing."""
        return cls(config, pretrained.build_untrained(config.name).eval())

    @torch.no_grad()
    def forward(self, image: Tensor) -> list[Tensor]:
        kind = "cpu" if image.is_meta else image.device.type
        # DINOv3's activations overflow fp16.
        mixed = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
        with torch.autocast(kind, torch.bfloat16, enabled=mixed):
            maps = self.network.forward_intermediates(
                self._prepare(image),
                indices=[layer - 1 for layer in self.layers],
                norm=self.config.tokens == "normed",
                stop_early=True,
                intermediates_only=True,
            )
        maps = [tokens.float().contiguous(memory_format=torch.channels_last) for tokens in maps]
        return [F.normalize(tokens) for tokens in maps] if self.config.tokens == "unit" else maps

    def _prepare(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        span: float = self.config.pixels_per_token or self.patch
        if self.config.grid:
            span = max((height * width) ** 0.5, max(height, width) / 4) / self.config.grid
        size = [max(1, round(side / span)) * self.patch for side in (height, width)]
        shrinks = size[0] < height
        image = F.interpolate(
            image, size, mode="bilinear", antialias=shrinks, align_corners=not shrinks
        )
        return pretrained.normalise(image, self.network) if self.config.normalise else image
