"""How priors enter the backbone: one interface, and the simpler rows of Tables 2 and 3."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from candle_cli.models.layers import Downsample, Pointwise, conv3x3
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.layers import Steered


class Guidance(nn.Module):
    """The base class, which gives no guidance. Each subclass overrides the method where it acts."""

    input_channels = 0
    """How many channels `at_input` adds."""
    steers: Steered | None = None
    """The part of the encoder's attention that the maps of `guides` enter."""

    def at_input(self, pixels: Tensor, priors: Priors) -> Tensor:
        return pixels

    def guides(self, priors: Priors, sizes: Sequence[Sequence[int]]) -> Sequence[Tensor | None]:
        """One map for each encoder level, at that level's size."""
        return [None] * len(sizes)

    def after_level(self, level: int, features: Tensor, priors: Priors) -> Tensor:
        return features


class NormalQueries(Guidance):
    """PromptNorm: a normal map, encoded level by level, supplies the queries."""

    steers = "query"

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.encode = nn.ModuleList(
            [conv3x3(3, widths[0]), *map(Downsample, widths[:-1], widths[1:])]
        )

    def guides(self, priors: Priors, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        maps = [priors.aligned(priors.required_geometry()[:, :3], sizes[0])]
        for layer in self.encode:
            maps.append(layer(maps[-1]))
        return maps[1:]


class TokenProjection(nn.Module):
    """φ of Eq. 1: a 1×1 projection of unit-length tokens."""

    def __init__(self, token_width: int, channels: int) -> None:
        super().__init__()
        self.project = Pointwise(token_width, channels)
        # Each component of a unit vector is near 1/√width: too small for the usual initialisation.
        self.gain = token_width**0.5

    def forward(self, tokens: Tensor) -> Tensor:
        return self.project(tokens) * self.gain


class InputConcatenation(Guidance):
    """The last DINO layer, as more channels of the input."""

    def __init__(self, token_width: int, channels: int) -> None:
        super().__init__()
        self.input_channels = channels
        self.project = TokenProjection(token_width, channels)

    def at_input(self, pixels: Tensor, priors: Priors) -> Tensor:
        tokens = priors.aligned(self.project(priors.semantic[-1]), pixels.shape[2:])
        return torch.cat([pixels, tokens], 1)


class SemanticSteering(Guidance):
    """The last DINO layer supplies the queries, or joins the values."""

    def __init__(self, token_width: int, widths: Sequence[int], steers: Steered) -> None:
        super().__init__()
        self.steers = steers
        self.project = nn.ModuleList(TokenProjection(token_width, width) for width in widths)

    def guides(self, priors: Priors, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        return [
            priors.aligned(project(priors.semantic[-1]), size)
            for project, size in zip(self.project, sizes, strict=True)
        ]
