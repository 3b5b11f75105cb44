"""How priors enter the backbone: one interface, and the simpler rows of Tables 2 and 3."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from candle_cli.models.layers import Downsample, Pointwise, conv3x3
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.layers import Steered


class Guidance(nn.Module):
    """The base class, which changes nothing. A subclass overrides the method where it acts.

    Its constructor may ask by name for `token_width`, `widths` and `aligned`.
    """

    uses_dino = True
    uses_geometry = "none"
    input_channels = 0
    """How many channels `at_input` adds."""
    steers: Steered | None = None
    """The part of the encoder's attention that the maps of `guides` enter."""

    def at_input(self, pixels: Tensor, priors: Priors) -> Tensor:
        """The input of the first convolution, with `input_channels` more channels."""
        return pixels

    def guides(self, priors: Priors, sizes: Sequence[Sequence[int]]) -> Sequence[Tensor | None]:
        """One map for each encoder level, with that level's size and width."""
        return [None] * len(sizes)

    def after_level(self, level: int, features: Tensor, priors: Priors) -> Tensor:
        """The output of an encoder level, in the same shape. The levels are 0 to 3."""
        return features


class NoGuidance(Guidance):
    uses_dino = False


class NormalQueries(Guidance):
    """PromptNorm: a normal map, encoded level by level, supplies the queries."""

    uses_dino = False
    uses_geometry = "normals"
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

    def __init__(self, token_width: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.input_channels = widths[0]
        self.project = TokenProjection(token_width, widths[0])

    def at_input(self, pixels: Tensor, priors: Priors) -> Tensor:
        tokens = priors.aligned(self.project(priors.semantic[-1]), pixels.shape[2:])
        return torch.cat([pixels, tokens], 1)


class QueryFusion(Guidance):
    """The last DINO layer supplies the queries."""

    steers: Steered = "query"

    def __init__(self, token_width: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.project = nn.ModuleList(TokenProjection(token_width, width) for width in widths)

    def guides(self, priors: Priors, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        return [
            priors.aligned(project(priors.semantic[-1]), size)
            for project, size in zip(self.project, sizes, strict=True)
        ]


class ValueFusion(QueryFusion):
    """The last DINO layer joins the values."""

    steers = "value"
