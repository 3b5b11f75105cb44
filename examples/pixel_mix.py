"""New guidance: mix DINO's four layers for each pixel, where PSF mixes them for each image."""

import torch
from torch import nn

from candle_cli.nn import Guidance, TokenProjection


class PixelMix(Guidance):
    def __init__(self, token_width, widths):
        super().__init__()
        self.project = nn.ModuleList(
            nn.ModuleList(TokenProjection(token_width, width) for _ in range(4)) for width in widths
        )
        self.gate = nn.ModuleList(nn.Conv2d(width, 4, 1) for width in widths)
        self.add = nn.ModuleList(nn.Conv2d(width, width, 1, bias=False) for width in widths)
        for layer in self.add:  # At first, it adds nothing to the trained network.
            nn.init.zeros_(layer.weight)

    def after_level(self, level, features, priors):
        layers = zip(self.project[level], priors.semantic, strict=True)
        maps = [priors.aligned(project(tokens), features.shape[2:]) for project, tokens in layers]
        shares = self.gate[level](features).softmax(1)[:, :, None]
        return features + self.add[level]((shares * torch.stack(maps, 1)).sum(1))
