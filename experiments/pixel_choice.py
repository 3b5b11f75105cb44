"""CANDLE with a choice among DINO layers for each pixel, as a network of one's own."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from candle_cli.training.recipe_io import load_recipe


class PixelChoice(nn.Module):
    """PSF as in DINOLight: the gate sees the features under each token, not their mean."""

    def __init__(self, psf):
        super().__init__()
        self.layers, self.project, self.gate = psf.layers, psf.project, psf.gate

    def forward(self, features, semantic):
        local = F.adaptive_avg_pool2d(features, semantic[0].shape[2:]).permute(0, 2, 3, 1)
        shares = self.gate(local).softmax(-1).permute(3, 0, 1, 2)[:, :, None]
        maps = [phi(semantic[layer]) for phi, layer in zip(self.project, self.layers, strict=True)]
        return (shares * torch.stack(maps)).sum(0)


def network(token_width):
    candle = load_recipe(Path(__file__).with_name("small.toml")).model.network.build(token_width)
    candle.guidance.select = nn.ModuleList(map(PixelChoice, candle.guidance.select))
    return candle
