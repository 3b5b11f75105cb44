"""The heads, which prepare the backbone's input and turn its last features into an image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import Pointwise, conv3x3, zeroed

BLACK_LEVEL = 0.04
"""Added before taking ratios or logarithms, so that noise in dark pixels does not dominate."""


class ResidualHead(nn.Module):
    """The paper's head: the image goes in as it is, and Y = I + f(I)."""

    input_channels = 3

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.change = nn.Sequential(conv3x3(channels, 3 * stride**2), nn.PixelShuffle(stride))

    def input_features(self, image: Tensor, whole: Tensor) -> Tensor:
        return image

    def global_gain(self, latent: Tensor, whole: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the latent to decode, and the image-wide log gain that `forward` takes."""
        return latent, None

    def forward(self, image: Tensor, features: Tensor, image_gain: Tensor | None) -> Tensor:
        return image + self.change(features)


class GainHead(nn.Module):
    """Our head for small networks. Light multiplies, so predict a gain for each channel.

    A second term adds a fraction of the pixel's brightness, because no gain can restore a channel
    that is zero. The head is given classical white-balance estimates, so it need not learn them.
    """

    input_channels = 9

    def __init__(self, channels: int, stride: int, latent_channels: int) -> None:
        super().__init__()
        self.local = nn.Sequential(
            zeroed(conv3x3(channels, 6 * stride**2)), nn.PixelShuffle(stride)
        )
        self.confidence = Pointwise(latent_channels, 1)
        self.norm = nn.LayerNorm(latent_channels)
        self.scene = nn.Sequential(
            nn.Linear(2 * latent_channels + 12, 2 * latent_channels),
            nn.GELU(),
            nn.Linear(2 * latent_channels, latent_channels),
            nn.GELU(),
        )
        self.to_latent = zeroed(nn.Linear(latent_channels, latent_channels))
        self.to_gain = zeroed(nn.Linear(latent_channels, 3 + 12))

    def output_layers(self) -> list[nn.Module]:
        return [self.local, self.to_gain]

    def input_features(self, image: Tensor, whole: Tensor) -> Tensor:
        """The backbone's input: the image, and two white-balanced copies of it."""
        grey_world, _, bright, _ = light_estimates(whole)[..., None, None].unbind(1)
        level = (image + BLACK_LEVEL).log()
        balanced = (level - bright).exp()
        return torch.cat([4 * image - 2, 2 * (level - grey_world), 3 * balanced - 2], 1)

    def global_gain(self, latent: Tensor, whole: Tensor) -> tuple[Tensor, Tensor | None]:
        estimates = light_estimates(whole).expand(latent.shape[0], -1, -1)
        tints = estimates - estimates.mean(2, keepdim=True)
        weights = self.confidence(latent).flatten(2).softmax(-1)
        pooled = (latent.mean((2, 3)), (latent.flatten(2) * weights).sum(-1))
        evidence = [*map(self.norm, pooled), (estimates + 4 * tints).flatten(1)]
        scene = self.scene(torch.cat(evidence, 1))
        # Each estimate is undone with three learned weights: for its tint, its exposure, and the
        # square of its tint, so that a strong cast can be removed more fully than a faint one.
        bias, undo = self.to_gain(scene).split([3, 12], 1)
        of_tint, of_exposure, of_square = undo.unflatten(1, (4, 3)).split(1, 2)
        image_gain = bias - (of_tint * tints + of_exposure * (estimates - tints)).sum(1)
        image_gain = image_gain - (of_square * tints.abs() * tints).sum(1)
        return latent + self.to_latent(scene)[..., None, None], image_gain[..., None, None]

    def forward(self, image: Tensor, features: Tensor, image_gain: Tensor | None) -> Tensor:
        gain, from_grey = (0.25 * self.local(features).float()).chunk(2, 1)
        if image_gain is not None:
            gain = gain + image_gain
        scaled = (image + BLACK_LEVEL) * gain.clamp(-4, 4).exp() - BLACK_LEVEL
        return scaled + from_grey * image.mean(1, keepdim=True)


def light_estimates(image: Tensor) -> Tensor:
    """Four estimates of the light's log colour, as B×4×3, from grey world to white patch."""
    pixels = F.avg_pool2d(image.float(), 2, ceil_mode=True).flatten(2).clamp(0, 1) + BLACK_LEVEL
    level = pixels.log()
    count = math.log(level.shape[-1])
    means = [((power * level).logsumexp(-1) - count) / power for power in (3, 10, 40)]
    return torch.stack([level.mean(-1), *means], 1)
